"""Choose the kernels for a device."""

from __future__ import annotations

import torch

from fp8.kernels.reference import Reference

_REFERENCE = Reference("the native library is not built")


def kernels_for(device: torch.device) -> Reference:
    return _REFERENCE


def describe(device: torch.device | str) -> str:
    """Which kernels run on `device`."""
    return kernels_for(torch.device(device)).description
