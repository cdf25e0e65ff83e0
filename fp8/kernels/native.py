"""Call one variant of the native kernels, by packing the structs of csrc/common/api.h."""

from __future__ import annotations

import os
import struct
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8.formats import E4M3, E5M2
from fp8.kernels.library import Backend, team_launcher
from fp8.kernels.operand import SEGMENT, WHOLE, AdamConstants, AdamState, Operand
from fp8.kernels.producers import Produced, Production
from fp8.kernels.reference import Reference, values

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, E4M3.dtype: 3, E5M2.dtype: 4}
_PER_TENSOR, _PER_BAND, _PER_SEGMENT, _PER_TILE = range(4)

_MATRIX = struct.Struct("PP5q")
_CAST_TAIL = struct.Struct("qPPP")
_KIND = struct.Struct("q")
_PRODUCER_TAIL = struct.Struct("3P")
_STATISTICS_TAIL = struct.Struct("PPdq")
_POINTER = struct.Struct("P")
_DECODE_SUM_TAIL = struct.Struct("3qd")
_ACCUMULATE_TAIL = struct.Struct("2q")
_ADAM_HEADER = struct.Struct("7f4xq")
_ADAM_SLOT_TAIL = struct.Struct("5P6qf4x")
_SQUARES_HEADER = struct.Struct("Pq")
_CONTEXT = struct.Struct("PqPq")
_ABSENT = bytes(_MATRIX.size)

# OpenMP's threads do not survive a fork, and a child that asks for them waits forever.
_IMPORTING_PROCESS = os.getpid()
_announced_blocks: set[tuple[int, int]] = set()


