"""What the ranks of a stage send in one training step, under the names that the metrics use."""

from collections import defaultdict
from dataclasses import dataclass

from fp8 import mesh
from fp8.kernels.operand import RUN, SEGMENT, block_count, scale_bytes
from fp8.kernels.shards import shard_bytes
from fp8.mcore.layers.router import LOSSES
from fp8.mcore.parallel import dispatcher
from fp8.scaling import Scaling
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.model.blocks.block import Block, Collective, Message
from megatron.trainer.model.blocks.workload import Workload
from megatron.trainer.model.parameters import WORD_EMBEDDINGS
from megatron.trainer.plan import muon
from megatron.trainer.plan.data_traffic import DataTraffic, data_traffic
from megatron.trainer.plan.groups import (
    FP8,
    Grid,
    Groups,
    Sent,
    StageGroups,
    between_stages,
    message_bytes,
    stage_groups,
)
from megatron.trainer.plan.stages import Stage


@dataclass(frozen=True)
class StageTraffic:
    # for each micro-batch
    layers: Sent  # over TP
    ends: Sent  # the embedding, the head and the loss
    pipeline: Sent
    context: Sent
    experts: Sent  # if their load is even
    # for each step
    data: DataTraffic
    homes: Sent  # of Muon's matrices
    replicas: Sent  # what the TP ranks, or the two ends of the pipeline, hold twice

    def by_link(self, micro_batches: int) -> dict[str, Sent]:
        return {
            "tp": self.layers * micro_batches,
            "pp": self.pipeline * micro_batches,
            "dp": self.data.total + self.homes,
            "cp": self.context * micro_batches,
            "ep": self.experts * micro_batches,
            "other": self.ends * micro_batches + self.replicas,
        }


def stage_traffic(stage: Stage, grid: Grid, exact: bool = True) -> StageTraffic:
    """Unless `exact`, shards are taken to be even and unpadded, which is far quicker for many ranks."""
    groups = stage_groups(grid, stage.index)
    dense = data_traffic(stage, groups.data, of_experts=False, exact=exact)
    sparse = data_traffic(stage, groups.expert_data, of_experts=True, exact=exact)
    by_blocks = _blocks(stage, groups)
    return StageTraffic(
        layers=by_blocks["tp"],
        ends=by_blocks[mesh.OTHER],
        pipeline=_pipeline(stage, grid),
        context=by_blocks["cp"],
        experts=by_blocks["ep"],
        data=dense + sparse,
        homes=muon.traffic(stage, grid, exact),
        replicas=_replicas(stage, grid),
    )


def bookkeeping(grid: Grid, model: ModelConfig) -> Sent:
    """FP64 numbers that all ranks add up in each step: the norm, the losses, the experts' load and the metrics."""
    operations = {kind.counted_as: len(kind.operations) for kind in mesh.LINKS.values()}
    axes = (*mesh.axes_in_use(grid.cp, bool(grid.experts)), mesh.OTHER)
    metrics = 5 + 4 * sum(operations[name] for name in axes)
    world = Groups([tuple(host for stage in range(grid.pp) for host in grid.hosts(stage))], grid.nccl)
    load = len(model.routing_layers) * (len(LOSSES) + model.num_experts)
    return sum((world.all_reduce(count, 8) for count in (1, 4, metrics, load)), Sent())


def _blocks(stage: Stage, groups: StageGroups) -> defaultdict[str, Sent]:
    """The messages that the blocks state, for one micro-batch, by the axis that they are counted under."""
    totals: defaultdict[str, Sent] = defaultdict(Sent)

    def add(block: Block, work: Workload, forward_passes: int, backward_passes: int) -> None:
        for message in block.messages(work):
            times = message.forward * forward_passes + message.backward * backward_passes
            totals[mesh.LINKS[message.link].counted_as] += _sent(message, work, stage, groups) * times

    for run, count in stage.layer_runs.items():
        for block in run.layer.blocks:
            add(block, run.work, 2 * count if run.is_recomputed else count, count)
    if stage.is_first:
        add(stage.ends.embedding, stage.plain_work, 1, 1)
    if stage.is_last:
        for block in stage.ends.last_blocks:
            add(block, stage.plain_work, 1, 1)
    return totals


def _sent(message: Message, work: Workload, stage: Stage, groups: StageGroups) -> Sent:
    """For one time that it is sent."""
    group = groups.of_link(message.link)
    if group.size == 1:
        return Sent()
    value_bytes = message.value_bytes or _value_bytes(stage, message.link)
    match message.collective:
        case Collective.ALL_REDUCE:
            return group.all_reduce(message.values, value_bytes)
        case Collective.REDUCE_SCATTER:
            return group.reduce_scatter(message.values, value_bytes)
        case Collective.ALL_TO_ALL:
            return group.all_to_all(message.values, value_bytes)
        case Collective.ROUTED:
            in_fp8 = value_bytes == FP8
            row_bytes = dispatcher.message_bytes(message.width) if in_fp8 else message.width * value_bytes
            return group.to_each(message.rows * row_bytes // group.size)
        case Collective.ALL_GATHER:
            rows = message.rows // group.size
            if work.in_fp8 and value_bytes == FP8:  # it travels as the next GEMM's operand
                return group.gather(_operand_bytes(rows, message.width, stage.config.precision.scaling))
            is_corrected = mesh.LINKS[message.link].corrected
            return group.gather(message_bytes(rows * message.width, value_bytes, is_corrected))


def _operand_bytes(rows: int, cols: int, scaling: Scaling) -> int:
    if scaling.activation_block is None:
        return shard_bytes(rows * cols)
    if scaling.packed and rows % SEGMENT:  # the scales travel without their tiles' padding
        return rows * cols + rows * block_count(cols, RUN)
    return rows * cols + scale_bytes((rows, cols), scaling.activation_block, scaling.packed)


def _value_bytes(stage: Stage, link: str) -> int:
    """Of an activation on that link of the mesh."""
    return FP8 if stage.sends_fp8(link) else stage.dtype.itemsize


def _pipeline(stage: Stage, grid: Grid) -> Sent:
    chunks = len(stage.chunks)
    forward_sends = chunks - 1 if stage.is_last else chunks
    backward_sends = chunks - 1 if stage.is_first else chunks
    forward = between_stages(grid, stage.index, (stage.index + 1) % grid.pp) * forward_sends
    backward = between_stages(grid, stage.index, (stage.index - 1) % grid.pp) * backward_sends
    nbytes = message_bytes(stage.stream_values, _value_bytes(stage, "pp"), mesh.LINKS["pp"].corrected)
    return (forward + backward) * nbytes


def _replicas(stage: Stage, grid: Grid) -> Sent:
    config = stage.config
    groups = stage_groups(grid, stage.index)
    shards = config.owners(of_experts=False) if stage.sharded else 1
    total = groups.whole.all_reduce(stage.delayed_scales, 4)
    vector_values = 0
    for p in stage.parameters:
        if p.entry.is_summed_over_tp(config.parallel.sequence_parallel):
            if p.entry.is_matrix:
                total += groups.tensor.all_reduce(p.size // shards, p.summed_bytes)
            else:
                vector_values += p.size
        elif config.model.last_stage_has_embedding and p.entry.name == WORD_EMBEDDINGS and grid.pp > 1:
            in_fp8 = stage.sends_fp8("tied") and config.precision.fp8_grad_reduce
            other_end = between_stages(grid, stage.index, grid.pp - 1 - stage.index)
            total += other_end * message_bytes(p.size // shards, FP8 if in_fp8 else p.summed_bytes)
    return total + groups.tensor.all_reduce(vector_values, 4)
