"""Which tensors a model has, what they are called, and which part of each a rank holds.

A tensor's name here is its module path with the global layer number, as in
`decoder.layers.7.mlp.linear_fc1.weight`, after a prefix if it is not a weight. Its shape is the whole
logical one: QKV rows go query group by query group, and SwiGLU's `linear_fc1` is all gates, then all ups.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from megatron.trainer.config.model import ModelConfig
from megatron.trainer.config.parallel import ParallelConfig

Shape = tuple[int, ...]

# 16 MB of FP32: from 32 MB up, malloc maps fresh pages for every band instead of reusing them.
BAND_ELEMENTS = 1 << 22

EXP_AVG = "optimizer.state.exp_avg."
# m / sqrt(v) in E4M3. It has its own name so that no other tool can take it for m.
EXP_AVG_RATIO = "optimizer.state.exp_avg_ratio."
EXP_AVG_SQ = "optimizer.state.exp_avg_sq."
AMAX_HISTORY = "fp8.amax_history."
MOMENTS = (EXP_AVG, EXP_AVG_RATIO, EXP_AVG_SQ)

WORD_EMBEDDINGS = "embedding.word_embeddings.weight"
OUTPUT_WEIGHT = "output_layer.weight"
LINEARS = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")

# Transformer Engine fuses each norm into the next linear, and Megatron's files use its names.
_FUSED_NORMS = {
    ".input_layernorm.": ".self_attention.linear_qkv.layer_norm_",
    ".pre_mlp_layernorm.": ".mlp.linear_fc1.layer_norm_",
}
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


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    pipeline: int = 1
    virtual: int = 1  # model chunks on each stage
    data: int = 1
    stage_layers: list[int] | None = None  # if the stages are uneven

    @classmethod
    def of(cls, parallel: ParallelConfig, model: ModelConfig, data: int = 1) -> "Layout":
        layers = parallel.stage_layers(model.num_layers)
        virtual = parallel.virtual_stages(model.num_layers) or 1
        uneven = layers if len(set(layers)) > 1 else None
        return cls(parallel.tensor_model_parallel_size, len(layers), virtual, data, uneven)

    def __str__(self) -> str:
        uneven = f" ({'+'.join(map(str, self.stage_layers))} layers)" if self.stage_layers else ""
        interleaved = f" (interleaved, {self.virtual} chunks a stage)" if self.virtual > 1 else ""
        return f"TP{self.tensor} x PP{self.pipeline}{uneven}{interleaved} x DP{self.data}"

    def ranks(self) -> list[tuple[int, int]]:
        """Every (tensor rank, stage)."""
        return [(rank, stage) for stage in range(self.pipeline) for rank in range(self.tensor)]

    def chunks(self, num_layers: int, stage: int) -> list[range]:
        """The layers of each model chunk on a stage. Interleaving deals chunks to the stages in turn."""
        held = self.stage_layers or [num_layers // self.pipeline] * self.pipeline
        sizes = [layers // self.virtual for layers in held]
        starts = range(sum(sizes[:stage]), num_layers, sum(sizes))
        return [range(start, start + sizes[stage]) for start in starts]


def stack_name(model: ModelConfig) -> str:
    return "encoder" if model.family == "bert" else "decoder"


def weight_shapes(
    model: ModelConfig, vocab_rows: int, layers: range | None = None
) -> Iterator[tuple[str, Shape]]:
    """The weights of the model, or of the chunk with these `layers`. A tied weight is listed once."""
    layers = range(model.num_layers) if layers is None else layers
    hidden, stack, bias = model.hidden_size, stack_name(model), model.add_bias_linear
    is_bert = model.family == "bert"

    def norm(module: str) -> Iterator[tuple[str, Shape]]:
        yield f"{module}.weight", (hidden,)
        if model.normalization == "LayerNorm":
            yield f"{module}.bias", (hidden,)

    def linear(module: str, rows: int, columns: int, has_bias: bool = True) -> Iterator[tuple[str, Shape]]:
        yield f"{module}.weight", (rows, columns)
        if has_bias:
            yield f"{module}.bias", (rows,)

    if layers.start == 0:
        yield WORD_EMBEDDINGS, (vocab_rows, hidden)
        if model.position_embedding_type == "learned_absolute":
            yield "embedding.position_embeddings.weight", (model.max_position_embeddings, hidden)
        if is_bert and model.bert_binary_head:
            yield "embedding.tokentype_embeddings.weight", (2, hidden)
    queries, ffn = model.num_attention_heads * model.kv_channels, model.ffn_hidden_size
    qkv = queries + 2 * model.num_query_groups * model.kv_channels
    for index in layers:
        layer = f"{stack}.layers.{index}"
        yield from norm(f"{layer}.input_layernorm")
        yield from linear(f"{layer}.self_attention.linear_qkv", qkv, hidden, bias or model.add_qkv_bias)
        yield from linear(f"{layer}.self_attention.linear_proj", hidden, queries, bias)
        yield from norm(f"{layer}.pre_mlp_layernorm")
        yield from linear(f"{layer}.mlp.linear_fc1", 2 * ffn if model.swiglu else ffn, hidden, bias)
        yield from linear(f"{layer}.mlp.linear_fc2", hidden, ffn, bias)
    if layers.stop == model.num_layers:
        yield from norm(f"{stack}.final_layernorm")
        if model.untie_embeddings_and_output_weights:
            yield OUTPUT_WEIGHT, (vocab_rows, hidden)
        if is_bert:
            yield "output_layer.bias", (vocab_rows,)
            yield from linear("lm_head.dense", hidden, hidden)
            yield from norm("lm_head.layer_norm")
        if is_bert and model.bert_binary_head:
            yield from linear("pooler.dense", hidden, hidden)
            yield from linear("binary_head", 2, hidden)


def is_weight(name: str) -> bool:
    return not name.startswith((*MOMENTS, AMAX_HISTORY))


def has_vocab_rows(name: str) -> bool:
    return name.endswith((WORD_EMBEDDINGS, OUTPUT_WEIGHT, "output_layer.bias"))


def split_axis(name: str) -> int | None:
    """The axis that tensor parallelism cuts, if any."""
    if name.endswith(("linear_proj.weight", "linear_fc2.weight")):
        return 1
    by_rows = ("linear_qkv.weight", "linear_qkv.bias", "linear_fc1.weight", "linear_fc1.bias")
    return 0 if name.endswith(by_rows) or has_vocab_rows(name) else None


def rank_boxes(name: str, shape: Shape, rank: int, ranks: int, gated: bool) -> list[Box]:
    """A tensor-parallel rank's part of a tensor: these boxes, one below the other."""
    axis = split_axis(name)
    if axis is None:
        return [Box.whole(shape)]
    # Each rank needs its share of the gates and the matching share of the ups.
    halves = 2 if gated and name.endswith(("linear_fc1.weight", "linear_fc1.bias")) else 1
    step = shape[axis] // (ranks * halves)
    size = (*shape[:axis], step, *shape[axis + 1 :])
    starts = ((half * ranks + rank) * step for half in range(halves))
    return [Box(tuple(start * (index == axis) for index in range(len(shape))), size) for start in starts]


def layer_of(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def with_layer(name: str, layer: int | None) -> str:
    """The name in another layer, or with `None` the name of all layers' tensors stacked."""
    return re.sub(r"\.layers\.(\d+\.)?", ".layers." if layer is None else f".layers.{layer}.", name, count=1)


def with_fused_norms(name: str) -> str:
    for separate, fused in _FUSED_NORMS.items():
        name = name.replace(separate, fused)
    return name


def with_separate_norms(name: str) -> str:
    for separate, fused in _FUSED_NORMS.items():
        name = name.replace(fused, separate)
    return name
