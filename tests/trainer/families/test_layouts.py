"""Each family's blocks under every layout and level, against one rank in FP32."""

import itertools

import pytest
import torch

from tests.support.experts import EP2, UNEVEN
from tests.support.families import GPTS, LATENT, MTP, ORIGINAL_BERT, PUBLISHED_WIDTHS, QWEN3_5
from tests.support.numerics import assert_same_direction, snr_db
from tests.support.training import (
    INTERLEAVED,
    PP2,
    SP,
    TP2,
    first_batches,
    gradients,
    train,
    with_trainer,
)
from tests.trainer.checkpoint.helpers import assert_same_bits, reshape, tensors_in

SLOW = pytest.mark.slow
CP2 = "--context-parallel-size 2"
FULLY_SHARDED = "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params"
OVERLAP = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
DIRECT_QUERIES = LATENT.replace("--q-lora-rank 64", "")
MODELS = {
    **GPTS,
    "tied-mtp": f"{DIRECT_QUERIES.replace('--untie-embeddings-and-output-weights', '')} --mtp-num-layers 2",
    "bert": ORIGINAL_BERT,
}
LAYOUTS = {
    "tp2": TP2,
    "tp2-sp": f"{TP2} {SP} --recompute-granularity full",
    "interleaved": INTERLEAVED,
    "cp2": f"{CP2} --loss-tiles 2 --recompute-activations",
    "ep2": EP2,
    "sharded": f"{FULLY_SHARDED} --recompute-granularity full",
    "overlap": OVERLAP,
}
QUICK = {("tied-mtp", "tp2"), ("tied-mtp", "interleaved"), ("deepseek", "sharded"), ("qwen3.5", "cp2")}
QUICK |= {("gpt-oss", "cp2"), ("bert", "tp2-sp")}


def family_of(name):
    return "bert" if name == "bert" else "gpt"


def is_possible(name, layout):
    has_experts = "--num-experts" in MODELS[name]
    if layout == "ep2":
        return has_experts
    return not (has_experts and layout == "tp2") and (name, layout) != ("bert", "cp2")


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(*case, marks=() if case in QUICK else SLOW)
        for case in itertools.product(MODELS, LAYOUTS)
        if is_possible(*case)
    ],
)
def test_fp32_gradients_are_one_ranks(name, layout):
    exact = gradients(MODELS[name], 1, family_of(name))
    found = gradients(f"{MODELS[name]} {LAYOUTS[layout]}", 2, family_of(name))
    assert_same_direction(found, exact, cosine=1 - 1e-8, norm=1e-4)


O3 = "--fp8-opt-level O3"
LEVELS = {
    "o3-tp2": (2, f"{O3} {TP2} {SP}"),
    "o3": (1, O3),
    "o3-sharded": (2, f"{O3} {FULLY_SHARDED} --fp8-recipe blockwise"),
    "o2-pp2": (2, f"--fp8-opt-level O2 {PP2} --fp8-recipe mxfp8 --recompute-linear-inputs"),
    "o1-delayed": (1, "--fp8-opt-level O1 --fp8-recipe delayed --no-fused-casts"),
    "bf16": (2, f"--bf16 {TP2} {SP}"),
}


@pytest.mark.parametrize(
    ("name", "level"),
    [
        pytest.param(*case, marks=() if case[1] == "o3-tp2" else SLOW)
        for case in itertools.product(MODELS, LEVELS)
    ],
)
def test_gradients_at_each_level_with_the_routing_held(name, level):
    model = f"{MODELS[name]} --num-layers 2 --hidden-size 128 --global-batch-size 32 --micro-batch-size 8"
    model = f"{model} {PUBLISHED_WIDTHS.get(name, '')}"
    routing = UNEVEN if "--num-experts" in model else None
    world, flags = LEVELS[level]
    exact = gradients(model, 1, family_of(name), routing)
    found = gradients(f"{model} {flags}", world, family_of(name), routing)
    whole, exact_whole = (torch.cat([each[name].flatten() for name in exact]) for each in (found, exact))
    worst = min(exact, key=lambda name: snr_db(found[name], exact[name]))
    ratios = [(found[name].norm() / exact[name].norm() - 1).abs() for name in exact]
    print(
        f"{snr_db(whole, exact_whole):.1f} dB; {worst}: {snr_db(found[worst], exact[worst]):.1f} dB; {max(ratios):.1%}"
    )
    assert snr_db(found[worst], exact[worst]) > 14, worst
    assert_same_direction(found, exact)


