"""What the optimizer holds at each level, and that the ranks' copies of it never part."""

import functools
from collections import defaultdict

import pytest
import torch

from fp8 import ScaledTensor
from megatron.trainer.support.errors import UserError
from tests.support.numerics import assert_same_direction, same_bits, snr_db
from tests.support.training import (
    PP2,
    SP,
    TP2,
    cached_train,
    first_batches,
    gradients,
    train,
    whole_tensors,
    with_trainer,
)

OVERLAPPED = f"{SP} --fp8-opt-level O3 --overlap-grad-reduce --overlap-param-gather"
SHORT = "--num-layers 2 --train-iters 3 --ddp-bucket-size 6000"
# The embeddings are 0.7% of it.
WIDE = (
    "--hidden-size 256 --num-layers 6 --vocab-size 127 --position-embedding-type rope --seq-length 8 "
    "--global-batch-size 4 --train-iters 1"
)


@pytest.mark.parametrize(
    ("flags", "world", "least", "most"),
    [
        ("--bf16", 1, 18, 18),
        ("--fp8-opt-level O1 --use-distributed-optimizer", 2, 12, 12.1),
        ("--fp8-opt-level O2", 1, 7, 7.3),
        ("--fp8-opt-level O2 --main-grads-dtype fp8", 1, 6, 6.3),
        ("--fp8-opt-level O3", 2, 5.5, 5.8),
        ("--fp8-opt-level O3 --fp8-recipe blockwise --main-grads-dtype fp8", 2, 4.5, 4.8),
    ],
)
def test_state_bytes_per_parameter(flags, world, least, most):
    (held,) = train(f"{WIDE} {flags}", world).column("state_bytes_per_param")
    assert least <= held <= most


def test_the_weight_cache_is_reported_and_changes_no_bit():
    cached, uncached = (
        train(f"--fp8-opt-level O2 --train-iters 3 {x}") for x in ("", "--no-fp8-weight-cache")
    )
    assert cached.losses == uncached.losses
    assert all(1.5 < held <= 2 for held in cached.column("weight_cache_bytes_per_param"))
    assert uncached.column("weight_cache_bytes_per_param") == [0, 0, 0]


def bytes_alive_before_backward(trainer):
    """Of every tensor that Python or autograd holds at the end of the second micro-batch's forward pass."""
    import gc

    storages, totals = {}, []

    def note(tensor):
        if tensor.device.type == "cpu":
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def count(module, inputs, output):
        for tensor in gc.get_objects():
            if type(tensor) in (torch.Tensor, torch.nn.Parameter):
                note(tensor)
        totals.append(sum(storages.values()))
        storages.clear()

    trainer.engine.chunks[0].register_forward_hook(count)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.engine.backward(first_batches(trainer), 0, 0)
    return totals[1]


def test_o2_and_o3_hold_less_than_bf16_with_caches_and_activations_counted():
    flags = f"{WIDE} --seq-length 128 --num-layers 2"
    bf16, o2, o3 = (
        with_trainer(bytes_alive_before_backward, f"{flags} {level}")[0]
        for level in ("--bf16", "--fp8-opt-level O2", "--fp8-opt-level O3")
    )
    assert o2 < 0.65 * bf16 and o3 < 0.65 * bf16


def held_tensors(trainer):
    """Copies of all training state, keyed so that tensors which ought to be equal share a key."""
    optimizer, held = trainer.engine.optimizer, []
    trainer.engine.gather.finish()
    held += [((block.name, block.offset, "master"), block.master) for block in trainer.engine.state.blocks()]
    for block in trainer.engine.state.moment_blocks():
        held += [
            ((block.name, block.offset, k.name), x) for k, x in zip(block.form, block.moments, strict=True)
        ]
    for state in optimizer.states:
        parts = (
            [state.weight.data, state.weight.scale]
            if isinstance(state.weight, ScaledTensor)
            else [state.weight]
        )
        held += [
            ((state.placement.name, state.placement.part, index), part) for index, part in enumerate(parts)
        ]
    for name, amax in trainer.engine.state.histories.items():
        held += [((name, "history"), amax.history), ((name, "scale"), amax.scale)]
    return [(key, tensor.clone()) for key, tensor in held]


def train_and_copy_state(trainer):
    trainer.run()
    return held_tensors(trainer)


@pytest.mark.parametrize(
    ("steps", "flags"),
    [
        (10, OVERLAPPED),
        pytest.param(50, OVERLAPPED, marks=pytest.mark.slow),
        pytest.param(
            3, "--fp8-opt-level O3 --fp8-recipe blockwise --hidden-size 192", marks=pytest.mark.slow
        ),
        (3, "--fp8-opt-level O3 --fp8-recipe mxfp8 --hidden-size 192"),
        (3, "--fp8-opt-level O2 --fp8-recipe delayed --main-grads-dtype fp8"),
        (3, "--fp8-opt-level O3 --optimizer muon --num-distributed-optimizer-instances 2"),
    ],
)
def test_replicas_stay_identical_on_eight_ranks(steps, flags):
    flags += f" {TP2} {PP2} --num-layers 2 --global-batch-size 4 --hidden-dropout 0.1 --train-iters {steps}"
    copies = defaultdict(list)
    for held in with_trainer(train_and_copy_state, flags, 8):
        for key, tensor in held:
            copies[key].append(tensor)
    assert len(copies["embedding.word_embeddings.weight", 0, 0]) == 4
    assert len(copies["decoder.final_layernorm.weight", (0,), "exp_avg"]) == 4
    for key, (first, *others) in copies.items():
        assert all(same_bits(first, other) for other in others), key


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise", "mxfp8"])
def test_overlap_changes_no_bit(recipe):
    flags = f"{SHORT} --fp8-recipe {recipe} --fp8-opt-level O3"
    overlapped = train(f"{flags} --overlap-grad-reduce --overlap-param-gather", 2)
    assert overlapped.losses == cached_train(flags, 2).losses


