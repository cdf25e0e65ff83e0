"""The kernels that turn FP8 back into floats."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8.formats import format_of
from fp8.kernels.fields import SOURCE, Field, first_row, matrix, readable
from fp8.kernels.launch import Kernel
from fp8.kernels.operand import (
    SEGMENT,
    Operand,
    block_count,
    check_float,
    check_operand,
    check_tensor,
    matrix_operand,
)
from fp8.kernels.reference import values


def _decode_layout(*args: Any) -> list[Field] | None:
    x, out = Operand(*args[:4]), args[4]
    check_operand("x", x)
    check_tensor("out", out, x.data.shape, out.dtype, x.data.device)
    check_float("the decoded tensor", out.dtype)
    return [*matrix(x), *matrix(out)] if readable(x, with_runs=True) else None


def _decode_reference(*args: Any) -> None:
    args[4].copy_(values(matrix_operand(*args[:4])).view(args[4].shape))


decode = Kernel("decode", f"{SOURCE}, Tensor(a!) out", layout=_decode_layout, reference=_decode_reference)


def _sum_layout(data: Tensor, scale: Tensor, multiplier: float, out: Tensor) -> list[Field] | None:
    format_of(data.dtype)
    count, size = data.shape
    check_tensor("scale", scale, (count, block_count(size, SEGMENT)), torch.float32, data.device)
    check_tensor("out", out, (size,), out.dtype, data.device)
    check_float("the sum", out.dtype)
    if not (data[:1].is_contiguous() and scale[:1].is_contiguous() and out.is_contiguous()):
        return None
    first = first_row(data, scale, data.dtype, size)
    return [*first, data.stride(0), scale.stride(0), *matrix(out), count, multiplier, None]


def _sum_reference(data: Tensor, scale: Tensor, multiplier: float, out: Tensor) -> None:
    first, *others = (
        values(Operand(message[None], scales.contiguous(), 1, SEGMENT))[0]
        for message, scales in zip(data, scale, strict=True)
    )
    out.copy_(sum(others, first) * multiplier)


decode_sum = Kernel(
    "decode_sum",
    "Tensor data, Tensor scale, float multiplier, Tensor(a!) out",
    layout=_sum_layout,
    reference=_sum_reference,
    strided=True,
)
