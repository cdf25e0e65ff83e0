"""What a family of Hugging Face models must say about itself. `mistral.py` is a short one to copy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megatron.trainer.config.model import ModelConfig

Config = dict[str, Any]  # a `config.json`, or another JSON object of a stranger's
Settings = dict[str, object]  # fields of a `ModelConfig`


class Field(NamedTuple):
    """One of their fields that is one of ours under another name."""

    ours: str
    default: int | float  # theirs. A size of 0 is derived from the others


class Unfollowable(Exception):
    """Refuses a config. Its text goes on from "MODEL has"."""


def no_needs(model: ModelConfig) -> list[str]:
    return []


def no_copies(model: ModelConfig) -> dict[str, str]:
    return {}


def same_name(name: str, layer: int, model: ModelConfig) -> str:
    return name


@dataclass(frozen=True, kw_only=True)
class Family:
    """A model is exported as a family only if reading the config that the family writes gives the same model.

    So `write` may ignore whatever the family lacks, and `read` must state all that the family does.
    """

    model_type: str
    other_types: Sequence[str] = ()  # that are the same architecture
    wrappers: Sequence[str] = ()  # types that have such a model as their `text_config`, beside a vision tower
    kind: str = "gpt"  # the `ModelConfig.family` of its models

    # Its tensors. In a name, the {}s are the layer and the expert.
    base_prefix: str  # which a model that was saved without its head lacks
    modules: Mapping[str, str | list[str]]  # our module: theirs, or several that are stacked in this order
    tensors: Mapping[str, str] = field(default_factory=dict)  # our tensor: theirs, where the modules differ
    transposed: bool = False  # whether its linears hold [in, out]
    # Whether one tensor holds all of a layer's experts, as [experts, in, out], with gates and ups taking turns.
    stacks_experts: bool = False
    # For a tensor whose name in some layers is not the tables'. The last norm counts as a layer after the others.
    in_layer: Callable[[str, int, ModelConfig], str] = same_name
    # A spare tensor of theirs: ours that it repeats.
    copies: Callable[[ModelConfig], Mapping[str, str]] = no_copies
    # A pattern in other files' names: its replacement.
    respellings: Mapping[str, str] = field(default_factory=dict)

    # Whether its trained models' logits are so far from 0 that BF16 cannot tell them apart.
    has_large_logits: bool = False

    # Its FP8 files.
    has_partial_blocks: bool = False  # whether its loaders take blocks that do not divide a weight
    wide_linears: Sequence[str] = ()  # the last parts of the modules that stay out of FP8

    # Its config.
    fields: Mapping[str, Field]
    aliases: Mapping[str, str] = field(default_factory=dict)  # another name of one of those: its usual one
    fixed: Mapping[str, tuple[object, ...]]  # a field: the values that we can follow, its default first
    vocab_size: int | None = None  # if published configs leave it out
    is_tied: bool  # unless the config says otherwise
    read: Callable[[Config], Settings]  # our other fields. It finds `fields` and `fixed` filled in
    also_read: Sequence[str] = ()  # the fields that `read` follows, or knows to have no effect
    write: Callable[[ModelConfig], Config]  # its other fields, in the spelling of transformers 4
    # What a model lacks for `write` to give a valid config at all, in terms of flags.
    unmet_needs: Callable[[ModelConfig], list[str]] = no_needs
