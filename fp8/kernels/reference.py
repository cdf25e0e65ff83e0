"""Every kernel in plain PyTorch: what the native ones are compared with, and their fallback."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8.formats import E4M3, format_of
from fp8.kernels.operand import SEGMENT, WHOLE, AdamConstants, AdamState, Operand, block_count
from fp8.kernels.producers import Produced
from fp8.kernels.rounding import encode_nearest, finite_magnitude, random_bits, round_stochastic, scale_for

_PIECE = 1 << 20  # elements per step of a reduction, which bounds its temporaries


def _sides(x: Operand) -> tuple[int, int]:
    rows, cols = x.data.shape
    return (
        rows if x.block_rows == WHOLE else min(x.block_rows, rows),
        cols if x.block_cols == WHOLE else min(x.block_cols, cols),
    )


def _scale_grid(x: Operand) -> Tensor:
    assert x.scale is not None
    rows, cols = x.data.shape
    return x.scale.view(block_count(rows, x.block_rows), block_count(cols, x.block_cols))


def _element_scales(x: Operand) -> Tensor:
    """The scales, expanded until they broadcast against the data."""
    scale = _scale_grid(x)
    for dim, side in enumerate(_sides(x)):
        if scale.shape[dim] > 1:
            scale = scale.repeat_interleave(side, dim).narrow(dim, 0, x.data.shape[dim])
    return scale


def values(x: Operand) -> Tensor:
    """The FP32 values that an operand stands for."""
    return x.data.float() if x.scale is None else x.data.float() * _element_scales(x)


def _set_scales(q: Operand, x: Tensor) -> None:
    rows, cols = _sides(q)
    padded = F.pad(finite_magnitude(x), (0, -x.shape[1] % cols, 0, -x.shape[0] % rows))
    amax = padded.reshape(-1, rows, padded.shape[1] // cols, cols).amax((1, 3))
    _scale_grid(q).copy_(scale_for(amax, format_of(q.data.dtype)))


def _raise_amax(amax: Tensor | None, x: Tensor) -> None:
    if amax is not None:
        amax.copy_(torch.maximum(amax, finite_magnitude(x).max()))


def _logical_index(like: Tensor, first: int, full_cols: int) -> Tensor:
    rows, cols = (torch.arange(size, device=like.device) for size in like.shape)
    return first + rows[:, None] * full_cols + cols


def _sqrt(x: Tensor) -> Tensor:
    """Correctly rounded, which the vector math library behind torch's FP32 root does not promise."""
    return x.double().sqrt().float()


class Reference:
    """The kernel interface. No operand is empty, and all of them are on one device."""

    def __init__(self, reason: str) -> None:
        self.description = f"PyTorch reference ({reason})"

    def cast(
        self,
        x: Operand,
        q: Operand | None,
        qt: Operand | None,
        given: Tensor | None,
        amax: Tensor | None,
        saturated: Tensor | None,
    ) -> None:
        """Write `x` to `q` and its transpose to `qt`, scales included.

        `given` holds scales to use instead of fresh ones: one for the tensor, or one per 128x128 tile of `x`.
        """
        source = values(x)
        _raise_amax(amax, source)
        for target, transposed in ((q, False), (qt, True)):
            if target is None:
                continue
            matrix = source.T if transposed else source
            if given is None:
                _set_scales(target, matrix)
            else:
                _scale_grid(target).copy_(given.t() if transposed else given)
            codes, clipped = encode_nearest(matrix, _element_scales(target), format_of(target.data.dtype))
            target.data.view(torch.uint8).copy_(codes)
        if saturated is not None:
            saturated.add_(clipped.sum())

    def cast_produced(self, x: Produced, column_sums: Tensor | None, *results: Any) -> None:
        """`cast` with these `results` as its other arguments. `column_sums` has a row for each 128 rows."""
        source = x.values()
        if column_sums is not None:
            column_sums.copy_(
                F.pad(source, (0, 0, 0, -len(source) % SEGMENT)).unflatten(0, (-1, SEGMENT)).sum(1)
            )
        self.cast(Operand(source), *results)

    def row_statistics(self, x: Tensor, eps: float, centered: bool, mean: Tensor, rstd: Tensor) -> None:
        x = x.float()
        mean.copy_(x.mean(dim=1) if centered else x.new_zeros(()))
        rstd.copy_(torch.rsqrt((x - mean[:, None]).square().mean(dim=1) + eps))

    def raise_amax(self, x: Operand, amax: Tensor) -> None:
        _raise_amax(amax, values(x))

    def decode(self, x: Operand, out: Tensor) -> None:
        out.copy_(values(x))

    def decode_sum(self, data: Tensor, scale: Tensor, multiplier: float, out: Tensor) -> None:
        """`data` [k, n] and `scale` [k, ceil(n / 128)] have contiguous rows; `out` is [1, n]."""
        total = values(Operand(data[:1], scale[0], 1, SEGMENT))
        for row in range(1, len(data)):
            total += values(Operand(data[row : row + 1], scale[row], 1, SEGMENT))
        out.copy_(total * multiplier)

    def accumulate(self, acc: Operand, x: Operand, key: int, overwrite: bool) -> None:
        total = values(x) if overwrite else values(acc) + values(x)
        _set_scales(acc, total)
        noise = random_bits(key, _logical_index(total, 0, total.shape[1]))[2]
        acc.data.copy_(round_stochastic(total * _element_scales(acc).reciprocal(), E4M3.dtype, noise))

    def adamw(self, states: Sequence[AdamState], c: AdamConstants) -> None:
        for s in states:
            grad = values(s.grad) * c.grad_scale
            m, v = s.exp_avg.float(), s.exp_avg_sq.float()
            compact = s.exp_avg.dtype == E4M3.dtype
            if compact:
                m = m * _sqrt(v)
            m = m + (grad - m) * c.one_minus_beta1
            v = v * c.beta2 + grad * c.one_minus_beta2 * grad
            if compact or s.master.dtype != torch.float32:
                noise = random_bits(s.key, _logical_index(m, s.first_index, s.full_cols))
            if compact:
                v = round_stochastic(v, torch.bfloat16, noise[1])
            root = _sqrt(v.float())
            master = s.master.float() * s.decay - m * c.step_size / (root * c.root_correction + c.eps)
            if s.master.dtype != torch.float32:
                master = round_stochastic(master, s.master.dtype, noise[0])
            if compact:
                m = round_stochastic(torch.where(root == 0, 0.0, m / root), E4M3.dtype, noise[2])
            s.master.copy_(master)
            s.exp_avg.copy_(m)
            s.exp_avg_sq.copy_(v)
            if s.weight is not None:
                s.weight.copy_(master)
            _raise_amax(s.amax, master.float())

    def add_squares(self, tensors: Sequence[Operand], partials: Tensor) -> None:
        """Add the tensors' sum of squares to the float64 `partials`, spread over them in any fixed way."""
        for x in tensors:
            rows, cols = x.data.shape
            if x.scale is None:
                for piece in x.data.view(-1).split(_PIECE):
                    partials[0] += piece.double().square().sum()
                continue
            grid, (block_rows, block_cols) = _scale_grid(x), _sides(x)
            height = max(1, _PIECE // cols)
            for top in range(0, rows, height):
                bands = torch.arange(top, min(top + height, rows), device=grid.device) // block_rows
                band = Operand(x.data[top : top + height], grid[bands], 1, block_cols)
                partials[0] += values(band).double().square().sum()
