"""All-gathers whose result is the operand of a GEMM.

With FP8 on both the link and the GEMM, the ranks agree on a scale, each casts its shard in the recipe's own format,
and the shards are gathered straight into the operand. The values are rounded once, and never exist whole in 16 bits.
"""

from typing import Any

import torch
from torch import Tensor

from fp8.comm import Link, Pending
from fp8.kernels.produce import materialize
from fp8.matmuls import FP8Matmuls, Source
from fp8.scaled_tensor import ScaledTensor

Operand = Tensor | ScaledTensor


def gather_operand(
    matmuls: Any, link: Link, shard: Source, operand: int, record: bool, summed: bool = False
) -> tuple[Operand, Operand | Pending[Any], Tensor | None]:
    """Starts turning this rank's [rows, cols] into the whole [size * rows, cols] operand.

    Returns this rank's part of it; the whole, which is still `Pending` if the part can be multiplied meanwhile; and
    if `summed`, rows that add up to the shard's column sums.
    """
    in_fp8 = isinstance(matmuls, FP8Matmuls)
    if in_fp8 and link.fp8:
        sums = matmuls.new_sums(shard) if summed else None
        own = matmuls.cast(shard, operand, record, partial_sums=sums, agree=link.raise_to_largest)
        return own, link.gather_scaled(own), sums
    values = materialize(shard)
    arriving = link.all_gather(values)
    sums = values.sum(0, keepdim=True, dtype=torch.float32) if summed else None
    if not in_fp8:
        return values, arriving.wait() if link.fp8 else arriving, sums
    whole = matmuls.cast(arriving.wait(), operand, record)
    own = whole.rows(link.rank * len(values), (link.rank + 1) * len(values))
    return ScaledTensor(own.data.clone(), own.scale.clone(), own.block), whole, sums


def gather_again(link: Link, own: Operand, dtype: torch.dtype) -> Pending[Any]:
    """Starts rebuilding the whole from the part that `gather_operand` returned."""
    if isinstance(own, Tensor):
        return link.all_gather(own)
    return link.gather_scaled(own) if link.fp8 else link.all_gather(own.dequantize(dtype))


def rows_of(x: Operand, start: int, stop: int) -> Operand:
    return x[start:stop] if isinstance(x, Tensor) else x.rows(start, stop)
