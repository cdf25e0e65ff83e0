"""An FP8 product of slices of larger matrices, whose size changes from call to call, as an expert's does.

`gemm` would copy the slices, and search for an algorithm at each new size. Here cuBLASLt reads them in place, and
sizes share the algorithm of the next power of two. So which one runs never depends on earlier calls.
"""

import functools
import math
import warnings

import torch
from torch import Tensor

from fp8.gemm import accumulates_fp8, gemm_support, multiplies_directly
from fp8.kernels import cublaslt
from fp8.kernels.replay import ALIGNMENT
from fp8.scaled_tensor import ScaledTensor
from fp8.scaling import Block
from fp8.target import SLICED_GEMM, Target

_prepared: dict[
    tuple[cublaslt.Problem, torch.device], cublaslt.ResizableMatmul | None
] = {}  # None if refused


@functools.cache
def multiplies_slices(target: Target, block: Block) -> bool:
    """Only operands with one scale each, since their slices need no other."""
    return (
        block is None
        and SLICED_GEMM not in target.turned_off
        and multiplies_directly(target, block)
        and accumulates_fp8(target, block)
        and gemm_support(target, "tensorwise") == "native"
    )


def try_sliced_gemm(
    a: ScaledTensor, b: ScaledTensor, out: Tensor, *, accumulate: bool, fast_accumulate: bool
) -> bool:
    """As `gemm` into `out`. If cuBLASLt cannot take these tensors, it changes nothing and returns False."""
    m, k = a.data.shape
    n = b.data.shape[0]
    a_stride, a_step = a.data.stride()
    b_step, b_stride = sorted(b.data.stride())
    extent = cublaslt.Extent(m, k, a_stride, b_stride)
    addresses = list(map(Tensor.data_ptr, (a.data, a.scale, b.data, b.scale, out)))
    is_aligned = math.gcd(ALIGNMENT, n, *extent, *addresses) == ALIGNMENT
    if not (is_aligned and a_step == b_step == 1 and out.is_contiguous() and m and k):
        return False
    if out.is_meta:
        cublaslt.count_matmul(2 * out.numel() * a.shape[1])
        return True
    if torch._C._len_torch_dispatch_stack():  # a user's mode would miss the call
        return False
    problem = cublaslt.Problem(
        m=_power_of_two_from(m),
        n=n,
        k=_power_of_two_from(k),
        a_dtype=a.data.dtype,
        b_dtype=b.data.dtype,
        out_dtype=out.dtype,
        scaling=cublaslt.PER_TENSOR,
        has_bias=False,
        fast_accumulate=fast_accumulate,
        accumulate=accumulate,
        b_by_columns=b.data.stride(0) == 1,
    )
    key = (problem, out.device)
    try:
        if key not in _prepared:
            fresh = _prepared[key] = cublaslt.ResizableMatmul(problem, out.device)
            fresh.prepare(*addresses)
        if (matmul := _prepared[key]) is None:
            return False
        matmul.run_at(extent, addresses)
    except cublaslt.Refused as refusal:
        _prepared[key] = None
        warnings.warn(f"fp8: the operands of a {m, n} product are copied first: {refusal}", stacklevel=2)
        return False
    torch._C._increment_version((out,))
    return True


def _power_of_two_from(size: int) -> int:
    return 1 << (size - 1).bit_length()
