"""What the data-parallel ranks of a stage send in one training step: gradients, and weights."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp8.formats import E4M3
from fp8.kernels.operand import scale_bytes
from megatron.trainer.config.run_config import MOST_ACCUMULATIONS, RunConfig
from megatron.trainer.model.parameters import OUTPUT_WEIGHT, WORD_EMBEDDINGS
from megatron.trainer.plan.groups import FP8, NOTHING, DataGroups, Groups, Sent
from megatron.trainer.plan.stages import LocalParameter, Stage
from megatron.trainer.state.buckets import plan_buckets
from megatron.trainer.state.dtypes import StateDtypes
from megatron.trainer.state.parameter_state import ParameterState
from megatron.trainer.state.placements import placement_of


@dataclass(frozen=True)
class DataTraffic:
    gradients: Sent = NOTHING  # once a step
    weights: Sent = NOTHING  # likewise
    drains: Sent = NOTHING  # of long sums, between the step's passes
    streamed: Sent = NOTHING  # by full sharding, during all of the step's passes
    copies: Sent = NOTHING  # between instances, after the last pass

    def __add__(self, other: "DataTraffic") -> "DataTraffic":
        return DataTraffic(
            gradients=self.gradients + other.gradients,
            weights=self.weights + other.weights,
            drains=self.drains + other.drains,
            streamed=self.streamed + other.streamed,
            copies=self.copies + other.copies,
        )

    @property
    def total(self) -> Sent:
        return self.gradients + self.weights + self.drains + self.streamed + self.copies


class _BucketShard(NamedTuple):
    """A rank's part of one of the optimizer's buckets."""

    values: int
    grad_bytes: int  # of one value
    weight_bytes: int  # of all
    has_bf16_sums: bool


def data_traffic(stage: Stage, groups: DataGroups, of_experts: bool, exact: bool) -> DataTraffic:
    if groups.whole.size == 1:
        return DataTraffic()
    frozen = (p for p in stage.frozen if p.is_of_experts == of_experts and not p.dtypes.whole_weight)
    gathers = sum((_streamed(stage, p, groups.within, in_fp8=False) for p in frozen), Sent())
    return DataTraffic(streamed=gathers) + _of_trained(stage, groups, of_experts, exact)


def _of_trained(stage: Stage, groups: DataGroups, of_experts: bool, exact: bool) -> DataTraffic:
    parameters = [p for p in stage.parameters if p.is_of_experts == of_experts]
    matrices = [p for p in parameters if p.entry.is_matrix]
    gradients = groups.whole.all_reduce(sum(p.size for p in parameters if not p.entry.is_matrix), 4)
    if not matrices:
        return DataTraffic(gradients)
    dtypes = matrices[0].dtypes
    shard_group = groups.within
    in_fp8 = "dp" in stage.config.precision.fp8_links
    if not dtypes.whole_weight:
        buckets = []
    elif exact:
        buckets = _buckets(stage, matrices)
    else:
        buckets = [_one_even_bucket(matrices, shard_group.size)]

    streamed = Sent()
    drains = Sent()
    if dtypes.whole_grad:
        has_long_sums = bool(stage.config.drained_sum_bytes(of_experts))
        reduce = shard_group.reduce_scatter if stage.sharded or has_long_sums else shard_group.all_reduce
        for bucket in buckets:
            values = bucket.values * shard_group.size
            value_bytes = FP8 if in_fp8 else bucket.grad_bytes
            gradients += reduce(values, value_bytes)
            if has_long_sums and not stage.sharded:
                gradients += shard_group.gather(bucket.values * bucket.grad_bytes)
            if has_long_sums and bucket.has_bf16_sums:
                drains += shard_group.reduce_scatter(values, value_bytes) * drain_count(stage.config)
    else:
        streamed = sum((_streamed(stage, p, shard_group, in_fp8) for p in matrices), Sent())
    if not stage.sharded:
        return DataTraffic(gradients, drains=drains)

    amaxes = sum(p.dtypes.weight == E4M3.dtype and p.dtypes.weight_block is None for p in matrices)
    weights = shard_group.gather(sum(bucket.weight_bytes for bucket in buckets))
    weights += shard_group.all_reduce(amaxes, 4)
    copies = Sent()
    if groups.across.size > 1:
        for p in matrices:
            copies += groups.across.all_reduce(p.size // shard_group.size, FP8 if in_fp8 else p.summed_bytes)
    return DataTraffic(gradients, weights, drains=drains, streamed=streamed, copies=copies)


def drain_count(config: RunConfig) -> int:
    """How often a step empties a long BF16 sum, if it has any."""
    additions = config.micro_batches(config.training.global_batch_size) * config.training.mlp_tiles
    return (additions - 1) // int(MOST_ACCUMULATIONS["bf16"])


def _streamed(stage: Stage, p: LocalParameter, shard_group: Groups, in_fp8: bool) -> Sent:
    config = stage.config
    micro_batches = config.micro_batches(config.training.global_batch_size)
    depths = len(config.model.prediction_layers) if stage.is_last else 0
    is_words = p.entry.name == WORD_EMBEDDINGS
    is_tied = not config.model.untie_embeddings_and_output_weights
    is_head = stage.is_last and p.entry.name == (WORD_EMBEDDINGS if is_tied else OUTPUT_WEIGHT)
    lookups = stage.is_first + bool(depths) if is_words else 0
    uses = max(lookups + is_head, 1) * micro_batches
    sends = 0 if p.entry.is_frozen else uses + (depths * micro_batches if is_head else 0)
    gradients = shard_group.reduce_scatter(stage.padded(p), FP8 if in_fp8 else p.grad_bytes) * sends
    if p.dtypes.whole_weight:
        return gradients
    gathers = uses if p.entry.layer is None else _layer_gathers(stage, p.entry.layer, micro_batches)
    cols = p.shape[1]
    rows = stage.padded(p) // shard_group.size // cols
    return gradients + shard_group.gather(_weight_bytes(p.dtypes, range(rows), p.held_shape[1])) * gathers


def _layer_gathers(stage: Stage, layer: int, micro_batches: int) -> int:
    """One for each of 1F1B's passes, unless the pass before has left the layer there.

    A pass leaves its last two units of weights, and begins with two. The embedding and the head are such units too.
    Beside a single layer they stay as well, which is not counted.
    """
    layers = stage.layers
    warm_up = min(stage.later_stages, micro_batches - 1)
    is_at_start = layer in (layers[:1] if stage.is_first else layers[:2])
    is_at_end = layer in (layers[-1:] if stage.is_last else layers[-2:])
    gathers = 2 * micro_batches
    if is_at_end:  # a backward pass follows a forward pass
        gathers -= micro_batches - warm_up
    if is_at_start:  # the other way round
        gathers -= micro_batches - warm_up - 1
    if is_at_end and is_at_start:  # forward passes follow each other
        gathers -= warm_up
    if is_at_end and layer in layers[:2]:  # backward passes do, and no longer ask for the embedding
        gathers -= warm_up
    return gathers


def _one_even_bucket(matrices: list[LocalParameter], ranks: int) -> _BucketShard:
    return _BucketShard(
        values=sum(p.size for p in matrices) // ranks,
        grad_bytes=min(p.grad_bytes for p in matrices),
        weight_bytes=sum(math.prod(p.held_shape) * p.dtypes.weight.itemsize for p in matrices) // ranks,
        has_bf16_sums=any(p.dtypes.grad == torch.bfloat16 for p in matrices),
    )


def _buckets(stage: Stage, matrices: list[LocalParameter]) -> list[_BucketShard]:
    meta = torch.device("meta")
    shards = {
        ParameterState(
            p.entry, placement_of(p.entry, stage.config), p.dtypes, range(0), stage.dtype, meta
        ): stage.shards[p]
        for p in matrices
    }
    # One FP32 gradient, such as a tiled head's, widens its whole bucket.
    widths = {p.dtypes: p.grad_bytes for p in stage.matrices}
    held_cols = {state: p.held_shape[1] for state, p in zip(shards, matrices, strict=True)}
    buckets = plan_buckets(shards, stage.shard_group_size(matrices[0]), stage.config.bucket_size)
    return [
        _BucketShard(
            values=bucket.length,
            grad_bytes=max(widths[state.dtypes] for state in bucket.states),
            weight_bytes=max(
                sum(_weight_bytes(p.state.dtypes, p.rows, held_cols[p.state]) for p in part)
                for part in bucket.pieces
            ),
            has_bf16_sums=any(state.dtypes.grad == torch.bfloat16 for state in bucket.states),
        )
        for bucket in buckets
    ]


def _weight_bytes(dtypes: StateDtypes, rows: range, cols: int) -> int:
    """A tile's scales travel with its first row."""
    nbytes = len(rows) * cols * dtypes.weight.itemsize
    if dtypes.weight_block is None:
        return nbytes
    height = dtypes.rows_per_scale
    tiles = math.ceil(rows.stop / height) - math.ceil(rows.start / height)
    return nbytes + tiles * scale_bytes((height, cols), dtypes.weight_block, dtypes.packed)
