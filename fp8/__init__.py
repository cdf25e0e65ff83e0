"""FP8 tensors, linear layers, collectives (`fp8.comm`) and optimizer state (`fp8.optim`) for PyTorch."""

import importlib
from types import ModuleType

from fp8.cast import quantize
from fp8.conversion import cached_weights, convert, end_step
from fp8.formats import E4M3, E5M2, Format
from fp8.linear import Linear
from fp8.recipes import Recipe
from fp8.scaled_tensor import ScaledTensor

__all__ = [
    "E4M3",
    "E5M2",
    "Format",
    "Linear",
    "Recipe",
    "ScaledTensor",
    "cached_weights",
    "convert",
    "end_step",
    "quantize",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("comm", "mcore", "optim"):
        return importlib.import_module(f"fp8.{name}")
    raise AttributeError(f"module 'fp8' has no attribute {name!r}")
