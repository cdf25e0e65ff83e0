"""All-gathers whose result is the operand of a GEMM.

With FP8 on both the link and the GEMM, each rank casts its shard in the recipe's own format, so the values never
exist whole in 16 bits. Under a recipe with one scale per tensor, `shard_products` makes the first gather.
"""

from typing import Any

import torch
from torch import Tensor

from fp8.comm import Link, Pending
from fp8.delayed import INPUT
from fp8.kernels.produce import materialize
from fp8.matmuls import FP8Matmuls, Source
from fp8.mcore.layers.shard_products import joined_transposed
from fp8.scaled_tensor import ScaledTensor

Operand = Tensor | ScaledTensor


class Gather:
    """The all-gather of a [size * rows, cols] operand, under way.

    `own` is this rank's part, if that can be multiplied meanwhile. `kept` is what `gather_again` needs. `sums` are
    rows that add up to the column sums of this rank's part, if they were asked for.
    """

    own: Operand | None = None
    kept: Operand | None = None
    sums: Tensor | None = None

    def __init__(self, matmuls: Any, operand: int, arriving: Pending[Any]) -> None:
        self._matmuls, self._operand, self._arriving = matmuls, operand, arriving

    def whole(self) -> Operand:
        return self._arriving.wait()

    def transposed(self) -> Operand:
        return self._matmuls.retile(self._arriving.wait(), self._operand)


class _ShardGather:
    """Of shards with scales of their own, for the transposed operand alone."""

    def __init__(self, link: Link, message: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> None:
        self._arriving, self._shape, self._dtype = link.gather_messages(message), shape, dtype

    def transposed(self) -> Operand:
        qt, scale = joined_transposed(self._arriving.wait(), shape=self._shape, dtype=self._dtype)
        return ScaledTensor.unchecked(qt, scale)


def gather_operand(
    matmuls: Any, link: Link, shard: Source, operand: int, record: bool, summed: bool = False
) -> Gather:
    """Starts turning this rank's [rows, cols] into the whole operand."""
    if not (isinstance(matmuls, FP8Matmuls) and link.fp8):
        return _gather_values(matmuls, link, materialize(shard), operand, record, summed)
    own, sums = matmuls.cast_and_sum(shard, operand, record, summed)
    gather = Gather(matmuls, operand, link.gather_scaled(own))
    gather.own = gather.kept = own
    gather.sums = sums
    return gather


def gather_again(
    matmuls: Any, link: Link, kept: Operand, rows: int, cols: int, dtype: torch.dtype
) -> Gather | _ShardGather:
    """Starts rebuilding an input from what its `Gather` kept of this rank's [rows, cols] of `dtype`."""
    if isinstance(kept, ScaledTensor):
        arriving = link.gather_scaled(kept) if link.fp8 else link.all_gather(kept.dequantize(dtype))
        return Gather(matmuls, INPUT, arriving)
    if isinstance(matmuls, FP8Matmuls):
        return _ShardGather(link, kept, (rows, cols), matmuls.format(INPUT).dtype)
    return Gather(matmuls, INPUT, link.all_gather(kept))


def _gather_values(
    matmuls: Any, link: Link, values: Tensor, operand: int, record: bool, summed: bool
) -> Gather:
    """Where the link or the GEMM is not FP8."""
    arriving = link.all_gather(values)
    sums = values.sum(0, keepdim=True, dtype=torch.float32) if summed else None
    if isinstance(matmuls, FP8Matmuls):
        whole = matmuls.cast(arriving.wait(), operand, record)
        own = whole.rows(link.rank * len(values), (link.rank + 1) * len(values))
        gather = Gather(matmuls, operand, Pending.finished(whole))
        gather.kept = ScaledTensor(own.data.clone(), own.scale.clone(), own.block)
    else:
        gather = Gather(matmuls, operand, arriving)
        gather.kept = values
        if not link.fp8:  # which would round this rank's part too
            gather.own = values
    gather.sums = sums
    return gather
