"""Column- and row-parallel linear layers with FP8 GEMMs and FP8 collectives, for Megatron Core's layer specs.

Activations are [s, b, h], and under sequence parallelism a rank holds s / TP of them between the layers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from megatron.core.utils import divide
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fp8.comm import Link
from fp8.dither import DitheredMatmuls
from fp8.kernels.tensor_cores import target_of
from fp8.matmuls import FP8Matmuls, Matmuls, Operand
from fp8.mcore.layers.adapters import Adapter
from fp8.mcore.layers.linear_passes import LinearPass
from fp8.mcore.layers.norm import Norm
from fp8.mcore.layers.residual import with_others
from fp8.mcore.layers.saving import Context, Gradients, as_rows, like_batch, save, saved
from fp8.plain_matmuls import PlainMatmuls
from fp8.recipes import Recipe
from fp8.target import Target


class ParallelLinear(nn.Module):
    """What the two layers share. Without a `recipe` the GEMMs are not FP8; the links choose for themselves.

    `cache_weights` is for those GEMMs: it keeps a weight of another dtype converted for the length of a step. A
    column-parallel layer whose output goes into a loss must `dither` its gradient; see `fp8.dither`.

    With `saves_fp8`, a fused layer keeps in FP8 the input of the norm or activation that this linear's cast computes.
    A linear that has been given a `lora` is never fused.
    """

    split_dim: int
    weight: Tensor

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: ModelParallelConfig,
        init_method: Callable[[Tensor], object],
        recipe: Recipe | None,
        gather: Link,
        reduce: Link,
        rebuild_input: bool = False,
        saves_fp8: bool = False,
        target: Target | None = None,
        cache_weights: bool = True,
        dither: bool = False,
        bias: bool = True,
        always_bias: bool = False,  # Megatron's modules pass `bias` themselves
        skip_bias_add: bool = False,
        stride: int = 1,
        skip_weight_param_allocation: bool = False,
        gather_output: bool = False,
        input_is_parallel: bool = True,
        is_expert: bool = False,
        **unused: object,  # names and groups, which vary between Megatron Core's versions
    ) -> None:
        super().__init__()
        if gather_output or not input_is_parallel or is_expert:
            raise ValueError("FP8 parallel linears take neither gather_output, a whole input, nor experts")
        self.input_size = input_size
        self.output_size = output_size
        self.skip_bias_add = skip_bias_add
        self.gather_output = False
        self.gather = gather
        self.reduce = reduce
        self.sequence_parallel = config.sequence_parallel and gather.size > 1
        self.rebuild_input = rebuild_input and recipe is not None
        self.saves_fp8 = saves_fp8 and recipe is not None
        self.lora: Adapter | None = None
        self.matmuls: Matmuls
        if recipe is None:
            self.matmuls = PlainMatmuls(target, cache_weights)
        elif dither:
            self.matmuls = DitheredMatmuls(recipe, target, exclusive=True)
        else:
            self.matmuls = FP8Matmuls(recipe, target, exclusive=True)
        shape = [output_size, input_size]
        shape[self.split_dim] = divide(shape[self.split_dim], gather.size)
        device = None if config.use_cpu_initialization else torch.cuda.current_device()
        self.bias: nn.Parameter | None = None
        if skip_weight_param_allocation:
            self.register_parameter("weight", None)
        else:
            self.weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
            set_tensor_model_parallel_attributes(self.weight, True, self.split_dim, stride)
            if config.perform_initialization:
                self._initialize(init_method, stride)
        if bias or always_bias:
            self.bias = nn.Parameter(torch.zeros(shape[0], dtype=config.params_dtype, device=device))
            if self.split_dim == 0:
                set_tensor_model_parallel_attributes(self.bias, True, 0, stride)
            else:
                vars(self.bias)["sequence_parallel"] = self.sequence_parallel

    def new_pass(self, weight: Tensor | None = None) -> LinearPass:
        if weight is None:
            weight = self.weight
        if weight is None:
            raise ValueError(
                "this linear was built with skip_weight_param_allocation, so it must be given a weight"
            )
        matmuls = self.matmuls
        gather = self.gather
        sequence_parallel = self.sequence_parallel
        training = self.training
        gathers_shards = False
        if isinstance(matmuls, FP8Matmuls):
            gathers_shards = sequence_parallel and gather.fp8 and matmuls.block is None
            if matmuls.is_delayed:
                matmuls.begin_pass(weight, training)
        target = matmuls.target or target_of(weight.device)
        has_backward = torch.is_grad_enabled()
        # By position, since keywords would double what this costs the host.
        return LinearPass(
            matmuls,
            target,
            gather,
            self.reduce,
            sequence_parallel,
            gathers_shards,
            weight,
            self.bias,
            training,
            has_backward,
        )

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[tuple[int, int, int], ...] = (),
        metadata: object = None,
    ) -> ShardedStateDict:
        axes = {"weight": 0, "bias": 0} if self.split_dim == 0 else {"weight": 1}
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True), prefix, axes, sharded_offsets
        )

    def get_extra_state(self) -> None:
        """Nothing; Megatron's own linears have this key in their state dicts too."""

    def set_extra_state(self, state: object) -> None:
        """Transformer Engine's scaling state has no use here."""

    def extra_repr(self) -> str:
        gemms = self.matmuls.recipe.name if isinstance(self.matmuls, FP8Matmuls) else "not FP8"
        return f"{self.input_size}, {self.output_size}, TP={self.gather.size}, GEMMs {gemms}"

    def _initialize(self, init_method: Callable[[Tensor], object], stride: int) -> None:
        # All ranks draw the whole matrix from the generator that they share, and each keeps its part.
        whole = torch.empty(self.output_size, self.input_size, device=self.weight.device)
        init_method(whole)
        parts = whole.chunk(stride * self.gather.size, self.split_dim)[self.gather.rank :: self.gather.size]
        self.weight.detach().copy_(torch.cat(parts, self.split_dim))


