"""The parameters of each pipeline stage, in the optimizer's order, and the state that a rank holds for them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fp8.formats import E4M3
from fp8.mcore.buckets import split_rows
from fp8.optim.parameter_state import GRADIENT_BLOCK, Storage
from fp8.recipes import Block, Recipe
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.config.run import RunConfig


@dataclass(frozen=True)
class Parameter:
    """One TP rank's part. It is `split` over TP or else replicated; a `partial` one's gradient is summed over TP."""

    shape: tuple[int, ...]
    storage: Storage
    split: bool = False
    partial: bool = False
    tied: bool = False

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def grad_bytes(self) -> int:
        """Of one value on a link without FP8."""
        return 4 if self.storage.grad == torch.float32 else 2


class Stage:
    """One of the pipeline's ranks. `has_fp8_cores` is false for a GPU that runs every GEMM in 16 bits."""

    def __init__(self, config: RunConfig, vocab_size: int, index: int, has_fp8_cores: bool = True) -> None:
        model, parallel, precision = config.model, config.parallel, config.precision
        self.config, self.index = config, index
        self.tp, self.dp = parallel.tensor_model_parallel_size, config.data_parallel_size
        self.is_first, self.is_last = index == 0, index == parallel.pipeline_model_parallel_size - 1
        self.vocab_rows = model.padded_vocab_size(vocab_size, self.tp) // self.tp
        self.dtype = torch.bfloat16 if precision.bf16 else torch.float32
        self.sharded = parallel.use_distributed_optimizer and self.dp > 1
        self.chunks = _chunks(config, index)
        self.layers = [layer for chunk in self.chunks for layer in chunk]
        self._plain = precision.plain_layers(model.num_layers)
        self.fp8_layers = set(self.layers) - self._plain if precision.fp8_gemms and has_fp8_cores else set()
        self.has_fp8_head = (
            self.is_last and precision.fp8_output_layer and precision.fp8_gemms and has_fp8_cores
        )
        self.parameters = tuple(self._parameters())

    @functools.cached_property
    def num_parameters(self) -> int:
        """That one rank holds."""
        return sum(parameter.size for parameter in self.parameters)

    @property
    def distinct_parameters(self) -> int:
        """Over the TP ranks, without the second copy of a tied embedding."""
        return sum(p.size * self.tp**p.split for p in self.parameters if self.is_first or not p.tied)

    @functools.cached_property
    def recomputed(self) -> set[int]:
        """The layers whose whole forward pass runs twice."""
        training = self.config.training
        if training.recompute_granularity != "full":
            return set()
        count = training.recompute_num_layers if training.recompute_method == "block" else None
        return {layer for chunk in self.chunks for layer in chunk[:count]}

    @functools.cached_property
    def shards(self) -> list[tuple[Parameter, list[range]]]:
        """Each matrix, with the rows that are reduced to each data-parallel rank."""
        matrices = [parameter for parameter in self.parameters if len(parameter.shape) == 2]
        cuts = split_rows([(p.shape[0], p.shape[1], p.storage.rows_per_scale) for p in matrices], self.dp)
        return list(zip(matrices, cuts, strict=True))

    def state_bytes(self) -> list[int]:
        """The weights, gradients, masters, moments, scales and histories of each data-parallel rank."""
        totals = [self._unsharded_bytes()] * self.dp
        for parameter, shards in self.shards if self.sharded else ():
            row = parameter.shape[1] * _owned_bytes(parameter.storage)
            totals = [total + len(rows) * row for total, rows in zip(totals, shards, strict=True)]
        return totals

    def even_state_bytes(self) -> int:
        """The mean of `state_bytes`, without the work of cutting every matrix."""
        owned = sum(p.size * _owned_bytes(p.storage) for p in self.parameters if len(p.shape) == 2)
        return self._unsharded_bytes() + (owned // self.dp if self.sharded else 0)

    def weight_cache_bytes(self) -> int:
        """The FP8 casts of the weights, as they are and transposed. A weight held in FP8 needs only the second."""
        precision, model = self.config.precision, self.config.model
        if not precision.fp8_weight_cache:
            return 0
        block = Recipe(precision.fp8_recipe).weight_block
        layer = sum(
            _cast_bytes(shape, block, precision.fp8_param_gather) for shape in linear_shapes(model, self.tp)
        )
        head = _cast_bytes((self.vocab_rows, model.hidden_size), block, held=False)
        return layer * len(self.fp8_layers) + head * self.has_fp8_head

    def converted_weight_bytes(self) -> int:
        """The BF16 copies of FP16 weights, which layers without FP8 GEMMs keep for the length of a step."""
        count = sum(
            n not in self.fp8_layers and self._storage(n).weight == torch.float16 for n in self.layers
        )
        layer = sum(rows * cols for rows, cols in linear_shapes(self.config.model, self.tp))
        return 2 * layer * count * self.config.precision.fp8_weight_cache

    def _unsharded_bytes(self) -> int:
        precision, total = self.config.precision, 0
        for p in self.parameters:
            total += _bytes(p.shape, p.storage.weight, p.storage.weight_block)
            total += _bytes(p.shape, p.storage.grad, GRADIENT_BLOCK)
            total += 0 if self.sharded and len(p.shape) == 2 else p.size * _owned_bytes(p.storage)
        return total + self.delayed_scales * precision.fp8_amax_history_len * 4

    @property
    def delayed_scales(self) -> int:
        """One for the input and one for the gradient of each of a layer's four linears."""
        return 8 * len(self.fp8_layers) if self.config.precision.fp8_recipe == "delayed" else 0

    def _parameters(self) -> Iterator[Parameter]:
        model, partial = self.config.model, self.config.parallel.sequence_parallel
        hidden, bert = model.hidden_size, model.family == "bert"
        tied, storage = not model.untie_embeddings_and_output_weights, self._storage(None)
        words = Parameter((self.vocab_rows, hidden), storage, split=True, tied=tied)
        if self.is_first:
            yield words
            if model.position_embedding_type == "learned_absolute":
                yield Parameter((model.max_position_embeddings, hidden), storage, partial=partial)
            if bert and model.bert_binary_head:
                yield Parameter((2, hidden), storage, partial=partial)
        for layer in self.layers:
            yield from self._layer(self._storage(layer))
        if not self.is_last:
            return
        yield from self._norm()
        if bert:
            yield from (Parameter((hidden, hidden), storage, partial=partial), self._vector(hidden))
            yield from self._norm()
            for rows in (hidden, 2) if model.bert_binary_head else ():  # the pooler and the order head
                yield from (Parameter((rows, hidden), storage), Parameter((rows,), Storage(self.dtype)))
        if not (tied and self.is_first):
            yield words
        if bert:
            yield self._vector(self.vocab_rows, split=True)

    def _layer(self, storage: Storage) -> Iterator[Parameter]:
        model = self.config.model
        proj, qkv, fc1, fc2 = linear_shapes(model, self.tp)
        yield from (*self._norm(), *self._norm())
        yield from (Parameter(shape, storage, split=True) for shape in (proj, qkv, fc1, fc2))
        if model.add_bias_linear or model.add_qkv_bias:
            yield self._vector(qkv[0], split=True)
        if model.add_bias_linear:
            yield from (self._vector(proj[0]), self._vector(fc1[0], split=True), self._vector(fc2[0]))

    def _norm(self) -> list[Parameter]:
        model = self.config.model
        return [self._vector(model.hidden_size)] * (2 if model.normalization == "LayerNorm" else 1)

    def _vector(self, length: int, split: bool = False) -> Parameter:
        partial = self.config.parallel.sequence_parallel and not split
        return Parameter((length,), Storage(self.dtype), split, partial)

    def _storage(self, layer: int | None) -> Storage:
        """Of a matrix of that layer, or of one outside the layers."""
        precision = self.config.precision
        compact, grads = precision.compact_state, precision.main_grads_dtype
        master = torch.float16 if compact else torch.float32
        grad = torch.float32 if grads == "fp32" else torch.bfloat16
        if layer is None or precision.uses_te:
            return Storage(self.dtype, grad, master, compact)
        grad = E4M3.dtype if grads == "fp8" else grad
        if precision.fp8_param_gather and layer not in self._plain:
            return Storage(E4M3.dtype, grad, master, compact, Recipe(precision.fp8_recipe).weight_block)
        return Storage(master if compact else self.dtype, grad, master, compact)


def linear_shapes(model: ModelConfig, tp: int) -> list[tuple[int, int]]:
    """A rank's [outputs, inputs] of the attention's projection, of QKV, and of the MLP's two linears."""
    queries, keys = (n * model.kv_channels // tp for n in (model.num_attention_heads, model.num_query_groups))
    hidden, ffn = model.hidden_size, model.ffn_hidden_size // tp
    return [
        (hidden, queries),
        (queries + 2 * keys, hidden),
        (ffn * (1 + model.swiglu), hidden),
        (hidden, ffn),
    ]


def _chunks(config: RunConfig, index: int) -> list[range]:
    """Interleaving deals the layers out in rounds, one chunk to each stage."""
    rounds = config.parallel.virtual_stages(config.model.num_layers) or 1
    sizes = [count // rounds for count in config.parallel.stage_layers(config.model.num_layers)]
    starts = (turn * sum(sizes) + sum(sizes[:index]) for turn in range(rounds))
    return [range(start, start + sizes[index]) for start in starts]


def _bytes(shape: tuple[int, ...], dtype: torch.dtype, block: Block) -> int:
    values = torch.Size(shape).numel() * dtype.itemsize
    if dtype != E4M3.dtype:
        return values
    if block is None:
        return values + 4
    return values + 4 * -(-shape[0] // block[0]) * (1 if block[1] == -1 else -(-shape[1] // block[1]))


def _cast_bytes(shape: tuple[int, int], block: Block, held: bool) -> int:
    return _bytes(shape[::-1], E4M3.dtype, block) + (0 if held else _bytes(shape, E4M3.dtype, block))


def _owned_bytes(storage: Storage) -> int:
    """For each value that a rank updates: the moments, and the master unless that is the weight itself."""
    master = 0 if storage.master == storage.weight else storage.master.itemsize
    return master + (3 if storage.compact_moments else 8)
