"""Writes a checkpoint's weights as safetensors files, with one file's tensors in memory at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from megatron.trainer.checkpoint.stored import Readable
from megatron.trainer.huggingface.files import write_tensors
from megatron.trainer.huggingface.quantizing import Quantizer
from megatron.trainer.huggingface.weights import Pairing
from megatron.trainer.model.parameters import Role
from megatron.trainer.storage.schema import Box
from megatron.trainer.support.errors import UserError

_Unit = list[Pairing]  # those that fill the same tensors of theirs: one, or one for each expert


@dataclass(frozen=True, kw_only=True)
class ShardWriter:
    tensors: Mapping[str, Readable]  # what it lacks is written as zeros
    dtype: torch.dtype
    keeps_types: bool  # whether each stored tensor keeps its own instead
    gain_shift: int  # 1 or -1 if only one side stores a norm's gain minus 1
    quantizer: Quantizer | None

    def shards(self, pairings: Iterable[Pairing], limit: int) -> Iterator[list[_Unit]]:
        """Each has at most `limit` bytes, or a single unit."""
        shard: list[_Unit] = []
        shard_bytes = 0
        for _, members in itertools.groupby(pairings, key=lambda pairing: pairing.theirs):
            unit = list(members)
            is_fp8 = self.quantizer and unit[0].role == Role.LINEAR
            size = len(unit) * math.prod(unit[0].shape) * (1 if is_fp8 else self._dtype_of(unit[0]).itemsize)
            if shard and shard_bytes + size > limit:
                yield shard
                shard = []
                shard_bytes = 0
            shard.append(unit)
            shard_bytes += size
        yield shard

    def write(self, path: Path, shard: list[_Unit]) -> dict[str, int]:
        """Returns the bytes of each tensor."""
        tensors: dict[str, Tensor] = {}
        for unit in shard:
            tensors |= self._stacked(unit) if unit[0].experts else self._converted(unit[0])
        write_tensors(path, tensors)
        return {name: tensor.nbytes for name, tensor in tensors.items()}

    def _stacked(self, unit: _Unit) -> dict[str, Tensor]:
        (name,) = unit[0].theirs
        whole = torch.empty(len(unit), *unit[0].their_shapes[0], dtype=self._dtype_of(unit[0]))
        for pairing in unit:
            whole[pairing.expert] = self._converted(pairing)[name]
        return {name: whole}

    def _converted(self, pairing: Pairing) -> dict[str, Tensor]:
        dtype = self._dtype_of(pairing)
        stored = self.tensors.get(pairing.ours)
        tensor = stored.read(Box.whole(pairing.shape)) if stored else torch.zeros(pairing.shape)
        if self.gain_shift and pairing.role == Role.GAIN:
            tensor = tensor.float() + self.gain_shift
        if dtype == torch.float16 and tensor.to(dtype).isinf().any():
            raise UserError(f"{pairing.ours} does not fit --dtype float16; bfloat16 would work")
        tensors: dict[str, Tensor] = {}
        for name, part in zip(pairing.theirs, pairing.split(tensor), strict=True):
            if self.quantizer and self.quantizer.takes(pairing, name):
                tensors |= self.quantizer.tensors(name, part)
            else:
                tensors[name] = part.to(dtype, copy=True, memory_format=torch.contiguous_format)
        return tensors

    def _dtype_of(self, pairing: Pairing) -> torch.dtype:
        """A router's bias decides between scores that differ by less than 16 bits could show."""
        if self.keeps_types and pairing.ours in self.tensors:
            return self.tensors[pairing.ours].dtype
        return torch.float32 if pairing.role == Role.BUFFER else self.dtype
