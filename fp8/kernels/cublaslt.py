"""An FP8 GEMM that adds to its output, which `torch._scaled_mm` cannot do, from the cuBLASLt that torch has loaded.

cuBLASLt's matrices are column-major, so `total += a @ b.T` is given to it as `total.T += b @ a.T`: its A is our
`b`, transposed, and its B is our `a`. The numbers below are those of cublasLt.h.
"""

from __future__ import annotations

import ctypes
import functools
import os
from ctypes import byref, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fp8.formats import E4M3, E5M2
from fp8.kernels import dispatch

NAME = "cublasLtMatmul"
# cublasLtMatmulMatrixScale_t. The second came with CUDA 12.8, and the last two with 12.9.
PER_TENSOR, PER_RUN, PER_ROW, PER_SEGMENT = 0, 2, 3, 4

_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14, E4M3.dtype: 28, E5M2.dtype: 29}
_COMPUTE_IN_FP32, _TRANSPOSE = 68, 1
_TRANSPOSE_A, _A_SCALE, _B_SCALE, _A_SCALE_MODE, _B_SCALE_MODE = 3, 17, 18, 31, 32
_MOST_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_FP32 = 2
_WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper
_ONE, _POINTER_BYTES = byref(c_float(1.0)), c_size_t(ctypes.sizeof(c_void_p))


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


def add_product(total: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, scaling: int) -> None:
    """`total += a @ b.T` for contiguous [m, n], [m, k] and [n, k] at multiples of 16 bytes, like their sides.

    Scales per segment are [k / 128, m] and [k / 128, n], and those per run are packed.
    """
    increment_version(total)
    if total.is_meta:
        for observer in dispatch.observers:
            observer(NAME, 1, a.nbytes + b.nbytes + 2 * total.nbytes)
        return
    workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=total.device)
    plan = _plan(total.device, *total.shape, a.shape[1], total.dtype, a.dtype, b.dtype, scaling)
    if torch._C._cuda_getDevice() == total.device.index:
        plan.run(total, a, a_scale, b, b_scale, workspace)
    else:
        with torch.cuda.device(total.device):
            plan.run(total, a, a_scale, b, b_scale, workspace)


@functools.cache
def _library() -> Any:
    major = str(torch.version.cuda).split(".")[0]
    try:
        return ctypes.CDLL(f"libcublasLt.so.{major}", mode=os.RTLD_NOLOAD)
    except OSError as error:
        raise Refused(f"torch has not loaded cuBLASLt as a shared library: {error}") from None


def _call(function: str, *args: Any) -> None:
    if status := getattr(_library(), function)(*args):
        raise Refused(f"{function} returned status {status}")


def _create(function: str, *args: Any) -> c_void_p:
    created = c_void_p()
    _call(function, byref(created), *args)
    return created


@functools.cache
def _handle(device: torch.device) -> c_void_p:
    return _create("cublasLtCreate")


class _Plan:
    """The descriptors and the algorithm of one shape. Autograd runs a device's backward passes on one thread."""

    def __init__(self, device: torch.device, m: int, n: int, k: int, *types_and_scaling: Any) -> None:
        total, a, b, scaling = types_and_scaling
        self._device = device
        self._operation = _create("cublasLtMatmulDescCreate", _COMPUTE_IN_FP32, _TYPES[torch.float32])
        modes = ((_A_SCALE_MODE, scaling), (_B_SCALE_MODE, scaling)) if scaling != PER_TENSOR else ()
        for attribute, value in ((_TRANSPOSE_A, _TRANSPOSE), *modes):
            _call("cublasLtMatmulDescSetAttribute", self._operation, attribute, *_sized(c_int32(value)))
        self._layouts = [
            _create(
                "cublasLtMatrixLayoutCreate", _TYPES[dtype], c_uint64(rows), c_uint64(cols), c_int64(rows)
            )
            for dtype, rows, cols in ((b, k, n), (a, k, m), (total, n, m))
        ]
        self._found: _Heuristic | None = None

    def run(
        self, total: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, workspace: Tensor
    ) -> None:
        library, (first, second, sums) = _library(), self._layouts
        status = 0
        for attribute, scale in ((_A_SCALE, b_scale), (_B_SCALE, a_scale)):
            pointer = byref(c_void_p(scale.data_ptr()))
            status = status or library.cublasLtMatmulDescSetAttribute(
                self._operation, attribute, pointer, _POINTER_BYTES
            )
        if self._found is None:
            self._found = self._search()
        status = status or library.cublasLtMatmul(
            *(_handle(self._device), self._operation),
            *(_ONE, c_void_p(b.data_ptr()), first, c_void_p(a.data_ptr()), second),
            *(_ONE, c_void_p(total.data_ptr()), sums, c_void_p(total.data_ptr()), sums),
            *(byref(self._found.algorithm), c_void_p(workspace.data_ptr()), c_size_t(workspace.nbytes)),
            c_void_p(torch._C._cuda_getCurrentRawStream(self._device.index)),
        )
        if status:
            raise Refused(f"{NAME} returned status {status}")

    def _search(self) -> _Heuristic:
        wishes = _create("cublasLtMatmulPreferenceCreate")
        values: dict[int, Any] = {
            _MOST_WORKSPACE: c_uint64(_WORKSPACE_BYTES),
            _REDUCTION_SCHEMES: c_uint32(_REDUCE_IN_FP32),
            **dict.fromkeys(_ALIGNMENTS, c_uint32(16)),
        }
        found, count, layouts = _Heuristic(), c_int(), (*self._layouts, self._layouts[2])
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


_plan = functools.cache(_Plan)


def _sized(value: Any) -> tuple[Any, c_size_t]:
    return byref(value), c_size_t(ctypes.sizeof(value))
