"""From the last hidden states to a few values for each token, whatever part of the logits this rank holds.

The ranks' collectives here depend on the objective's attributes alone, and never on what its methods do.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fp8.comm import Link
from fp8.mcore.layers.tiles import in_tiles
from fp8.mcore.layers.vocabulary import cross_entropy, join_over_ranks
from fp8.mcore.models import LanguageModel
from megatron.trainer.engine.guard import Guard, Method
from megatron.trainer.engine.heap import Heap
from megatron.trainer.engine.masking import shielded
from megatron.trainer.interface.objective import Batch, Objective
from megatron.trainer.support.errors import UserError


class TokenValues(NamedTuple):
    # [b, s, 1 + names] of whole samples: the labels' cross-entropy, and then the objective's own.
    values: Tensor
    constants: set[str]  # the names from which no gradient leads back to the logits


@dataclass
class _Dependence:
    """Which of a micro-batch's values depend on the logits. Once they are stacked, all seem to."""

    has_backward: bool
    names: set[str] = field(default_factory=set)


class Head:
    """With `tiles`, the logits exist for one piece of the sequence at a time."""

    def __init__(
        self, model: LanguageModel, objective: Objective, guard: Guard, context: Link | None, tiles: int
    ) -> None:
        self._model = model
        self._objective = objective
        self._guard = guard
        self._context = context
        self._tiles = tiles

    def token_values(self, hidden_states: Tensor, batch: Batch) -> TokenValues:
        dependence = _Dependence(torch.is_grad_enabled())
        values = self._of_whole_samples(hidden_states, batch, dependence)
        return TokenValues(values, self._constants(dependence, values.device))

    def whole_hidden_states(self, hidden_states: Tensor) -> Tensor:
        """FP32 [b, s, h]."""
        if self._model.config.sequence_parallel:
            hidden_states = join_over_ranks(hidden_states, self._model.vocabulary.link)
        if self._context is not None:
            hidden_states = join_over_ranks(hidden_states, self._context)
        return hidden_states.transpose(0, 1).float()

    def _constants(self, dependence: _Dependence, device: torch.device) -> set[str]:
        """A value may be constant in one context-parallel rank's part of a sample, and not in another's."""
        names = self._objective.token_value_names
        if not names or not dependence.has_backward or device.type == "meta":
            return set()
        constants = set(names) - dependence.names
        if self._context is None:
            return constants
        marks = torch.tensor([float(name in dependence.names) for name in names], device=device)
        counts = self._context.all_reduce_exact(marks)
        if not constants:  # so the host need not wait
            return constants
        return {name for name, count in zip(names, counts.tolist(), strict=True) if not count}

    def _of_whole_samples(self, hidden_states: Tensor, batch: Batch, dependence: _Dependence) -> Tensor:
        fields = {name: x for name, x in batch.items() if name not in ("edges", "mean_tokens")}
        if not self._objective.token_value_names:
            fields = {"labels": batch["labels"]}
        by_token = [name for name, x in fields.items() if x.shape[:2] == batch["tokens"].shape]
        if (context := self._context) is None:
            return self._of_own_tokens(hidden_states, fields, by_token, dependence)
        fields |= {name: fields[name].chunk(context.size, 1)[context.rank] for name in by_token}
        own = self._of_own_tokens(hidden_states, fields, by_token, dependence)
        return join_over_ranks(own.transpose(0, 1), context).transpose(0, 1)

    def _of_own_tokens(
        self, hidden_states: Tensor, fields: Batch, by_token: Sequence[str], dependence: _Dependence
    ) -> Tensor:
        """Of this context-parallel rank's. The fields that `by_token` names are [b, tokens, ...]."""
        if self._tiles == 1:
            return self._of_tile(hidden_states, fields, dependence)
        length = len(hidden_states)
        count = min(self._tiles, length)
        # Under sequence parallelism the head gathers the same piece of each TP rank's tokens.
        pieces = {name: fields[name].unflatten(1, (-1, length)).tensor_split(count, 2) for name in by_token}
        heap = Heap(hidden_states.device)

        def of_tile(tile: Tensor, number: int) -> Tensor:
            """[the tile's tokens, b, TP ranks, 1 + names]."""
            if number > 0:
                heap.end_turn()
            own = {name: pieces[name][number].flatten(1, 2) for name in by_token}
            values = self._of_tile(tile, fields | own, dependence)
            return values.unflatten(1, (-1, len(tile))).movedim(2, 0)

        return in_tiles(of_tile, hidden_states, count, [self._model.head_weight]).movedim(0, 2).flatten(1, 2)

    def _of_tile(self, hidden_states: Tensor, fields: Batch, dependence: _Dependence) -> Tensor:
        vocabulary = self._model.vocabulary
        names = self._objective.token_value_names
        logits = self._model.logits(hidden_states)
        losses = cross_entropy(
            logits, fields["labels"].T, vocabulary.link, vocabulary.size, overwrite=not names
        )
        losses = losses.T[..., None]
        if not names:
            return losses

        def own_values(inputs: Sequence[Tensor]) -> Tensor:
            values = self._objective.token_values(fields, shielded(inputs[0], fields["loss_mask"]))
            stacked = _stacked(values, names, fields["labels"].shape)
            dependence.names.update(name for name in names if values[name].requires_grad)
            return stacked

        whole = join_over_ranks(logits.movedim(2, 0), vocabulary.link)[: vocabulary.size]
        whole = whole.permute(2, 1, 0).to(torch.float32, memory_format=torch.contiguous_format)
        method = Method("token_values", own_values, shape=(*fields["labels"].shape, len(names)))
        # A tile's first pass has no gradients, but must show what depends on the logits.
        with torch.set_grad_enabled(dependence.has_backward):
            own = self._guard.call(method, [whole])
        return torch.cat([losses, own], 2)


def _stacked(values: object, names: Sequence[str], shape: torch.Size) -> Tensor:
    if not isinstance(values, Mapping) or values.keys() != set(names):
        found = list(values) if isinstance(values, Mapping) else f"a {type(values).__name__}"
        raise UserError(
            f"it returned {found}, and must return a dict with its token_value_names, {list(names)}"
        )
    for name, value in values.items():
        if not isinstance(value, Tensor) or value.shape != shape:
            found = (
                f"of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            )
            raise UserError(f"its {name} is {found}, and must have a value for each token, {list(shape)}")
    return torch.stack([values[name].float() for name in names], 2)
