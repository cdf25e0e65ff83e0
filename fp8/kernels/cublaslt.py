"""FP8 GEMMs from the cuBLASLt that torch has loaded.

Unlike `torch._scaled_mm`, they can add to their output, have the workspace that NVIDIA advises, and describe a
product and search for its algorithm only once.

cuBLASLt's matrices are column-major, so `out = a @ b.T` is given to it as `out.T = b @ a.T`: its A is our `b`,
transposed, and its B is our `a`. The numbers below are those of cublasLt.h.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import threading
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_float, c_int, c_int8, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from fp8.formats import E4M3, E5M2
from fp8.kernels import dispatch

NAME = "cublasLtMatmul"

# cublasLtMatmulMatrixScale_t
PER_TENSOR = 0
PER_RUN = 2  # from CUDA 12.8
PER_ROW = 3  # from CUDA 12.9, like the next
PER_SEGMENT = 4

# cublasLtMatmulDescAttributes_t
_TRANSPOSE_A = 3
_EPILOGUE = 7
_BIAS = 8
_A_SCALE = 17
_B_SCALE = 18
_FAST_ACCUMULATION = 25
_BIAS_TYPE = 26
_A_SCALE_MODE = 31
_B_SCALE_MODE = 32

# cublasLtMatrixLayoutAttribute_t
_ROWS = 2
_COLUMNS = 3
_COLUMN_STRIDE = 4

# cublasLtMatmulPreferenceAttributes_t
_MOST_WORKSPACE = 1
_REDUCTION_SCHEMES = 3
_ALIGNMENTS = (5, 6, 7, 8)  # of A, B, C and D

_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14, E4M3.dtype: 28, E5M2.dtype: 29}
_COMPUTE_IN_FP32 = 68  # cublasComputeType_t
_TRANSPOSE = 1  # cublasOperation_t
_ADD_BIAS = 4  # cublasLtEpilogue_t
_REDUCE_IN_FP32 = 2  # cublasLtReductionScheme_t

_Value = c_int8 | c_int32 | c_int64 | c_uint32 | c_uint64 | c_void_p  # of an attribute

WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises from Hopper on
_POINTERS = struct.Struct("8P")  # of one call

# Threads share the descriptors, and a stream's workspace between the kernels of one product.
_lock = threading.RLock()
_workspaces: dict[tuple[int, int], Tensor] = {}  # by GPU and stream


class Refused(RuntimeError):
    """cuBLASLt is absent or has no kernel for a product. Nothing was changed."""


class _Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


class Problem(NamedTuple):
    """`out = a @ b.T + bias`, or `out += a @ b.T`, for [m, k] and [n, k]. A bias has the output's 16-bit dtype.

    All tensors are contiguous, and they and their sides are at multiples of 16. Scales per segment are [k / 128, m]
    and [k / 128, n], and those per run are packed.
    """

    m: int
    n: int
    k: int
    a_dtype: torch.dtype
    b_dtype: torch.dtype
    out_dtype: torch.dtype
    scaling: int
    has_bias: bool
    fast_accumulate: bool
    accumulate: bool
    b_by_columns: bool = False  # whether it is `b.T` that is contiguous, which Blackwell allows


class Matmul:
    """The descriptors and the algorithm of one `Problem` on one GPU. It and its methods may raise `Refused`."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self._problem = problem
        self._device = device
        self._gpu = device.index
        self._library = _library()
        self._operation = _describe_operation(problem)
        self._layouts = _describe_matrices(problem)
        weakref.finalize(self, _destroy, self._library, self._operation, self._layouts).atexit = False
        # A call sets these all at once, and the arguments refer to them.
        self._pointers = bytearray(_POINTERS.size)
        each = [c_void_p.from_buffer(self._pointers, start) for start in range(0, _POINTERS.size, 8)]
        self._a, self._a_scale, self._b, self._b_scale = each[:4]
        self._out, self._bias, self._workspace, self._stream = each[4:]
        pointers = {_A_SCALE: self._b_scale, _B_SCALE: self._a_scale}
        if problem.has_bias:
            pointers[_BIAS] = self._bias
        self._settings = [(self._operation, name, *_sized(pointer)) for name, pointer in pointers.items()]
        self._arguments: tuple[object, ...] = ()

    def prepare(self, a: int, a_scale: int, b: int, b_scale: int, out: int, bias: int = 0) -> None:
        """Searches for the algorithm, which wants to see the scales. It takes the tensors' addresses, as `run` does."""
        with _lock, torch.cuda.device(self._gpu) if self._device.type == "cuda" else contextlib.nullcontext():
            _POINTERS.pack_into(self._pointers, 0, a, a_scale, b, b_scale, out, bias, 0, 0)
            for setting in self._settings:
                _call("cublasLtMatmulDescSetAttribute", *setting)
            self._arguments = self._arguments_for(self._search())

    def run(self, a: int, a_scale: int, b: int, b_scale: int, out: int, bias: int = 0) -> None:
        if torch._C._cuda_getDevice() != self._gpu:
            with torch.cuda.device(self._gpu):
                self.run(a, a_scale, b, b_scale, out, bias)
            return
        stream = torch._C._cuda_getCurrentRawStream(self._gpu)
        workspace = _workspaces.get((self._gpu, stream))
        if workspace is None:
            workspace = _new_workspace(self._device, stream)
        with _lock:
            _POINTERS.pack_into(
                self._pointers, 0, a, a_scale, b, b_scale, out, bias, workspace.data_ptr(), stream
            )
            for setting in self._settings:
                if status := self._library.cublasLtMatmulDescSetAttribute(*setting):
                    raise Refused(f"cublasLtMatmulDescSetAttribute returned status {status}")
            if status := self._library.cublasLtMatmul(*self._arguments):
                raise Refused(f"{NAME} returned status {status}")

    def _arguments_for(self, found: _Heuristic) -> tuple[object, ...]:
        b_layout, a_layout, out_layout = self._layouts
        alpha = c_float(1.0)
        beta = c_float(1.0 if self._problem.accumulate else 0.0)
        return (
            *(_handle(self._device), self._operation),
            *(byref(alpha), self._b, b_layout, self._a, a_layout),
            *(byref(beta), self._out, out_layout, self._out, out_layout),
            *(byref(found.algorithm), self._workspace, c_size_t(WORKSPACE_BYTES), self._stream),
        )

    def _search(self) -> _Heuristic:
        wishes = _create("cublasLtMatmulPreferenceCreate")
        values: Mapping[int, _Value] = {
            _MOST_WORKSPACE: c_uint64(WORKSPACE_BYTES),
            _REDUCTION_SCHEMES: c_uint32(_REDUCE_IN_FP32),
            **dict.fromkeys(_ALIGNMENTS, c_uint32(16)),
        }
        found = _Heuristic()
        count = c_int()
        layouts = (*self._layouts, self._layouts[2])
        try:
            for attribute, value in values.items():
                _call("cublasLtMatmulPreferenceSetAttribute", wishes, attribute, *_sized(value))
            query = (_handle(self._device), self._operation, *layouts, wishes)
            _call("cublasLtMatmulAlgoGetHeuristic", *query, 1, byref(found), byref(count))
        finally:
            _call("cublasLtMatmulPreferenceDestroy", wishes)
        if not count.value:
            raise Refused("cuBLASLt has no algorithm for this product")
        return found


