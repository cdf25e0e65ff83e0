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
from typing import Any

import torch

from megatron.trainer.checkpoint.archive import Extent, Streamed, write_archive
from megatron.trainer.checkpoint.megatron_args import common_state
from megatron.trainer.checkpoint.pickles import as_dict
from megatron.trainer.checkpoint.stored import Contents, Piece, Place, Readable, StoredTensor
from megatron.trainer.model.parameters import (
    OUTPUT_WEIGHT,
    WORD_EMBEDDINGS,
    Role,
    Shape,
    entry_of,
    stored_parameters,
)
from megatron.trainer.storage import schema
from megatron.trainer.storage.files import Damaged, FileRecord, Sink, reading
from megatron.trainer.storage.manifest import Description
from megatron.trainer.storage.schema import Box, Layout
from megatron.trainer.support.errors import UserError

_FILE = "model_optim_rng.pt"
_TRAINING_STATE = "megatron_fp8_state"
_RANK_FOLDER = re.compile(r"mp_rank_(\d{2,3})(?:_(\d{3}))?(?:_(\d{3}))?")
_GROUPED = re.compile(
    r"\.experts\.(linear_fc\d\.(?:weight|bias))(\d+)$"
)  # as Transformer Engine names experts


def file_name(layout: Layout, rank: int, stage: int, group: int = 0) -> str:
    return (
        f"mp_rank_{rank:02d}"
        + f"_{stage:03d}" * (layout.pipeline > 1)
        + f"_{group:03d}" * (layout.expert > 1)
        + f"/{_FILE}"
    )


def rank_parts(
    description: Description, tensors: Mapping[str, Readable], rank: int, group: int, layers: range
) -> Iterator[tuple[str, Shape, list[Box]]]:
    """For each tensor of a model chunk: its name, its shape as padded for this layout, and a rank's part.

    `group` is the expert rank. Experts that are not cut as TP cuts the rest stay whole.
    """
    model, layout = description.model, description.layout
    for entry in stored_parameters(model, description.vocab_rows, layers):
        weight, shape = entry.name, entry.shape
        if entry.expert is not None and entry.expert * layout.expert // model.num_experts != group:
            continue
        cut = (0, 1) if entry.expert is not None and layout.expert_tensor else (rank, layout.tensor)
        boxes = schema.rank_boxes(weight, shape, *cut, model.swiglu and cut[1] > 1)
        for name in (weight, *(prefix + weight for prefix in schema.MOMENTS)):
            if name in tensors:
                yield name, shape, boxes
        if (history := schema.AMAX_HISTORY + weight.removesuffix(".weight")) in tensors:
            yield history, tensors[history].shape, [Box.whole(tensors[history].shape)]


def write_rank_file(
    directory: Path,
    description: Description,
    tensors: Mapping[str, Readable],
    rank: int,
    stage: int,
    group: int,
) -> tuple[str, FileRecord]:
    chunks = description.layout.chunks(description.model.num_layers, stage)
    state: dict[str, Any] = common_state(description) | {_TRAINING_STATE: {}}
    for index, layers in enumerate(chunks):
        key = "model" if len(chunks) == 1 else f"model{index}"
        entries = _chunk_state(description, tensors, rank, group, layers)
        state[key] = {name: value for name, value in entries.items() if schema.is_weight(name)}
        state[_TRAINING_STATE][key] = {name: entries[name] for name in entries if name not in state[key]}
    name = file_name(description.layout, rank, stage, group)
    with Sink(directory / name) as sink:
        write_archive(sink, state)
    return name, sink.record


