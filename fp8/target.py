"""The kind of machine that code is run for, which decides between the GPU's paths and the CPU's.

It is passed as an argument, so that a dry run can send meta tensors down a GPU's paths, and so that a path that
fails its check at start-up can be turned off.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch


def release(version: str | None) -> tuple[int, ...]:
    """The major and minor numbers of a version."""
    return tuple(int(part) for part in (version or "0.0").split(".")[:2])


TORCH_RELEASE = release(torch.__version__)
CUDA_RELEASE = release(torch.version.cuda)


@dataclass(frozen=True)
class Target:
    """The default is a CPU. `turned_off` names fast paths that must not be taken, though they would fit."""

    gpu: bool = False
    capability: tuple[int, int] = (0, 0)  # NVIDIA's compute capability
    torch_release: tuple[int, ...] = TORCH_RELEASE
    cuda_release: tuple[int, ...] = CUDA_RELEASE
    turned_off: frozenset[str] = frozenset()

    @classmethod
    def of(cls, device: torch.device | str) -> Target:
        device = torch.device(device)
        if device.type != "cuda":
            return cls()
        return cls(True, (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device))
