"""FP8 data together with its scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp8.formats import E4M3, E5M2, Format, format_of
from fp8.kernels.decoding import decode
from fp8.kernels.operand import (
    PACKED,
    RUN_BLOCKS,
    SEGMENT,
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
)
from fp8.kernels.packing import pack, unpack
from fp8.kernels.shards import SCALE_FROM_END, shard_bytes

_DTYPES = (E4M3.dtype, E5M2.dtype)


@dataclass(eq=False)
class ScaledTensor:
    """`value = data * scale`, with `data` seen as the matrix [product of leading dims, last dim].

    With `block=None` the scale is one 0-dim FP32 tensor. With `block=(r, c)` it is FP32
    [ceil(rows / r), ceil(cols / c)], and the last blocks may be ragged. `c = -1` means whole rows.

    The scales of blocks (1, 32) and (32, 32) may instead be `packed`: uint8, as MXFP8's GEMM reads them.
    """

    data: Tensor
    scale: Tensor
    block: Block | None = None

    def __post_init__(self) -> None:
        data = self.data
        scale = self.scale
        shape: tuple[int, ...] = ()
        dtype = torch.float32
        if self.block is not None:
            if scale.dtype == PACKED and self.block in RUN_BLOCKS:
                dtype = PACKED
            else:
                self.block = checked_block(self.block)
            shape = scale_shape(data.shape, self.block, dtype == PACKED)
        if data.dtype not in _DTYPES:
            format_of(data.dtype)
        if scale.shape != shape or scale.dtype != dtype or scale.device != data.device:
            check_tensor("scale", scale, shape, dtype, data.device)

    def check(self) -> None:
        """Raise unless the scales fit the data."""
        self.__post_init__()

    @classmethod
    def unchecked(cls, data: Tensor, scale: Tensor, block: Block | None = None) -> ScaledTensor:
        """For parts that are known to fit each other."""
        if torch.compiler.is_dynamo_compiling():  # which in torch 2.6 cannot follow `__new__`
            return cls(data, scale, block)
        x = cls.__new__(cls)
        x.data = data
        x.scale = scale
        x.block = block
        return x

    @classmethod
    def empty(
        cls,
        shape: Sequence[int],
        format: Format,
        block: Block | None,
        device: torch.device,
        packed: bool = False,
    ) -> ScaledTensor:
        if not isinstance(format, Format):
            raise TypeError(f"format must be fp8.E4M3 or fp8.E5M2, not {format!r}")
        scales: tuple[int, ...] = ()
        if block is not None or packed:
            block = checked_block(block)
            scales = scale_shape(shape, block, packed)
        data = torch.empty(shape, dtype=format.dtype, device=device)
        scale = torch.empty(scales, dtype=PACKED if packed else torch.float32, device=device)
        return cls.unchecked(data, scale, block)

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
    def packed(self) -> bool:
        return self.scale.dtype == PACKED

    @property
    def nbytes(self) -> int:
        """Bytes of data and scales."""
        return self.data.numel() + self.scale.itemsize * self.scale.numel()

    def dequantize(self, dtype: torch.dtype = torch.float32, out: Tensor | None = None) -> Tensor:
        """The values, rounded once to `dtype`, or written to `out` in its own dtype. Finite ones saturate."""
        if out is None:
            out = torch.empty(self.data.shape, dtype=dtype, device=self.data.device)
        decode(self.data, self.scale, *(self.block or (WHOLE, WHOLE)), out)
        return out

    def rows(self, start: int, stop: int) -> ScaledTensor:
        """A 2-D view of rows [start, stop) and of their scales. `start` must begin a block.

        With packed scales it may be written to only if it cuts no tile of 128 rows.
        """
        matrix = self.data if self.data.dim() == 2 else self.data.view(matrix_shape(self.data.shape))
        rows, cols = matrix.shape
        if not 0 <= start <= stop <= rows:
            raise ValueError(f"rows [{start}, {stop}) are not within a tensor of {rows} rows")
        data = matrix[start:stop]
        if self.block is None:
            return ScaledTensor.unchecked(data, self.scale)
        height = self.block[0]
        if start % height and start != stop:
            raise ValueError(f"row {start} is inside a block; start at a multiple of {height}")
        if self.scale.dtype == PACKED:
            if start % SEGMENT:
                return ScaledTensor(data, pack(unpack(self.scale, rows, cols)[start:stop]), self.block)
            height = SEGMENT
        first = start // height
        return ScaledTensor(data, self.scale[first : first + block_count(stop - start, height)], self.block)

    def first_columns(self, count: int) -> ScaledTensor:
        """Of a matrix, as a copy unless they are all."""
        if count == self.data.shape[1]:
            return self
        scale = self.scale
        if self.block is not None:
            scale = scale[:, : scale_shape((1, count), self.block, self.packed)[1]].contiguous()
        data = self.data.view(torch.uint8)[:, :count].contiguous().view(self.data.dtype)
        return ScaledTensor(data, scale, self.block)


class Shards(NamedTuple):
    """One or more FP8 matrices of a `shape`, each with one scale, as they travel; see `fp8.kernels.shards`."""

    messages: Tensor
    shape: tuple[int, int]
    dtype: torch.dtype

    def rows(self, start: int, stop: int) -> ScaledTensor:
        """A view of rows that lie in one shard. They are counted through all the shards."""
        rows, cols = self.shape
        place, first = divmod(start, rows)
        message = self.messages.view(-1, shard_bytes(rows * cols))[place]
        codes = message[: rows * cols].view(self.dtype).view(rows, cols)
        shard = ScaledTensor.unchecked(codes, message.view(torch.float32)[-SCALE_FROM_END // 4])
        return shard.rows(first, first + stop - start)


def operand_of(x: Tensor | ScaledTensor, name: str = "x") -> Operand:
    """`x` as the kernels read it."""
    if isinstance(x, ScaledTensor):
        x.check()
        block_rows, block_cols = x.block or (WHOLE, WHOLE)
        return Operand(as_matrix(x.data), x.scale.contiguous(), block_rows, block_cols)
    check_float(name, x.dtype)
    return Operand(as_matrix(x), None, WHOLE, WHOLE)
