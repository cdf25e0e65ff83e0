"""`--cuda-graph-impl local`, on a recorder that does for a CPU what CUDA's does for a GPU."""

import functools

import pytest
import torch

from megatron.trainer.arguments.parsing import parse_run
from megatron.trainer.support.errors import UserError
from tests.support.numerics import same_bits
from tests.support.training import INTERLEAVED, PP2, SP, TINY, TP2, whole_tensors, with_trainer


def train(recorded, trainer):
    from fp8.mcore.graphs import StepGraphs
    from tests.support.replay import ReplayingRecorder

    engine, recorder, rows = trainer.engine, ReplayingRecorder(), []
    if recorded:
        engine.graphs = StepGraphs(engine.chunks, engine.rank.links.ledger, recorder)
    trainer.console.step = lambda row, *rest, **options: rows.append(
        (row["lm_loss"], row["grad_norm"], row["wire_bytes"])
    )
    trainer.run()
    slots = recorder.closed / (2 * len(engine.graphs.layers)) if recorded else 0
    return rows, whole_tensors(engine, lambda state: state.master), recorder.replays, slots


@pytest.mark.parametrize(
    ("world", "flags", "slots"),
    [
        pytest.param(
            4,
            f"{TP2} {SP} {PP2} --fp8-opt-level O3 --position-embedding-type rope --swiglu",
            2,
            marks=pytest.mark.slow,
        ),
        (
            2,
            "--fp8-opt-level O2 --fp8-recipe delayed --overlap-grad-reduce --fp8-stats-interval 3 --num-layers 2",
            1,
        ),
        (
            2,
            f"{INTERLEAVED} --fp8-opt-level O1 --fp8-recipe blockwise --first-last-layers-bf16 --train-iters 3",
            3,
        ),
        pytest.param(1, "--fp8-opt-level O2 --fp8-format none --num-layers 2", 1, marks=pytest.mark.slow),
    ],
)
def test_graphs_change_no_bit_and_no_count_of_bytes(world, flags, slots):
    flags = f"--global-batch-size 16 --train-iters 4 --eval-interval 2 --eval-iters 1 {flags}"
    # A CPU gets no graphs from this flag, but it rules out deferred weight gradients.
    flags += " --cuda-graph-impl local"
    (rows, weights, _, _), *_ = with_trainer(functools.partial(train, False), flags, world)
    replayed = with_trainer(functools.partial(train, True), flags, world)
    assert replayed[0][0] == rows
    assert all(same_bits(replayed[0][1][name], weight) for name, weight in weights.items())
    assert all(replays >= 12 for _, _, replays, _ in replayed)
    assert replayed[0][3] == slots


def train_with_changing_parts(recorded, trainer):
    """Returns the losses and gradients' norms, and how many graphs each step replayed."""
    from fp8.mcore.blocks.activation import tanh_gelu
    from fp8.mcore.graphs import StepGraphs
    from tests.support.replay import ReplayingRecorder

    engine, recorder, rows, replays, hooks = trainer.engine, ReplayingRecorder(), [], [], []
    if recorded:
        engine.graphs = StepGraphs(engine.chunks, engine.rank.links.ledger, recorder)
    layer = engine.chunks[0].decoder.layers[0]
    core, fc2 = layer.self_attention.core_attention, layer.mlp.linear_fc2
    changes = [
        lambda: hooks.append(core.register_forward_hook(lambda part, inputs, output: 2 * output)),
        lambda: hooks.pop().remove(),
        lambda: setattr(layer.mlp, "activation_func", tanh_gelu),  # which the kernels know too
        lambda: setattr(layer.mlp, "linear_fc2", torch.nn.Sequential(fc2)),
        lambda: None,
    ]

    def after_a_step(row, *rest, **options):
        rows.append((row["lm_loss"], row["grad_norm"]))
        replays.append(recorder.replays - sum(replays))
        changes.pop(0)()

    trainer.console.step = after_a_step
    trainer.run()
    return rows, replays


def test_graphs_step_aside_for_an_unknown_part_and_are_recorded_again_for_a_known_one():
    """Without FP8 GEMMs at O2, the graphs also read FP16 weights that are converted once a step."""
    flags = (
        "--fp8-opt-level O2 --fp8-format none --num-layers 1 --train-iters 5 --log-interval 1 --eval-iters 0"
    )
    ((rows, _),) = with_trainer(functools.partial(train_with_changing_parts, False), flags)
    ((replayed_rows, replays),) = with_trainer(functools.partial(train_with_changing_parts, True), flags)
    assert replayed_rows == rows
    assert replays == [2, 0, 4, 2, 0]  # of two micro-batches each way, unless the first is recorded


@pytest.mark.parametrize(
    ("flags", "need"),
    [
        ("--hidden-dropout 0.1", "--hidden-dropout 0"),
        ("--no-fused-casts", "our own FP8 or BF16 layers, fused"),
        ("--main-grads-dtype fp8 --recompute-activations", "other than fp8; no recomputation"),
    ],
)
def test_what_a_graph_cannot_replay_is_refused(flags, need):
    with pytest.raises(UserError, match=f"--cuda-graph-impl local needs .*{need}"):
        parse_run(f"{TINY} --fp8-opt-level O2 --enable-cuda-graph {flags}".split(), "gpt", 1)
