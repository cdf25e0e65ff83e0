"""All-gathers whose result is the operand of a GEMM.

With FP8 on both the link and the GEMM, each rank casts its shard in the recipe's own format, so the values never
exist whole in 16 bits. Under a recipe with one scale per tensor, `shard_products` makes the first gather.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8.comm import Link, Pending
from fp8.delayed import INPUT
from fp8.kernels.produce import materialize
from fp8.matmuls import FP8Matmuls, Matmuls, Operand, Source
from fp8.mcore.layers.shard_products import joined_transposed
from fp8.scaled_tensor import ScaledTensor


@dataclass(slots=True)
class Gather:
    """The all-gather of a [size * rows, cols] operand, under way."""

    matmuls: Matmuls
    operand: int
    arriving: Pending[Tensor] | Pending[ScaledTensor]
    own: Operand | None = None  # this rank's part, if that can be multiplied meanwhile
    kept: Operand | None = None  # what `gather_again` needs
    # Rows that add up to the column sums of this rank's part, if they were asked for.
    sums: Tensor | None = None

    def whole(self) -> Operand:
        return self.arriving.wait()

    def transposed(self) -> Operand:
        return self.matmuls.retile(self.arriving.wait(), self.operand)


@dataclass(slots=True)
class _ShardGather:
    """Of shards with scales of their own, for the transposed operand alone."""

    arriving: Pending[Tensor]
    shape: tuple[int, int]
    dtype: torch.dtype

    def transposed(self) -> Operand:
        qt, scale = joined_transposed(self.arriving.wait(), shape=self.shape, dtype=self.dtype)
        return ScaledTensor.unchecked(qt, scale)


def gather_operand(
    matmuls: Matmuls, link: Link, shard: Source, *, operand: int, record: bool, summed: bool = False
) -> Gather:
    """Starts turning this rank's [rows, cols] into the whole operand."""
    if isinstance(matmuls, FP8Matmuls) and link.fp8:
        own, sums = matmuls.cast_and_sum(shard, operand, record, summed)
        return Gather(matmuls, operand, link.gather_scaled(own), own=own, kept=own, sums=sums)
    values = materialize(shard)
    arriving = link.all_gather(values)
    sums = values.sum(0, keepdim=True, dtype=torch.float32) if summed else None
    if isinstance(matmuls, FP8Matmuls):
        whole = matmuls.cast(arriving.wait(), operand, record)
        own = whole.rows(link.rank * len(values), (link.rank + 1) * len(values))
        kept = ScaledTensor(own.data.clone(), own.scale.clone(), own.block)
        return Gather(matmuls, operand, Pending.finished(whole), kept=kept, sums=sums)
    # An FP8 link rounds this rank's part too, so then the values at hand are not those to multiply.
    return Gather(matmuls, operand, arriving, own=None if link.fp8 else values, kept=values, sums=sums)


def gather_again(
    matmuls: Matmuls, link: Link, kept: Operand, *, shape: tuple[int, int], dtype: torch.dtype
) -> Gather | _ShardGather:
    """Starts rebuilding an input from what its `Gather` kept of this rank's part, which had this shape and dtype."""
    if isinstance(kept, ScaledTensor):
        arriving = link.gather_scaled(kept) if link.fp8 else link.all_gather(kept.dequantize(dtype))
        return Gather(matmuls, INPUT, arriving)
    if isinstance(matmuls, FP8Matmuls):
        rows, cols = shape
        sent_shape = rows, matmuls.input_width(cols)
        return _ShardGather(link.gather_messages(kept), sent_shape, matmuls.format(INPUT).dtype)
    return Gather(matmuls, INPUT, link.all_gather(kept))
