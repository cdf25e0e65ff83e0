"""`--freeze`: the other parameters train as they would, and the frozen ones cost only their weights."""

import functools

import pytest
import torch

from megatron.trainer.arguments.extra import without_a_length
from megatron.trainer.arguments.parsing import parse_run
from megatron.trainer.model.parameters import parameters
from megatron.trainer.plan.cluster import Cluster
from megatron.trainer.plan.dry_run.trace import gpu_target, trace
from megatron.trainer.plan.run import make_plan
from megatron.trainer.support.errors import UserError
from megatron.trainer.tuning.table import Tuning
from tests.support.training import PP2, SP, TINY, TP2, train, with_trainer
from tests.trainer.checkpoint.helpers import opened
from tests.trainer.tuning.helpers import FSDP, O3, RUN, exported, loaded, relative_error
from tests.trainer.tuning.test_lora import next_step

SLOW = pytest.mark.slow
LLAMA = (
    "--group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm --position-embedding-type rope "
    "--disable-bias-linear --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0 "
    f"--seq-length 4096 --micro-batch-size 1 {O3}"
)
LLAMA_8B = f"{LLAMA} --num-layers 2 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32"
LLAMA_70B = f"{LLAMA} --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64"
LLAMA_VOCABULARY = 128256


@functools.cache
def first_step(base, flags="", ranks=1):
    return with_trainer(next_step, f"--pretrained-checkpoint {base} {flags}", ranks, base=RUN)[0]


@pytest.mark.parametrize(
    ("name", "patterns", "layout", "left"),
    [
        # The first stage has nothing to train, and the last one's copy of the embedding is frozen too.
        ("gpt2", "embedding layers.0", f"{PP2} --recompute-granularity full", 12 + 2),
        ("gpt2", "'linear_*.weight'", f"{TP2} {SP}", 2 + 2 * 8 + 2),
        ("llama", "embed_tokens lm_head 'layers.*.mlp'", FSDP, 2 * 4 + 1),
        ("mixtral", "experts", f"{TP2} {SP}", 2 + 2 * 5 + 1),
    ],
)
def test_the_others_have_the_gradients_that_they_had(imported, name, patterns, layout, left):
    base = imported(name) / "base"
    loss, gradients, _ = first_step(base, f"--freeze {patterns} {layout}", 2)
    exact_loss, exact, _ = first_step(base)
    assert loss == pytest.approx(exact_loss, rel=1e-5) and len(gradients) == left
    assert max(relative_error(gradient, exact[key]) for key, gradient in gradients.items()) < 1e-4


@pytest.mark.parametrize(
    ("name", "pattern", "their_word"),
    [("llama", "layers.0", "layers.0."), ("deepseek", "router", "mlp.gate.")],
)
def test_an_export_has_the_bases_own_values_where_it_was_frozen(
    imported, tmp_path, name, pattern, their_word
):
    flags = f"--pretrained-checkpoint {imported(name)}/base --freeze {pattern} {O3} --save {tmp_path}/saved"
    train(flags, base=RUN)
    assert not any(f".{pattern}." in key for key in opened(tmp_path / "saved").tensors)
    before = loaded(imported(name) / "hf").state_dict()
    after = loaded(exported(tmp_path / "saved", tmp_path / "export")).state_dict()
    assert {key for key, x in before.items() if torch.equal(x, after[key])} == {
        key for key in before if their_word in key
    }


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("layers.2", "--freeze layers.2 matches no parameter"),
        ("embed", "--freeze embed matches no parameter"),
        ("q_proj", "matches only a part of .*linear_qkv.weight, which also holds .*k_proj"),
        ("layers.[01]", r"\[01\] is not numbers or ranges"),
        ("layers.[1-0]", "is not numbers or ranges"),
        ("*", "leaves nothing to train"),
    ],
)
def test_a_pattern_that_cannot_be_meant_is_refused(imported, patterns, message):
    with pytest.raises(UserError, match=message):
        parse_run(
            f"{RUN} --pretrained-checkpoint {imported('llama')}/base --freeze {patterns}".split(), "gpt", 1
        )


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [
        ("layers.[0-15]", range(16)),
        ("layers.[8-11]", range(8, 12)),
        ("layers.[0, 2,16-40],layers.5", [0, 2, 5, 16, 17]),
        ("layers.1[0-2]", [10, 11, 12]),
        ("layers.[12]", [12]),
        ("layers.?", range(10)),
    ],
)
def test_brackets_hold_numbers(pattern, layers):
    config = parse_run([*TINY.split(), "--num-layers", "18", "--freeze", pattern], "gpt", 1)
    entries = Tuning(config.model, config.tuning).rewritten(parameters(config.model, 1))
    assert {entry.layer for entry in entries if entry.is_frozen} == set(layers)


def traced(flags, ranks=1):
    return trace(
        without_a_length(flags.split(), "gpt", ranks), LLAMA_VOCABULARY, gpu_target((9, 0)), ranks_per_host=8
    )


def planned(flags, ranks=1):
    cluster = Cluster(nodes=1, gpus_per_node=ranks)
    return make_plan(without_a_length(flags.split(), "gpt", ranks), LLAMA_VOCABULARY, cluster)


def test_a_frozen_linear_has_no_gemm_for_its_gradient():
    weights = 4096 * (6144 + 4096 + 3 * 14336)
    spared = traced(LLAMA_8B).layer.gemm_flops - traced(f"{LLAMA_8B} --freeze layers").layer.gemm_flops
    assert spared == 2 * 4096 * weights


def test_a_frozen_parameter_of_llama_3_70b_takes_at_most_a_byte_and_a_tenth():
    (stage,) = planned(
        f"{LLAMA_70B} --freeze embedding layers output_layer --fp8-outlier-channels 128"
    ).stages
    print(stage.state_bytes / stage.parameters)
    assert stage.state_bytes <= 1.1 * stage.parameters and stage.weight_cache_bytes == 0


def resident(trainer):
    next_step(trainer)
    return trainer.engine.state.nbytes, trainer.engine.weight_cache_bytes


@pytest.mark.parametrize("flags", ["--lora-rank 4", f"--freeze mlp {FSDP}", "--fp8-recipe blockwise"])
def test_the_plan_has_the_bytes_that_a_run_holds(imported, flags):
    flags = f"--pretrained-checkpoint {imported('llama')}/base {O3} {flags}"
    held, cached = max(with_trainer(resident, flags, 2, base=RUN))
    (stage,) = make_plan(
        parse_run(f"{RUN} {flags}".split(), "gpt", 2), 400, Cluster(nodes=1, gpus_per_node=2)
    ).stages
    assert (stage.state_bytes, stage.weight_cache_bytes) == (held, cached)


@SLOW
def test_lora_on_llama_3_70b_fits_on_two_h100s():
    flags = f"{LLAMA_70B} --lora-rank 16 --fp8-outlier-channels 128 {TP2} {SP} --recompute-granularity full"
    peak, plan = traced(flags, 2).peak_memory_bytes, planned(flags, 2)
    print(peak, plan.stages[0])
    assert peak <= plan.stages[0].reserved_bytes and plan.estimated_to_fit
