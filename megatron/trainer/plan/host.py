"""An estimate of the time that a rank's host takes to queue a step's work for its GPU."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from megatron.trainer.model.parameters import Role
from megatron.trainer.plan import muon
from megatron.trainer.plan.stages import LayerRun, Stage

# An estimate of what the driver takes for a kernel, a GEMM or a transfer. A simulated GPU charges nothing.
LAUNCH_MICROSECONDS = 5
# How many times as long a real host took: a virtual machine's Xeon with an H100, in steps that waited for it.
# For dense models and experts, in BF16 and in FP8, it was from 1.9 to 2.5.
REAL_SLOWDOWN = 2.2


class Cost(NamedTuple):
    microseconds: float  # on a simulated GPU, scaled to the reference host of benchmarks/yardstick.py
    launches: float


# A layer's costs add up, and are for its forward and backward pass. This command prints the table:
#     scripts/simulate_gpu.sh --no-values python -m benchmarks.host_costs
COSTS = {
    "layer": Cost(863, 35.7),
    "FP8 GEMMs": Cost(16, 6.6),
    "unfused": Cost(779, 15.7),
    "dropout": Cost(140, 5.7),
    "rotary positions": Cost(0, 0.6),
    "packed attention": Cost(80, 2.7),
    "recomputation": Cost(184, 0.0),
    "MLP tile": Cost(618, 23.2),
    "TP": Cost(1070, 28.7),
    "TP's sums in FP8": Cost(176, 6.9),
    "CP": Cost(1110, 28.7),
    "experts": Cost(1951, 123.4),
    "EP": Cost(903, 10.2),
    "replayed layer": Cost(18, 2.2),
    "chunk": Cost(430, 9.6),
    "pipeline's messages": Cost(107, 0.0),
    "embedding": Cost(171, 14.3),
    "head": Cost(581, 27.8),
    "loss tile": Cost(411, 13.0),
    "scattered gradient": Cost(147, 4.1),
    "gathered weight": Cost(244, 4.0),
    "adapter's matrix": Cost(118, 6.4),
    "step": Cost(1219, 18.5),
    "parameter": Cost(2, 0.3),
    "weight's casts": Cost(82, 8.0),
    "bucket": Cost(276, 8.2),
    "piece of a bucket": Cost(3, 0.1),
    "Muon's matrix": Cost(52, 3.4),
    "Muon's round": Cost(330, 117.8),
}


def step_seconds(stage: Stage, micro_batches: int) -> float:
    microseconds = sum(
        count * (COSTS[name].microseconds + LAUNCH_MICROSECONDS * COSTS[name].launches)
        for name, count in step_work(stage, micro_batches).items()
    )
    return REAL_SLOWDOWN * microseconds / 1e6


def step_work(stage: Stage, micro_batches: int) -> dict[str, float]:
    """How often a step pays each of the `COSTS`."""
    has_graphs = stage.config.training.cuda_graph_impl != "none"
    replayed = max(micro_batches - 2, 0) if has_graphs else 0  # all but the first and the last
    totals = dict.fromkeys(COSTS, 0.0)

    def add(work: Mapping[str, float], times: float) -> None:
        for name, count in work.items():
            totals[name] += count * times

    for run, count in stage.layer_runs.items():
        layers = count * (micro_batches - replayed)
        # A forward pass is about half of a layer's work for the host.
        add(_layer(run, stage), 1.5 * layers if run.is_recomputed else layers)
        if run.is_recomputed or run.work.recomputes_mixing:
            totals["recomputation"] += layers
    totals["replayed layer"] = len(stage.layers) * replayed
    add(_around_layers(stage), micro_batches)
    add(_update(stage), 1)
    return totals


def _layer(run: LayerRun, stage: Stage) -> dict[str, float]:
    stated = [block.host_work(run.work) for block in run.layer.blocks]
    has_tp = stage.tp > 1
    return {
        "layer": 1,
        "FP8 GEMMs": run.work.in_fp8,
        "unfused": not run.work.is_fused,
        "dropout": run.layer.has_dropout,
        "TP": has_tp,
        "TP's sums in FP8": has_tp and stage.sends_fp8("tp_reduce"),
        "rotary positions": sum(work.rotations for work in stated),
        "packed attention": sum(work.packed_attentions for work in stated),
        "CP": sum(work.context_exchanges for work in stated),
        "MLP tile": sum(work.mlp_tiles for work in stated),
        "experts": sum(work.routings for work in stated),
        "EP": sum(work.expert_exchanges for work in stated),
    }


def _around_layers(stage: Stage) -> dict[str, float]:
    tiles = stage.plain_work.loss_tiles
    neighbours = sum(not is_end for is_end in (stage.is_first, stage.is_last))
    return {
        "chunk": len(stage.chunks),
        "pipeline's messages": len(stage.chunks) * neighbours,
        "embedding": stage.is_first,
        "head": stage.is_last,
        "loss tile": tiles if stage.is_last and tiles > 1 else 0,
        "scattered gradient": sum(not p.dtypes.whole_grad for p in stage.matrices),
        "gathered weight": sum(not p.dtypes.whole_weight for p in stage.all_matrices),
        "adapter's matrix": sum(p.entry.role == Role.ADAPTER for p in stage.matrices),
    }


def _update(stage: Stage) -> dict[str, float]:
    values: Counter[int] = Counter()  # in buckets, by the size of their shard group
    pieces = 0
    for p in stage.matrices:
        ranks = stage.shard_group_size(p)
        if ranks > 1 and p.dtypes.whole_weight:
            values[ranks] += p.size
            pieces += ranks
    buckets = {ranks: math.ceil(count / stage.config.bucket_size) for ranks, count in values.items()}
    pieces += sum(ranks * count for ranks, count in buckets.items())
    return {
        "step": 1,
        "parameter": len(stage.parameters),
        "weight's casts": sum(not p.entry.is_frozen for p in stage.fp8_linears),
        "bucket": sum(buckets.values()),
        "piece of a bucket": pieces,
        "Muon's matrix": len(stage.whole_matrices),
        "Muon's round": muon.rounds(stage),
    }
