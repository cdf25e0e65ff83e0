"""An estimate of a step's time: operations and bytes over a share of their nominal rates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from megatron.trainer.model.costs import attention_flops, linears_seconds
from megatron.trainer.model.parameters import linear_shapes
from megatron.trainer.plan import host
from megatron.trainer.plan.activations import layer_bytes
from megatron.trainer.plan.cluster import Cluster
from megatron.trainer.plan.groups import Sent
from megatron.trainer.plan.stages import Stage
from megatron.trainer.plan.traffic import StageTraffic

_PASSES_OVER_ACTIVATIONS = 3  # by the norms, activations and residuals: read, written, and read in backward
_CODEC_BYTES = 6  # moved in memory to encode and to decode one byte of an FP8 message
_FP32_SLOWDOWN = 16  # without tensor cores


class StepTime(NamedTuple):
    parts: dict[str, float]  # which add up. A link's part, and the host's, is what no overlap hides
    host_seconds: float  # that the busiest rank's host works
    host_load: float  # that over the time which its GPU would be busy. Above 1, the host sets the pace


def bubble_fraction(stages: Sequence[Stage], micro_batches: int) -> float:
    """The share of the schedule in which a stage waits for the pipeline to fill or drain, if all are as fast."""
    idle = (len(stages) - 1) / len(stages[0].chunks)
    return idle / (micro_batches + idle)


def step_time(
    stages: Sequence[Stage], traffic: Sequence[StageTraffic], cluster: Cluster, micro_batches: int
) -> StepTime:
    """The host queues work ahead of the GPU, so a step takes as long as the slower of the two."""
    parts = _gpu_seconds(stages, traffic, cluster, micro_batches)
    gpu_seconds = sum(parts.values())
    host_seconds = max(host.step_seconds(stage, micro_batches) for stage in stages)
    load = host_seconds / (gpu_seconds - parts["bubble"])
    return StepTime(parts | {"host": max(load - 1, 0) * gpu_seconds}, host_seconds, load)


def _gpu_seconds(
    stages: Sequence[Stage], traffic: Sequence[StageTraffic], cluster: Cluster, micro_batches: int
) -> dict[str, float]:
    parts = [_micro_batch(stage, sent, cluster) for stage, sent in zip(stages, traffic, strict=True)]
    slowest = max(parts, key=lambda part: sum(part.values()))
    seconds = {name: micro_batches * value for name, value in slowest.items()}
    bubble = bubble_fraction(stages, micro_batches)
    seconds["bubble"] = sum(seconds.values()) * bubble / (1 - bubble)
    seconds["dp"] = max(
        _data_parallel(stage, sent, cluster, part["compute"], micro_batches)
        for stage, sent, part in zip(stages, traffic, parts, strict=True)
    )
    seconds["optimizer"] = max(_memory(2 * stage.even_state_bytes(), cluster) for stage in stages)
    return seconds


def _micro_batch(stage: Stage, sent: StageTraffic, cluster: Cluster) -> dict[str, float]:
    compute, parallel = _compute(stage, cluster), stage.config.parallel
    pipeline = _link(sent.pipeline, stage, cluster, "pp")
    if len(stage.chunks) > 1 and parallel.overlap_p2p_comm:
        pipeline = max(0, pipeline - compute)
    tensor = _link(sent.layers, stage, cluster, "tp") + _link(sent.ends, stage, cluster)
    context = {"cp": _link(sent.context, stage, cluster, "cp")} if stage.cp > 1 else {}
    experts = {"ep": _link(sent.experts, stage, cluster, "ep")} if stage.config.model.num_experts else {}
    return {"compute": compute, "tp": tensor, "pp": pipeline, **context, **experts}


def _compute(stage: Stage, cluster: Cluster) -> float:
    model, gpu = stage.config.model, cluster.kind
    training, sizes = stage.config.training, [*map(math.prod, linear_shapes(model, stage.tp))]
    plain = (
        gpu.bf16_tflops * 1e12 * cluster.efficiency / (1 if stage.config.precision.bf16 else _FP32_SLOWDOWN)
    )
    fp8 = (gpu.fp8_tflops or 0) * 1e12 * cluster.efficiency
    linears = {
        in_fp8: linears_seconds(stage.config, gpu, cluster.efficiency, in_fp8) for in_fp8 in (False, True)
    }
    linears[False] *= 1 if stage.config.precision.bf16 else _FP32_SLOWDOWN
    # In forward passes. Backward computes the scores again, and runs each tile again.
    attention = (3.5 + (training.recompute_granularity == "selective")) / plain
    tiling = 1 + (training.mlp_tiles > 1) * sum(sizes[2:]) / sum(sizes) / 3
    streaming = _memory(_PASSES_OVER_ACTIVATIONS * layer_bytes(stage, False, whole=True), cluster)
    total = sum(
        (
            attention * attention_flops(stage.config, layer)
            + streaming
            + tiling * linears[layer in stage.fp8_layers]
        )
        * (4 / 3 if layer in stage.recomputed else 1)
        for layer in stage.layers
    )
    if stage.is_last:
        products = 3 + ((training.loss_tiles or 1) > 1)
        head = 2 * products * stage.tokens * model.hidden_size * stage.vocab_rows
        total += head / (fp8 if stage.has_fp8_head else plain)
    return total


def _data_parallel(
    stage: Stage, sent: StageTraffic, cluster: Cluster, compute: float, micro_batches: int
) -> float:
    """Gradients hide behind the last backward pass, weights behind the first forward pass, shards behind all."""
    parallel, data = stage.config.parallel, sent.data
    casts = _CODEC_BYTES * data.streamed.bytes / (stage.tp * stage.dp)  # which nothing hides
    exposed = (
        _link(data.gradients, stage, cluster, "dp") - parallel.overlap_grad_reduce * compute * 2 / 3,
        _link(data.weights, stage, cluster) - parallel.overlap_param_gather * compute / 3,
        _link(data.streamed, stage, cluster) - compute * micro_batches,
        _link(data.copies, stage, cluster, "dp"),
        _link(sent.replicas, stage, cluster),
        _memory(casts, cluster),
    )
    return sum(max(0, seconds) for seconds in exposed)


def _link(sent: Sent, stage: Stage, cluster: Cluster, name: str = "") -> float:
    """All of a stage's ranks send at once, and a host's ranks share its network."""
    ranks = stage.tp * stage.dp
    within = (sent.bytes - sent.between_hosts) / ranks / cluster.intra_node_bandwidth
    between = sent.between_hosts / ranks * min(ranks, cluster.gpus_per_node) / cluster.inter_node_bandwidth
    codec = _CODEC_BYTES * sent.bytes / ranks if name in stage.config.precision.fp8_links else 0
    return (within + between) / 1e9 / cluster.efficiency + _memory(codec, cluster)


def _memory(nbytes: float, cluster: Cluster) -> float:
    return nbytes / (cluster.kind.memory_gb_per_second * 1e9 * cluster.efficiency)
