"""`--transformer-impl transformer_engine` with the real library. The references are our own layers on a CPU."""

import contextlib
import io
import re
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from megatron.trainer.support.errors import UserError
from tests.gpu.cases import O1, O2, OVERLAP, TE
from tests.simulator.running import on_gpus
from tests.support.numerics import assert_same_direction, same_bits, snr_db
from tests.support.ranks import run_ranks
from tests.support.training import INTERLEAVED, PP2, SP, TINY, TP2, call_with_trainer, whole_tensors

SLOW = pytest.mark.slow
SMALL = f"{TINY} --num-layers 2 --global-batch-size 4 --train-iters 3 --eval-iters 0"
ONE_STEP = "--num-layers 1 --train-iters 1"
FP8, BLOCKWISE, MXFP8 = "--fp8-format hybrid", "--fp8-recipe blockwise", "--fp8-recipe mxfp8"
LLAMA = (
    "--swiglu --ffn-hidden-size 96 --normalization RMSNorm --disable-bias-linear --position-embedding-type rope "
    "--group-query-attention --num-query-groups 2 --reset-attention-mask"
)
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
SHARDED = f"--use-distributed-optimizer {OVERLAP}"
FOUR_CHUNKS = f"{INTERLEAVED} --num-layers 4"


class Case(NamedTuple):
    model: str = ""  # the flags that the reference takes too
    options: str = ""
    family: str = "gpt"


class Run(NamedTuple):
    losses: list[float]
    gradients: dict[str, torch.Tensor]  # of the last step
    gemms: str  # the banner's words


def run_to_the_end(trainer):
    from megatron.trainer.plan.stages import Stage
    from tests.gpu.training import losses_alone

    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        trainer.console.banner(0)
        losses = losses_alone(trainer)
    engine, links = trainer.engine, trainer.rank.links
    planned = Stage(trainer.config, engine.vocab_size, links.pp.rank).state_bytes()[links.dp.rank]
    assert engine.state.nbytes == planned
    gradients = whole_tensors(engine, lambda state: state.read_grad(state.owns).cpu())
    gemms = re.search(r"^GEMMs +(.*)", output.getvalue(), re.MULTILINE)
    return Run(losses, gradients, gemms[1] if gemms else "")


def train_cases(cases):
    """A `Run` for each, or the words that refuse it."""
    from megatron.core import parallel_state

    from tests.gpu.training import join_ranks

    if not dist.is_initialized():
        join_ranks()
    results = []
    for case in cases:
        try:
            argv = f"{SMALL} {case.model} {case.options}".split()
            results.append(call_with_trainer(run_to_the_end, argv, case.family))
        except UserError as error:
            parallel_state.destroy_model_parallel()
            results.append(str(error))
    return results


def with_its_layers(cases, **machine):
    return on_gpus(train_cases, [case._replace(options=f"{TE} {case.options}") for case in cases], **machine)


def references(cases):
    return run_ranks(1, train_cases, [case._replace(options="") for case in cases])[0]


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        pytest.param(
            2,
            [
                Case("", f"{TP2} {SP}"),
                Case("", f"{TP2} {SP}", "bert"),
                Case(f"{LLAMA} --num-layers 4", INTERLEAVED),
                Case("", SHARDED),
            ],
            id="two-ranks",
        ),
        pytest.param(
            4,
            [Case("", f"{TP2} {SP} {SHARDED}"), Case(f"{LLAMA} --num-layers 4", f"{TP2} {INTERLEAVED}")],
            id="four-ranks",
            marks=SLOW,
        ),
        pytest.param(
            2,
            [
                Case("--openai-gelu --apply-layernorm-1p --untie-embeddings-and-output-weights", TP2),
                Case(f"{LLAMA} --add-qkv-bias --qk-layernorm --rotary-percent 0.5", f"{TP2} {SP}"),
                Case(f"{LLAMA} --apply-layernorm-1p --window-size 7,0 --reset-position-ids", TP2),
                Case("--swiglu --ffn-hidden-size 96 --kv-channels 24", f"{TP2} {SP} --recompute-activations"),
                Case("--seq-length 17", f"{TP2} --recompute-granularity full"),
                Case(
                    "--seq-length-schedule 0:8", "--use-megatron-fsdp --data-parallel-sharding-strategy optim"
                ),
            ],
            id="options",
            marks=SLOW,
        ),
    ],
)
def test_in_fp32_names_initial_weights_and_gradients_are_those_of_our_layers(ranks, cases):
    for case, theirs, ours in zip(cases, with_its_layers(cases, ranks=ranks), references(cases), strict=True):
        assert theirs.gemms.endswith("in Transformer Engine's layers")
        assert theirs.losses == pytest.approx(ours.losses, rel=1e-5), case
        assert theirs.gradients.keys() == ours.gradients.keys()
        for name, gradient in ours.gradients.items():
            assert (theirs.gradients[name] - gradient).norm() <= 1e-3 * gradient.norm(), (case, name)