class ColumnParallelLinear(ParallelLinear):
    """Holds output_size / TP rows of the weight, and gives as many of the outputs."""

    split_dim = 0

    def __init__(self, *sizes: int, output_dtype: torch.dtype | None = None, **options: Any) -> None:
        """An `output_dtype` that is wider than the input's spares the product its rounding."""
        super().__init__(*sizes, **options)
        self.output_dtype = output_dtype

    def forward(
        self,
        input_: Tensor,
        weight: Tensor | None = None,
        runtime_gather_output: bool | None = None,
        **unused: object,
    ) -> tuple[Tensor, Tensor | None]:
        if runtime_gather_output and self.gather.size > 1:
            raise ValueError("this layer does not gather its output; all-gather the last dimension yourself")
        column = self.new_pass(weight)
        y = _Column.apply(
            input_, column.weight, None if self.skip_bias_add else column.bias, column, self.output_dtype
        )
        if self.lora is not None:
            y = self.lora(input_, y)
        return y, column.bias if self.skip_bias_add else None


class RowParallelLinear(ParallelLinear):
    """Holds input_size / TP columns of the weight, and sums the ranks' outputs.

    With `rebuild_input` it keeps the input itself for backward, not an FP8 copy, and casts it again there. That
    saves memory after attention, which keeps its output anyway.
    """

    split_dim = 1

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        row = self.new_pass()
        y = _Row.apply(input_, row.weight, self.rebuild_input and row.weight.requires_grad, row)
        if self.lora is not None:
            y = self.lora(input_, y)
        if self.skip_bias_add or row.bias is None:
            return y, row.bias
        return y + row.bias, None


class NormedRowLinear(RowParallelLinear):
    """With a norm behind it, which comes after the bias."""

    def __init__(
        self, input_size: int, output_size: int, *, config: TransformerConfig, **options: Any
    ) -> None:
        options["skip_bias_add"] = False
        super().__init__(input_size, output_size, config=config, **options)
        self.post_layernorm = Norm(config, output_size, config.layernorm_epsilon)

    def forward(self, input_: Tensor) -> tuple[Tensor, None]:
        output, _ = super().forward(input_)
        return self.post_layernorm(output), None


class _Kept(NamedTuple):
    operand: Operand | None
    input: Tensor | None = None  # if the operand is to be rebuilt from it


class _ColumnState(NamedTuple):
    column: LinearPass
    input_dtype: torch.dtype


class _Column(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context[_ColumnState],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        column: LinearPass,
        dtype: torch.dtype | None,
    ) -> Tensor:
        y, operand = column.column_forward(as_rows(x), bias, dtype)
        ctx.state = _ColumnState(column, x.dtype)
        save(ctx, _Kept(operand))
        return like_batch(y, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context[_ColumnState], dy: Tensor) -> Gradients:
        (kept,) = saved(ctx)
        column, input_dtype = ctx.state
        dx, dw, db = column.column_backward(
            as_rows(dy.to(input_dtype)), kept.operand, with_bias=ctx.needs_input_grad[2]
        )
        return like_batch(dx, dy), dw, db, None, None


class _Row(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context[LinearPass], x: Tensor, weight: Tensor, rebuild: bool, row: LinearPass
    ) -> Tensor:
        y, others, operand = row.row_forward(as_rows(x), rebuild)
        y = with_others(y, others)
        ctx.state = row
        save(ctx, _Kept(operand, x if rebuild else None))
        return like_batch(y, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context[LinearPass], dy: Tensor) -> Gradients:
        (kept,) = saved(ctx)
        rebuilt_from = None if kept.input is None else as_rows(kept.input)
        dx, dw, _ = ctx.state.row_backward(as_rows(dy), kept.operand, rebuilt_from)
        return like_batch(dx, dy), dw, None, None
