"""An update rule's moments as tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.trainer.model.parameters import Shape
from megatron.trainer.model.update_rules import Form, UpdateRule


@dataclass(frozen=True)
class MomentBlock:
    """Views of the moments of one block, at `offset`, of the whole weight `name` of `shape`.

    Of all the ranks that hold a block, it is `primary` on exactly one.
    """

    name: str
    shape: Shape
    offset: Shape
    rule: UpdateRule
    form: Form
    moments: tuple[Tensor, ...]
    primary: bool


def new_moments(form: Form, shape: Shape, device: torch.device) -> tuple[Tensor, ...]:
    """For a weight of this shape."""
    return tuple(
        torch.zeros(moment.shape(shape), dtype=getattr(torch, moment.dtype), device=device) for moment in form
    )