class Extent(NamedTuple):
    """Of one product: its sides, and how far apart its operands' rows lie. All are multiples of 16."""

    m: int
    k: int
    a_stride: int
    b_stride: int


class ResizableMatmul(Matmul):
    """Keeps the algorithm of its `Problem` for products with another m or k, whose operands may be column slices."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        super().__init__(problem, device)
        b_layout, a_layout, out_layout = self._layouts
        b_stride = problem.n if problem.b_by_columns else problem.k
        self._extent = Extent(problem.m, problem.k, a_stride=problem.k, b_stride=b_stride)
        self._size = c_int64()
        # Where each of an `Extent`'s fields is described.
        self._places = (
            ((a_layout, _COLUMNS), (out_layout, _COLUMNS)),
            ((a_layout, _ROWS), (b_layout, _COLUMNS if problem.b_by_columns else _ROWS)),
            ((a_layout, _COLUMN_STRIDE),),
            ((b_layout, _COLUMN_STRIDE),),
        )
        self._sized_size = _sized(self._size)

    def run_at(self, extent: Extent, addresses: Sequence[int]) -> None:
        with _lock:
            for size, described, places in zip(extent, self._extent, self._places, strict=True):
                if size != described:
                    self._size.value = size
                    for layout, attribute in places:
                        _call("cublasLtMatrixLayoutSetAttribute", layout, attribute, *self._sized_size)
            self._extent = extent
            self.run(*addresses)


def count_matmul(flops: int, *addresses: int) -> None:
    """What stands for a `Matmul` on the meta device."""
    for observer in dispatch.observers:
        observer(NAME, 1, flops)


def _new_workspace(device: torch.device, stream: int) -> Tensor:
    workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    if not torch.cuda.is_current_stream_capturing():  # a graph's memory must not be shared with other graphs
        _workspaces[device.index, stream] = workspace
    return workspace


def _describe_operation(problem: Problem) -> c_void_p:
    settings: dict[int, _Value] = {} if problem.b_by_columns else {_TRANSPOSE_A: c_int32(_TRANSPOSE)}
    if problem.scaling != PER_TENSOR:
        settings[_A_SCALE_MODE] = settings[_B_SCALE_MODE] = c_int32(problem.scaling)
    if problem.fast_accumulate:
        settings[_FAST_ACCUMULATION] = c_int8(1)
    if problem.has_bias:
        settings[_EPILOGUE] = c_uint32(_ADD_BIAS)
        settings[_BIAS_TYPE] = c_int32(_TYPES[problem.out_dtype])
    operation = _create("cublasLtMatmulDescCreate", _COMPUTE_IN_FP32, _TYPES[torch.float32])
    for name, value in settings.items():
        _call("cublasLtMatmulDescSetAttribute", operation, name, *_sized(value))
    return operation


def _describe_matrices(problem: Problem) -> list[c_void_p]:
    """cuBLASLt's A, B and D."""
    m = problem.m
    n = problem.n
    k = problem.k
    b_sides = (n, k) if problem.b_by_columns else (k, n)
    return [
        _create("cublasLtMatrixLayoutCreate", _TYPES[dtype], c_uint64(rows), c_uint64(cols), c_int64(rows))
        for dtype, rows, cols in (
            (problem.b_dtype, *b_sides),
            (problem.a_dtype, k, m),
            (problem.out_dtype, n, m),
        )
    ]


def _destroy(library: ctypes.CDLL, operation: c_void_p, layouts: list[c_void_p]) -> None:
    library.cublasLtMatmulDescDestroy(operation)
    for layout in layouts:
        library.cublasLtMatrixLayoutDestroy(layout)


@functools.cache
def _library() -> ctypes.CDLL:
    major = str(torch.version.cuda).split(".")[0]
    try:
        return ctypes.CDLL(f"libcublasLt.so.{major}", mode=os.RTLD_NOLOAD)
    except OSError as error:
        raise Refused(f"torch has not loaded cuBLASLt as a shared library: {error}") from None


def _call(function: str, *args: object) -> None:
    if status := getattr(_library(), function)(*args):
        raise Refused(f"{function} returned status {status}")


def _create(function: str, *args: object) -> c_void_p:
    created = c_void_p()
    _call(function, byref(created), *args)
    return created


@functools.cache
def _handle(device: torch.device) -> c_void_p:
    return _create("cublasLtCreate")


def _sized(value: _Value) -> tuple[object, c_size_t]:
    return byref(value), c_size_t(ctypes.sizeof(value))
