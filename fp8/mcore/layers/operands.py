"""All-gathers whose result is the operand of a GEMM.

With FP8 on both the link and the GEMM, each rank casts its shard in the recipe's own format, so the values never
exist whole in 16 bits. Under a recipe with one scale per tensor each rank chooses its own and sends it with its
codes: to agree on one first would take a collective that nothing hides.
"""

from typing import Any

import torch
from torch import Tensor

from fp8.comm import Link, Pending
from fp8.delayed import INPUT
from fp8.kernels.produce import materialize
from fp8.kernels.shards import SCALE_FROM_END, join_shards, shard_bytes
from fp8.matmuls import FP8Matmuls, Source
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

    def rows(self, rows: slice, transposed_next: bool = False) -> Operand:
        """Waits for the operand, and returns these rows. `transposed_next` promises a call of `transposed`."""
        return rows_of(self._arriving.wait(), rows)

    def transposed(self) -> Operand:
        return self._matmuls.retile(self._arriving.wait(), self._operand)


class _ShardGather(Gather):
    """Of shards with scales of their own; see `fp8.kernels.shards`."""

    def __init__(self, link: Link, message: Tensor, rows: int, cols: int, dtype: torch.dtype) -> None:
        self._arriving = link.gather_messages(message)
        self._shard_rows, self._rows, self._cols, self._dtype = rows, link.size * rows, cols, dtype
        self._whole: ScaledTensor | None = None
        self._transposed: ScaledTensor | None = None

    def rows(self, rows: slice, transposed_next: bool = False) -> Operand:
        if self._whole is None:
            first, offset = divmod(rows.start, self._shard_rows)
            if not offset and rows.stop - rows.start == self._shard_rows:  # one shard needs no joining
                return _open(self._arriving.wait()[first], self._shard_rows, self._cols, self._dtype)
            self._whole, self._transposed = self._join(plain=True, transposed=transposed_next)
        return rows_of(self._whole, rows)

    def transposed(self) -> Operand:
        return self._transposed or self._join(plain=False, transposed=True)[1]

    def _join(self, plain: bool, transposed: bool) -> tuple[Any, Any]:
        shards = self._arriving.wait()
        q = shards.new_empty((self._rows, self._cols), dtype=self._dtype) if plain else None
        qt = shards.new_empty((self._cols, self._rows), dtype=self._dtype) if transposed else None
        scale = shards.new_empty((), dtype=torch.float32)
        join_shards(shards, q, qt, scale)
        return (
            None if q is None else ScaledTensor.unchecked(q, scale),
            None if qt is None else ScaledTensor.unchecked(qt, scale),
        )


def gather_operand(
    matmuls: Any, link: Link, shard: Source, operand: int, record: bool, summed: bool = False
) -> Gather:
    """Starts turning this rank's [rows, cols] into the whole operand."""
    if not (isinstance(matmuls, FP8Matmuls) and link.fp8):
        return _gather_values(matmuls, link, materialize(shard), operand, record, summed)
    sums = matmuls.new_sums(shard) if summed else None
    gather: Gather
    if matmuls.block is None:
        (rows, cols), dtype = shard.shape, matmuls.format(operand).dtype
        message = torch.empty(shard_bytes(rows * cols), dtype=torch.uint8, device=shard.device)
        own = matmuls.cast(shard, operand, record, out=_open(message, rows, cols, dtype), partial_sums=sums)
        gather = _ShardGather(link, message, rows, cols, dtype)
        gather.kept = message
    else:
        own = matmuls.cast(shard, operand, record, partial_sums=sums)
        gather = Gather(matmuls, operand, link.gather_scaled(own))
        gather.kept = own
    gather.own, gather.sums = own, sums
    return gather


def gather_again(matmuls: Any, link: Link, kept: Operand, rows: int, cols: int, dtype: torch.dtype) -> Gather:
    """Starts rebuilding an input from what its `Gather` kept of this rank's [rows, cols] of `dtype`."""
    if isinstance(kept, ScaledTensor):
        arriving = link.gather_scaled(kept) if link.fp8 else link.all_gather(kept.dequantize(dtype))
        return Gather(matmuls, INPUT, arriving)
    if isinstance(matmuls, FP8Matmuls):
        return _ShardGather(link, kept, rows, cols, matmuls.format(INPUT).dtype)
    return Gather(matmuls, INPUT, link.all_gather(kept))


def rows_of(x: Operand, rows: slice) -> Operand:
    return x[rows] if isinstance(x, Tensor) else x.rows(rows.start, rows.stop)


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


def _open(message: Tensor, rows: int, cols: int, dtype: torch.dtype) -> ScaledTensor:
    """A view of one shard."""
    data = message.view(dtype).as_strided((rows, cols), (cols, 1))
    return ScaledTensor.unchecked(data, message.view(torch.float32)[-SCALE_FROM_END // 4])
