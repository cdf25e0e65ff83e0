"""What a step costs, in things that can be counted: bytes kept, kernels launched, and waits for the device."""

import functools
import sys
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.trainer.arguments.parsing import parse_run
from megatron.trainer.model.costs import choose_gemms
from tests.support.numerics import assert_same_direction, same_bits
from tests.support.training import PP2, SP, TINY, TP2, first_batches, gradients, whole_tensors, with_trainer

RECIPES = ["tensorwise", "delayed", "rowwise", "blockwise", "mxfp8"]


def bytes_saved_by_a_layer(trainer):
    engine, storages = trainer.engine, {}
    layer = engine.chunks[0].decoder.layers[0]
    weights = {param.untyped_storage().data_ptr() for param in layer.parameters()}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        kept = layer(torch.randn(256, 2, 256, dtype=torch.bfloat16, requires_grad=True), attention_mask=None)
    assert kept[0].requires_grad
    return sum(size for pointer, size in storages.items() if pointer not in weights) / (256 * 2 * 256)


@functools.cache
def saved_bytes(flags):
    return with_trainer(bytes_saved_by_a_layer, f"--bf16 --hidden-size 256 --num-layers 1 {flags}")[0]


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise", "mxfp8"])
def test_activations_kept_for_backward(recipe):
    fp8 = f"--fp8-format hybrid --fp8-recipe {recipe}"
    bf16, kept, rebuilt = map(saved_bytes, ("", fp8, f"{fp8} --recompute-linear-inputs"))
    # In bytes per value of the residual stream: the inputs of two norms (2 + 2), of two linears (2 + 2), of
    # attention (6), of the projection (2), of GELU (8) and of the last linear (8).
    assert bf16 == pytest.approx(32, rel=0.01)
    assert kept / bf16 <= 0.85
    assert rebuilt / bf16 <= 0.7


@pytest.mark.parametrize("recipe", RECIPES)
def test_rebuilding_inputs_changes_no_bit(recipe):
    flags = f"{TP2} {SP} --fp8-opt-level O1 --fp8-recipe {recipe} --num-layers 1 --global-batch-size 4"
    kept, rebuilt = gradients(flags, 2), gradients(f"{flags} --recompute-linear-inputs", 2)
    assert all(same_bits(kept[name], rebuilt[name]) for name in kept)


@pytest.mark.parametrize(
    "model", ["", "--openai-gelu", "--swiglu --normalization RMSNorm", "--disable-bias-linear"]
)
def test_fused_casts_give_the_gradients_of_separate_ones(model):
    flags = f"{model} --fp8-format e4m3 --init-method-std 0.1 --num-layers 1"
    assert_same_direction(gradients(flags), gradients(f"{flags} --no-fused-casts"), cosine=0.9999, norm=1e-3)


@pytest.mark.parametrize(
    ("family", "world", "model"),
    [
        ("gpt", 1, "--openai-gelu --hidden-dropout 0.3"),
        ("gpt", 2, f"{TP2} {SP} --swiglu --normalization RMSNorm --position-embedding-type rope"),
        ("bert", 2, TP2),
    ],
)
def test_a_fused_bf16_layer_is_as_near_to_fp32_as_an_unfused_one(family, world, model):
    flags = f"{model} --init-method-std 0.1 --num-layers 1"
    exact, fused, unfused = (
        gradients(f"{flags} {precision}", world, family)
        for precision in ("", "--bf16", "--bf16 --no-fused-casts")
    )
    for name, gradient in exact.items():
        ours, theirs = ((found[name] - gradient).norm() / gradient.norm() for found in (fused, unfused))
        assert 0 < ours <= 1.5 * theirs, name  # the errors of short vectors scatter by 30% either way


def gradients_with_a_hook(trainer):
    outputs = []
    fc1 = trainer.engine.chunks[0].decoder.layers[0].mlp.linear_fc1
    fc1.register_forward_hook(lambda module, inputs, output: outputs.append(output[0].shape))
    trainer.engine.backward(first_batches(trainer), seed=0, iteration=0)
    return whole_tensors(trainer.engine, lambda state: state.read_grad(state.owns)), outputs


@pytest.mark.parametrize(
    "model", ["--hidden-dropout 0.3", "--position-embedding-type rope --rotary-percent 0.5"]
)
def test_a_hook_on_a_part_is_called_and_the_unfused_layer_gives_the_same_gradients(model):
    flags = f"{model} --fp8-format e4m3 --init-method-std 0.1 --num-layers 1"
    ((unfused, outputs),) = with_trainer(gradients_with_a_hook, flags)
    assert outputs == [(32, 2, 256)] * 4
    assert_same_direction(gradients(flags), unfused, cosine=0.999, norm=2e-3)


