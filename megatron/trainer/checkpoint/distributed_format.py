"""Megatron's `torch_dist` format: data files of chunks, and a pickled index that places each chunk.

A key in the index holds one tensor of all layers, stacked: `[layers, rows, columns]`. Experts are stacked too,
after the layers. Where layers differ in their parameters, each layer has keys of its own.
"""

import dataclasses
import functools
import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from megatron.trainer.checkpoint.archive import DTYPES, Extent, Streamed, write_archive
from megatron.trainer.checkpoint.megatron_args import MARKER, common_state
from megatron.trainer.checkpoint.pickles import Unpickled, as_dict, as_list, as_sizes, read_pickle
from megatron.trainer.checkpoint.stored import Contents, Piece, Place, StoredTensor
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.model.blocks.parameter import LORA_A, LORA_B
from megatron.trainer.model.parameters import Role, Shape, stack_name, stored_parameters
from megatron.trainer.storage import schema
from megatron.trainer.storage.files import Damaged, FileRecord, Sink, path_inside, reading, write_file
from megatron.trainer.storage.manifest import Description
from megatron.trainer.storage.schema import Box
from megatron.trainer.support.errors import UserError

INDEX = ".metadata"
COMMON = "common.pt"
BACKENDS = "metadata.json"
_EXTRA_STATE = "extra_state.distcp"
_COMMON_KEY = "common_state/shard_0_1"  # where Megatron Core 0.21 keeps what `common.pt` held
_NOT_WEIGHTS = ("optimizer.", "chained_", "rng_state", "rerun_state")


@dataclass(frozen=True)
class Block:
    """Data to save: a rectangle of the logical tensor `name`, on any device."""

    name: str
    shape: Shape
    offset: Shape
    data: torch.Tensor


@dataclass(frozen=True)
class Chunk:
    name: str
    shape: Shape
    dtype: str
    box: Box
    start: int
    length: int


@dataclass(frozen=True)
class DataFile:
    name: str
    record: FileRecord
    chunks: list[Chunk]


class _Stacked(NamedTuple):
    """Where a tensor lies in the stack of all layers' or all experts'."""

    key: str
    place: Shape  # along the leading axes
    sizes: Shape  # of those axes


class _Keys:
    def __init__(self, model: ModelConfig) -> None:
        self._model = model
        self._stacks_layers = model.expert_pattern == 1 and not (
            any(model.delta_net_layers) or model.mtp_num_layers
        )
        self._routing_layers = set(model.routing_layers)

    def stacked(self, name: str) -> _Stacked:
        axes = []
        is_adapter = name.endswith((LORA_A, LORA_B))  # whose shapes may differ from layer to layer
        if self._stacks_layers and not is_adapter and (layer := schema.layer_of(name)) is not None:
            name = schema.with_layer(name, None)
            axes.append((layer, self._model.num_layers))
        if (expert := schema.expert_of(name)) is not None:
            name = schema.with_expert(name, None)
            axes.append((expert, self._model.num_experts))
        return _Stacked(name, tuple(place for place, _ in axes), tuple(size for _, size in axes))

    def spellings(self, name: str) -> list[str]:
        """Stock local layers call the norm before experts a part of fc1, and Transformer Engine's do not."""
        names = [schema.with_fused_norms(name)]
        if ".pre_mlp_layernorm." in name and schema.layer_of(name) in self._routing_layers:
            names.append(name)
        return names

    def of_extra_states(self) -> Iterator[str]:
        """Stock modules, local or Transformer Engine's, insist on finding these. Ours are all empty."""
        model = self._model
        stack = stack_name(model)
        modules = [
            e.name.removesuffix(".weight") for e in stored_parameters(model, 0) if e.role == Role.LINEAR
        ]
        for layer, has_experts in enumerate(model.expert_layers):
            modules.append(f"{stack}.layers.{layer}.self_attention.core_attention")
            if has_experts:
                modules.append(f"{stack}.layers.{layer}.pre_mlp_layernorm")
        modules.append(f"{stack}.final_layernorm")
        if model.family == "bert":
            modules.append("output_layer")
        for module in modules:
            key, place, sizes = self.stacked(module)
            yield f"{key}._extra_state/shard_{_dotted(place or (0,))}_{_dotted(sizes or (1,))}"


def _dotted(numbers: Shape) -> str:
    return ".".join(map(str, numbers))


def write_data_file(directory: Path, model: ModelConfig, rank: int, blocks: Iterable[Block]) -> DataFile:
    chunks = []
    keys = _Keys(model)
    with Sink(directory / f"__{rank}_0.distcp") as sink:
        for block in blocks:
            box = Box(block.offset, tuple(block.data.shape))
            start = sink.size
            stacked = (1,) * len(keys.stacked(block.name).place)
            bands = functools.partial(_bands, block.data)
            write_archive(sink, Streamed(block.data.dtype, stacked + box.size, bands))
            chunks.append(
                Chunk(
                    name=block.name,
                    shape=block.shape,
                    dtype=str(block.data.dtype),
                    box=box,
                    start=start,
                    length=sink.size - start,
                )
            )
    return DataFile(sink.path.name, sink.record, chunks)


def _bands(data: torch.Tensor) -> Iterator[torch.Tensor]:
    whole = Box.whole(tuple(data.shape))
    return (data[band.within(whole)] for band in whole.bands())


