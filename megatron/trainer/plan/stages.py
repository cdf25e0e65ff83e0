"""The blocks and parameters of each pipeline stage, and the state that a rank holds for them."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp8 import mesh
from fp8.formats import E4M3
from fp8.gemm import reads_either_order
from fp8.kernels.operand import scale_bytes
from fp8.scaling import Block, widened
from fp8.target import Target
from megatron.trainer.cluster.device_paths import gemm_mode
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.model.blocks.workload import Workload
from megatron.trainer.model.costs import choose_loss_tiles
from megatron.trainer.model.layers import Layer, ends_of, layers_of
from megatron.trainer.model.parameters import WORD_EMBEDDINGS, Parameter, Role, Shape
from megatron.trainer.state.buckets import cut_rows
from megatron.trainer.state.dtypes import GRADIENT_BLOCK, StateDtypes, dtypes_of
from megatron.trainer.state.homes import Homes
from megatron.trainer.state.model_state import stage_parameters
from megatron.trainer.state.placements import placement_of
from megatron.trainer.storage.schema import Layout


@dataclass(frozen=True)
class LocalParameter:
    """One TP rank's part of a parameter."""

    entry: Parameter
    shape: Shape
    dtypes: StateDtypes
    cast_shape: Shape  # of its forward GEMM's operand, if the outlier channels lie evenly over the TP ranks

    @property
    def held_shape(self) -> Shape:
        return self.cast_shape if self.dtypes.weight == E4M3.dtype else self.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_of_experts(self) -> bool:
        return bool(self.entry.experts)

    @property
    def grad_bytes(self) -> int:
        """Of one value on a link without FP8."""
        return 4 if self.dtypes.grad == torch.float32 else 2

    @property
    def summed_bytes(self) -> int:
        """The same for a step's sum."""
        return self.grad_bytes if self.dtypes.whole_grad else 4


class LayerRun(NamedTuple):
    """A layer, and how a stage runs it."""

    layer: Layer
    work: Workload
    is_recomputed: bool  # whether its whole forward pass runs twice