def test_o3_is_o2_with_the_cast_made_earlier():
    flags = f"{SHORT} --fp8-recipe tensorwise --fp8-opt-level"
    assert train(f"{flags} O2 --use-distributed-optimizer", 2).losses == cached_train(f"{flags} O3", 2).losses


def test_eighty_micro_batches_accumulate_in_bf16_to_35_db():
    flags = "--bf16 --num-layers 1 --micro-batch-size 1 --global-batch-size 80 --main-grads-dtype"
    narrow, wide = gradients(f"{flags} bf16"), gradients(f"{flags} fp32")
    ratios = [snr_db(narrow[name], grad) for name, grad in wide.items() if grad.dim() == 2]
    assert min(ratios) >= 35 and max(ratios) < 60


def poison_a_gradient(trainer, rank):
    if trainer.rank.links.world.rank == rank:
        norm = trainer.engine.chunks[0].decoder.layers[0].input_layernorm
        return norm.weight.register_hook(lambda grad: grad * torch.nan)
    return None


def step_with_a_nan_between_two_good_ones(trainer):
    def step():
        norm = trainer.engine.train_step(first_batches(trainer), trainer.progress, 1e-3)["grad_norm"]
        return norm, held_tensors(trainer)

    before, hook = step(), poison_a_gradient(trainer, 3)
    during = step()
    if hook is not None:
        hook.remove()
    return before, during, step()


@pytest.mark.parametrize("layout", ["", f"{TP2} {PP2}"])
def test_a_nan_on_one_rank_makes_all_skip_the_step(layout):
    flags = f"{layout} --fp8-opt-level O3 --fp8-recipe delayed"
    for (_, before), (norm, during), (later, after) in with_trainer(
        step_with_a_nan_between_two_good_ones, flags, 4
    ):
        assert norm != norm and 0 < later < 10
        assert all(same_bits(a, b) for (_, a), (_, b) in zip(before, during, strict=True))
        assert not all(same_bits(a, b) for (_, a), (_, b) in zip(before, after, strict=True))


def run_with_fault(fault, trainer):
    if fault == "gradient":
        poison_a_gradient(trainer, 1)
    elif trainer.rank.links.pp.rank == 0:
        trainer.engine.chunks[0].decoder.layers[1].mlp.register_forward_pre_hook(lambda _, x: (x[0] / 0,))
    trainer.run()


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("gradient", r"the gradient of decoder\.layers\.2\.input_layernorm\.weight, on rank 1"),
        ("activation", r"the output of decoder\.layers\.1\.mlp, on rank 0"),
    ],
)
def test_a_run_that_keeps_skipping_stops_with_the_first_non_finite_tensor(fault, name):
    with pytest.raises(UserError, match=f"3 steps in a row.*in step 3 .* is {name}"):
        with_trainer(
            functools.partial(run_with_fault, fault), f"{PP2} --fp8-opt-level O2 --max-skipped-steps 3", 2
        )


def jump_in_the_second_step(trainer):
    layer = trainer.engine.chunks[0].decoder.layers[2].self_attention.linear_proj
    layer.register_forward_pre_hook(
        lambda _, inputs: (inputs[0] * (1000 if trainer.progress.iteration else 1),)
    )
    trainer.run()
    return trainer.console.last_row


def test_the_statistics_single_out_the_tensor_in_trouble():
    flags = f"{TP2} --fp8-opt-level O3 --fp8-recipe delayed --train-iters 2 --fp8-stats-interval 2"
    row = with_trainer(jump_in_the_second_step, flags, 4)[0]
    stats = row["fp8_stats"]
    assert stats["decoder.layers.2.self_attention.linear_proj.input"]["saturated"] > 0.9
    assert row["fp8_saturated"] > 0.9 * 8 * 32 * 64
    for healthy in (
        "decoder.layers.0.mlp.linear_fc1.input",
        "decoder.layers.2.mlp.linear_fc2.weight",
        "link.dp",
    ):
        assert 28 < stats[healthy]["snr_db"] < 36 and stats[healthy]["saturated"] < 1e-3


def test_watching_the_statistics_changes_no_bit():
    flags = "--fp8-opt-level O2 --fp8-recipe delayed --train-iters 3"
    assert train(f"{flags} --fp8-stats-interval 1").losses == train(flags).losses


def update_after_a_longer_step(trainer):
    """The first step makes whatever views are kept. The second has too many micro-batches for BF16 gradients."""
    engine, size = trainer.engine, trainer.config.training.global_batch_size
    with trainer.batches(trainer.datasets.train) as batches:
        engine.train_step(batches.take(0, size), trainer.progress, lr=0.0)
        before = whole_tensors(engine, lambda state: state.master)
        engine.train_step(batches.take(size, 33 * size), trainer.progress, lr=1e-2)
    assert all(state.grad.dtype == torch.float32 for state in engine.state.states)
    after = whole_tensors(engine, lambda state: state.master)
    return {name: after[name] - before[name] for name in after if after[name].dim() == 2}


def test_gradients_that_widen_during_a_run_are_the_ones_reduced_and_applied():
    flags = (
        "--num-layers 1 --seq-length 16 --micro-batch-size 1 --global-batch-size 2 --adam-beta1 0 "
        "--fp8-opt-level O2 --fp8-format none --use-distributed-optimizer"
    )
    widened = with_trainer(update_after_a_longer_step, flags, 2)[0]
    wide = with_trainer(update_after_a_longer_step, f"{flags} --main-grads-dtype fp32", 2)[0]
    assert_same_direction(widened, wide)