def write_index(
    directory: Path, description: Description, files: Sequence[DataFile]
) -> dict[str, FileRecord]:
    """Completes a checkpoint around its data files, and returns the records of all files."""
    # Imported here because it takes a second, and reading needs none of it.
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    tensors: dict[str, dcp.TensorStorageMetadata] = {}
    places = {}
    keys = _Keys(description.model)
    for file_name, chunk in ((file.name, chunk) for file in files for chunk in file.chunks):
        dtype = DTYPES[chunk.dtype]
        for key, place, sizes in map(keys.stacked, keys.spellings(chunk.name)):
            if key not in tensors:
                shape = torch.Size(sizes + chunk.shape)
                tensors[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), shape, [])
            entry = tensors[key]
            if entry.properties.dtype != dtype:
                entry.properties.dtype = torch.float32  # layers differ; this holds them all exactly
            offset = place + chunk.box.offset
            size = (1,) * len(place) + chunk.box.size
            index = dcp.MetadataIndex(key, offset, len(entry.chunks))
            entry.chunks.append(dcp.ChunkStorageMetadata(torch.Size(offset), torch.Size(size)))
            places[index] = _StorageInfo(file_name, chunk.start, chunk.length)

    records = {file.name: file.record for file in files}
    for name, value in {_EXTRA_STATE: [None], COMMON: common_state(description)}.items():
        with Sink(directory / name) as sink:
            write_archive(sink, value)
        records[name] = sink.record
    entries: dict[str, dcp.STORAGE_TYPES] = dict(tensors)
    for key in keys.of_extra_states():
        entries[key] = dcp.BytesStorageMetadata()
        places[dcp.MetadataIndex(key)] = _StorageInfo(_EXTRA_STATE, 0, records[_EXTRA_STATE].size)
    records[INDEX] = write_file(
        directory / INDEX, pickle.dumps(dcp.Metadata(entries, {}, places), protocol=4)
    )
    backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    records[BACKENDS] = write_file(directory / BACKENDS, json.dumps(backends).encode())
    return records


def read_contents(directory: Path) -> Contents:
    path = path_inside(directory, INDEX)
    with reading(path):
        index = as_dict(read_pickle(path.read_bytes()))
        places = {}
        for key, info in as_dict(index["storage_data"]).items():
            key = as_dict(key)
            info = as_dict(info)
            if info.get("transform_descriptors"):
                raise UserError(
                    f"{directory} is compressed with {info['transform_descriptors']}; save it plain"
                )
            offset = None if key.get("offset") is None else as_sizes(key["offset"])
            start, length = as_sizes((info["offset"], info["length"]))
            places[key["fqn"], offset] = Place(directory, str(info["relative_path"]), start, length)
        if (_COMMON_KEY, None) in places:
            common = as_dict(as_list(places[_COMMON_KEY, None].open().value)[0])
        else:
            common = as_dict(Place(directory, COMMON).open().value)
        contents = Contents({}, common, [])
        entries = as_dict(index["state_dict_metadata"])
        for key, entry in entries.items():
            if (fused := schema.with_fused_norms(key)) != key and fused in entries:
                continue  # the same bytes under a second name
            # Megatron-LM's own optimizer state is flat buffers, which mean nothing under another layout.
            is_foreign = MARKER not in common and key.startswith(_NOT_WEIGHTS)
            if entry.name.endswith("TensorStorageMetadata") and not is_foreign and "_extra_state" not in key:
                _add_tensors(contents, key, as_dict(entry), places)
    return contents


def _add_tensors(
    contents: Contents, key: str, entry: Unpickled, places: dict[tuple[str, Shape | None], Place]
) -> None:
    shape = as_sizes(entry["size"])
    dtype = DTYPES[entry["properties"].state[0].name]
    name = schema.with_separate_norms(key)
    renamings: list[Callable[[str, int], str]] = []  # one for each leading axis
    if ".layers." in key and schema.layer_of(key) is None:
        renamings.append(schema.with_layer)
    if ".experts.experts." in key:
        renamings.append(schema.with_expert)
    stacked = len(renamings)
    for chunk in map(as_dict, entry["chunks"]):
        offset = as_sizes(chunk["offsets"])
        size = as_sizes(chunk["sizes"])
        if not len(shape) == len(offset) == len(size) or size[:stacked] != (1,) * stacked:
            raise ValueError(f"{key} of shape {list(shape)} has a chunk of shape {list(size)}")
        if 0 in size:
            continue
        place = places[key, offset]
        logical = name
        for rename, number in zip(renamings, offset, strict=False):
            logical = rename(logical, number)
        tensor = contents.tensors.setdefault(logical, StoredTensor(shape[stacked:], dtype))
        box = Box(offset[stacked:], size[stacked:])
        tensor.pieces.append(Piece(box, functools.partial(_locate, place, logical, box.size)))
        contents.places.append(place)


def _locate(place: Place, name: str, size: Shape) -> Extent:
    archive = place.open()
    extent = archive.extent(archive.value)
    if extent.shape not in (size, (1, *size), (1, 1, *size)):
        raise Damaged(f"{archive.path} has a chunk of {name} of shape {list(extent.shape)}, not {list(size)}")
    return dataclasses.replace(extent, shape=size, stride=extent.stride[-len(size) :])