def _chunk_state(
    description: Description, tensors: Mapping[str, Readable], rank: int, group: int, layers: range
) -> dict[str, Streamed | None]:
    model, ranks = description.model, description.layout.tensor
    # A state dict has no key map, so the names must be those of the layers that will load it.
    fused = description.arguments.get("transformer_impl") == "transformer_engine"
    state: dict[str, Streamed | None] = {}
    is_sparse = model.expert_layers
    for name, _, boxes in rank_parts(description, tensors, rank, group, layers):
        layer, expert = schema.layer_of(name), schema.expert_of(name)
        local = name if layer is None else schema.with_layer(name, layer - layers.start)
        if expert is not None:
            local = schema.with_expert(local, expert % (model.num_experts // description.layout.expert))
        is_alone = ".pre_mlp_layernorm." in name and is_sparse[layer or 0]
        state[schema.with_fused_norms(local) if fused and not is_alone else local] = _streamed(
            tensors[name], boxes
        )
        if (entry := entry_of(name)) and entry.role == Role.LINEAR:
            state[local.removesuffix("weight") + "_extra_state"] = None
    if layers.stop == model.num_layers:
        state["output_layer._extra_state"] = None
        if layers.start > 0 and not model.untie_embeddings_and_output_weights:
            shape = (description.vocab_rows, model.hidden_size)
            boxes = schema.rank_boxes(OUTPUT_WEIGHT, shape, rank, ranks, model.swiglu)
            state[OUTPUT_WEIGHT] = _streamed(tensors[WORD_EMBEDDINGS], boxes)
    return state


def _streamed(tensor: Readable, boxes: list[Box]) -> Streamed:
    def bands() -> Iterator[torch.Tensor]:
        return (tensor.read(band) for box in boxes for band in box.bands())

    return Streamed(tensor.dtype, (sum(box.size[0] for box in boxes), *boxes[0].size[1:]), bands)


def read_contents(directory: Path) -> Contents:
    """A tied head's copy on the last stage is listed as `output_layer.weight`, as the files have it."""
    layout = _layout_of(directory)
    places = {key: Place(directory, file_name(layout, *key)) for key in layout.ranks()}
    files = {key: _read_file(place) for key, place in places.items()}
    contents = Contents({}, files[0, 0, 0][0], list(places.values()))
    first_layer = 0
    with reading(directory):
        for index in range(len(files[0, 0, 0][1])):
            for stage in range(layout.pipeline):
                groups = [
                    [files[rank, stage, group][1][index] for group in range(layout.expert)]
                    for rank in range(layout.tensor)
                ]
                shards = list(map(_with_all_experts, groups))
                first_layer += _add_chunk(contents.tensors, shards, first_layer)
    return contents


def _layout_of(directory: Path) -> Layout:
    with reading(directory):
        found = [match for path in directory.iterdir() if (match := _RANK_FOLDER.fullmatch(path.name))]
    if not found:
        raise Damaged(f"{directory} holds neither .metadata nor mp_rank_XX folders")
    ranks = 1 + max(int(match[1]) for match in found)
    second, third = (max(max(2, 1 + int(match[i])) if match[i] else 1 for match in found) for i in (2, 3))
    if second > 1 and third == 1:  # only the file says whether its second number is a stage
        archive = Place(directory, file_name(Layout(pipeline=2), 0, 0)).open()
        with reading(archive.path):
            if (as_dict(as_dict(archive.value).get("args") or {}).get("expert_model_parallel_size") or 1) > 1:
                second, third = third, second
    return Layout(ranks, second, expert=third)


def _with_all_experts(groups: list[dict[str, Extent]]) -> dict[str, Extent]:
    """One tensor rank's model chunk, from that of each expert rank."""
    numbers = {name: expert for name in groups[0] if (expert := schema.expert_of(name)) is not None}
    count = max(numbers.values(), default=0) + 1
    return groups[0] | {
        schema.with_expert(name, group * count + expert): chunk[name]
        for group, chunk in enumerate(groups)
        for name, expert in numbers.items()
    }


def _read_file(place: Place) -> tuple[dict[str, Any], list[dict[str, Extent]]]:
    """The file's inert state, and the tensors of each model chunk."""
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
            chunks.append(
                {
                    schema.with_separate_norms(
                        _GROUPED.sub(r".experts.local_experts.\2.\1", name)
                    ): archive.extent(value)
                    for name, value in entries.items()
                    if value is not None and "_extra_state" not in name
                }
            )
    return state, chunks


def _add_chunk(tensors: dict[str, StoredTensor], shards: list[dict[str, Extent]], first_layer: int) -> int:
    """Joins the tensor-parallel shards of one model chunk, and returns how many layers it has."""
    layers = set()
    for local, extent in shards[0].items():
        name, layer, gated = local, schema.layer_of(local), False
        if layer is not None:
            layers.add(layer)
            name, gated = schema.with_layer(local, first_layer + layer), _is_gated(shards[0], local)
        axis = schema.split_axis(name)
        shape = tuple(size * len(shards) if i == axis else size for i, size in enumerate(extent.shape))
        tensor = tensors[name] = StoredTensor(shape, extent.dtype)
        for rank, shard in enumerate(shards[:1] if axis is None else shards):
            if local not in shard or shard[local].shape != extent.shape:
                raise Damaged(f"tensor rank {rank} beside {extent.path} lacks its part of {name}")
            part = shard[local]
            for half, box in enumerate(schema.rank_boxes(name, shape, rank, len(shards), gated)):
                position = part.position + half * box.size[0] * part.stride[0] * part.dtype.itemsize
                locate = functools.partial(dataclasses.replace, part, position=position, shape=box.size)
                tensor.pieces.append(Piece(box, locate))
    return max(layers, default=-1) + 1


def _is_gated(shard: dict[str, Extent], name: str) -> bool:
    """Whether the MLP of `name` has SwiGLU, which shows in its shapes even if the file has no `args`."""
    mlp = re.search(r"\w+\.layers\.\d+.*(?=linear_fc)", name)
    up, down = (shard.get(f"{mlp and mlp[0]}linear_fc{index}.weight") for index in (1, 2))
    return up is not None and down is not None and up.shape[0] == 2 * down.shape[1]
