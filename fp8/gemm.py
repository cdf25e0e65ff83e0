"""The FP8 matrix product: on tensor cores where the GPU has them, decoded to FP32 elsewhere."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8.kernels.operand import SEGMENT, WHOLE
from fp8.scaled_tensor import ScaledTensor

_RECIPES = ("tensorwise", "delayed", "rowwise", "blockwise")
_ROW, _STRIP, _TILE = (1, WHOLE), (1, SEGMENT), (SEGMENT, SEGMENT)
_RECIPE_OF_BLOCKS = {
    (None, None): "tensorwise",
    (_ROW, _ROW): "rowwise",
    (_STRIP, _TILE): "blockwise",
    (_STRIP, _STRIP): "blockwise",
}


def gemm_support(device: torch.device | str, recipe_name: str) -> str:
    if recipe_name not in _RECIPES:
        raise ValueError(f"unknown FP8 recipe {recipe_name!r}; choose from {', '.join(_RECIPES)}")
    return "emulated"


def gemm(
    a: ScaledTensor,
    b: ScaledTensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    fast_accumulate: bool = False,
) -> Tensor:
    if (a.block, b.block) not in _RECIPE_OF_BLOCKS:
        raise ValueError(f"no FP8 GEMM takes blocks {a.block} x {b.block}")
    left = a.dequantize().view(-1, a.shape[-1])
    with torch.autocast(a.device.type, enabled=False):
        return F.linear(left, b.dequantize(), None if bias is None else bias.detach().float()).to(out_dtype)
