"""Rewrites the table of parameters for `--freeze` and LoRA. The state, checkpoints and plans follow from that."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator

from megatron.trainer.config.model import ModelConfig
from megatron.trainer.config.tuning import ALL_LINEAR, TuningConfig
from megatron.trainer.families.family import Family
from megatron.trainer.families.fitting import fitting_family
from megatron.trainer.families.tensors import their_names, their_rows
from megatron.trainer.model.blocks.parameter import adapter_of
from megatron.trainer.model.parameters import OUTPUT_WEIGHT, WORD_EMBEDDINGS, Parameter, Role, parameters
from megatron.trainer.support.errors import Problems, UserError
from megatron.trainer.tuning.patterns import matches

_ANY_EXPERT = -1  # a layer's experts are one parameter, so no name may choose among them


class Tuning:
    """A parameter answers to its own name, and to those that it has in the model's Hugging Face export.

    There a linear may be several modules, such as q_proj, k_proj and v_proj. These are its parts, and as in PEFT each
    has an adapter of its own.
    """

    def __init__(self, model: ModelConfig, config: TuningConfig) -> None:
        self.model = model
        self.config = config

    def rewritten(self, entries: Iterable[Parameter]) -> Iterator[Parameter]:
        """With those marked that are frozen, and each adapter behind its linear."""
        if not self.config.freezing_flag:
            yield from entries
            return
        waiting: list[Parameter] = []  # until the linear's bias has come, as in its module
        for entry in entries:
            if waiting and not waiting[0].name.startswith(f"{entry.module}."):
                yield from waiting
                waiting = []
            yield dataclasses.replace(entry, is_frozen=self.is_frozen(entry))
            waiting += self.adapter(entry)
        yield from waiting

    def is_frozen(self, entry: Parameter) -> bool:
        if self.config.lora_rank and not (entry.has_vocab_rows and self.config.lora_train_embeddings):
            return True
        return self._is_named_to_freeze(entry)

    def adapter(self, entry: Parameter) -> list[Parameter]:
        """A and B, or nothing."""
        parts = self.adapted_parts(entry)
        return adapter_of(entry, self.config.lora_rank or 0, len(parts)) if parts else []

    def adapted_parts(self, entry: Parameter) -> list[int]:
        """Their places among `part_names`."""
        if not self._can_adapt(entry) or self._is_named_to_freeze(entry):
            return []
        return sorted({part for name in self.config.lora_modules for part in self._parts_named(name, entry)})

    def part_names(self, entry: Parameter) -> list[str]:
        """The tensors that it is in an export; its own name if no architecture fits."""
        if self.family is None:
            return [entry.name]
        return their_names(self.family, self.model, _one_tensor(entry))

    def part_of_each_row(self, linear: Parameter) -> list[int]:
        """Of one expert, if it has several."""
        entry = _one_tensor(linear)
        if self.family is None:
            return [0] * entry.shape[0]
        rows = their_rows(self.family, self.model, entry)
        heights = rows.heights(len(self.part_names(linear)))
        parts = [part for part, height in enumerate(heights) for _ in range(height)]
        order = rows.order()
        return parts if order is None else [parts[row] for row in order]

    @functools.cached_property
    def family(self) -> Family | None:
        return fitting_family(self.model, self.config.imported_as)

    def spared_flops_per_token(self, vocab_size: int) -> int:
        """The products of frozen weights' gradients, less the three products of each adapter's matrices."""
        model = self.model
        head = OUTPUT_WEIGHT if model.untie_embeddings_and_output_weights else WORD_EMBEDDINGS
        total = 0
        for entry in self.rewritten(parameters(model, vocab_size)) if self.config.freezing_flag else ():
            flops = 2 * math.prod(entry.shape)
            if entry.experts:
                flops = flops * model.moe_router_topk // entry.experts
            if entry.role == Role.ADAPTER:
                total -= 3 * flops
            elif entry.is_frozen and (entry.role == Role.LINEAR or entry.name == head):
                total += flops
        return total

    def check(self) -> None:
        """Refuses names that would do nothing, or only a part of what they say."""
        if not self.config.freezing_flag:
            return
        entries = list(parameters(self.model, vocab_rows=1))
        problems = Problems()
        for pattern in self.config.freeze:
            with problems.collecting():
                self._check_pattern(pattern, entries)
        linears = [entry for entry in entries if self._can_adapt(entry)]
        for name in self.config.lora_modules:
            if not any(self._parts_named(name, linear) for linear in linears):
                parts = (
                    part.removesuffix(".weight") for linear in linears for part in self.part_names(linear)
                )
                known = ", ".join(dict.fromkeys(part.rpartition(".")[2] for part in parts))
                problems.add(
                    f"--lora-modules {name} names no linear of the layers; they are {known}, or {ALL_LINEAR}"
                )
        problems.raise_all()
        if all(entry.is_frozen or entry.role == Role.BUFFER for entry in self.rewritten(entries)):
            raise UserError(f"--freeze {' '.join(self.config.freeze)} leaves nothing to train")

    def _check_pattern(self, pattern: str, entries: list[Parameter]) -> None:
        if not any(
            matches(name, pattern) for entry in entries for name in (entry.name, *self.part_names(entry))
        ):
            is_tied = not self.model.untie_embeddings_and_output_weights
            if is_tied and any(matches(name, pattern) for name in (OUTPUT_WEIGHT, "lm_head.weight")):
                raise UserError(
                    f"--freeze {pattern}: this model's head is its embedding; word_embeddings names both"
                )
            linear = next(entry for entry in entries if entry.role == Role.LINEAR)
            raise UserError(
                f"--freeze {pattern} matches no parameter. A pattern matches whole words of names such as "
                f"{entries[0].name} and {linear.name}, and may have *, ? and numbers such as [0-15]"
            )
        for entry in entries:
            parts = self.part_names(entry)
            others = [part for part in parts if not self._freezes(part)]
            if others and any(matches(part, pattern) for part in parts) and not self._freezes(entry.name):
                raise UserError(
                    f"--freeze {pattern} matches only a part of {entry.name}, which also holds {others[0]}"
                )

    def _can_adapt(self, entry: Parameter) -> bool:
        """transformers has no layers of multi-token prediction."""
        is_in_layers = entry.layer is not None and entry.layer < self.model.num_layers
        return bool(self.config.lora_rank) and entry.role == Role.LINEAR and is_in_layers

    def _parts_named(self, name: str, linear: Parameter) -> list[int]:
        """As in PEFT, a name is the end of a module's."""
        parts = self.part_names(linear)
        if name == ALL_LINEAR:  # to PEFT, experts that are stacked in one tensor are no linears
            is_stacked = linear.experts and self.family is not None and self.family.stacks_experts
            return [] if is_stacked else list(range(len(parts)))
        if f".{linear.module}".endswith(f".{name}"):
            return list(range(len(parts)))
        return [
            place
            for place, part in enumerate(parts)
            if f".{part.removesuffix('.weight')}".endswith(f".{name}")
        ]

    def _is_named_to_freeze(self, entry: Parameter) -> bool:
        if not self.config.freeze:
            return False
        return self._freezes(entry.name) or all(map(self._freezes, self.part_names(entry)))

    def _freezes(self, name: str) -> bool:
        return any(matches(name, pattern) for pattern in self.config.freeze)


def _one_tensor(entry: Parameter) -> Parameter:
    if not entry.experts:
        return entry
    return dataclasses.replace(entry.of_expert(0), expert=_ANY_EXPERT)