SIZES = (70, 1, 3, 86)  # of the documents in a sample; the DeltaNet's chunks of 64 tokens cut the long ones


def losses_packed_and_alone(trainer):
    """The sums of each loss, and the gradient of their total, for the model's first sample."""
    from tests.support.training import whole_tensors

    engine = trainer.engine
    sample = {name: first_batches(trainer)[0][name][:1] for name in ("tokens", "labels")}
    edges = (0, *itertools.accumulate(SIZES))

    def run(tokens, labels, mask, edges):
        batch = {"tokens": tokens, "labels": labels, "loss_mask": mask, "mean_tokens": torch.tensor(1.0)}
        batch |= {"edges": torch.tensor(edges, dtype=torch.int32)}
        sums = engine.backward([batch], seed=0, iteration=0)
        return sums, whole_tensors(engine, lambda state: state.read_grad(state.owns))

    packed = run(*sample.values(), torch.ones(1, edges[-1]), edges)
    alone = []
    # Each at the start of a sample, with nothing before it.
    for start, size in zip(edges, SIZES, strict=False):
        mask = (torch.arange(edges[-1]) < size).float()[None]
        alone.append(run(*(x.roll(-start, 1) for x in sample.values()), mask, (0, size, edges[-1])))
    summed = {name: sum(found[name] for _, found in alone) for name in packed[1]}
    return packed, (sum(sums for sums, _ in alone), summed)


@pytest.mark.parametrize("name", GPTS)
def test_packed_documents_are_each_alone(name):
    flags = (
        f"{GPTS[name]} --num-layers 2 --seq-length {sum(SIZES)} --micro-batch-size 1 --global-batch-size 1"
    )
    packed, alone = with_trainer(
        losses_packed_and_alone, f"{flags} --reset-attention-mask --init-method-std 0.1"
    )[0]
    errors = [((packed[1][name] - exact).norm() / exact.norm()).item() for name, exact in alone[1].items()]
    print(f"losses {(packed[0] / alone[0] - 1).abs().max():.1e}, gradients {max(errors):.1e}")
    torch.testing.assert_close(packed[0], alone[0], rtol=1e-5, atol=0)
    assert max(errors) < 1e-5


@pytest.mark.parametrize(
    ("name", "format"),
    [
        pytest.param(*case, marks=() if case in (("deepseek", "torch"), ("qwen3.5", "torch_dist")) else SLOW)
        for case in itertools.product(MODELS, ("torch_dist", "torch"))
    ],
)
def test_a_run_is_reshaped_and_back_and_resumes_exactly(tmp_path, name, format):
    flags = f"{MODELS[name]} {O3} {PP2} --train-iters 4 --hidden-dropout 0.1 --fp8-recipe delayed"
    whole = train(flags, 2, family_of(name))
    train(f"{flags} --exit-interval 2 --save {tmp_path}/run --ckpt-format {format}", 2, family_of(name))
    tp = 1 if (name, format) == ("gpt-oss", "torch") else 2  # those files would cut experts that have biases
    other = reshape(tmp_path / "run", tmp_path / "other", tp=tp, flags=f"--ckpt-format {format}")
    back = reshape(other, tmp_path / "back", pp=2)
    assert_same_bits(tensors_in(back), tensors_in(tmp_path / "run"))
    resumed = train(f"{flags} --load {back}", 2, family_of(name))
    assert resumed.losses == whole.losses[2:]


@SLOW
@pytest.mark.parametrize("model", [f"{QWEN3_5} {MTP}", MODELS["tied-mtp"]])
@pytest.mark.parametrize("sharding", [FULLY_SHARDED, OVERLAP])
def test_the_last_stages_embedding_stays_the_firsts_when_both_are_sharded(model, sharding):
    exact = train(f"{model} --train-iters 4")
    found = train(f"{model} --train-iters 4 {PP2} {sharding}", 4)
    for column in ("lm_loss", "mtp_loss", "grad_norm"):
        assert found.column(column) == pytest.approx(exact.column(column), rel=1e-4)
