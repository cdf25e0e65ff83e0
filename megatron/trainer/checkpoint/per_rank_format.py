"""Megatron's `torch` format: `mp_rank_XX_YYY/model_optim_rng.pt` for tensor rank XX of stage YYY.
Under expert parallelism the name ends with the expert rank, and a file numbers its experts from 0.

A file holds a state dict for each model chunk, whose layers are numbered from 0. The moments and amax
histories lie beside them under the same names and cut the same way, so any DP size can load them.
"""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from megatron.trainer.checkpoint.archive import Extent, Streamed, write_archive
from megatron.trainer.checkpoint.megatron_args import common_state
from megatron.trainer.checkpoint.pickles import Unpickled, as_dict
from megatron.trainer.checkpoint.stored import Contents, Piece, Place, Readable, StoredTensor
from megatron.trainer.model.blocks.prediction import PREDICTION_STACK
from megatron.trainer.model.parameters import (
    OUTPUT_WEIGHT,
    WORD_EMBEDDINGS,
    Role,
    Shape,
    as_stored,
    entry_of,
    parameters,
)
from megatron.trainer.model.update_rules import MOMENTS
from megatron.trainer.storage import schema
from megatron.trainer.storage.files import Damaged, FileRecord, Sink, reading
from megatron.trainer.storage.manifest import Description
from megatron.trainer.storage.schema import Box, Layout, ModelRank
from megatron.trainer.support.errors import UserError
from megatron.trainer.tuning.table import Tuning

_FILE = "model_optim_rng.pt"
_TRAINING_STATE = "megatron_fp8_state"
_RANK_FOLDER = re.compile(r"mp_rank_(\d{2,3})(?:_(\d{3}))?(?:_(\d{3}))?")
# As Transformer Engine names experts.
_GROUPED = re.compile(r"\.experts\.(linear_fc\d\.(?:weight|bias))(\d+)$")


class Part(NamedTuple):
    """What a rank holds of one tensor."""

    name: str
    shape: Shape  # of the whole tensor, as padded for this layout
    boxes: list[Box]


class _RankFile(NamedTuple):
    state: Unpickled
    chunks: list[dict[str, Extent]]  # the tensors of each model chunk


def file_name(layout: Layout, rank: ModelRank) -> str:
    folder = f"mp_rank_{rank.tensor:02d}"
    if layout.pipeline > 1:
        folder += f"_{rank.stage:03d}"
    if layout.expert > 1:
        folder += f"_{rank.expert:03d}"
    return f"{folder}/{_FILE}"


def rank_parts(
    description: Description, tensors: Mapping[str, Readable], rank: ModelRank, layers: range
) -> Iterator[Part]:
    """Of each tensor of a model chunk. Experts that are not cut as TP cuts the rest stay whole."""
    model = description.model
    layout = description.layout
    tuning = Tuning(model, description.tuning)
    for entry in as_stored(tuning.rewritten(parameters(model, description.vocab_rows, layers))):
        if entry.expert is not None and entry.expert * layout.expert // model.num_experts != rank.expert:
            continue
        if entry.expert is not None and layout.expert_tensor:
            boxes = [Box.whole(entry.shape)]
        else:
            gated = model.is_gated and layout.tensor > 1
            boxes = schema.rank_boxes(
                entry.name, entry.shape, rank=rank.tensor, ranks=layout.tensor, gated=gated
            )
        if entry.name in tensors:
            yield Part(entry.name, entry.shape, boxes)
        for prefix, moment in MOMENTS.items():
            if (name := prefix + entry.name) in tensors:
                shape = moment.shape(entry.shape)
                yield Part(name, shape, boxes if moment.span == 1 else [Box.whole(shape)])
        if (history := schema.AMAX_HISTORY + entry.name.removesuffix(".weight")) in tensors:
            yield Part(history, tensors[history].shape, [Box.whole(tensors[history].shape)])