def least_snr_db(run, reference):
    return min(snr_db(run.gradients[name], gradient) for name, gradient in reference.gradients.items())


def test_its_blockwise_gemms_round_as_ours_do_in_the_formats_and_layers_that_were_asked_for():
    """Both take the same blocks and powers of two, so its gradients share even our rounding errors."""
    model = f"--hidden-size 128 --seq-length 64 --global-batch-size 2 --train-iters 1 {BLOCKWISE}"
    spared = "--first-last-layers-bf16 --num-layers-at-end-in-bf16 0"
    choices = (FP8, f"{FP8} {spared}", "--fp8-format e4m3", "--fp8-format e4m3 --fp8-output-layer")
    cases = [Case(f"{model} {flags}") for flags in choices]
    ours = references(cases)
    for case, theirs in zip(cases, with_its_layers(cases), strict=True):
        assert [least_snr_db(theirs, run) > 25 for run in ours] == [other == case for other in cases]


@SLOW
@pytest.mark.parametrize(
    ("gpu", "options"), [("H100", "--fp8-stats-interval 1"), ("B200", MXFP8), ("A100", "")]
)
def test_with_our_fp8_links_and_optimizer_it_trains_as_fp32_does(gpu, options):
    model = "--num-layers 4 --global-batch-size 8"
    cases = [Case(model, f"{O2} {options} {layout}") for layout in (SHARDED, INTERLEAVED, TP2)]
    (exact,) = references(cases[:1])
    for case, run in zip(cases, with_its_layers(cases, gpu=gpu, ranks=2), strict=True):
        assert run.gemms.startswith("BF16, because this GPU has no FP8" if gpu == "A100" else "FP8"), case
        assert run.losses == pytest.approx(exact.losses, rel=0.002), case
        assert_same_direction(run.gradients, exact.gradients)


def assert_same_bits(run, other):
    assert run.losses == other.losses
    assert all(same_bits(run.gradients[name], gradient) for name, gradient in other.gradients.items())


def cached_uncached_and_stale(options):
    """The last is what a schedule that never asks for a new cast would give."""
    from megatron.core.transformer.module import MegatronModule

    cached = Case(options=f"{TE} {options}")
    runs = train_cases([cached, Case(options=f"{cached.options} --no-fp8-weight-cache")])
    MegatronModule.set_is_first_microbatch = lambda self: None
    return runs + train_cases([cached])


@pytest.mark.parametrize(
    ("gpu", "ranks", "options"),
    [
        ("H100", 1, f"{O2} --num-layers 1 --eval-iters 1 --eval-interval 1"),
        pytest.param("H100", 4, f"{O2} {FOUR_CHUNKS} {SHARDED} --global-batch-size 8", marks=SLOW),
        pytest.param("H100", 2, f"{O1} {BLOCKWISE} {PP2} --recompute-granularity full", marks=SLOW),
        pytest.param("B200", 2, f"{O1} {MXFP8} {TP2} {SP}", marks=SLOW),
    ],
)
def test_its_cached_fp8_weights_are_renewed_after_each_update(gpu, ranks, options):
    cached, uncached, stale = on_gpus(cached_uncached_and_stale, options, gpu=gpu, ranks=ranks)
    assert_same_bits(cached, uncached)
    assert stale.losses[0] == cached.losses[0]
    assert stale.losses[1] != cached.losses[1]


@SLOW
def test_recomputation_draws_the_same_dropout_and_changes_no_bit():
    kinds = ("", "--recompute-granularity full", "--recompute-activations")
    cases = [Case(DROPOUT, f"{O1} {TP2} {SP} {kind}") for kind in kinds]
    kept, *recomputed = with_its_layers(cases, ranks=2)
    for run in recomputed:
        assert_same_bits(run, kept)


