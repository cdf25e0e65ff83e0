"""The kernel that finds what a norm needs to know of each row."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8.kernels.fields import Field, matrix
from fp8.kernels.launch import Kernel
from fp8.kernels.operand import check_float, check_tensor


def _layout(x: Tensor, eps: float, centered: bool, mean: Tensor, rstd: Tensor) -> list[Field]:
    check_float("x", x.dtype)
    for name, statistic in (("mean", mean), ("rstd", rstd)):
        check_tensor(name, statistic, x.shape[:-1], torch.float32, x.device)
    return [*matrix(x), mean, rstd, float(eps), centered]


def _reference(x: Tensor, eps: float, centered: bool, mean: Tensor, rstd: Tensor) -> None:
    x = x.float()
    mean.copy_(x.mean(dim=-1) if centered else x.new_zeros(()))
    rstd.copy_(torch.rsqrt((x - mean[..., None]).square().mean(dim=-1) + eps))


row_statistics = Kernel(
    "row_statistics",
    "Tensor x, float eps, bool centered, Tensor(a!) mean, Tensor(b!) rstd",
    layout=_layout,
    reference=_reference,
)
