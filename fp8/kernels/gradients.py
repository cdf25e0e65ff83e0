"""The kernels that add to an FP8 gradient or to a vector's, and that measure gradients for clipping."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8.formats import E4M3
from fp8.kernels.fields import SOURCE, Field, matrix, readable
from fp8.kernels.launch import Cost, Kernel, bytes_of
from fp8.kernels.operand import SEGMENT, Operand, check_operand, check_tensor, matrix_operand, matrix_shape
from fp8.kernels.reference import block_sides, element_scales, logical_index, scale_grid, set_scales, values
from fp8.kernels.rounding import random_bits, round_stochastic

PARTIAL_SUMS = 1024  # fixed, so that the order of additions does not depend on threads or on the GPU
_TENSORS_PER_LAUNCH = 63  # SquaresBatch in csrc/cuda/gradients.cu
_PIECE = 1 << 20  # elements per step of a reduction, which bounds its temporaries


def _accumulate_layout(*args: Any) -> list[Field] | None:
    x, acc, (key, overwrite) = Operand(*args[:4]), Operand(args[4], args[5], 1, SEGMENT), args[6:]
    check_operand("x", x)
    check_operand("acc", acc)
    if matrix_shape(x.data.shape) != matrix_shape(acc.data.shape):
        check_tensor("x", x.data, acc.data.shape, x.data.dtype, acc.data.device)
    return [*matrix(acc), *matrix(x), key, overwrite] if readable(x) else None


def _accumulate_reference(*args: Any) -> None:
    x, acc, (key, overwrite) = (
        matrix_operand(*args[:4]),
        matrix_operand(args[4], args[5], 1, SEGMENT),
        args[6:],
    )
    total = values(x) if overwrite else values(acc) + values(x)
    set_scales(acc, total)
    noise = random_bits(key, logical_index(total, 0, total.shape[1]))[2]
    acc.data.copy_(round_stochastic(total * element_scales(acc).reciprocal(), E4M3.dtype, noise))


def _accumulate_cost(x: Tensor, *args: Any) -> Cost:
    acc, overwrite = args[3], args[-1]
    return Cost(1, x.nbytes + acc.nbytes * (1 if overwrite else 2))


accumulate = Kernel(
    "accumulate",
    f"{SOURCE}, Tensor(a!) acc, Tensor(b!) acc_scale, int key, bool overwrite",
    layout=_accumulate_layout,
    reference=_accumulate_reference,
    cost=_accumulate_cost,
    per_call=True,
)


def _squares_layout(*args: Any) -> list[Field] | None:
    tensors, partials = [Operand(*parts) for parts in zip(*args[:4], strict=True)], args[4]
    for x in tensors:
        check_operand("a tensor to sum", x)
    check_tensor("partials", partials, (PARTIAL_SUMS,), torch.float64, partials.device)
    if not all(map(readable, tensors)):
        return None
    return [partials, len(tensors), *(field for x in tensors for field in matrix(x))]


def _squares_reference(*args: Any) -> None:
    partials = args[4]
    for x in map(matrix_operand, *args[:4]):
        rows, cols = x.data.shape
        if x.scale is None:
            for piece in x.data.view(-1).split(_PIECE):
                partials[0] += piece.double().square().sum()
            continue
        grid, (block_rows, block_cols) = scale_grid(x), block_sides(x)
        height = max(1, _PIECE // cols)
        for top in range(0, rows, height):
            bands = torch.arange(top, min(top + height, rows), device=grid.device) // block_rows
            band = Operand(x.data[top : top + height], grid[bands], 1, block_cols)
            partials[0] += values(band).double().square().sum()


# Adds the sum of squares of tensors, none of them empty, to `partials`, spread over them in any fixed way.
add_squares = Kernel(
    "add_squares",
    "Tensor[] x, Tensor?[] x_scale, int[] x_block_rows, int[] x_block_cols, Tensor(a!) partials",
    layout=_squares_layout,
    reference=_squares_reference,
    cost=lambda *args: Cost(-(-len(args[0]) // _TENSORS_PER_LAUNCH), bytes_of(*args)),
)


def _row_sums_layout(total: Tensor, overwrite: bool, parts: Tensor) -> list[Field]:
    rows, cols = parts.shape
    check_tensor("parts", parts, (rows, cols), torch.float32, parts.device)
    check_tensor("total", total, (cols,), torch.float32, parts.device)
    return [total, parts, rows, cols, overwrite]


def _row_sums_reference(total: Tensor, overwrite: bool, parts: Tensor) -> None:
    (total.copy_ if overwrite else total.add_)(parts.sum(0))


# Adds the rows of `parts` to a vector's gradient, or with `overwrite` makes it their sum.
add_row_sums = Kernel(
    "add_row_sums",
    "Tensor(a!) total, bool overwrite, Tensor parts",
    layout=_row_sums_layout,
    reference=_row_sums_reference,
)
