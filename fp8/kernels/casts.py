"""The kernels that cast to FP8, and the one that measures a tensor for them."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8.formats import format_of
from fp8.kernels.dispatch import kernels_for
from fp8.kernels.fields import DTYPES, SOURCE, Field, announce_block, matrix, readable, whole_rows
from fp8.kernels.launch import Kernel
from fp8.kernels.operand import (
    SEGMENT,
    WHOLE,
    Operand,
    block_count,
    check_operand,
    check_tensor,
    matrix_operand,
    matrix_shape,
)
from fp8.kernels.producers import Produced, Production
from fp8.kernels.reference import element_scales, raise_to_amax, scale_grid, set_scales, values
from fp8.kernels.rounding import encode_nearest

_PER_TENSOR, _PER_BAND, _PER_SEGMENT, _PER_TILE = range(4)
_RESULTS = (
    "Tensor(a!)? q, Tensor(b!)? q_scale, Tensor(c!)? qt, Tensor(d!)? qt_scale, "
    "int block_rows, int block_cols, Tensor? given, Tensor(e!)? amax, Tensor(f!)? saturated"
)


class _Results(NamedTuple):
    """The matrix goes to `q` and its transpose to `qt`, scales included.

    `given` holds scales to use instead of fresh ones: one for the tensor, or one per 128x128 tile of the source.
    """

    q: Tensor | None
    q_scale: Tensor | None
    qt: Tensor | None
    qt_scale: Tensor | None
    block_rows: int
    block_cols: int
    given: Tensor | None
    amax: Tensor | None
    saturated: Tensor | None

    def operands(self) -> list[Operand | None]:
        pairs = (self.q, self.q_scale), (self.qt, self.qt_scale)
        return [None if q is None else Operand(q, scale, *self[4:6]) for q, scale in pairs]

    def fields(self, shape: torch.Size, device: torch.device) -> list[Field] | None:
        q, qt = self.operands()
        results = [result for result in (q, qt) if result is not None]
        for result, expected in ((q, shape), (qt, matrix_shape(shape)[::-1])):
            if result is not None:
                check_tensor("out.data", result.data, expected, results[0].data.dtype, device)
                check_operand("out", result)
        if self.given is not None:
            tiles = tuple(block_count(side, SEGMENT) for side in matrix_shape(shape))
            check_tensor(
                "scale", self.given, () if self.block_rows == WHOLE else tiles, torch.float32, device
            )
        for name, dtype in (("amax", torch.float32), ("saturated", torch.int64)):
            if (counter := getattr(self, name)) is not None:
                check_tensor(name, counter, (), dtype, device)
        if self.block_rows == WHOLE:
            scaling = _PER_TENSOR
        elif self.block_cols == SEGMENT and self.block_rows in (1, SEGMENT):
            scaling = _PER_SEGMENT if self.block_rows == 1 else _PER_TILE
        elif all(map(whole_rows, results)):
            scaling = _PER_BAND
        else:
            announce_block(results[0])
            return None
        return [*matrix(q), *matrix(qt), scaling, self.given, self.amax, self.saturated]

    def write(self, source: Tensor) -> None:
        raise_to_amax(self.amax, source)
        for result, transposed in zip(self.operands(), (False, True), strict=True):
            if result is None:
                continue
            target, oriented = matrix_operand(*result), source.T if transposed else source
            if self.given is None:
                set_scales(target, oriented)
            else:
                scale_grid(target).copy_(self.given.t() if transposed else self.given)
            codes, clipped = encode_nearest(oriented, element_scales(target), format_of(target.data.dtype))
            target.data.view(torch.uint8).copy_(codes)
        if self.saturated is not None:
            self.saturated.add_(clipped.sum())


def _cast_layout(*args: Any) -> list[Field] | None:
    x = Operand(*args[:4])
    check_operand("x", x)
    results = _Results(*args[4:]).fields(x.data.shape, x.data.device)
    return [*matrix(x), *results] if results is not None and readable(x) else None


def _cast_reference(*args: Any) -> None:
    _Results(*args[4:]).write(values(matrix_operand(*args[:4])))


cast = Kernel("cast", f"{SOURCE}, {_RESULTS}", layout=_cast_layout, reference=_cast_reference)


def _produced_layout(*args: Any) -> list[Field] | None:
    x, sums = Produced(Production(args[6]), *args[:6]), args[7]
    x.check()
    rows, cols = x.shape
    if sums is not None:
        check_tensor("partial_sums", sums, (block_count(rows, SEGMENT), cols), torch.float32, x.device)
    results = _Results(*args[8:]).fields(x.shape, x.device)
    # A CUDA thread takes 8 columns, which must all lie in one half of a SwiGLU.
    if x.kind == Production.SWIGLU and x.x.shape[1] % 16 and kernels_for(x.device).variant == "cuda":
        warnings.warn(
            "fp8: a SwiGLU whose width is no multiple of 8 is not fused into its cast.", stacklevel=2
        )
        return None
    if results is None:
        return None
    inputs = [field for part in (x.x, x.upstream, x.gain, x.shift) for field in matrix(part)]
    return [0, 0, DTYPES[torch.float32], rows, cols, 1, 1, *results, x.kind, *inputs, x.mean, x.rstd, sums]


def _produced_reference(*args: Any) -> None:
    source, sums = Produced(Production(args[6]), *args[:6]).values(), args[7]
    if sums is not None:
        sums.copy_(F.pad(source, (0, 0, 0, -len(source) % SEGMENT)).unflatten(0, (-1, SEGMENT)).sum(1))
    _Results(*args[8:]).write(source)


cast_produced = Kernel(
    "cast_produced",
    "Tensor x, Tensor? shift, Tensor? upstream, Tensor? gain, Tensor? mean, Tensor? rstd, int kind, "
    f"Tensor(g!)? partial_sums, {_RESULTS}",
    layout=_produced_layout,
    reference=_produced_reference,
)


def _amax_layout(*args: Any) -> list[Field] | None:
    x, amax = Operand(*args[:4]), args[4]
    check_operand("x", x)
    check_tensor("amax", amax, (), torch.float32, x.data.device)
    return [*matrix(x), amax] if readable(x) else None


def _amax_reference(*args: Any) -> None:
    raise_to_amax(args[4], values(matrix_operand(*args[:4])))


raise_amax = Kernel(
    "raise_amax", f"{SOURCE}, Tensor(a!) amax", layout=_amax_layout, reference=_amax_reference
)
