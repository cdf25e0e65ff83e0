"""Where a rank's rows of a parameter lie in the whole model, and in a checkpoint's tensors."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from fp8.optim.placement import Placement, WeightBlock
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.model.parameters import Parameter, Shape


class Run(NamedTuple):
    """Rows that follow each other in one of a checkpoint's tensors, of which every expert has its own."""

    stored: Parameter
    offset: Shape
    rows: slice  # counted from the first of those that were asked for

    def block(self, values: Tensor) -> WeightBlock:
        return WeightBlock(self.stored.name, self.stored.shape, self.offset, values[self.rows])


def runs_of(entry: Parameter, placement: Placement, rows: range) -> Iterator[Run]:
    height = placement.shape[0] // placement.stack
    for start, stop, row in placement.spans(rows.start, rows.stop):
        while start < stop:
            number, top = divmod(row, height)
            count = min(stop - start, height - top)
            first = start - rows.start
            yield Run(
                stored=entry.of_expert(number) if entry.experts else entry,
                offset=(top, placement.col_offset) if len(placement.shape) == 2 else (top,),
                rows=slice(first, first + count),
            )
            start = start + count
            row = row + count


def placement_of(
    entry: Parameter, config: RunConfig, tensor_rank: int = 0, expert_rank: int = 0, duplicate: bool = False
) -> Placement:
    """`expert_rank` counts within EP x expert TP."""
    parts = config.parallel.tensor_model_parallel_size
    part = tensor_rank
    local_experts = range(1)
    if entry.experts:
        parts = config.parallel.expert_parts
        group, part = divmod(expert_rank, parts)
        count = entry.experts // config.parallel.expert_model_parallel_size
        local_experts = range(group * count, (group + 1) * count)
    is_split = entry.tp_axis is not None
    return Placement(
        name=entry.name,
        shape=entry.shape,
        split_dim=entry.tp_axis,
        parts=parts if is_split else 1,
        part=part if is_split else 0,
        stride=entry.stride,
        duplicate=duplicate,
        stack=entry.experts or 1,
        stack_range=local_experts,
    )
