"""The arguments that all casts end with: where the results go, and how they are scaled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8.formats import E4M3, format_of
from fp8.kernels.fields import Field, announce_block, matrix, whole_rows
from fp8.kernels.launch import Cost, bytes_of
from fp8.kernels.operand import (
    RUN,
    SEGMENT,
    WHOLE,
    Operand,
    block_count,
    check_operand,
    check_tensor,
    matrix_operand,
    matrix_shape,
)
from fp8.kernels.outliers import Outliers, append_outliers
from fp8.kernels.reference import element_scales, raise_to_amax, scale_grid, set_scales
from fp8.kernels.rounding import encode_nearest, finite_magnitude, scale_for
from fp8.scaling import widened

RESULTS = (
    "Tensor(a!)? q, Tensor(b!)? q_scale, Tensor(c!)? qt, Tensor(d!)? qt_scale, int block_rows, int block_cols, "
    "Tensor? given, Tensor(e!)? amax, Tensor(f!)? saturated, Tensor(h!)? guess=None, "
    "Tensor? channels=None, bool residual_first=False"
)
_TRY_AND_SETTLE = 3  # both of `Phase` in csrc/common/api.h
GUESS_WORDS = 5  # the int32s of a `Guess` there, of which these three are read here
SCALE = 0  # the bits of a float
CASTS = 3
MISSES = 4
_SECTOR_BYTES = 32  # the least that a GPU reads

_PER_TENSOR, _PER_BAND, _PER_SEGMENT, _PER_TILE, _PER_RUN, _PER_SQUARE = range(6)
# The blocks whose scales a kernel finds as it casts.
_WITHIN_A_TILE = {
    (1, SEGMENT): _PER_SEGMENT,
    (SEGMENT, SEGMENT): _PER_TILE,
    (1, RUN): _PER_RUN,
    (RUN, RUN): _PER_SQUARE,
}


class Results(NamedTuple):
    """The matrix goes to `q` and its transpose to `qt`, scales included.

    `given` holds scales to use instead of fresh ones: one for the tensor, or one per 128x128 tile of the source.
    The last two fields are those of `Outliers`, which make `q` wider.
    """

    q: Tensor | None
    q_scale: Tensor | None
    qt: Tensor | None
    qt_scale: Tensor | None
    block_rows: int
    block_cols: int
    given: Tensor | None = None
    amax: Tensor | None = None
    saturated: Tensor | None = None
    guess: Tensor | None = None
    channels: Tensor | None = None
    residual_first: bool = False

    @classmethod
    def from_arguments(cls, arguments: Sequence[object]) -> Results:
        """torch does not pass on the last ones, if they have their default values."""
        defaults = (cls._field_defaults[name] for name in cls._fields[len(arguments) :])
        return cls._make((*arguments, *defaults))

    @property
    def block(self) -> tuple[int, int]:
        return self.block_rows, self.block_cols

    def operands(self) -> list[Operand | None]:
        pairs = (self.q, self.q_scale), (self.qt, self.qt_scale)
        return [
            None if q is None else Operand(q, scale, self.block_rows, self.block_cols) for q, scale in pairs
        ]

    def fields(self, shape: torch.Size, device: torch.device) -> list[Field] | None:
        q, qt = self.operands()
        results = [result for result in (q, qt) if result is not None]
        count = self._count_channels(device)
        wide = (*shape[:-1], widened(shape[-1], count, self.block)) if count else shape
        for result, expected in ((q, wide), (qt, matrix_shape(shape)[::-1])):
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
        if self.guess is not None:
            check_tensor("guess", self.guess, (GUESS_WORDS,), torch.int32, device)
            if self.block_rows != WHOLE or self.given is not None:
                raise ValueError(
                    "a guess is for a fresh scale of the whole tensor: no block, and no given scale"
                )
        if self.block_rows == WHOLE:
            scaling = _PER_TENSOR
        elif self.block in _WITHIN_A_TILE:
            scaling = _WITHIN_A_TILE[self.block]
        elif all(map(whole_rows, results)):
            scaling = _PER_BAND
        else:
            announce_block(results[0])
            return None
        phases = 0 if self.guess is None else _TRY_AND_SETTLE
        counters = self.amax, self.saturated, self.guess, phases
        outliers = self.channels, count, int(self.residual_first)
        return [*matrix(q), *matrix(qt), scaling, self.given, *counters, *outliers]

    def write(self, source: Tensor) -> None:
        """The reference."""
        raise_to_amax(self.amax, source)
        given = self.given if self.guess is None else self._follow(self.guess, source)
        for result, transposed in zip(self.operands(), (False, True), strict=True):
            if result is None:
                continue
            target = matrix_operand(*result)
            oriented = source.T if transposed else F.pad(source, (0, target.data.shape[1] - source.shape[1]))
            if given is None:
                set_scales(target, oriented)
            else:
                scale_grid(target).copy_(given.t() if transposed else given)
            codes, clipped = encode_nearest(oriented, element_scales(target), format_of(target.data.dtype))
            target.data.view(torch.uint8).copy_(codes)
            if self.channels is not None and not transposed:
                append_outliers(target, source, Outliers(self.channels, self.residual_first))
        if self.saturated is not None:
            self.saturated.add_(clipped.sum())

    def cost(self, read: int, specialized: bool, produced: bool) -> Cost:
        """Of a source of `read` bytes, if a guess is right. `specialized` kernels are those of cast_whole.cu."""
        launches, moved = self._cost_of_codes(read, specialized, produced)
        if self.channels is None or self.q is None:
            return Cost(launches, moved)
        rows, cols = matrix_shape(self.q.shape)
        # Each channel's value and code lie in sectors of their own, and a gated activation reads two values.
        sectors = 3 if read >= 3 * rows * cols else 2
        return Cost(launches + 1, moved + rows * len(self.channels) * sectors * _SECTOR_BYTES)

    def _count_channels(self, device: torch.device) -> int:
        if self.channels is None:
            return 0
        count = self.channels.numel()
        check_tensor("outlier channels", self.channels, (count,), torch.int32, device)
        if not count or self.q is None or self.q.dtype != E4M3.dtype:
            raise ValueError(
                "outlier channels are one or more, of a cast to E4M3 that is not only transposed"
            )
        return count

    def _cost_of_codes(self, read: int, specialized: bool, produced: bool) -> Cost:
        results = [result for result in self.operands() if result is not None]
        whole = read + bytes_of(self.q, self.q_scale, self.qt, self.qt_scale)
        if self.guess is not None:
            return Cost(2, whole) if specialized else Cost(3, read + whole)
        if self.given is not None or self.block in _WITHIN_A_TILE:
            return Cost(1, whole)
        memsets = len(results) if produced or self.block_rows != WHOLE else 1
        return Cost(memsets + 2, read + whole)

    def _follow(self, guess: Tensor, source: Tensor) -> Tensor:
        """Does to the guess what a cast does, and returns its new scale."""
        dtype = next(result.data.dtype for result in self.operands() if result is not None)
        needed = scale_for(finite_magnitude(source).max(), format_of(dtype))
        scale = guess.view(torch.float32)[SCALE]
        guess[CASTS] += 1
        guess[MISSES] += needed != scale
        return scale.copy_(needed)
