"""Column- and row-parallel linear layers with FP8 GEMMs and FP8 collectives, for Megatron Core's layer specs.

Activations are [s, b, h], and under sequence parallelism a rank holds s / TP of them between the layers.

             forward                          backward
    column   (all-gather x), GEMM             GEMM, reduce dx; (all-gather x again), GEMM for dw
    row      GEMM, reduce y                   (all-gather dy), GEMM for dx, GEMM for dw

The bracketed steps and a reduce-scatter belong to sequence parallelism; without it the reduction is an
all-reduce. The column's backward hides the gather behind the first GEMM and the reduction behind the second.
"""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from megatron.core.utils import divide
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fp8.comm import Link, Pending
from fp8.delayed import GRADIENT, INPUT
from fp8.matmuls import FP8Matmuls, PlainMatmuls, deliver_weight_grad
from fp8.mcore.operands import Operand, gather_again, gather_operand, restore_operand, split_operand
from fp8.recipes import Recipe


class ParallelLinear(nn.Module):
    """What the two layers share. Without a `recipe` the GEMMs are not FP8; the links choose for themselves."""

    split_dim: int

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: ModelParallelConfig,
        init_method: Callable[[Tensor], Any],
        recipe: Recipe | None,
        gather: Link,
        reduce: Link,
        bias: bool = True,
        skip_bias_add: bool = False,
        stride: int = 1,
        skip_weight_param_allocation: bool = False,
        gather_output: bool = False,
        input_is_parallel: bool = True,
        is_expert: bool = False,
        **unused: Any,  # names and groups, which vary between Megatron Core's versions
    ) -> None:
        super().__init__()
        if gather_output or not input_is_parallel or is_expert:
            raise ValueError("FP8 parallel linears take neither gather_output, a whole input, nor experts")
        self.input_size, self.output_size, self.skip_bias_add = input_size, output_size, skip_bias_add
        self.gather, self.reduce, self.gather_output = gather, reduce, False
        self.sequence_parallel = config.sequence_parallel and gather.size > 1
        self.matmuls: Any = PlainMatmuls() if recipe is None else FP8Matmuls(recipe)
        shape = [output_size, input_size]
        shape[self.split_dim] = divide(shape[self.split_dim], gather.size)
        device = None if config.use_cpu_initialization else torch.cuda.current_device()
        self.weight: Any = None
        self.bias: Any = None
        if not skip_weight_param_allocation:
            self.weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
            set_tensor_model_parallel_attributes(self.weight, True, self.split_dim, stride)
            if config.perform_initialization:
                self._initialize(init_method, stride)
        if bias:
            self.bias = nn.Parameter(torch.zeros(shape[0], dtype=config.params_dtype, device=device))
            if self.split_dim == 0:
                set_tensor_model_parallel_attributes(self.bias, True, 0, stride)
            else:
                self.bias.sequence_parallel = self.sequence_parallel

    def reduction(self, x: Tensor) -> Pending[Tensor]:
        return self.reduce.reduce_scatter(x) if self.sequence_parallel else self.reduce.all_reduce(x)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None) -> Any:
        axes = {"weight": 0, "bias": 0} if self.split_dim == 0 else {"weight": 1}
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True), prefix, axes, sharded_offsets
        )

    def get_extra_state(self) -> None:
        """Nothing; Megatron's own linears have this key in their state dicts too."""

    def set_extra_state(self, state: Any) -> None:
        """Transformer Engine's scaling state has no use here."""

    def extra_repr(self) -> str:
        gemms = self.matmuls.recipe.name if isinstance(self.matmuls, FP8Matmuls) else "not FP8"
        return f"{self.input_size}, {self.output_size}, TP={self.gather.size}, GEMMs {gemms}"

    def _initialize(self, init_method: Callable[[Tensor], Any], stride: int) -> None:
        # All ranks draw the whole matrix from the generator that they share, and each keeps its part.
        whole = torch.empty(self.output_size, self.input_size, device=self.weight.device)
        init_method(whole)
        parts = whole.chunk(stride * self.gather.size, self.split_dim)[self.gather.rank :: self.gather.size]
        self.weight.detach().copy_(torch.cat(parts, self.split_dim))