@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), pytest.param(4, PP2, marks=SLOW)])
def test_an_o2_checkpoint_goes_from_its_layers_to_ours_and_back(tmp_path, ranks, layout):
    model = "--train-iters 6"
    resuming = f"{O2} {layout} --exit-interval 2 --save {tmp_path} --load {tmp_path}"
    cases = [Case(model, f"{resuming} {layers}") for layers in (TE, "--transformer-impl local", TE)]
    runs = on_gpus(train_cases, cases, ranks=ranks)
    (whole,) = references([Case(model)])
    assert ["Transformer Engine" in run.gemms for run in runs] == [True, False, True]
    assert [loss for run in runs for loss in run.losses] == pytest.approx(whole.losses, rel=0.002)
    assert_same_direction(runs[-1].gradients, whole.gradients)


TOKENS = "--seq-length x --micro-batch-size"
GROUPS = "--num-query-groups x --kv-channels"
GATHERED_BLOCKS = f"128 for {BLOCKWISE} with {SP}"


def sizes(tokens, hidden, ffn, head, options):
    """For TP2, with one head on each rank."""
    shape = f"--hidden-size {hidden} --ffn-hidden-size {ffn} --num-attention-heads 2 --kv-channels {head}"
    return Case(f"{ONE_STEP} {shape} --seq-length {tokens} --micro-batch-size 1", f"{TP2} {options}")


@pytest.mark.parametrize(
    ("gpu", "fitting", "refused"),
    [
        pytest.param(
            "H100",
            [
                sizes(32, 48, 96, 16, f"{O1} {SP}"),
                sizes(48, 48, 96, 16, f"{O1} {BLOCKWISE}"),
                sizes(256, 128, 96, 16, f"{O1} {BLOCKWISE} {SP}"),
                sizes(17, 40, 80, 8, f"{O1} {MXFP8}"),  # which this GPU lacks, so that the GEMMs are BF16
            ],
            {
                sizes(40, 48, 96, 16, O1): f"16 in FP8.*{TOKENS} is 40",
                sizes(48, 48, 96, 16, f"{O1} {SP}"): f"16 in FP8.*{TOKENS} is 24",
                sizes(32, 40, 96, 16, O1): "16 in FP8.*--hidden-size is 40",
                sizes(32, 48, 80, 16, O1): "16 in FP8.*--ffn-hidden-size is 40",
                sizes(32, 48, 96, 8, O1): f"16 in FP8.*{GROUPS} is 8",
                sizes(128, 128, 96, 16, f"{O1} {BLOCKWISE} {SP}"): f"{GATHERED_BLOCKS}.*{TOKENS} is 64",
                sizes(256, 192, 96, 16, f"{O1} {BLOCKWISE} {SP}"): f"{GATHERED_BLOCKS}.*--hidden-size is 192",
            },
            id="H100",
        ),
        pytest.param(
            "B200",
            [sizes(64, 96, 192, 32, f"{O1} {MXFP8} {SP}"), sizes(32, 48, 96, 16, f"{O1} {SP}")],
            {
                sizes(96, 96, 192, 32, f"{O1} {MXFP8} {SP}"): f"32 in FP8.*{TOKENS} is 48",
                sizes(64, 96, 96, 32, f"{O1} {MXFP8}"): "32 in FP8.*--ffn-hidden-size is 48",
            },
            id="B200",
            marks=SLOW,
        ),
        pytest.param("A100", [sizes(17, 40, 80, 8, O2)], {}, id="A100", marks=SLOW),
    ],
)
def test_the_least_sizes_that_its_gemms_take_train_and_others_are_refused_by_name(gpu, fitting, refused):
    cases = [*fitting, *refused]
    results = dict(zip(cases, with_its_layers(cases, gpu=gpu, ranks=2), strict=True))
    for case, words in refused.items():
        assert re.match(f"{TE} needs multiples of {words};", results[case]), case
    for case, exact in zip(fitting, references(fitting), strict=True):
        assert isinstance(results[case], Run), results[case]
        assert_same_direction(results[case].gradients, exact.gradients)
