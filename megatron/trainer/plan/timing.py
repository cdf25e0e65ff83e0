"""An estimate of a step's time: operations and bytes over a share of their nominal rates."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from megatron.trainer.model.costs import linears_seconds
from megatron.trainer.plan import host, muon
from megatron.trainer.plan.cluster import Cluster
from megatron.trainer.plan.data_traffic import drain_count
from megatron.trainer.plan.groups import Sent
from megatron.trainer.plan.stages import LayerRun, Stage
from megatron.trainer.plan.traffic import StageTraffic
from megatron.trainer.state.deferral import DeferralRoom

_PASSES_OVER_ACTIVATIONS = 3  # by the norms, activations and residuals: read, written, and read in backward
_CODEC_BYTES = 6  # moved in memory to encode and to decode one byte of an FP8 message
_MIXING_PASSES = 3.5  # forward and backward, in forward passes: backward computes the scores again
_FORWARD_SHARE = 1 / 3  # of a micro-batch's time
_FP32_SLOWDOWN = 16  # without tensor cores
_MUON_SLOWDOWNS = {"medium": 1, "high": 2, "highest": _FP32_SLOWDOWN}


class StepTime(NamedTuple):
    parts: dict[str, float]  # which add up. A link's part, and the host's, is what no overlap hides
    host_seconds: float  # that the busiest rank's host works
    host_load: float  # that over the time which its GPU would be busy. Above 1, the host sets the pace
    # The share of the schedule in which a stage waits for the pipeline to fill or drain.
    bubble_fraction: float


def step_time(
    stages: Sequence[Stage],
    traffic: Sequence[StageTraffic],
    cluster: Cluster,
    *,
    micro_batches: int,
    rooms: Sequence[DeferralRoom | None],
) -> StepTime:
    """The host queues work ahead of the GPU, so a step takes as long as the slower of the two."""
    by_stage = [_micro_batch(stage, sent, cluster) for stage, sent in zip(stages, traffic, strict=True)]
    slowest = max(stages, key=lambda stage: sum(by_stage[stage.index].values()))
    one_pass = sum(by_stage[slowest.index].values())
    idle = idle_passes(rooms, _weight_grad_seconds(slowest, cluster) / one_pass) / len(slowest.chunks)
    parts = {name: micro_batches * value for name, value in by_stage[slowest.index].items()}
    parts["bubble"] = idle * one_pass
    parts["dp"] = max(
        _data_parallel(stage, sent, cluster, compute=part["compute"], micro_batches=micro_batches)
        for stage, sent, part in zip(stages, traffic, by_stage, strict=True)
    )
    parts["optimizer"] = max(
        _update(stage, sent, cluster) for stage, sent in zip(stages, traffic, strict=True)
    )
    gpu_seconds = sum(parts.values())
    host_seconds = max(host.step_seconds(stage, micro_batches) for stage in stages)
    load = host_seconds / (gpu_seconds - parts["bubble"])
    return StepTime(
        parts=parts | {"host": max(load - 1, 0) * gpu_seconds},
        host_seconds=host_seconds,
        host_load=load,
        bubble_fraction=idle / (micro_batches + idle),
    )


def idle_passes(rooms: Sequence[DeferralRoom | None], weight_share: float) -> float:
    """How long a step is beyond its micro-batches, in the time of one, if all stages are as fast.

    `weight_share` of that time goes to the weights' gradients. Each stage sets a bound: the first micro-batch must
    reach it, it must do all its work but what it still holds back, and its last gradient must reach the first stage.
    """
    stages = len(rooms)
    if not any(rooms):
        return stages - 1
    bounds = []
    way_back = 0.0  # through the stages between this one and the first
    for stage, room in enumerate(rooms[1:], 1):
        assert room is not None
        held_at_the_end = min(stage + 1, room.always + room.for_each_freed * (stages - stage))
        first_stage = 1 - _FORWARD_SHARE
        bounds.append(stage * _FORWARD_SHARE - held_at_the_end * weight_share + way_back + first_stage)
        way_back += 1 - _FORWARD_SHARE - weight_share * min(1, room.always + room.for_each_freed)
    return max(*bounds, way_back)  # for which the first stage waits before its first backward pass


def compute_seconds(stage: Stage, cluster: Cluster) -> float:
    """For one micro-batch."""
    total = sum(count * layer_seconds(run, stage, cluster) for run, count in stage.layer_runs.items())
    return total + head_seconds(stage, cluster) if stage.is_last else total


def head_seconds(stage: Stage, cluster: Cluster) -> float:
    work = stage.plain_work
    linears = [linear for block in stage.ends.last_blocks for linear in block.linears(work)]
    flops = sum((4 if linear.is_repeated else 3) * linear.flops(work.tokens) for linear in linears)
    return flops / _flops_per_second(stage, cluster, stage.has_fp8_head)


def _weight_grad_seconds(stage: Stage, cluster: Cluster) -> float:
    return sum(
        count * run.layer.linear_flops(run.work) / _flops_per_second(stage, cluster, run.work.in_fp8)
        for run, count in stage.layer_runs.items()
    )


def _micro_batch(stage: Stage, sent: StageTraffic, cluster: Cluster) -> dict[str, float]:
    parallel = stage.config.parallel
    compute = compute_seconds(stage, cluster)
    pipeline = _link(sent.pipeline, stage, cluster, "pp")
    if len(stage.chunks) > 1 and parallel.overlap_p2p_comm:
        pipeline = max(0, pipeline - compute)
    tensor = _link(sent.layers, stage, cluster, "tp") + _link(sent.ends, stage, cluster)
    seconds = {"compute": compute, "tp": tensor, "pp": pipeline}
    if parallel.context_parallel_size > 1:
        seconds["cp"] = _link(sent.context, stage, cluster, "cp")
    if stage.config.model.num_experts:
        seconds["ep"] = _link(sent.experts, stage, cluster, "ep")
    return seconds


def layer_seconds(run: LayerRun, stage: Stage, cluster: Cluster) -> float:
    layer, work = run.layer, run.work
    linears = linears_seconds(layer, work, cluster.kind, cluster.efficiency)
    if not (work.in_fp8 or stage.config.precision.bf16):
        linears *= _FP32_SLOWDOWN
    repeated_flops = sum(linear.flops(work.tokens) for linear in layer.linears(work) if linear.is_repeated)
    linears *= (2 + stage.trained_share + repeated_flops / layer.linear_flops(work)) / 3

    mixing_passes = _MIXING_PASSES + 1 if work.recomputes_mixing else _MIXING_PASSES
    mixing = mixing_passes * layer.mixer.mixing_flops(work) / _flops_per_second(stage, cluster, in_fp8=False)

    # Tiles keep less, but read and write as much.
    untiled = dataclasses.replace(stage.plain_work, mlp_tiles=1)
    streaming = _memory(_PASSES_OVER_ACTIVATIONS * layer.kept_bytes(untiled), cluster)
    seconds = linears + mixing + streaming
    return seconds * 4 / 3 if run.is_recomputed else seconds


def _update(stage: Stage, sent: StageTraffic, cluster: Cluster) -> float:
    """Muon's products hide its transfers, or the reverse."""
    rate = cluster.kind.bf16_tflops * 1e12 * cluster.efficiency
    rate /= _MUON_SLOWDOWNS[stage.config.optimizer.muon_fp32_matmul_prec]
    of_muon = max(
        muon.busiest_flops(stage) / rate, muon.imbalance(stage) * _link(sent.homes, stage, cluster, "dp")
    )
    return _memory(2 * stage.even_state_bytes, cluster) + of_muon


def _flops_per_second(stage: Stage, cluster: Cluster, in_fp8: bool) -> float:
    gpu = cluster.kind
    if in_fp8 and gpu.fp8_tflops:
        return gpu.fp8_tflops * 1e12 * cluster.efficiency
    rate = gpu.bf16_tflops * 1e12 * cluster.efficiency
    return rate if stage.config.precision.bf16 else rate / _FP32_SLOWDOWN


def _data_parallel(
    stage: Stage, sent: StageTraffic, cluster: Cluster, *, compute: float, micro_batches: int
) -> float:
    """Gradients hide behind the last backward pass, weights behind the first forward pass, shards behind all."""
    parallel = stage.config.parallel
    data = sent.data
    backward_pass = compute * 2 / 3 if parallel.overlap_grad_reduce else 0
    forward_pass = compute / 3 if parallel.overlap_param_gather else 0
    casts = _CODEC_BYTES * data.streamed.bytes / (stage.tp * stage.dp)  # which nothing hides
    exposed = (
        _link(data.gradients, stage, cluster, "dp") - backward_pass,
        _link(data.drains, stage, cluster, "dp") - compute * 2 / 3 * drain_count(stage.config),
        _link(data.weights, stage, cluster) - forward_pass,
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