class Stage:
    """One of the pipeline's ranks. `has_fp8_cores` is false for a GPU that runs every GEMM in 16 bits."""

    def __init__(
        self,
        config: RunConfig,
        vocab_size: int,
        index: int,
        has_fp8_cores: bool = True,
        *,
        target: Target | None = None,
    ) -> None:
        model, parallel, precision = config.model, config.parallel, config.precision
        self.config = config.on_stage(index)
        self.index = index
        reads_untransposed = target is not None and reads_either_order(target, precision.scaling.weight_block)
        self._keeps_transposes = not reads_untransposed or precision.outlier_channels > 0  # of the weights
        self.is_first = index == 0
        self.later_stages = parallel.pipeline_model_parallel_size - index - 1
        self.is_last = self.later_stages == 0
        self.tp = parallel.tensor_model_parallel_size
        self.dp = config.shards  # DP x CP
        self.dtype = torch.bfloat16 if precision.bf16 else torch.float32
        self.sharded = parallel.use_distributed_optimizer

        self.chunks = Layout.of(parallel, model).chunks(model.num_layers, index)
        self.layers = [number for chunk in self.chunks for number in chunk]
        if self.is_last:
            self.layers += model.prediction_layers
        has_fp8_gemms = precision.fp8_gemms and has_fp8_cores
        self.fp8_layers = (
            set(self.layers) - precision.plain_layers(model.num_layers) if has_fp8_gemms else set()
        )
        self.has_fp8_head = self.is_last and precision.fp8_output_layer and has_fp8_gemms

        self.plain_work = Workload.of(self.config, in_fp8=False)
        self.fp8_work = Workload.of(self.config, in_fp8=True)
        self.ends = ends_of(model, model.padded_vocab_size(vocab_size, self.tp))
        # In the optimizer's order. `parameters` and `matrices` are those that are trained.
        self.weights = [self._local(entry) for _, entry in stage_parameters(config, vocab_size, index)]
        self.parameters = [p for p in self.weights if not p.entry.is_frozen]
        self.matrices = [p for p in self.parameters if p.entry.is_matrix]
        self.frozen = [p for p in self.weights if p.entry.is_frozen]

    def _local(self, entry: Parameter) -> LocalParameter:
        precision = self.config.precision
        shape = cast_shape = placement_of(entry, self.config).local_shape
        if entry.role == Role.LINEAR and entry.layer in self.fp8_layers:
            rows, cols = shape
            channels = math.ceil(min(precision.outlier_channels, entry.shape[1]) * cols / entry.shape[1])
            cast_shape = rows, widened(cols, channels, precision.scaling.weight_block)
        return LocalParameter(entry, shape, dtypes_of(entry, self.config), cast_shape)

    @classmethod
    def on_target(cls, config: RunConfig, vocab_size: int, index: int, target: Target) -> "Stage":
        """As a rank that has started would run it."""
        precision = config.precision
        return cls(
            choose_loss_tiles(config, vocab_size, target.gpu),
            vocab_size,
            index,
            has_fp8_cores=gemm_mode(precision, target) in ("native", "emulated"),
            target=target,
        )

    @functools.cached_property
    def layer_runs(self) -> Counter[LayerRun]:
        """Most layers are alike, so each kind comes once, with its count."""
        descriptions = layers_of(self.config.model)
        return Counter(
            LayerRun(
                layer=descriptions[number],
                work=self.fp8_work if number in self.fp8_layers else self.plain_work,
                is_recomputed=number in self.recomputed,
            )
            for number in self.layers
        )

    @functools.cached_property
    def recomputed(self) -> set[int]:
        """The layers whose whole forward pass runs twice."""
        training = self.config.training
        if training.recompute_granularity != "full":
            return set()
        count = training.recompute_num_layers if training.recompute_method == "block" else None
        return {number for chunk in self.chunks for number in chunk[:count]}

    @property
    def stream_values(self) -> int:
        """Of the residual stream, for one micro-batch on one rank."""
        return self.plain_work.stream_tokens * self.config.model.hidden_size

    def sends_fp8(self, link: str) -> bool:
        """On that link of the mesh."""
        return bool(set(mesh.LINKS[link].fp8_with) & set(self.config.precision.fp8_links))

    @functools.cached_property
    def num_parameters(self) -> int:
        """That one rank holds."""
        return sum(parameter.size for parameter in self.weights)

    @property
    def distinct_parameters(self) -> int:
        """Over the TP ranks, without the second copy of a tied embedding."""
        return sum(
            math.prod(p.entry.shape)
            for p in self.weights
            if p.entry.role != Role.ADAPTER and (self.is_first or p.entry.name != WORD_EMBEDDINGS)
        )

    def shard_group_size(self, parameter: LocalParameter) -> int:
        """The ranks of one instance that sum its gradient."""
        return self.config.owners(parameter.is_of_experts)

    @functools.cached_property
    def shards(self) -> dict[LocalParameter, list[range]]:
        """Each matrix, with the rows that are reduced to each rank of its shard group."""
        cuts: dict[LocalParameter, list[range]] = {}
        for of_experts in (False, True):
            if matrices := [p for p in self.matrices if p.is_of_experts == of_experts]:
                sizes = [(p.shape, p.dtypes) for p in matrices]
                cuts |= dict(zip(matrices, cut_rows(sizes, self.shard_group_size(matrices[0])), strict=True))
        return cuts

    @functools.cached_property
    def whole_matrices(self) -> list[LocalParameter]:
        """Those whose rule needs them whole."""
        return [p for p in self.matrices if p.dtypes.rule.needs_whole_matrices]

    @functools.cached_property
    def homes(self) -> Homes:
        return Homes({p.entry: self.shards[p] for p in self.whole_matrices}, self.config)

    def state_bytes(self) -> list[int]:
        """The weights, gradients, masters, moments, scales and histories of each of the stage's ranks."""
        ranks = self.tp * self.dp
        totals = [self._unsharded_bytes()] * ranks
        if not self.sharded:
            return totals
        for of_experts in (False, True):
            shards = self._shard_bytes(of_experts) * self.config.parallel.num_distributed_optimizer_instances
            for rank in range(ranks):
                totals[rank] += shards[rank * len(shards) // ranks]
        forms = {p.entry.name: p.dtypes.moments for p in self.whole_matrices}
        for matrix, home in self.homes.home.items():
            totals[home] += sum(moment.nbytes(matrix.stored.shape) for moment in forms[matrix.held.name])
        return totals

    @functools.cached_property
    def even_state_bytes(self) -> int:
        """The mean of `state_bytes`, without the work of cutting every matrix."""
        if not self.sharded:
            return self._unsharded_bytes()
        owned = sum(p.size * _owned_bytes(p.dtypes) / self.shard_group_size(p) for p in self.matrices)
        homed = sum(moment.nbytes(p.entry.shape) for p in self.whole_matrices for moment in p.dtypes.moments)
        return self._unsharded_bytes() + int(owned) + homed // (self.tp * self.dp)

    def weight_cache_bytes(self) -> int:
        """The FP8 casts of the weights, as they are and transposed. A weight held in FP8 needs only the second."""
        precision = self.config.precision
        if not precision.fp8_weight_cache:
            return 0
        total = sum(
            self._cast_bytes(p.cast_shape, is_fp8=p.dtypes.weight == E4M3.dtype)
            for p in self.fp8_linears
            if p.dtypes.whole_weight and not (p.entry.is_frozen and p.dtypes.weight == E4M3.dtype)
        )
        if self.has_fp8_head and self.all_matrices[-1].dtypes.whole_weight:
            (head,) = self.ends.output_layer.linears(self.fp8_work)
            total += self._cast_bytes((head.outputs, head.inputs), is_fp8=False)
        return total

    def gathered_bytes(self) -> int:
        """Of weights that are not held: two layers, or one and an end of the model, and one layer's casts."""
        units: Counter[int | str] = Counter()  # a layer's weights are gathered together, and any other alone
        casts: Counter[int | str] = Counter()
        for p in self.all_matrices:
            if p.dtypes.whole_weight:
                continue
            unit = p.entry.name if p.entry.layer is None else p.entry.layer
            units[unit] += self.padded(p) * p.dtypes.weight.itemsize
            if p.entry.role == Role.LINEAR:
                casts[unit] += p.size * p.dtypes.weight.itemsize
        largest_layer = max(units[number] for number in self.layers)
        return largest_layer + max(units.values(), default=0) + max(casts.values(), default=0)

    def padded(self, matrix: LocalParameter) -> int:
        """The values in all its equal shares."""
        rows, cols = matrix.shape
        ranks = self.shard_group_size(matrix)
        return matrix.dtypes.share(rows, ranks) * ranks * cols

    @functools.cached_property
    def all_matrices(self) -> list[LocalParameter]:
        return [p for p in self.weights if p.entry.is_matrix]

    @functools.cached_property
    def trained_share(self) -> float:
        """Of the linears' weights: those whose gradients take a GEMM."""
        linears = [p for p in self.weights if p.entry.role == Role.LINEAR]
        return sum(p.size for p in linears if not p.entry.is_frozen) / sum(p.size for p in linears)

    @functools.cached_property
    def fp8_linears(self) -> list[LocalParameter]:
        return [p for p in self.weights if p.entry.role == Role.LINEAR and p.entry.layer in self.fp8_layers]

    def converted_weight_bytes(self) -> int:
        """The BF16 copies of FP16 weights, which layers without FP8 GEMMs keep for the length of a step."""
        if not self.config.precision.fp8_weight_cache:
            return 0
        in_fp16 = [p for p in self.parameters if p.dtypes.weight == torch.float16 and p.dtypes.whole_weight]
        return 2 * sum(p.size for p in in_fp16 if p.entry.layer not in self.fp8_layers)

    @property
    def delayed_scales(self) -> int:
        """One for the input and one for the gradient of each linear, but for the experts'."""
        if not self.config.precision.scaling.delayed:
            return 0
        return 2 * sum(not p.is_of_experts for p in self.fp8_linears)

    def _cast_bytes(self, shape: Shape, is_fp8: bool) -> int:
        scaling = self.config.precision.scaling
        shapes = [] if is_fp8 else [shape]
        if self._keeps_transposes:
            shapes.append(shape[::-1])
        return sum(_bytes(sides, E4M3.dtype, scaling.weight_block, scaling.packed) for sides in shapes)

    def _shard_bytes(self, of_experts: bool) -> list[int]:
        """What each rank of a shard group owns, of the experts or of the other matrices."""
        totals = [0] * max(self.config.owners(of_experts), 1)
        for p, shards in self.shards.items():
            if p.is_of_experts == of_experts:
                row_bytes = p.shape[1] * _owned_bytes(p.dtypes)
                totals = [total + len(rows) * row_bytes for total, rows in zip(totals, shards, strict=True)]
        return totals

    def _unsharded_bytes(self) -> int:
        total = self.delayed_scales * self.config.precision.fp8_amax_history_len * 4
        for p in self.frozen:
            rows, *others = p.held_shape
            if not p.dtypes.whole_weight:
                rows = p.dtypes.share(rows, self.shard_group_size(p))
            total += _bytes((rows, *others), p.dtypes.weight, p.dtypes.weight_block, p.dtypes.packed)
        for p in self.parameters:
            dtypes = p.dtypes
            if dtypes.whole_weight:
                total += _bytes(p.held_shape, dtypes.weight, dtypes.weight_block, dtypes.packed)
            if dtypes.whole_grad:
                total += _bytes(p.shape, dtypes.grad, GRADIENT_BLOCK)
            if not (self.sharded and p.entry.is_matrix):
                total += p.size * _owned_bytes(dtypes)
            if p.entry.is_matrix and (value_bytes := self.config.drained_sum_bytes(p.is_of_experts)):
                total += p.size * value_bytes // self.shard_group_size(p)
        return total


def _bytes(shape: Shape, dtype: torch.dtype, block: Block, packed: bool = False) -> int:
    scales = scale_bytes(shape, block, packed) if dtype == E4M3.dtype else 0
    return math.prod(shape) * dtype.itemsize + scales


def _owned_bytes(dtypes: StateDtypes) -> int:
    """For each value that a rank updates: the moments, and the master and gradient unless it holds them whole."""
    moments = 0 if dtypes.rule.needs_whole_matrices else sum(moment.nbytes((1,)) for moment in dtypes.moments)
    master = 0 if dtypes.master == dtypes.weight and dtypes.whole_weight else dtypes.master.itemsize
    gradient = 0 if dtypes.whole_grad else 4
    return moments + master + gradient
