"""The table of parameters, as the blocks state them. Checkpoints, plans, initialization and the state derive from it.

A name is the module's path with the layer's number in the whole model, as in `decoder.layers.7.mlp.linear_fc1.weight`.
The layers of multi-token prediction count on from those, as in `prediction.layers.61.eh_proj.weight`.
A shape is the whole logical one, before any rank takes its part.
A model holds the experts of a layer as one parameter. A checkpoint has a tensor for each.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Iterable, Iterator

from megatron.trainer.config.model import ModelConfig
from megatron.trainer.model.blocks.block import Block
from megatron.trainer.model.blocks.embedding import WORD_EMBEDDINGS
from megatron.trainer.model.blocks.heads import OUTPUT_WEIGHT
from megatron.trainer.model.blocks.parameter import Parameter, Role, Shape, adapter_of
from megatron.trainer.model.blocks.prediction import PREDICTION_STACK
from megatron.trainer.model.layers import Layer, ends_of, layers_of, stack_name

__all__ = [
    "OUTPUT_WEIGHT",
    "WORD_EMBEDDINGS",
    "Parameter",
    "Role",
    "Shape",
    "as_stored",
    "entry_of",
    "parameters",
    "stack_name",
    "stored_parameters",
    "weight_shapes",
]


def parameters(model: ModelConfig, vocab_rows: int, layers: range | None = None) -> Iterator[Parameter]:
    """Of the whole model, or of the chunk with these `layers`. A tied weight is listed once, as the embedding."""
    if layers is None:
        layers = range(model.num_layers)
    ends = ends_of(model, vocab_rows)
    if layers.start == 0:
        yield from ends.embedding.parameters()
    descriptions = layers_of(model)
    for number in layers:
        yield from _layer_parameters(descriptions[number], stack_name(model), number)
    if layers.stop == model.num_layers:
        for block in ends.last_blocks:
            yield from block.parameters()
        for number in model.prediction_layers:
            yield from _layer_parameters(descriptions[number], PREDICTION_STACK, number)


def stored_parameters(
    model: ModelConfig, vocab_rows: int, layers: range | None = None
) -> Iterator[Parameter]:
    """The same, with each expert apart."""
    return as_stored(parameters(model, vocab_rows, layers))


def as_stored(entries: Iterable[Parameter]) -> Iterator[Parameter]:
    for entry in entries:
        if entry.experts:
            yield from map(entry.of_expert, range(entry.experts))
        else:
            yield entry


def weight_shapes(
    model: ModelConfig, vocab_rows: int, layers: range | None = None
) -> Iterator[tuple[str, Shape]]:
    return ((entry.name, entry.shape) for entry in stored_parameters(model, vocab_rows, layers))


def entry_of(name: str) -> Parameter | None:
    """What the blocks say of a name without a model, as when a stranger's file is read. Its shape means nothing.

    Every linear has an entry, and so has all else that TP cuts. A norm may have none.
    """
    return _examples().get(
        re.sub(r"^(decoder|encoder|prediction)\.(layers\.\d+\.)?|local_experts\.\d+\.", "", name)
    )


@functools.lru_cache(maxsize=1024)  # a search of layouts asks for the same layers again and again
def _layer_parameters(layer: Layer, stack: str, number: int) -> tuple[Parameter, ...]:
    return tuple(
        dataclasses.replace(entry, name=f"{stack}.layers.{number}.{entry.name}", layer=number)
        for block in layer.blocks
        for entry in block.parameters()
    )


@functools.cache
def _examples() -> dict[str, Parameter]:
    kinds = Block.__subclasses__()
    for kind in kinds:  # which grows, to reach the subclasses of subclasses
        kinds.extend(kind.__subclasses__())
    entries: dict[str, Parameter] = {}
    for kind in kinds:
        if inspect.isabstract(kind):
            continue
        for entry in kind.example().parameters():
            if _cut(entries.setdefault(entry.name, entry)) != _cut(entry):
                raise TypeError(
                    f"{kind.__name__} has {entry.name} with another role, tp_axis or is_expanded than another block; "
                    "give it a name of its own"
                )
    linears = [entry for entry in entries.values() if entry.role == Role.LINEAR]
    return entries | {
        entry.name: entry for linear in linears for entry in adapter_of(linear, rank=1, parts=1)
    }


def _cut(entry: Parameter) -> tuple[object, ...]:
    """What a name alone must tell."""
    return entry.role, entry.tp_axis, entry.is_expanded, entry.has_vocab_rows
