"""Finds the input channels of a trained linear whose rounding costs its product most.

`fp8.kernels.outliers` says how an FP8 GEMM then multiplies them with more bits.
"""

import torch
from torch import Tensor


def input_magnitudes(x: Tensor) -> Tensor:
    """FP64 sums of |x| over the tokens. Their squares would let a sample's first token choose alone."""
    return x.detach().abs().reshape(-1, x.shape[-1]).sum(0, dtype=torch.float64)


def column_energies(weight: Tensor) -> Tensor:
    """FP64 sums of squares over the outputs."""
    return torch.linalg.vector_norm(weight.detach(), dim=0, dtype=torch.float32).double().square()


def strongest_channels(magnitudes: Tensor, energies: Tensor, count: int) -> list[int]:
    """In ascending order. FP8's error is a share of each value, so a channel's goes by the size of its products."""
    scores = magnitudes.square() * energies
    return sorted(scores.argsort(descending=True, stable=True)[:count].tolist())


def as_channels(channels: list[int], device: torch.device) -> Tensor | None:
    """For `FP8Matmuls.outlier_channels`."""
    return torch.tensor(channels, dtype=torch.int32, device=device) if channels else None
