"""FP8 tensors, linear layers, collectives (`fp8.comm`) and optimizer state (`fp8.optim`) for PyTorch."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8.cast import quantize
    from fp8.conversion import (
        cached_weights,
        choosing_outlier_channels,
        convert,
        discard_step,
        end_step,
        set_outlier_channels,
    )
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
    "choosing_outlier_channels",
    "convert",
    "discard_step",
    "end_step",
    "quantize",
    "set_outlier_channels",
]


def __getattr__(name: str) -> Any:
    """Torch is imported at first use, so that a command line can be checked against `fp8.mesh` without it."""
    if name in __all__:
        for module in ("formats", "scaled_tensor", "recipes", "cast", "linear", "conversion"):
            found = vars(importlib.import_module(f"fp8.{module}"))
            if name in found:
                return globals().setdefault(name, found[name])
    if importlib.util.find_spec(f"fp8.{name}"):
        return importlib.import_module(f"fp8.{name}")
    raise AttributeError(f"module 'fp8' has no attribute {name!r}")