def write_rank_file(
    directory: Path, description: Description, tensors: Mapping[str, Readable], rank: ModelRank
) -> tuple[str, FileRecord]:
    chunks = description.layout.chunks(description.model.num_layers, rank.stage)
    training_state: dict[str, object] = {}
    state = common_state(description) | {_TRAINING_STATE: training_state}
    for index, layers in enumerate(chunks):
        key = "model" if len(chunks) == 1 else f"model{index}"
        entries = _chunk_state(description, tensors, rank, layers)
        state[key] = {name: value for name, value in entries.items() if schema.is_weight(name)}
        training_state[key] = {name: value for name, value in entries.items() if not schema.is_weight(name)}
    name = file_name(description.layout, rank)
    with Sink(directory / name) as sink:
        write_archive(sink, state)
    return name, sink.record


def _chunk_state(
    description: Description, tensors: Mapping[str, Readable], rank: ModelRank, layers: range
) -> dict[str, Streamed | None]:
    model = description.model
    layout = description.layout
    # A state dict has no key map, so the names must be those of the layers that will load it.
    fuses_norms = description.arguments.get("transformer_impl") == "transformer_engine"
    state: dict[str, Streamed | None] = {}
    routing_layers = model.routing_layers
    for name, _, boxes in rank_parts(description, tensors, rank, layers):
        layer = schema.layer_of(name)
        local = name if layer is None else schema.with_layer(name, layer - layers.start)
        if (expert := schema.expert_of(name)) is not None:
            local = schema.with_expert(local, expert % (model.num_experts // layout.expert))
        is_norm_before_experts = ".pre_mlp_layernorm." in name and layer in routing_layers
        key = schema.with_fused_norms(local) if fuses_norms and not is_norm_before_experts else local
        state[key] = _streamed(tensors[name], boxes)
        if (entry := entry_of(name)) and entry.role == Role.LINEAR:
            state[local.removesuffix("weight") + "_extra_state"] = None
    if layers.stop == model.num_layers:
        state["output_layer._extra_state"] = None
        if layers.start > 0 and not model.untie_embeddings_and_output_weights:
            shape = (description.vocab_rows, model.hidden_size)
            boxes = schema.rank_boxes(
                OUTPUT_WEIGHT, shape, rank=rank.tensor, ranks=layout.tensor, gated=model.is_gated
            )
            state[OUTPUT_WEIGHT] = _streamed(tensors[WORD_EMBEDDINGS], boxes)
    return state


def _streamed(tensor: Readable, boxes: list[Box]) -> Streamed:
    def bands() -> Iterator[torch.Tensor]:
        return (tensor.read(band) for box in boxes for band in box.bands())

    return Streamed(tensor.dtype, (sum(box.size[0] for box in boxes), *boxes[0].size[1:]), bands)


def read_contents(directory: Path) -> Contents:
    """A tied head's copy on the last stage is listed as `output_layer.weight`, as the files have it."""
    layout = _layout_of(directory)
    places = {rank: Place(directory, file_name(layout, rank)) for rank in layout.ranks()}
    files = {rank: _read_file(place) for rank, place in places.items()}
    first = files[ModelRank()]
    contents = Contents({}, first.state, list(places.values()))
    first_layer = 0
    with reading(directory):
        for index in range(len(first.chunks)):
            for stage in range(layout.pipeline):
                groups = [
                    [files[ModelRank(tensor, stage, expert)].chunks[index] for expert in range(layout.expert)]
                    for tensor in range(layout.tensor)
                ]
                shards = list(map(_with_all_experts, groups))
                first_layer += _add_chunk(contents.tensors, shards, first_layer)
    return contents


def _layout_of(directory: Path) -> Layout:
    with reading(directory):
        found = [match for path in directory.iterdir() if (match := _RANK_FOLDER.fullmatch(path.name))]
    if not found:
        raise Damaged(f"{directory} holds neither .metadata nor mp_rank_XX folders")
    tensor = 1 + max(int(match[1]) for match in found)
    second = _size_from([match[2] for match in found])
    third = _size_from([match[3] for match in found])
    if second > 1 and third == 1:  # only the file says whether its second number is a stage
        archive = Place(directory, file_name(Layout(pipeline=2), ModelRank())).open()
        with reading(archive.path):
            args = as_dict(as_dict(archive.value).get("args") or {})
            if (args.get("expert_model_parallel_size") or 1) > 1:
                return Layout(tensor, expert=second)
    return Layout(tensor, pipeline=second, expert=third)


def _size_from(numbers: list[str | None]) -> int:
    """Folders have a number for an axis only if it has two ranks or more."""
    given = [int(number) for number in numbers if number]
    return max(2, 1 + max(given)) if given else 1


def _with_all_experts(groups: list[dict[str, Extent]]) -> dict[str, Extent]:
    """One tensor rank's model chunk, from that of each expert rank."""
    numbers = {name: expert for name in groups[0] if (expert := schema.expert_of(name)) is not None}
    count = max(numbers.values(), default=0) + 1
    return groups[0] | {
        schema.with_expert(name, group * count + expert): chunk[name]
        for group, chunk in enumerate(groups)
        for name, expert in numbers.items()
    }


def _read_file(place: Place) -> _RankFile:
    archive = place.open()
    chunks = []
    with reading(archive.path):
        state = as_dict(archive.value)
        count = sum(bool(re.fullmatch(r"model\d+", key)) for key in state)
        for key in [f"model{index}" for index in range(count)] or ["model"]:
            entries = as_dict(state[key]) | as_dict(state.get(_TRAINING_STATE, {}).get(key, {}))
            if "language_model" in entries:
                raise UserError(
                    f"{archive.path} holds one of Megatron-LM's legacy models; convert it to Megatron Core "
                    "with Megatron-LM's tools/checkpoint/convert.py first"
                )
            tensors = {
                name: value
                for name, value in entries.items()
                if value is not None and "_extra_state" not in name
            }
            chunks.append({_our_name(name): archive.extent(value) for name, value in tensors.items()})
    return _RankFile(state, chunks)


def _our_name(name: str) -> str:
    return schema.with_separate_norms(_GROUPED.sub(r".experts.local_experts.\2.\1", name))


def _add_chunk(tensors: dict[str, StoredTensor], shards: list[dict[str, Extent]], first_layer: int) -> int:
    """Joins the tensor-parallel shards of one model chunk, and returns how many layers it has."""
    layers = set()
    for local, extent in shards[0].items():
        name = local
        gated = False
        if (layer := schema.layer_of(local)) is not None:
            if not local.startswith(PREDICTION_STACK):
                layers.add(layer)
            name = schema.with_layer(local, first_layer + layer)
            gated = _is_gated(shards[0], local)
        axis = schema.split_axis(name)
        shape = tuple(size * len(shards) if i == axis else size for i, size in enumerate(extent.shape))
        tensor = tensors[name] = StoredTensor(shape, extent.dtype)
        for rank, shard in enumerate(shards[:1] if axis is None else shards):
            if local not in shard or shard[local].shape != extent.shape:
                raise Damaged(f"tensor rank {rank} beside {extent.path} lacks its part of {name}")
            part = shard[local]
            boxes = schema.rank_boxes(name, shape, rank=rank, ranks=len(shards), gated=gated)
            for half, box in enumerate(boxes):
                position = part.position + half * box.size[0] * part.stride[0] * part.dtype.itemsize
                locate = functools.partial(dataclasses.replace, part, position=position, shape=box.size)
                tensor.pieces.append(Piece(box, locate))
    return max(layers, default=-1) + 1


def _is_gated(shard: dict[str, Extent], name: str) -> bool:
    """Whether the MLP of `name` has SwiGLU, which shows in its shapes even if the file has no `args`."""
    mlp = re.search(r"\w+\.layers\.\d+.*(?=linear_fc)", name)
    if mlp is None:
        return False
    up = shard.get(f"{mlp[0]}linear_fc1.weight")
    down = shard.get(f"{mlp[0]}linear_fc2.weight")
    return up is not None and down is not None and up.shape[0] == 2 * down.shape[1]
