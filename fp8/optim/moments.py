"""Adam's two moments, in FP32 or in three bytes.

The compact form keeps v in BF16 and, in place of m, the ratio m / sqrt(v) in E4M3. That ratio is about the
size of Adam's step whatever the size of the gradient, so it needs no scale, where m itself spans more orders
of magnitude within one tensor than eight bits can hold.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8.formats import E4M3


def new_moments(shape: Sequence[int], device: torch.device, compact: bool) -> tuple[Tensor, Tensor]:
    first, second = (E4M3.dtype, torch.bfloat16) if compact else (torch.float32, torch.float32)
    return torch.zeros(shape, dtype=first, device=device), torch.zeros(shape, dtype=second, device=device)


def first_moment(ratio: Tensor, v: Tensor) -> Tensor:
    """m itself, in BF16. That has four more bits than the ratio, so `ratio_of` gives the ratio back exactly."""
    return (ratio.float() * v.float().sqrt()).bfloat16()


def ratio_of(m: Tensor, v: Tensor) -> Tensor:
    ratio = torch.where(v == 0, 0, m.float() / v.float().sqrt())
    return ratio.clamp(-E4M3.max, E4M3.max).to(E4M3.dtype)
