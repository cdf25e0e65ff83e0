"""FP8 data together with its scales."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8.formats import Format, format_of
from fp8.kernels import ops
from fp8.kernels.operand import (
    WHOLE,
    Block,
    Operand,
    as_matrix,
    block_count,
    check_float,
    check_tensor,
    checked_block,
    matrix_shape,
    scale_shape,
    write_back,
)


@dataclass(eq=False)
class ScaledTensor:
    """`value = data * scale`, with `data` seen as the matrix [product of leading dims, last dim].

    With `block=None` the scale is one 0-dim FP32 tensor. With `block=(r, c)` it is FP32
    [ceil(rows / r), ceil(cols / c)], and the last blocks may be ragged. `c = -1` means whole rows.
    """

    data: Tensor
    scale: Tensor
    block: Block | None = None

    def __post_init__(self) -> None:
        self.block = checked_block(self.block)
        self.check()

    def check(self) -> None:
        """Raise unless the scales fit the data."""
        format_of(self.data.dtype)
        shape = scale_shape(self.data.shape, self.block)
        check_tensor("scale", self.scale, shape, torch.float32, self.data.device)

    @property
    def format(self) -> Format:
        return format_of(self.data.dtype)

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """Bytes of data and scales."""
        return self.data.numel() + 4 * self.scale.numel()

    def dequantize(self, dtype: torch.dtype = torch.float32, out: Tensor | None = None) -> Tensor:
        """The values, rounded once to `dtype`, or written to `out` in its own dtype."""
        if out is None:
            out = torch.empty(self.shape, dtype=dtype, device=self.device)
        else:
            check_tensor("out", out, self.shape, out.dtype, self.device)
        check_float("the decoded tensor", out.dtype)
        if out.numel():
            target = as_matrix(out)
            ops.decode(*operand_of(self), target)
            write_back(out, target)
        return out

    def rows(self, start: int, stop: int) -> ScaledTensor:
        """A 2-D view of rows [start, stop) and of their scales. `start` must begin a block."""
        rows, cols = matrix_shape(self.shape)
        if not 0 <= start <= stop <= rows:
            raise ValueError(f"rows [{start}, {stop}) are not within a tensor of {rows} rows")
        data = self.data.view(rows, cols)[start:stop]
        if self.block is None:
            return ScaledTensor(data, self.scale, None)
        height = self.block[0]
        if start % height and start != stop:
            raise ValueError(f"row {start} is inside a block; start at a multiple of {height}")
        first = start // height
        return ScaledTensor(data, self.scale[first : first + block_count(stop - start, height)], self.block)


def operand_of(x: Tensor | ScaledTensor, name: str = "x") -> Operand:
    """`x` as the kernels read it."""
    if isinstance(x, ScaledTensor):
        x.check()
        block_rows, block_cols = x.block or (WHOLE, WHOLE)
        return Operand(as_matrix(x.data), x.scale.contiguous(), block_rows, block_cols)
    check_float(name, x.dtype)
    return Operand(as_matrix(x), None, WHOLE, WHOLE)
