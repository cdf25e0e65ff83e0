"""The 8-byte fields that the structs of csrc/common/api.h are made of."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8.formats import E4M3, E5M2
from fp8.kernels.operand import SEGMENT, WHOLE, Operand, block_count, matrix_shape


@dataclass(frozen=True)
class Inside:
    """A pointer to a byte within a tensor."""

    tensor: Tensor
    offset: int


# A pointer, a null pointer, an int64, a double, or two floats.
Field = Tensor | Inside | None | int | float | tuple[float, float]

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, E4M3.dtype: 3, E5M2.dtype: 4}
SOURCE = "Tensor x, Tensor? x_scale, int x_block_rows, int x_block_cols"  # an `Operand` in a schema
NO_HEADS = [0] * 15  # an empty `Heads`

_announced_blocks: set[tuple[int, int]] = set()


def matrix(x: Operand | Tensor | None) -> list[Field]:
    """A `Matrix`."""
    if x is None:
        return [0] * 7
    data, scale, block_rows, block_cols = x if isinstance(x, Operand) else Operand(x)
    rows, cols = matrix_shape(data.shape)
    block_rows = rows if block_rows == WHOLE else min(block_rows, rows)
    scale_cols = block_count(cols, SEGMENT) if block_cols == SEGMENT else 1
    return [data, scale, DTYPES[data.dtype], rows, cols, block_rows, scale_cols]


def whole_rows(x: Operand) -> bool:
    return x.block_cols == WHOLE or x.block_cols >= matrix_shape(x.data.shape)[1]


def readable(x: Operand) -> bool:
    """Whether a `Matrix` can describe these blocks. If not, says so once."""
    if x.block_cols == SEGMENT or whole_rows(x):
        return True
    announce_block(x)
    return False


def announce_block(x: Operand) -> None:
    block = (x.block_rows, x.block_cols)
    if block not in _announced_blocks:
        _announced_blocks.add(block)
        warnings.warn(
            f"fp8: block {block} runs on the slower PyTorch reference. "
            "Native kernels cover None, (1, 128), (128, 128) and (n, -1).",
            stacklevel=2,
        )