class ColumnParallelLinear(ParallelLinear):
    """Holds output_size / TP rows of the weight, and gives as many of the outputs."""

    split_dim = 0

    def forward(
        self,
        input_: Tensor,
        weight: Tensor | None = None,
        runtime_gather_output: bool | None = None,
        **unused: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if runtime_gather_output and self.gather.size > 1:
            raise ValueError("this layer does not gather its output; all-gather the last dimension yourself")
        bias, left = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        weight = self.weight if weight is None else weight
        return _Column.apply(input_, weight, bias, self, torch.is_grad_enabled()), left


class RowParallelLinear(ParallelLinear):
    """Holds input_size / TP columns of the weight, and sums the ranks' outputs."""

    split_dim = 1

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        y = _Row.apply(input_, self.weight, self, torch.is_grad_enabled())
        return (y, self.bias) if self.skip_bias_add or self.bias is None else (y + self.bias, None)


class _Column(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: ParallelLinear, has_backward: bool
    ) -> Tensor:
        rows, record = x.reshape(-1, x.shape[-1]), has_backward and layer.training
        if layer.sequence_parallel:
            whole, kept = gather_operand(layer.matmuls, layer.gather, rows, INPUT, record)
        else:
            whole, kept = _cast(layer, rows, has_backward)
        _save(ctx, layer, weight, kept)
        y = layer.matmuls.output(whole, weight, bias, x.dtype, layer.training)
        return _unflatten(y, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        layer, weight, x_t = _load(ctx)
        matmuls, rows, dw = layer.matmuls, dy.reshape(-1, dy.shape[-1]), None
        regather = layer.sequence_parallel and weight.requires_grad
        gathering = gather_again(layer.gather, x_t, dy.dtype) if regather else None
        cast, dy_t = matmuls.cast_both(rows, GRADIENT, ctx.training)
        dx = layer.reduction(_unflatten(matmuls.input_grad(cast, weight, dy.dtype, ctx.training), dy))
        if weight.requires_grad:
            x_t = x_t if gathering is None else matmuls.retile(gathering.wait(), INPUT)
            dx.advance()
            dw = deliver_weight_grad(matmuls, weight, dy_t, x_t)
        db = rows.sum(0) if ctx.needs_input_grad[2] else None
        return dx.wait(), dw, db, None, None


class _Row(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: ParallelLinear, has_backward: bool) -> Tensor:
        cast, x_t = _cast(layer, x.reshape(-1, x.shape[-1]), has_backward)
        _save(ctx, layer, weight, x_t)
        y = layer.matmuls.output(cast, weight, None, x.dtype, layer.training)
        return _standalone(layer.reduction(_unflatten(y, x)).wait())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        layer, weight, x_t = _load(ctx)
        matmuls, rows = layer.matmuls, dy.reshape(-1, dy.shape[-1])
        if layer.sequence_parallel:
            cast, _ = gather_operand(matmuls, layer.gather, rows, GRADIENT, ctx.training)
            dy_t = matmuls.retile(cast, GRADIENT)
        else:
            cast, dy_t = matmuls.cast_both(rows, GRADIENT, ctx.training)
        dx = _unflatten(matmuls.input_grad(cast, weight, dy.dtype, ctx.training), dy)
        return (
            dx,
            deliver_weight_grad(matmuls, weight, dy_t, x_t) if weight.requires_grad else None,
            None,
            None,
        )


def _cast(layer: ParallelLinear, x: Tensor, has_backward: bool) -> tuple[Operand, Operand | None]:
    if has_backward:
        return layer.matmuls.cast_both(x, INPUT, layer.training)
    return layer.matmuls.cast(x, INPUT, False), None


def _save(ctx: Any, layer: ParallelLinear, weight: Tensor, operand: Operand | None) -> None:
    # The weight is kept as the object that it is: saved-tensor hooks would hand back a copy without the
    # attributes through which an optimizer holds it.
    ctx.layer, ctx.training, ctx.weight = layer, layer.training, weight
    if operand is not None:
        tensors, ctx.block = split_operand(operand)
        ctx.save_for_backward(*tensors)


def _load(ctx: Any) -> tuple[ParallelLinear, Tensor, Operand]:
    return ctx.layer, ctx.weight, restore_operand(ctx.saved_tensors, ctx.block)


def _unflatten(rows: Tensor, like: Tensor) -> Tensor:
    """[tokens, n] to [s, b, n], with the batch dimensions of `like`."""
    return _standalone(rows.reshape(-1, *like.shape[1:-1], rows.shape[-1]))


def _standalone(x: Tensor) -> Tensor:
    # Autograd forbids in-place changes to a view made inside a Function, and Megatron makes them.
    return x.detach()
