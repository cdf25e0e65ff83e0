"""What a kernel sees of a tensor: a contiguous matrix, and for FP8 its scales and their block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8.formats import FLOAT_DTYPES, format_of

Block = tuple[int, int]
WHOLE = -1  # a block side that spans its whole dimension
SEGMENT = 128  # values per scale in messages and in blockwise GEMMs
RUN = 32  # values per scale in MXFP8
RUN_BLOCKS = ((1, RUN), (RUN, RUN))
PACKED = torch.uint8  # the dtype of scales in the layout of `fp8.kernels.packing`


class Operand(NamedTuple):
    """`data` is read as [rows, cols]; `scale` has one FP32 per block, or is packed, or is None."""

    data: Tensor
    scale: Tensor | None = None
    block_rows: int = WHOLE
    block_cols: int = WHOLE


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """[product of the leading dimensions, last dimension]."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) else (1, 1)


def block_count(size: int, side: int) -> int:
    return 1 if side == WHOLE else (size + side - 1) // side


def scale_shape(shape: Sequence[int], block: Block | None, packed: bool = False) -> tuple[int, ...]:
    """Shape of the scales of a tensor of `shape`."""
    if packed:
        if block not in RUN_BLOCKS:
            raise ValueError(f"only the scales of blocks (1, 32) and (32, 32) can be packed, not of {block}")
        rows, cols = shape if len(shape) == 2 else matrix_shape(shape)
        return -(-rows // SEGMENT), -(-cols // SEGMENT), SEGMENT * SEGMENT // RUN
    if block is None:
        return ()
    rows, cols = matrix_shape(shape)
    return block_count(rows, block[0]), block_count(cols, block[1])


def scale_bytes(shape: Sequence[int], block: Block | None, packed: bool = False) -> int:
    return math.prod(scale_shape(shape, block, packed)) * (1 if packed else 4)


def checked_block(block: Sequence[int] | None) -> Block | None:
    if block is None:
        return None
    if isinstance(block, (tuple, list)) and len(block) == 2:
        rows, cols = block
        if isinstance(rows, int) and isinstance(cols, int) and rows > 0 and (cols > 0 or cols == WHOLE):
            return rows, cols
    raise ValueError(f"block must be None or positive (rows, cols), with -1 for whole rows; got {block!r}")


def as_matrix(x: Tensor) -> Tensor:
    """`x` as a contiguous matrix outside autograd: a view if `x` is contiguous, else a copy."""
    if x.requires_grad:
        x = x.detach()
    x = x.contiguous()
    return x if x.dim() == 2 else x.view(matrix_shape(x.shape))


def matrix_operand(
    data: Tensor, scale: Tensor | None = None, rows: int = WHOLE, cols: int = WHOLE
) -> Operand:
    """A kernel's arguments as its reference takes them."""
    return Operand(as_matrix(data), scale, rows, cols)


def write_back(target: Tensor, written: Tensor) -> None:
    """Finish a write to `as_matrix(target)`, which was a copy if `target` is strided."""
    if not target.is_contiguous():
        target.detach().copy_(written.view(target.shape))


def check_float(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, not {dtype}")


def check_tensor(
    name: str, x: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    """Kernels take raw pointers, so whatever they are handed is checked first."""
    if x.shape != shape or x.dtype != dtype or x.device != device:
        raise ValueError(
            f"{name} must be {dtype} of shape {tuple(shape)} on {device}; "
            f"got {x.dtype} of shape {tuple(x.shape)} on {x.device}"
        )


def check_operand(name: str, x: Operand) -> None:
    """Raise unless `x` is plain floats, or FP8 with scales that fit it."""
    if x.scale is None:
        check_float(name, x.data.dtype)
        return
    format_of(x.data.dtype)
    block = None if x.block_rows == WHOLE else checked_block((x.block_rows, x.block_cols))
    packed = x.scale.dtype == PACKED
    shape = scale_shape(x.data.shape, block, packed)
    check_tensor(f"{name}.scale", x.scale, shape, PACKED if packed else torch.float32, x.data.device)


def signed_key(key: int) -> int:
    """The low 64 bits of `key`, as the signed integer that operator schemas carry."""
    return (key + 2**63) % 2**64 - 2**63
