"""What a checkpoint calls its tensors, and which part of each a rank holds.

A weight has its name in `model.parameters`. The rest of the state has that name after a prefix.
"""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from megatron.trainer.config.model import ModelConfig
from megatron.trainer.config.parallel import ParallelConfig
from megatron.trainer.model.parameters import Parameter, Shape, entry_of
from megatron.trainer.model.update_rules import MOMENTS

# 16 MB of FP32: from 32 MB up, malloc maps fresh pages for every band instead of reusing them.
BAND_ELEMENTS = 1 << 22

AMAX_HISTORY = "fp8.amax_history."

# Transformer Engine fuses each norm into the next linear, and Megatron's files use its names.
_FUSED_NORMS = {
    ".input_layernorm.": ".self_attention.linear_qkv.layer_norm_",
    ".pre_mlp_layernorm.": ".mlp.linear_fc1.layer_norm_",
}
_EXPERT = re.compile(r"\.local_experts\.(\d+)\.")
_LAYER = re.compile(r"\.layers\.(\d+)\.")


@dataclass(frozen=True)
class Box:
    """A rectangle of a logical tensor."""

    offset: Shape
    size: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def end(self) -> Shape:
        return tuple(start + size for start, size in zip(self.offset, self.size, strict=True))

    def overlap(self, other: "Box") -> "Box | None":
        offset = tuple(map(max, self.offset, other.offset))
        size = tuple(end - start for start, end in zip(offset, map(min, self.end, other.end), strict=True))
        return Box(offset, size) if min(size) > 0 else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        starts = (mine - theirs for mine, theirs in zip(self.offset, outer.offset, strict=True))
        return tuple(slice(start, start + size) for start, size in zip(starts, self.size, strict=True))

    def bands(self) -> Iterator["Box"]:
        """The box in runs of whole rows, each small enough to copy without a thought."""
        rows = max(1, BAND_ELEMENTS // max(1, math.prod(self.size[1:])))
        for start in range(self.offset[0], self.end[0], rows):
            yield Box((start, *self.offset[1:]), (min(rows, self.end[0] - start), *self.size[1:]))


class ModelRank(NamedTuple):
    """Which part of the model a rank holds. Data- and context-parallel ranks hold the same one."""

    tensor: int = 0
    stage: int = 0
    expert: int = 0


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    pipeline: int = 1
    virtual: int = 1  # model chunks on each stage
    data: int = 1
    stage_layers: list[int] | None = None  # if the stages are uneven
    context: int = 1
    expert: int = 1
    expert_tensor: int | None = None  # if it differs from `tensor`
    chunk_sizes: list[int] | None = None  # in the model's order, if one stage's chunks are uneven

    @classmethod
    def of(cls, parallel: ParallelConfig, model: ModelConfig, data: int = 1) -> "Layout":
        layers = parallel.stage_layers(model.num_layers)
        tensor = parallel.tensor_model_parallel_size
        has_own_expert_tensor = model.num_experts and parallel.expert_parts != tensor
        sizes = parallel.chunk_sizes(model.num_layers)
        has_even_chunks = sizes == sizes[: len(layers)] * (len(sizes) // len(layers))
        return cls(
            chunk_sizes=None if has_even_chunks else sizes,
            tensor=tensor,
            pipeline=len(layers),
            virtual=parallel.virtual_stages(model.num_layers) or 1,
            data=data,
            stage_layers=layers if len(set(layers)) > 1 else None,
            context=parallel.context_parallel_size,
            expert=parallel.expert_model_parallel_size,
            expert_tensor=parallel.expert_parts if has_own_expert_tensor else None,
        )

    def __str__(self) -> str:
        text = f"TP{self.tensor} x PP{self.pipeline}"
        if self.stage_layers:
            text += f" ({'+'.join(map(str, self.stage_layers))} layers)"
        if self.virtual > 1:
            text += f" (interleaved, {self.virtual} chunks a stage)"
        if self.context > 1:
            text += f" x CP{self.context}"
        text += f" x DP{self.data}"
        if self.expert > 1 or self.expert_tensor:
            text += f", experts over EP{self.expert} x TP{self.expert_tensor or self.tensor}"
        return text

    @property
    def world_size(self) -> int:
        return self.tensor * self.pipeline * self.context * self.data

    def ranks(self) -> list[ModelRank]:
        places = itertools.product(range(self.pipeline), range(self.expert), range(self.tensor))
        return [ModelRank(tensor, stage, expert) for stage, expert, tensor in places]

    def chunks(self, num_layers: int, stage: int) -> list[range]:
        """The layers of each model chunk on a stage. Interleaving deals chunks to the stages in turn."""
        edges = itertools.accumulate(self.sizes(num_layers), initial=0)
        return [range(*span) for span in itertools.pairwise(edges)][stage :: self.pipeline]

    def sizes(self, num_layers: int) -> list[int]:
        """Of all stages' chunks, in the model's order."""
        stage_layers = self.stage_layers or [num_layers // self.pipeline] * self.pipeline
        return self.chunk_sizes or [layers // self.virtual for layers in stage_layers] * self.virtual


def is_weight(name: str) -> bool:
    return not name.startswith((*MOMENTS, AMAX_HISTORY))


def has_vocab_rows(name: str) -> bool:
    return (entry := _entry(name)) is not None and entry.has_vocab_rows


def split_axis(name: str) -> int | None:
    """The axis that tensor parallelism cuts, if any."""
    return entry.tp_axis if (entry := _entry(name)) else None


def _entry(name: str) -> Parameter | None:
    """That of the weight, if the tensor has a value for each of the weight's."""
    prefix = next(filter(name.startswith, MOMENTS), "")
    return None if prefix and MOMENTS[prefix].span > 1 else entry_of(name.removeprefix(prefix))


def rank_boxes(name: str, shape: Shape, rank: int, ranks: int, gated: bool) -> list[Box]:
    """A tensor-parallel rank's part of a tensor: these boxes, one below the other."""
    axis = split_axis(name)
    if axis is None:
        return [Box.whole(shape)]
    # Each rank needs its share of the gates and the matching share of the ups.
    halves = 2 if gated and (entry := _entry(name)) and entry.is_expanded else 1
    step = shape[axis] // (ranks * halves)
    size = (*shape[:axis], step, *shape[axis + 1 :])
    starts = ((half * ranks + rank) * step for half in range(halves))
    return [
        Box(tuple(start if index == axis else 0 for index in range(len(shape))), size) for start in starts
    ]


def layer_of(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def with_layer(name: str, layer: int | None) -> str:
    """The name in another layer, or with `None` the name of all layers' tensors stacked."""
    return re.sub(r"\.layers\.(\d+\.)?", ".layers." if layer is None else f".layers.{layer}.", name, count=1)


def expert_of(name: str) -> int | None:
    match = _EXPERT.search(name)
    return int(match[1]) if match else None


def with_expert(name: str, expert: int | None) -> str:
    """The name for another expert, or with `None` the name of all experts' tensors stacked."""
    part = "experts." if expert is None else f"local_experts.{expert}."
    return re.sub(r"(?<=\.experts\.)(experts\.|local_experts\.\d+\.)", part, name, count=1)


def with_fused_norms(name: str) -> str:
    for separate, fused in _FUSED_NORMS.items():
        name = name.replace(separate, fused)
    return name


def with_separate_norms(name: str) -> str:
    for separate, fused in _FUSED_NORMS.items():
        name = name.replace(fused, separate)
    return name
