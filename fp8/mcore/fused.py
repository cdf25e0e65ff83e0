"""A transformer layer whose norms and activation are computed inside the casts that follow them.

Their 16-bit results, and the activation's gradient, are then never written or read. The layer keeps Megatron's
modules and parameter names: the norms stay where they are, and hand their work to the next linear.
"""

import functools
from typing import Any

import torch
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fp8.cast import normalized
from fp8.kernels.producers import Produced, Production
from fp8.mcore.linear_passes import Pass
from fp8.mcore.saving import as_rows, like_batch, save, saved

tanh_gelu = functools.partial(nn.functional.gelu, approximate="tanh")


class FusedLayer(TransformerLayer):
    """For a spec of this package's norms and FP8 linears. An activation that no kernel has is left unfused."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.input_layernorm.forward = _unchanged
        qkv = self.self_attention.linear_qkv
        qkv.forward = functools.partial(_normed_linear, self.input_layernorm, qkv)
        if (activation := _production(self.config)) is not None:
            self.pre_mlp_layernorm.forward = _unchanged
            self.mlp.forward = functools.partial(_normed_mlp, self.pre_mlp_layernorm, self.mlp, activation)


def _production(config: TransformerConfig) -> Production | None:
    if config.activation_func_clamp_value is not None or config.glu_linear_offset:
        return None
    function = config.activation_func
    if config.gated_linear_unit:
        return Production.SWIGLU if function is nn.functional.silu else None
    if function is tanh_gelu or (function is nn.functional.gelu and config.bias_activation_fusion):
        return Production.GELU_TANH  # which is also what Megatron's own fusion computes
    return Production.GELU if function is nn.functional.gelu else None


def _unchanged(x: Tensor) -> Tensor:
    return x


def _normed_linear(norm: Any, linear: Any, x: Tensor) -> tuple[Tensor, None]:
    return _NormedLinear.apply(
        x, norm.weight, norm.bias, linear.weight, linear.bias, norm.eps, linear.new_pass()
    ), None


def _normed_mlp(
    norm: Any, mlp: Any, activation: Production, x: Tensor, **unused: Any
) -> tuple[Tensor, Tensor | None]:
    fc1, fc2 = mlp.linear_fc1, mlp.linear_fc2
    options = (norm.eps, activation, fc2.rebuild_input, fc1.new_pass(), fc2.new_pass())
    return _NormedMLP.apply(x, norm.weight, norm.bias, fc1.weight, fc1.bias, fc2.weight, options), fc2.bias


class _NormedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, shift: Any, weight: Tensor, bias: Any, eps: float, column: Pass
    ) -> Tensor:
        normed = normalized(as_rows(x), gain, shift, eps)
        y, kept = column.column_forward(normed, bias)
        ctx.column, ctx.eps = column, eps
        save(ctx, kept, x, gain, shift, normed.mean, normed.rstd)
        return like_batch(y, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kept, *norm = saved(ctx)
        d_normed, dw, db = ctx.column.column_backward(as_rows(dy), kept, ctx.needs_input_grad[4])
        return *_norm_backward(d_normed, ctx.eps, *norm), dw, db, None, None


class _NormedMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, shift: Any, w1: Tensor, b1: Any, w2: Tensor, options: Any
    ) -> Tensor:
        ctx.options = eps, activation, rebuild, column, row = options
        normed = normalized(as_rows(x), gain, shift, eps)
        hidden, kept1 = column.column_forward(normed, None)
        y, kept2 = row.row_forward(Produced(activation, hidden, b1), rebuild)
        save(ctx, kept1, kept2, hidden, b1, x, gain, shift, normed.mean, normed.rstd)
        return like_batch(y, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        eps, activation, rebuild, column, row = ctx.options
        kept1, kept2, hidden, b1, *norm = saved(ctx)
        activated = Produced(activation, hidden, b1)
        d_activated, dw2 = row.row_backward(as_rows(dy), kept2, activated if rebuild else None)
        d_hidden = Produced(activation, hidden, b1, upstream=d_activated)
        d_normed, dw1, db1 = column.column_backward(d_hidden, kept1, ctx.needs_input_grad[4])
        return *_norm_backward(d_normed, eps, *norm), dw1, db1, dw2, None


def _norm_backward(
    dy: Tensor, eps: float, x: Tensor, gain: Tensor, shift: Tensor | None, mean: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    dy = dy.view(x.shape)
    if shift is None:  # RMSNorm has no backward operator that all supported versions of torch share
        with torch.enable_grad():
            x, gain = x.detach().requires_grad_(), gain.detach().requires_grad_()
            dx, d_gain = torch.autograd.grad(nn.functional.rms_norm(x, gain.shape, gain, eps), (x, gain), dy)
        return dx, d_gain, None
    if not x.is_cuda:  # the CPU's kernel wants the statistics and the parameters in one type
        gain, shift = gain.float(), shift.float()
    mean, rstd = (statistic.view(*x.shape[:-1], 1) for statistic in (mean, rstd))
    return torch.ops.aten.native_layer_norm_backward(
        dy, x.contiguous(), gain.shape, mean, rstd, gain, shift, [True] * 3
    )
