"""The FP8 matrix product: on tensor cores where the GPU has them, decoded to FP32 elsewhere."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8.formats import E4M3
from fp8.kernels import tensor_cores
from fp8.kernels.operand import SEGMENT, WHOLE, check_float, check_tensor
from fp8.scaled_tensor import ScaledTensor, operand_of

_RECIPES = ("tensorwise", "delayed", "rowwise", "blockwise")
_ROW, _STRIP, _TILE = (1, WHOLE), (1, SEGMENT), (SEGMENT, SEGMENT)
_RECIPE_OF_BLOCKS = {
    (None, None): "tensorwise",
    (_ROW, _ROW): "rowwise",
    (_STRIP, _TILE): "blockwise",
    (_STRIP, _STRIP): "blockwise",
}
# Values of the taller operand that are decoded at a time: 16 MB, which the allocator reuses without page faults.
_PANEL = 1 << 22


def gemm_support(device: torch.device | str, recipe_name: str) -> str:
    """How `gemm` runs: "native", "emulated" (CPUs), or "absent" (GPUs without FP8 tensor cores).

    Raises ValueError for a recipe that an FP8 GPU cannot run.
    """
    if recipe_name not in _RECIPES:
        raise ValueError(f"unknown FP8 recipe {recipe_name!r}; choose from {', '.join(_RECIPES)}")
    device = torch.device(device)
    if device.type != "cuda":
        return "emulated"
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip or (major, minor) < (8, 9):
        return "absent"
    if recipe_name == "blockwise" and (
        major != 9 or tensor_cores.TORCH_RELEASE < (2, 9) or tensor_cores.CUDA_RELEASE < (12, 9)
    ):
        raise ValueError(
            "the blockwise recipe needs compute capability 9.0 and torch 2.9 or later built for CUDA 12.9 or "
            f"later; this is {major}.{minor} with torch {torch.__version__}. Use the rowwise or tensorwise recipe"
        )
    return "native"


def gemm(
    a: ScaledTensor,
    b: ScaledTensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    fast_accumulate: bool = False,
) -> Tensor:
    """`a @ b.T + bias` as a contiguous [m, n], for `a` [m, k] and `b` [n, k] of any size.

    The blocks are both None, both (1, -1), or (1, 128) with (128, 128) or (1, 128). `b` is E4M3.
    `fast_accumulate` lets tensor cores keep a shorter accumulator, except with block scales.
    """
    if (a.block, b.block) not in _RECIPE_OF_BLOCKS:
        pairs = ", ".join(f"{left} x {right}" for left, right in _RECIPE_OF_BLOCKS)
        raise ValueError(f"no FP8 GEMM takes blocks {a.block} x {b.block}; use one of {pairs}")
    if b.format != E4M3:
        raise ValueError(f"the second operand of an FP8 GEMM must be E4M3, not {b.format}")
    check_float("out_dtype", out_dtype)
    left, right = operand_of(a), operand_of(b)
    (m, k), n = left.data.shape, right.data.shape[0]
    check_tensor("b", right.data, (n, k), E4M3.dtype, a.device)
    if bias is not None:
        check_float("bias", bias.dtype)
        check_tensor("bias", bias, (n,), bias.dtype, a.device)
        bias = bias.detach()
    if gemm_support(a.device, _RECIPE_OF_BLOCKS[a.block, b.block]) == "native" and m and n and k:
        capability = torch.cuda.get_device_capability(a.device)
        return tensor_cores.scaled_mm(left, right, out_dtype, bias, fast_accumulate, capability)
    a, b = ScaledTensor(left.data, a.scale, a.block), ScaledTensor(right.data, b.scale, b.block)
    if torch.is_autocast_enabled(a.device.type):
        with torch.autocast(a.device.type, enabled=False):
            return _emulate(a, b, out_dtype, bias)
    return _emulate(a, b, out_dtype, bias)


def _emulate(a: ScaledTensor, b: ScaledTensor, out_dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    """Decode the shorter operand whole and the taller one in panels."""
    (m, k), n = a.shape, b.shape[0]
    bias = None if bias is None else bias.float()
    height = max(4, _PANEL // max(k, 1) // SEGMENT) * SEGMENT
    if max(m, n) <= height:
        return torch.nn.functional.linear(a.dequantize(), b.dequantize(), bias).to(out_dtype)
    out = torch.empty(m, n, dtype=out_dtype, device=a.device)
    tall, whole = (a, b.dequantize()) if m >= n else (b, a.dequantize())
    for start in range(0, max(m, n), height):
        stop = min(start + height, max(m, n))
        panel = tall.rows(start, stop).dequantize()
        if m >= n:
            out[start:stop] = torch.nn.functional.linear(panel, whole, bias)
        else:
            out[:, start:stop] = torch.nn.functional.linear(
                whole, panel, None if bias is None else bias[start:stop]
            )
    return out
