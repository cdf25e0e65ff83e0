"""Casts to and from FP8. None of them waits for the device, and none is differentiable.

Scales are powers of two, the smallest that fit the block's largest finite magnitude. Values round to nearest
even. Finite values beyond the range saturate; NaN stays NaN; Inf stays Inf in E5M2 and becomes NaN in E4M3.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8.formats import E4M3, MIN_SCALE, Format, format_of
from fp8.kernels import ops
from fp8.kernels.operand import (
    SEGMENT,
    WHOLE,
    Block,
    as_matrix,
    block_count,
    check_float,
    check_tensor,
    checked_block,
    matrix_shape,
    scale_shape,
    signed_key,
    write_back,
)
from fp8.kernels.producers import Produced, Production
from fp8.kernels.rounding import scale_for
from fp8.scaled_tensor import ScaledTensor, operand_of

__all__ = [
    "accumulate",
    "decode_sum",
    "finite_amax",
    "normalized",
    "quantize",
    "quantize_both",
    "quantize_transposed",
    "scale_for",
]


def quantize(
    x: Tensor | ScaledTensor | Produced,
    format: Format,
    block: Block | None = None,
    *,
    scale: Tensor | None = None,
    out: ScaledTensor | None = None,
    amax: Tensor | None = None,
    saturated: Tensor | None = None,
) -> ScaledTensor:
    """Cast `x` with one scale per `block`. A `ScaledTensor` is re-tiled, as if decoded to FP32 first.

    `scale` (0-dim FP32, for `block=None`) is copied and used instead of a fresh one. `out` receives the
    result. `amax` (0-dim FP32) is raised to the largest finite |x|, and `saturated` (0-dim int64) is
    increased by the number of finite values clipped.
    """
    q = _destination(x.shape, x.device, format, block, out)
    _cast(x, q, None, _checked_scale(scale, q), amax, saturated)
    return q


def quantize_both(
    x: Tensor | ScaledTensor | Produced,
    format: Format,
    block: Block | None = None,
    *,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    saturated: Tensor | None = None,
    out: ScaledTensor | None = None,
    column_sums: Tensor | None = None,
) -> tuple[ScaledTensor, ScaledTensor]:
    """`quantize` of `x` (into `out`) and of its transposed matrix, with `block` applied to each.

    Write `(1, -1)` for one scale per row of each result. A clipped value is counted once. `column_sums`
    (FP32 [cols]) receives the sums of the values before rounding, which is the gradient of a bias.
    """
    q = _destination(x.shape, x.device, format, block, out)
    qt = _destination(matrix_shape(x.shape)[::-1], x.device, format, block, None)
    if column_sums is None:
        _cast(x, q, qt, _checked_scale(scale, q), amax, saturated)
        return q, qt
    if not isinstance(x, Produced):
        x = Produced(Production.COPY, as_matrix(x if isinstance(x, Tensor) else x.dequantize()))
    partial_sums = column_sums.new_empty(block_count(x.shape[0], SEGMENT), x.shape[1])
    check_tensor("column_sums", column_sums, x.shape[1:], torch.float32, x.device)
    _cast(x, q, qt, _checked_scale(scale, q), amax, saturated, partial_sums)
    torch.sum(partial_sums, 0, out=column_sums)
    return q, qt


def quantize_transposed(
    x: Tensor | ScaledTensor | Produced,
    format: Format,
    block: Block | None = None,
    *,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    saturated: Tensor | None = None,
) -> ScaledTensor:
    """`quantize` of the transposed matrix of `x`.

    An FP8 `x` that already has this format, and a block of None or (128, 128), keeps its codes and scales.
    """
    qt = _destination(matrix_shape(x.shape)[::-1], x.device, format, block, None)
    given = _checked_scale(scale, qt)
    symmetric = qt.block is None or qt.block == (SEGMENT, SEGMENT)
    if (
        given is None
        and symmetric
        and isinstance(x, ScaledTensor)
        and (x.format, x.block) == (format, qt.block)
    ):
        given = x.scale.contiguous()
    _cast(x, None, qt, given, amax, saturated)
    return qt


def normalized(x: Tensor, gain: Tensor, shift: Tensor | None, eps: float) -> Produced:
    """LayerNorm of the rows of a matrix, or without `shift` RMSNorm, for a cast to compute."""
    check_float("x", x.dtype)
    x = as_matrix(x)
    mean, rstd = (torch.empty(len(x), dtype=torch.float32, device=x.device) for _ in range(2))
    if x.numel():
        ops.row_statistics(x, eps, shift is not None, mean, rstd)
    return Produced(Production.NORM, x, shift, gain=gain, mean=mean, rstd=rstd)


def finite_amax(x: Tensor | ScaledTensor) -> Tensor:
    """The largest finite |x| as a 0-dim FP32 tensor; 0 if there is none."""
    source = operand_of(x)
    amax = torch.zeros((), dtype=torch.float32, device=x.device)
    if source.data.numel():
        ops.raise_amax(*source, amax)
    return amax


def decode_sum(
    data: Tensor,
    scale: Tensor,
    *,
    multiplier: float = 1.0,
    dtype: torch.dtype = torch.float32,
    out: Tensor | None = None,
) -> Tensor:
    """Sum k messages in FP32 in row order, multiply, and round once to [n] of `dtype` (or of `out`).

    `data` is float8 [k, n] and `scale` FP32 [k, ceil(n / 128)]; their rows may be any distance apart.
    """
    format_of(data.dtype)
    if data.dim() != 2:
        raise ValueError(f"data must be [messages, values]; got shape {tuple(data.shape)}")
    count, size = data.shape
    check_tensor("scale", scale, (count, block_count(size, SEGMENT)), torch.float32, data.device)
    if out is None:
        out = torch.empty(size, dtype=dtype, device=data.device)
    else:
        check_tensor("out", out, (size,), out.dtype, data.device)
    check_float("the sum", out.dtype)
    if data.numel() == 0:
        out.detach().zero_()
        return out
    target = as_matrix(out)
    data, scale = (t if t.stride(1) == 1 else t.contiguous() for t in (data, scale))
    ops.decode_sum(data, scale, float(multiplier), target)
    write_back(out, target)
    return out


def accumulate(acc: ScaledTensor, x: Tensor | ScaledTensor, *, key: int, overwrite: bool = False) -> None:
    """`acc += x` (or `acc = x`) in place, with fresh scales and stochastic rounding.

    `acc` is E4M3 with block (1, 128). The random bits depend on `key` and the element's index alone.
    """
    if acc.format != E4M3 or acc.block != (1, SEGMENT):
        raise ValueError(f"acc must be E4M3 with block (1, 128); got {acc.format} with block {acc.block}")
    source, target = operand_of(x), operand_of(acc)
    check_tensor("x", source.data, target.data.shape, source.data.dtype, acc.device)
    if source.data.numel():
        assert target.scale is not None
        ops.accumulate(*source, target.data, target.scale, signed_key(key), overwrite)
        write_back(acc.data, target.data)
        write_back(acc.scale, target.scale)


def _destination(
    shape: Sequence[int], device: torch.device, format: Format, block: Block | None, out: ScaledTensor | None
) -> ScaledTensor:
    if not isinstance(format, Format):
        raise TypeError(f"format must be fp8.E4M3 or fp8.E5M2, not {format!r}")
    block = checked_block(block)
    if out is None:
        data = torch.empty(shape, dtype=format.dtype, device=device)
        scale = torch.empty(scale_shape(shape, block), dtype=torch.float32, device=device)
        return ScaledTensor(data, scale, block)
    if out.block != block:
        raise ValueError(f"out has block {out.block}, but the cast was asked for block {block}")
    check_tensor("out.data", out.data, shape, format.dtype, device)
    out.check()
    return out


def _checked_scale(scale: Tensor | None, q: ScaledTensor) -> Tensor | None:
    if scale is None:
        return None
    if q.block is not None:
        raise ValueError(f"a given scale covers the whole tensor and needs block=None; got block {q.block}")
    check_tensor("scale", scale, (), torch.float32, q.device)
    return scale.detach() if scale.requires_grad else scale


def _cast(
    x: Tensor | ScaledTensor | Produced,
    q: ScaledTensor | None,
    qt: ScaledTensor | None,
    given: Tensor | None,
    amax: Tensor | None,
    saturated: Tensor | None,
    partial_sums: Tensor | None = None,
) -> None:
    if amax is not None:
        check_tensor("amax", amax, (), torch.float32, x.device)
    if saturated is not None:
        check_tensor("saturated", saturated, (), torch.int64, x.device)
    results = [result for result in (q, qt) if result is not None]
    if 0 in x.shape:
        for result in results:
            result.scale.fill_(MIN_SCALE if given is None or given.dim() else given)
        return
    if q is not None and isinstance(x, ScaledTensor) and q.scale is x.scale:
        # Kernels write the new scales before they have read all of the old ones.
        x = ScaledTensor(x.data, x.scale.clone(memory_format=torch.contiguous_format), x.block)
    if isinstance(x, Produced):
        kernel, source = ops.cast_produced, (*x.checked(), int(x.kind), partial_sums)
    else:
        kernel, source = ops.cast, tuple(operand_of(x))
    data, scale = (None, None) if q is None else (as_matrix(q.data), q.scale.contiguous())
    transposed = (None, None) if qt is None else (qt.data, qt.scale)
    block_rows, block_cols = results[0].block or (WHOLE, WHOLE)
    kernel(*source, data, scale, *transposed, block_rows, block_cols, given, amax, saturated)
    if q is not None and data is not None and scale is not None:
        write_back(q.data, data)
        write_back(q.scale, scale)
