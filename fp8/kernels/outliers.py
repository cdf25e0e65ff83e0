"""How a cast appends its outlier channels to its result, so that one FP8 GEMM multiplies them with twice the bits.

A value is its code plus a residual, and the product of two is `x8 * w8 + x_residual * w + x * w_residual` but for a
small rest. So each outlier channel gets two more columns: `(residual, value)` in a linear's input, and
`(value, residual)` in its weight. They start at the next multiple of 128, and zeros fill what is left.

They take the largest scale of their row, which holds all of its values.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fp8.formats import E4M3
from fp8.kernels.operand import SEGMENT, Operand, block_count
from fp8.kernels.reference import block_sides, element_scales, scale_grid, values, write_scales
from fp8.kernels.rounding import encode_nearest


class Outliers(NamedTuple):
    channels: Tensor  # int32, and fastest in ascending order. One beyond the matrix gives zeros
    residual_first: bool  # true for a linear's input, and false for its weight


def append_outliers(q: Operand, source: Tensor, outliers: Outliers) -> None:
    """The reference. `q` holds the cast of `source` with zeros beside it."""
    cols = source.shape[1]
    first = block_count(cols, SEGMENT) * SEGMENT
    scales = scale_grid(q).clone()
    if scales.shape[1] > 1:
        own = first // block_sides(q)[1]
        scales[:, own:] = scales[:, :own].amax(1, keepdim=True)
        write_scales(q, scales)

    exists = (outliers.channels >= 0) & (outliers.channels < cols)
    channels = outliers.channels.long().clamp(0, cols - 1)
    value = source[:, channels].where(exists, 0.0)
    residual = value - values(q)[:, channels].where(exists, 0.0)
    pairs = torch.stack([residual, value] if outliers.residual_first else [value, residual], 2).flatten(1)
    codes, _ = encode_nearest(pairs, element_scales(q)[:, -1:], E4M3)
    q.data.view(torch.uint8)[:, first : first + codes.shape[1]] = codes