def _pointer(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _whole_rows(x: Operand) -> bool:
    return x.block_cols == WHOLE or x.block_cols >= x.data.shape[1]


def _matrix(x: Operand | None) -> bytes:
    if x is None:
        return _ABSENT
    data, scale, block_rows, block_cols = x
    rows, cols = data.shape
    block_rows = rows if block_rows == WHOLE else min(block_rows, rows)
    scale_cols = (cols + SEGMENT - 1) // SEGMENT if block_cols == SEGMENT else 1
    return _MATRIX.pack(
        data.data_ptr(), _pointer(scale), _DTYPES[data.dtype], rows, cols, block_rows, scale_cols
    )


def _announce(x: Operand) -> None:
    block = (x.block_rows, x.block_cols)
    if block not in _announced_blocks:
        _announced_blocks.add(block)
        warnings.warn(
            f"fp8: block {block} runs on the slower PyTorch reference. "
            "Native kernels cover None, (1, 128), (128, 128) and (n, -1).",
            stacklevel=2,
        )


def _readable(x: Operand) -> bool:
    return x.block_cols == SEGMENT or _whole_rows(x)


def _source(x: Operand) -> Operand:
    """`x`, decoded first if the kernels cannot follow its blocks. The result must outlive the call."""
    if _readable(x):
        return x
    _announce(x)
    return Operand(values(x))


def _scaling(results: list[Operand]) -> int | None:
    _, _, block_rows, block_cols = results[0]
    if block_rows == WHOLE:
        return _PER_TENSOR
    if block_cols == SEGMENT and block_rows in (1, SEGMENT):
        return _PER_SEGMENT if block_rows == 1 else _PER_TILE
    return _PER_BAND if all(map(_whole_rows, results)) else None


class Native(Reference):
    """The native kernels, with the reference behind them for unusual blocks."""

    def __init__(self, variant: str, backend: Backend) -> None:
        self.description = f"native ({variant})"
        self._backend = backend
        self._team_launcher = team_launcher()

    def _run(self, kernel: Callable[[bytes, bytes], bytes | None], arguments: bytes, on: Tensor) -> None:
        if on.is_cuda:
            index = on.get_device()
            context = _CONTEXT.pack(0, 0, torch._C._cuda_getCurrentRawStream(index), index)
        else:
            threads = torch.get_num_threads() if os.getpid() == _IMPORTING_PROCESS else 1
            context = _CONTEXT.pack(self._team_launcher, threads, 0, 0)
        error = kernel(arguments, context)
        if error is not None:
            raise RuntimeError(f"an FP8 kernel failed on {on.device}: {error.decode()}")

    def cast(
        self,
        x: Operand,
        q: Operand | None,
        qt: Operand | None,
        given: Tensor | None,
        amax: Tensor | None,
        saturated: Tensor | None,
    ) -> None:
        results = [result for result in (q, qt) if result is not None]
        scaling = _scaling(results)
        if scaling is None:
            _announce(results[0])
            super().cast(x, q, qt, given, amax, saturated)
            return
        x = _source(x)
        tail = _CAST_TAIL.pack(scaling, _pointer(given), _pointer(amax), _pointer(saturated))
        self._run(self._backend.cast, _matrix(x) + _matrix(q) + _matrix(qt) + tail, x.data)

    def cast_produced(self, x: Produced, column_sums: Tensor | None, *results: Any) -> None:
        q, qt, *pointed = results
        scaling = _scaling([result for result in (q, qt) if result is not None])
        # A CUDA thread takes 8 columns, which must all lie in one half of a SwiGLU.
        straddles = x.kind == Production.SWIGLU and x.x.shape[1] % 16 and "cuda" in self.description
        if straddles:
            warnings.warn(
                "fp8: a SwiGLU whose width is no multiple of 8 is not fused into its cast.", stacklevel=2
            )
        if scaling is None or straddles:
            super().cast_produced(x, column_sums, *results)
            return
        inputs = (
            x.x,
            x.upstream,
            *(None if vector is None else vector[None] for vector in (x.gain, x.shift)),
        )
        parts = [
            _MATRIX.pack(0, 0, _DTYPES[torch.float32], *x.shape, 1, 1) + _matrix(q) + _matrix(qt),
            _CAST_TAIL.pack(scaling, *map(_pointer, pointed)) + _KIND.pack(x.kind),
            *(_matrix(None if matrix is None else Operand(matrix)) for matrix in inputs),
            _PRODUCER_TAIL.pack(*map(_pointer, (x.mean, x.rstd, column_sums))),
        ]
        self._run(self._backend.cast_produced, b"".join(parts), x.x)

    def row_statistics(self, x: Tensor, eps: float, centered: bool, mean: Tensor, rstd: Tensor) -> None:
        tail = _STATISTICS_TAIL.pack(mean.data_ptr(), rstd.data_ptr(), eps, centered)
        self._run(self._backend.row_statistics, _matrix(Operand(x)) + tail, x)

    def raise_amax(self, x: Operand, amax: Tensor) -> None:
        x = _source(x)
        self._run(self._backend.raise_amax, _matrix(x) + _POINTER.pack(amax.data_ptr()), amax)

    def decode(self, x: Operand, out: Tensor) -> None:
        if _readable(x):
            self._run(self._backend.decode, _matrix(x) + _matrix(Operand(out)), out)
        else:
            out.copy_(_source(x).data)

    def decode_sum(self, data: Tensor, scale: Tensor, multiplier: float, out: Tensor) -> None:
        count, size = data.shape
        first = _MATRIX.pack(
            data.data_ptr(), scale.data_ptr(), _DTYPES[data.dtype], 1, size, 1, scale.shape[1]
        )
        tail = _DECODE_SUM_TAIL.pack(count, data.stride(0), scale.stride(0), multiplier)
        self._run(self._backend.decode_sum, first + _matrix(Operand(out)) + tail, out)

    def accumulate(self, acc: Operand, x: Operand, key: int, overwrite: bool) -> None:
        x = _source(x)
        tail = _ACCUMULATE_TAIL.pack(key, overwrite)
        self._run(self._backend.accumulate, _matrix(acc) + _matrix(x) + tail, x.data)

    def adamw(self, states: Sequence[AdamState], c: AdamConstants) -> None:
        grads = [_source(s.grad) for s in states]
        parts = [_ADAM_HEADER.pack(*c, len(states))]
        for s, grad in zip(states, grads, strict=True):
            pointers = map(_pointer, (s.master, s.exp_avg, s.exp_avg_sq, s.weight, s.amax))
            weight_dtype = 0 if s.weight is None else _DTYPES[s.weight.dtype]
            dtypes = (_DTYPES[s.master.dtype], _DTYPES[s.exp_avg.dtype], weight_dtype)
            tail = _ADAM_SLOT_TAIL.pack(*pointers, *dtypes, s.key, s.first_index, s.full_cols, s.decay)
            parts += (_matrix(grad), tail)
        self._run(self._backend.adamw, b"".join(parts), states[0].master)

    def add_squares(self, tensors: Sequence[Operand], partials: Tensor) -> None:
        sources = [_source(x) for x in tensors]
        header = _SQUARES_HEADER.pack(partials.data_ptr(), len(sources))
        self._run(self._backend.add_squares, b"".join([header, *map(_matrix, sources)]), partials)
