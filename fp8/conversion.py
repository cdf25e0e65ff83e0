"""Moves an existing model's linear layers to FP8."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from fp8.linear import Linear
from fp8.matmuls import FP8Matmuls
from fp8.recipes import Recipe, as_recipe

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model, recipe: Recipe | str = "tensorwise", *, skip: Callable[[str, nn.Linear], bool] | None = None
) -> Model:
    """Turns each `torch.nn.Linear` of `model` into an `fp8.Linear`, in place, and returns the model.

    The modules stay the same objects, so parameters, ties, hooks, attributes and state-dict keys are kept.
    Left alone are subclasses of `nn.Linear`, which have a forward pass of their own; output heads tied to an
    embedding; and the layers for which `skip(name, layer)` is true.
    """
    recipe = as_recipe(recipe)
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear) or type(module) not in (nn.Linear, Linear):
            continue
        if id(module.weight) in embeddings or (skip is not None and skip(name, module)):
            continue
        module.__class__ = Linear
        module.matmuls = FP8Matmuls(recipe)  # type: ignore[assignment]
    return model


def end_step(model: nn.Module) -> None:
    """Advances delayed scales after a step of an optimizer other than `fp8.optim.AdamW`, which does it itself.

    Without it a `delayed` layer never gains a history, and goes on scaling by its present values.
    """
    for module in model.modules():
        if isinstance(matmuls := getattr(module, "matmuls", None), FP8Matmuls):
            matmuls.end_step()
