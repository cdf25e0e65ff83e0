"""What the kernels' references share: scales and values in plain PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8.formats import format_of
from fp8.kernels.operand import PACKED, WHOLE, Operand, block_count
from fp8.kernels.packing import packed_scales, unpack
from fp8.kernels.rounding import finite_magnitude, scale_for


def block_sides(x: Operand) -> tuple[int, int]:
    rows, cols = x.data.shape
    return (
        rows if x.block_rows == WHOLE else min(x.block_rows, rows),
        cols if x.block_cols == WHOLE else min(x.block_cols, cols),
    )


def scale_grid(x: Operand) -> Tensor:
    """An FP32 for each block. It is a view, unless the scales are packed."""
    assert x.scale is not None
    rows, cols = x.data.shape
    if x.scale.dtype == PACKED:
        return (unpack(x.scale, rows, cols)[:: x.block_rows].int() << 23).view(torch.float32)
    return x.scale.view(block_count(rows, x.block_rows), block_count(cols, x.block_cols))


def element_scales(x: Operand) -> Tensor:
    """The scales, expanded until they broadcast against the data."""
    scale = scale_grid(x)
    for dim, side in enumerate(block_sides(x)):
        if scale.shape[dim] > 1:
            scale = scale.repeat_interleave(side, dim).narrow(dim, 0, x.data.shape[dim])
    return scale


def values(x: Operand) -> Tensor:
    """The FP32 values that an operand stands for."""
    return x.data.float() if x.scale is None else x.data.float() * element_scales(x)


def set_scales(q: Operand, x: Tensor) -> None:
    rows, cols = block_sides(q)
    padded = F.pad(finite_magnitude(x), (0, -x.shape[1] % cols, 0, -x.shape[0] % rows))
    amax = padded.reshape(-1, rows, padded.shape[1] // cols, cols).amax((1, 3))
    write_scales(q, scale_for(amax, format_of(q.data.dtype)))


def write_scales(q: Operand, scales: Tensor) -> None:
    """From an FP32 for each block."""
    if q.scale is not None and q.scale.dtype == PACKED:
        q.scale.copy_(packed_scales(scales, block_sides(q)[0], len(q.data)))
    else:
        scale_grid(q).copy_(scales)


def raise_to_amax(amax: Tensor | None, x: Tensor) -> None:
    if amax is not None:
        amax.copy_(torch.maximum(amax, finite_magnitude(x).max()))


def band_sums(x: Tensor, height: int) -> Tensor:
    """The column sums of each `height` rows."""
    return F.pad(x, (0, 0, 0, -len(x) % height)).unflatten(0, (-1, height)).sum(1)


def logical_index(like: Tensor, first: int, full_cols: int) -> Tensor:
    rows, cols = (torch.arange(size, device=like.device) for size in like.shape)
    return first + rows[:, None] * full_cols + cols
