"""Casts to and from FP8. None of them waits for the device, and none is differentiable.

Scales are powers of two, the smallest that fit the block's largest finite magnitude. Values round to nearest
even. Finite values beyond the range saturate; NaN stays NaN; Inf stays Inf in E5M2 and becomes NaN in E4M3.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8.formats import E4M3, MIN_SCALE, Format
from fp8.kernels import casts, decoding, gradients
from fp8.kernels.cast_results import CASTS, GUESS_WORDS, MISSES, SCALE
from fp8.kernels.heads import Heads
from fp8.kernels.operand import (
    PACKED,
    SEGMENT,
    WHOLE,
    Block,
    as_matrix,
    check_tensor,
    checked_block,
    matrix_shape,
    signed_key,
)
from fp8.kernels.outliers import Outliers
from fp8.kernels.producers import Produced, Production
from fp8.kernels.replay import replayed
from fp8.kernels.rounding import scale_for
from fp8.kernels.statistics import row_statistics
from fp8.scaled_tensor import ScaledTensor
from fp8.scaling import widened

__all__ = [
    "accumulate",
    "cast_shape",
    "decode_sum",
    "finite_amax",
    "guess_counts",
    "new_guess",
    "new_partial_sums",
    "normalized",
    "quantize",
    "quantize_both",
    "quantize_transposed",
    "scale_for",
]


def quantize(
    x: Tensor | ScaledTensor | Produced | Heads,
    format: Format,
    block: Block | None = None,
    *,
    scale: Tensor | None = None,
    out: ScaledTensor | None = None,
    amax: Tensor | None = None,
    saturated: Tensor | None = None,
    partial_sums: Tensor | None = None,
    guess: Tensor | None = None,
    packed: bool = False,
    outliers: Outliers | None = None,
) -> ScaledTensor:
    """Cast `x` with one scale per `block`. A `ScaledTensor` is re-tiled, as if decoded to FP32 first.

    `scale` (0-dim FP32, for `block=None`) is copied and used instead of a fresh one. `out` receives the
    result. `amax` (0-dim FP32) is raised to the largest finite |x|, and `saturated` (0-dim int64) is
    increased by the number of finite values clipped. `partial_sums` is made by `new_partial_sums`.

    `guess`, from `new_guess`, changes no result: it remembers the tensor's scale for the next cast.

    With `packed`, for MXFP8's blocks, the scales are written as its GEMM reads them. An `out` keeps its own layout.

    `outliers` make the result wider; see `fp8.kernels.outliers`.
    """
    if out is not None:
        _check_out(out, format, block)
    q = out or ScaledTensor.empty(
        cast_shape(x.shape, block, outliers), format, block, x.device, packed=packed
    )
    _cast(
        x,
        q,
        None,
        given=scale,
        amax=amax,
        saturated=saturated,
        partial_sums=partial_sums,
        guess=guess,
        outliers=outliers,
    )
    return q


def quantize_both(
    x: Tensor | ScaledTensor | Produced | Heads,
    format: Format,
    block: Block | None = None,
    *,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    saturated: Tensor | None = None,
    out: ScaledTensor | None = None,
    column_sums: Tensor | None = None,
    partial_sums: Tensor | None = None,
    guess: Tensor | None = None,
    packed: bool = False,
    outliers: Outliers | None = None,
) -> tuple[ScaledTensor, ScaledTensor]:
    """`quantize` of `x` (into `out`) and of its transposed matrix, with `block` applied to each.

    Write `(1, -1)` for one scale per row of each result. A clipped value is counted once. `column_sums`
    (FP32 [cols]) receives the sums of the values before rounding, which is the gradient of a bias.
    `outliers` are appended to the first result alone.
    """
    shape = x.shape
    device = x.device
    if out is not None:
        _check_out(out, format, block)
    q = out or ScaledTensor.empty(cast_shape(shape, block, outliers), format, block, device, packed=packed)
    qt = ScaledTensor.empty(matrix_shape(shape)[::-1], format, block, device, packed=q.scale.dtype == PACKED)
    if column_sums is not None and partial_sums is None:
        partial_sums = new_partial_sums(shape, device)
    _cast(
        x,
        q,
        qt,
        given=scale,
        amax=amax,
        saturated=saturated,
        partial_sums=partial_sums,
        guess=guess,
        outliers=outliers,
    )
    if column_sums is not None and partial_sums is not None:
        check_tensor("column_sums", column_sums, partial_sums.shape[1:], torch.float32, device)
        torch.sum(partial_sums, 0, out=column_sums)
    return q, qt


def quantize_transposed(
    x: Tensor | ScaledTensor | Produced | Heads,
    format: Format,
    block: Block | None = None,
    *,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    saturated: Tensor | None = None,
    out: ScaledTensor | None = None,
    packed: bool = False,
) -> ScaledTensor:
    """`quantize` of the transposed matrix of `x`.

    An FP8 `x` that already has this format, and a block of None or (128, 128), keeps its codes and scales.
    """
    if out is not None:
        _check_out(out, format, block)
    qt = out or ScaledTensor.empty(matrix_shape(x.shape)[::-1], format, block, x.device, packed=packed)
    keeps_scales = (
        scale is None
        and isinstance(x, ScaledTensor)
        and (x.data.dtype, x.block) == (format.dtype, qt.block)
        and qt.block in (None, (SEGMENT, SEGMENT))
    )
    _cast(x, None, qt, given=scale, amax=amax, saturated=saturated, keeps_scales=keeps_scales)
    return qt


def cast_shape(shape: Sequence[int], block: Block | None, outliers: Outliers | None) -> Sequence[int]:
    return shape if outliers is None else (*shape[:-1], widened(shape[-1], len(outliers.channels), block))


@torch.inference_mode(False)
def new_guess(device: torch.device) -> Tensor:
    """The memory of one place in a model where tensors are cast with one scale, one after the other.

    A cast tries the last scale while it measures, and reads its input a second time only if that was wrong.
    """
    guess = torch.zeros(GUESS_WORDS, dtype=torch.int32, device=device)
    guess.view(torch.float32)[SCALE].fill_(1.0)
    return guess


def guess_counts(guess: Tensor) -> tuple[int, int]:
    """How many casts have used a guess, and for how many it was wrong. Waits for the device."""
    words = guess.tolist()
    return words[CASTS], words[MISSES]


def new_partial_sums(shape: Sequence[int], device: torch.device) -> Tensor:
    """Room for the column sums of each 128 rows of a cast's values, before rounding."""
    rows, cols = matrix_shape(shape)
    return torch.empty(-(-rows // SEGMENT), cols, dtype=torch.float32, device=device)


def normalized(x: Tensor, gain: Tensor, shift: Tensor | None, eps: float) -> Produced:
    """LayerNorm of the rows of a matrix, or without `shift` RMSNorm, for a cast to compute."""
    x = as_matrix(x)
    mean, rstd = _statistics(x, eps=eps, centered=shift is not None)
    return Produced(Production.NORM, x, shift, gain=gain, mean=mean, rstd=rstd)


@replayed
def _statistics(x: Tensor, *, eps: float, centered: bool) -> tuple[Tensor, Tensor]:
    mean = torch.empty(x.shape[0], dtype=torch.float32, device=x.device)
    rstd = torch.empty_like(mean)
    row_statistics(x, eps, centered, mean, rstd)
    return mean, rstd


def finite_amax(x: Tensor | ScaledTensor) -> Tensor:
    """The largest finite |x| as a 0-dim FP32 tensor; 0 if there is none."""
    amax = torch.zeros((), dtype=torch.float32, device=x.device)
    casts.raise_amax(*_source(x), amax)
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
    if data.dim() != 2:
        raise ValueError(f"data must be [messages, values]; got shape {tuple(data.shape)}")
    if out is None:
        out = torch.empty(data.shape[1], dtype=dtype, device=data.device)
    decoding.decode_sum(data, scale, float(multiplier), out)
    if data.numel() == 0:
        out.detach().zero_()
    return out


def accumulate(acc: ScaledTensor, x: Tensor | ScaledTensor, *, key: int, overwrite: bool = False) -> None:
    """`acc += x` (or `acc = x`) in place, with fresh scales and stochastic rounding.

    `acc` is E4M3 with block (1, 128). The random bits depend on `key` and the element's index alone.
    """
    if acc.format != E4M3 or acc.block != (1, SEGMENT):
        raise ValueError(f"acc must be E4M3 with block (1, 128); got {acc.format} with block {acc.block}")
    gradients.accumulate(*_source(x), acc.data, acc.scale, signed_key(key), overwrite)


def _source(x: Tensor | ScaledTensor) -> tuple[Tensor, Tensor | None, int, int]:
    if isinstance(x, Tensor):
        return x, None, WHOLE, WHOLE
    return x.data, x.scale, *(x.block or (WHOLE, WHOLE))


def _check_out(out: ScaledTensor, format: Format, block: Block | None) -> None:
    if not isinstance(format, Format):
        raise TypeError(f"format must be fp8.E4M3 or fp8.E5M2, not {format!r}")
    if out.block != block and out.block != checked_block(block):
        raise ValueError(f"out has block {out.block}, but the cast was asked for block {block}")
    if out.data.dtype != format.dtype:
        raise ValueError(f"out.data must be {format.dtype}; got {out.data.dtype}")


def _cast(
    x: Tensor | ScaledTensor | Produced | Heads,
    q: ScaledTensor | None,
    qt: ScaledTensor | None,
    *,
    given: Tensor | None,
    amax: Tensor | None,
    saturated: Tensor | None,
    partial_sums: Tensor | None = None,
    guess: Tensor | None = None,
    keeps_scales: bool = False,
    outliers: Outliers | None = None,
) -> None:
    first = q or qt
    assert first is not None
    if given is not None and first.block is not None:
        raise ValueError(
            f"a given scale covers the whole tensor and needs block=None; got block {first.block}"
        )
    if isinstance(x, ScaledTensor):
        given = x.scale if keeps_scales else given
        if q is not None and q.scale is x.scale:
            # Kernels write the new scales before they have read all of the old ones.
            x = ScaledTensor(x.data, x.scale.clone(memory_format=torch.contiguous_format), x.block)
    results = (  # the fields of `Results`
        *((None, None) if q is None else (q.data, q.scale)),
        *((None, None) if qt is None else (qt.data, qt.scale)),
        *(first.block or (WHOLE, WHOLE)),
        given,
        amax,
        saturated,
        guess,
        *(outliers or (None, False)),
    )
    if partial_sums is not None and isinstance(x, (Tensor, ScaledTensor)):
        x = Produced(Production.COPY, as_matrix(x if isinstance(x, Tensor) else x.dequantize()))
    if isinstance(x, Produced):
        tensors = x.x, x.shift, x.upstream, x.gain, x.mean, x.rstd, x.x_scale, x.saved, x.saved_scale
        casts.cast_produced(*tensors, int(x.kind), partial_sums, *results)
    elif isinstance(x, Heads):
        casts.cast_heads(*x, partial_sums, *results)
    else:
        casts.cast(*_source(x), *results)
    if first.data.numel() == 0:
        for result in (q, qt):
            if result is not None and not result.packed:
                result.scale.fill_(MIN_SCALE if given is None or given.dim() else given)