def python_calls_of_a_step(trainer):
    batches, calls = first_batches(trainer), []
    trainer.engine.train_step(batches, trainer.progress, 1e-3)
    sys.setprofile(lambda frame, event, argument: calls.append(event == "call"))
    trainer.engine.backward(batches, 0, 1)
    sys.setprofile(None)
    return sum(calls) / len(batches)


@pytest.mark.parametrize("layout", [TP2, f"{TP2} {SP}"])
def test_python_calls_of_a_layer_on_real_ranks(layout):
    flags = f"{layout} --fp8-opt-level O3"
    one, three = (with_trainer(python_calls_of_a_step, f"{flags} --num-layers {n}", 2)[0] for n in (1, 3))
    print((three - one) / 2)
    assert 500 <= (three - one) / 2 <= 1500


def test_16_bit_attention_with_groups_and_a_window():
    model = (
        "--group-query-attention --num-query-groups 2 --window-size 5,0 --init-method-std 0.1 --num-layers 1"
    )
    assert_same_direction(gradients(f"{model} --bf16"), gradients(model), cosine=0.999, norm=0.01)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.name()] += 1
        return operator(*args, **(kwargs or {}))


def operators_of_a_later_step(trainer):
    batches = first_batches(trainer)
    trainer.engine.train_step(batches, trainer.progress, 1e-3)
    with Operators() as seen:
        trainer.engine.backward(batches, 0, 1)
    return seen.counts


@pytest.mark.parametrize(
    ("family", "world", "flags"),
    [
        ("gpt", 8, "--fp8-recipe delayed --main-grads-dtype fp8"),
        ("bert", 4, "--fp8-recipe blockwise --swiglu"),
    ],
)
def test_forward_and_backward_never_wait_for_the_device(family, world, flags):
    flags += f" {TP2} {SP} {PP2} --fp8-opt-level O3 --num-layers 2 --global-batch-size {world} --overlap-grad-reduce"
    for counts in with_trainer(operators_of_a_later_step, flags, world, family):
        assert counts["megatron_fp8::cast_produced"]
        # Megatron's RNG tracker compares two CPU tensors each time that it forks.
        assert counts["aten::_local_scalar_dense"] == counts["aten::all"]
        waiting = (
            "nonzero",
            "masked_select",
            "equal",
            "unique",
            "is_nonzero",
            "index_put",
            "repeat_interleave.Tensor",
        )
        assert not [name for name in counts if name.removeprefix("aten::").startswith(waiting)]


@functools.cache
def operators(flags):
    return with_trainer(operators_of_a_later_step, f"--fp8-opt-level O2 --num-layers 1 {flags}")[0]


@pytest.mark.parametrize(
    ("flag", "runs_again"),
    [("--recompute-activations", ["attention"]), ("--recompute-granularity full", ["attention", "product"])],
)
def test_recomputation_runs_again_what_it_says(flag, runs_again):
    added = operators(flag) - operators("")
    assert [name for name in ("attention", "product") if added[f"megatron_fp8::{name}"]] == runs_again


def test_without_fused_casts_torch_computes_the_activation():
    assert operators("--no-fused-casts")["aten::gelu"] > operators("")["aten::gelu"]


def test_a_layer_makes_nine_casts_a_micro_batch_and_eight_more_a_step():
    layer = operators("--num-layers 2") - operators("")
    micro_batches = 4
    # Computed inside their casts: two norms, GELU, GELU again and its gradient, and two biases' gradients.
    assert layer["megatron_fp8::cast_produced"] == 7 * micro_batches
    assert layer["megatron_fp8::cast_heads"] == micro_batches
    assert layer["megatron_fp8::cast"] == micro_batches + 8
    # The other norm's come with the residual sum.
    assert layer["megatron_fp8::row_statistics"] == micro_batches
    assert layer["megatron_fp8::product"] == 12 * micro_batches
    assert not any(layer[f"aten::{name}"] for name in ("gelu", "gelu_backward", "native_layer_norm"))


@pytest.mark.parametrize(
    ("flags", "tensor_cores", "format"),
    [
        ("--hidden-size 1024 --seq-length 1024 --micro-batch-size 8", True, "none"),
        ("--hidden-size 1024 --seq-length 1024 --micro-batch-size 8", False, "hybrid"),
        ("--hidden-size 1024 --seq-length 1024 --micro-batch-size 8 --fp8-format hybrid", True, "hybrid"),
        (f"--hidden-size 5120 --seq-length 2048 --micro-batch-size 1 {TP2}", True, "hybrid"),
    ],
)
def test_small_layers_stay_out_of_fp8_on_tensor_cores(flags, tensor_cores, format):
    config = parse_run(
        f"{TINY} --fp8-opt-level O2 --fp8-format auto --global-batch-size 16 {flags}".split(), "gpt", 2
    )
    config = choose_gemms(config, tensor_cores)
    assert config.precision.fp8_format == format
    assert any("--fp8-format hybrid overrides" in notice for notice in config.notices) == (format == "none")
