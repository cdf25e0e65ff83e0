import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from megatron.trainer.arguments.parsing import parse_run
from megatron.trainer.support.errors import UserError
from tests.support.training import INTERLEAVED, PP2, PP4, SP, TINY, TP2

ROOT = Path(__file__).parents[3]


def parse(flags, world=1, base=TINY):
    return parse_run(shlex.split(f"{base} {flags}"), "gpt", world)


@pytest.mark.parametrize(
    ("flags", "world", "message"),
    [
        (
            "--num-attention-heads 3",
            1,
            "--hidden-size 64 is not divisible by --num-attention-heads 3; 63 or 66",
        ),
        ("--tensor-model-parallel-size 8", 8, "--num-attention-heads 4 is not divisible by --tensor-model"),
        (
            f"{TP2} --num-attention-heads 6 --hidden-size 96 --group-query-attention --num-query-groups 3",
            2,
            "--num-query-groups 3 is not divisible by --tensor-model",
        ),
        (f"{PP4} --num-layers 6", 4, "--num-layers 6 is not divisible by --pipeline.* 1, 2, 3, 6 would work"),
        (f"{TP2} {SP} --seq-length 33", 2, "--seq-length 33 is not divisible"),
        (f"{TP2} {PP2}", 2, "needs a multiple of 4 ranks, but 2 started"),
        (
            "--global-batch-size 6",
            2,
            "--global-batch-size 6 is not divisible by --micro-batch-size 2 x 2 .*; 8 would",
        ),
        (f"{INTERLEAVED} --global-batch-size 6", 2, "as interleaving needs; 8 would work"),
        (f"{PP2} --num-layers-per-virtual-pipeline-stage 3", 2, "does not divide a stage's 2 layers"),
        (f"{PP4} --decoder-first-pipeline-num-layers 2", 4, "leave 2 of --num-layers 4 for the other 3"),
        ("--rampup-batch-size 2 4 100", 1, "never reaches --global-batch-size 8"),
        ("--rampup-batch-size 3 5 100", 1, "--rampup-batch-size's 3 is not divisible"),
        (
            "--recompute-granularity full --recompute-num-layers 3",
            1,
            "--recompute-num-layers 3 does not divide",
        ),
        ("--fp8-opt-level O3 --fp8-recipe rowwise", 1, "cannot transpose exactly; use another recipe"),
        ("--fp8-comm tp none", 1, "names links and also none"),
        ("--overlap-param-gather", 1, "without --use-distributed-optimizer"),
        ("--num-query-groups 2", 1, "needs --group-query-attention"),
        ("--lr nan", 1, "--lr: 'nan' is not a finite number"),
        ("--num-layers 0", 1, "--num-layers.*: got 0, but it must be at least 1"),
        ("--hidden_size 64", 1, "did you mean --hidden-size"),
        ("--hidden 64", 1, "--hidden 64: unknown"),
        ("--fp16", 1, "--fp16: .*use --bf16"),
        ("--bf16 true", 1, "--bf16"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, world, message):
    with pytest.raises(UserError, match=message):
        parse(flags, world)


def test_all_unsupported_flags_come_in_one_message():
    with pytest.raises(UserError) as refusal:
        parse("--moe-use-upcycling --lion-beta1 0.5 --moe-input-jitter-eps 0.1 --qk-l2-norm --no-such-flag")
    names = [line.split()[0].rstrip(":") for line in str(refusal.value).splitlines()[1:]]
    assert names == [
        "--moe-use-upcycling",
        "--lion-beta1",
        "--moe-input-jitter-eps",
        "--qk-l2-norm",
        "--no-such-flag",
    ]


def test_neutral_values_pass_and_implementation_flags_are_noted():
    noted = [
        "--use-flash-attn",
        "--data-impl mmap",
        "--no-masked-softmax-fusion",
    ]
    neutral = "--expert-model-parallel-size 1 --optimizer adam --transformer-impl local --moe-router-topk 2"
    config = parse(f"{neutral} {' '.join(noted)}")
    assert config.flat() == parse("").flat()
    assert [notice.split()[0] for notice in config.notices] == [flag.split()[0] for flag in noted]


@pytest.mark.parametrize(
    ("given", "meaning"),
    [
        ("--msamp", "--fp8-opt-level O3"),
        ("--fp8-hybrid", "--fp8-format hybrid"),
        ("--grad-reduce-in-bf16", "--main-grads-dtype bf16 --no-fp8-grad-reduce"),
        ("--checkpoint-activations", "--recompute-granularity full"),
        ("--no-position-embedding --use-rotary-position-embeddings", "--position-embedding-type rope"),
        ("--no-position-embedding", "--position-embedding-type none"),
        ("--fp8-opt-level O3 --fp8-opt-level none", ""),
        ("--train-samples 999 --train-iters=7", "--train-iters 7"),
        ("--lr-warmup-samples 99 --lr-warmup-fraction .5", "--lr-warmup-fraction 0.5"),
        ("--fp8-comm tp pp --fp8-comm dp", "--fp8-comm dp"),
        (SP, ""),
    ],
)
def test_older_spellings_and_the_last_value(given, meaning):
    assert parse(given).flat() == parse(meaning).flat()


@pytest.mark.parametrize(
    ("flag", "dtype"), [("--accumulate-allreduce-grads-in-fp32", "fp32"), ("--grad-reduce-in-bf16", "bf16")]
)
def test_megatrons_type_for_reducing_gradients_overrides_the_levels_link(flag, dtype):
    precision = parse(f"{flag} --fp8-opt-level O3").precision
    assert (precision.main_grads_dtype, precision.fp8_links) == (dtype, ("tp", "pp"))
    with pytest.raises(UserError, match=f"--fp8-comm dp .*{flag}"):
        parse(f"{flag} --fp8-comm dp")
    assert parse(f"--fp8-comm pp dp {flag}").precision.fp8_links == ("pp",)


@pytest.mark.parametrize("flag", ["--main-params-dtype", "--exp-avg-dtype", "--exp-avg-sq-dtype"])
def test_fp32_state_is_refused_beside_a_level_that_has_none(flag):
    assert not parse(f"{flag} fp32 --fp8-opt-level O1").precision.compact_state
    with pytest.raises(UserError, match=f"{flag} fp32: --fp8-opt-level O3"):
        parse(f"{flag} fp32 --msamp")


def test_an_explicit_flag_overrides_the_level_wherever_it_stands():
    config = parse("--fp8-comm pp --fp8-opt-level O3 --main-grads-dtype fp32 --fp8-format none")
    precision = config.precision
    assert (precision.fp8_links, precision.main_grads_dtype, precision.fp8_gemms) == (("pp",), "fp32", False)
    assert precision.bf16 and precision.fp8_param_gather and config.parallel.use_distributed_optimizer


def test_flags_without_effect_and_long_fp8_accumulation_are_pointed_out():
    notices = parse("--fp8-margin 1 --main-grads-dtype fp8 --global-batch-size 18").notices
    assert "--fp8-margin has no effect without --fp8-recipe delayed" in notices
    assert any("rounds the gradient 9 times" in notice for notice in notices)


@pytest.mark.parametrize("style", ["constant", "linear", "cosine", "inverse-square-root"])
def test_the_rate_is_megatron_cores(style):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    flags = f"--lr-decay-style {style} --min-lr 1e-5 --lr-warmup-iters 3 --lr-decay-iters 20 --lr-warmup-init 1e-6"
    curve, group = parse(flags).schedule.curve(8, 999), {}
    theirs = OptimizerParamScheduler(
        SimpleNamespace(param_groups=[group]), 1e-6, 1e-3, 1e-5, 24, 160, style, 0, 0, 1, "constant"
    )
    for step in range(25):
        assert curve.at(8 * step) == pytest.approx(group["lr"], rel=1e-12)
        theirs.step(8)


@pytest.mark.parametrize("ramp", ["2 2 100", "4 14 7", "8 8 1000", "32 2 50"])
def test_the_ramp_up_and_the_length_of_a_run_by_samples(ramp):
    training = parse(f"--rampup-batch-size {ramp} --global-batch-size 32 --train-samples 2001").training
    start, increment, samples = map(int, ramp.split())
    increments, consumed, steps = (32 - start) // increment, 0, 0
    while True:
        size = (
            start + increment * int(consumed / (samples / increments))
            if increments and consumed <= samples
            else 32
        )
        assert training.batch_size(consumed) == size
        if consumed + size > 2001:
            break
        consumed, steps = consumed + size, steps + 1
    assert training.remaining(0, 0) == (steps, consumed)


def run_script(*words):
    return subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize("script", ["pretrain_gpt.py", "pretrain_bert.py"])
def test_help_is_grouped_and_does_not_import_torch(script):
    done = run_script("-X", "importtime", script, "--help")
    assert done.returncode == 0 and all(
        f"\n{title}:\n" in done.stdout for title in ("Model", "Precision", "Data")
    )
    assert " torch" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (TP2, "needs a multiple of 2 ranks"),
        pytest.param("--data-path /no/such/prefix", "/no/such/prefix", marks=pytest.mark.slow),
        ("--hidden-size 262144", "out of memory.*--fp8-opt-level O3"),
    ],
)
def test_bad_input_ends_in_one_line(flags, message):
    done = run_script("pretrain_gpt.py", *shlex.split(f"{TINY} {flags}"))
    assert done.returncode == 2
    assert re.fullmatch(f"error: .*{message}.*\n", done.stderr)
