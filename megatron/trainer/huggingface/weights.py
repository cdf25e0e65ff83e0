"""Which Hugging Face tensors make up each of Megatron's, and how their rows are arranged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.trainer.config.model import ModelConfig
from megatron.trainer.families.family import Family
from megatron.trainer.families.fitting import read_back
from megatron.trainer.families.tensors import Rows, their_names, their_rows
from megatron.trainer.model.blocks.delta_net import CONV_WEIGHT
from megatron.trainer.model.parameters import Parameter, Role, Shape, stored_parameters, weight_shapes


@dataclass(frozen=True)
class Pairing:
    """One of our tensors, and theirs with the same numbers."""

    ours: str
    shape: Shape
    role: Role
    theirs: list[str]
    rows: Rows
    transposed: bool  # GPT-2's Conv1D holds [in, out]
    # If each of their tensors holds all of a layer's experts: this one's number, and how many they are.
    expert: int | None = None
    experts: int = 0

    @property
    def their_shapes(self) -> list[Shape]:
        """For one expert."""
        others = (1, *self.shape[1:]) if self.ours.endswith(CONV_WEIGHT) else self.shape[1:]
        shapes = [(rows, *others) for rows in self._rows_by_tensor]
        return [shape[::-1] for shape in shapes] if self.transposed else shapes

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        stacked = torch.cat([part.T if self.transposed else part for part in parts]).reshape(self.shape)
        order = self.rows.order()
        return stacked if order is None else stacked[torch.tensor(order)]

    def split(self, tensor: Tensor) -> list[Tensor]:
        parts = self.split_rows(tensor)
        if self.transposed:
            return [part.T for part in parts]
        return [part.reshape(shape) for part, shape in zip(parts, self.their_shapes, strict=True)]

    def split_rows(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Of any tensor with the rows of ours."""
        order = self.rows.order()
        in_their_order = tensor if order is None else tensor[torch.tensor(order).argsort()]
        return in_their_order.split(self._rows_by_tensor)

    @property
    def _rows_by_tensor(self) -> list[int]:
        return self.rows.heights(len(self.theirs))


def weight_name(family: Family, module: str) -> str:
    return f"{family.modules[module]}.weight"


def pairings(family: Family, model: ModelConfig, vocab_size: int) -> Iterator[Pairing]:
    return (_pairing(family, model, entry) for entry in stored_parameters(model, vocab_size))


def zero_pairings(family: Family, model: ModelConfig, vocab_size: int) -> Iterator[Pairing]:
    """What their architecture cannot leave out although `model` does, and which zeros make harmless."""
    ours = dict(weight_shapes(model, vocab_size))
    for pairing in pairings(family, read_back(family, model), vocab_size):
        if pairing.ours not in ours:
            yield pairing


def _pairing(family: Family, model: ModelConfig, entry: Parameter) -> Pairing:
    is_stacked = family.stacks_experts and entry.expert is not None
    return Pairing(
        ours=entry.name,
        shape=entry.shape,
        role=entry.role,
        theirs=their_names(family, model, entry),
        rows=their_rows(family, model, entry),
        transposed=(family.transposed or is_stacked) and entry.role == Role.LINEAR,
        expert=entry.expert if is_stacked else None,
        experts=model.num_experts if is_stacked else 0,
    )
