"""The forward and backward passes of a fused layer, on both sides of core attention.

    before   norm, QKV linear, rotary positions
    after    projection, residual sum; norm, two MLP linears with the activation between, residual sum

The residual stream passes through the first function too. That lets its gradient be added by the norm's backward
kernel, where autograd would take a pass of its own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8.cast import normalized
from fp8.kernels.heads import Heads, join_heads, split_heads, turned
from fp8.kernels.producers import Produced, Production
from fp8.kernels.replay import replayed
from fp8.kernels.residual import add_residual, norm_backward, norm_sums_shape
from fp8.mcore.layers.linear_passes import Pass
from fp8.mcore.layers.saving import as_rows, save, saved
from fp8.weights import bypasses_autograd, deliver_vector_grad

Gradients = tuple[Any, ...]  # each a tensor, or None where there is none or an optimizer took it


class NormPass(NamedTuple):
    """A LayerNorm, or without `shift` an RMSNorm."""

    gain: Tensor
    shift: Tensor | None
    eps: float

    def kept_mean(self, mean: Tensor | None) -> Tensor | None:
        return None if self.shift is None else mean

    def backward(
        self, dy: Tensor, x: Tensor, mean: Tensor | None, rstd: Tensor, residual_grad: Tensor
    ) -> Gradients:
        """The gradients of `x`, with `residual_grad` added, of the gain and of the shift."""
        centered = self.shift is not None
        dx, gain_sums, shift_sums = _norm_gradients(
            dy, x, self.gain, residual_grad, mean, rstd, centered=centered
        )
        return dx, deliver_vector_grad(self.gain, gain_sums), deliver_vector_grad(self.shift, shift_sums)


@replayed
def _norm_gradients(
    dy: Tensor,
    x: Tensor,
    gain: Tensor,
    residual_grad: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    *,
    centered: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    dx, gain_sums = x.new_empty(x.shape), rstd.new_empty(norm_sums_shape(*dy.shape))
    shift_sums = torch.empty_like(gain_sums) if centered else None
    norm_backward(dy, x, gain, residual_grad, dx, mean, rstd, gain_sums, shift_sums)
    return dx, gain_sums, shift_sums


@replayed
def _residual_sum(
    residual: Tensor,
    branch: Tensor,
    others: Tensor | None,
    bias: Tensor | None,
    keep: Tensor | None,
    *,
    keep_scale: float,
    eps: float | None,
    centered: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """With an `eps`, also the mean and rstd of the sum's rows."""
    out, mean, rstd = residual.new_empty(residual.shape), None, None
    if eps is not None:
        mean = branch.new_empty(branch.shape[0], dtype=torch.float32)
        rstd = torch.empty_like(mean)
    add_residual(residual, branch, others, bias, keep, keep_scale, out, eps or 0.0, centered, mean, rstd)
    return out, mean, rstd


class LayerPass(NamedTuple):
    """One micro-batch's way through one layer. `heads` and `groups` are this rank's."""

    first_norm: NormPass
    qkv: Pass
    projection: Pass
    second_norm: NormPass
    fc1: Pass
    fc2: Pass
    heads: int
    groups: int
    table: Tensor | None  # of rotary positions
    activation: Any
    dropout: float
    rebuild_context: bool
    rebuild_activation: bool

    def parameters_before(self) -> tuple[Tensor | None, ...]:
        return *self.first_norm[:2], self.qkv.weight, self.qkv.bias

    def parameters_after(self) -> tuple[Tensor | None, ...]:
        projection, fc1, fc2 = self.projection, self.fc1, self.fc2
        return (
            projection.weight,
            projection.bias,
            *self.second_norm[:2],
            fc1.weight,
            fc1.bias,
            fc2.weight,
            fc2.bias,
        )

    def end_branch(
        self, row: Pass, x: Any, rebuild: bool, residual: Tensor, norm: NormPass | None = None
    ) -> tuple[Any, ...]:
        """A row-parallel linear with its bias, dropout and the residual sum.

        Returns that sum, what the linear keeps, the dropout mask, and the mean and rstd for the `norm` that follows.
        """
        branch, others, kept = row.row_forward(x, rebuild)
        keep = None
        if self.dropout:
            keep = torch.empty_like(branch, dtype=torch.bool).bernoulli_(1 - self.dropout)
        eps, centered = (None, False) if norm is None else (norm.eps, norm.shift is not None)
        out, mean, rstd = _residual_sum(
            residual,
            branch,
            others,
            row.bias,
            keep,
            keep_scale=self._keep_scale(),
            eps=eps,
            centered=centered,
        )
        return out, kept, keep, mean, rstd

    def end_branch_backward(self, row: Pass, dy: Tensor, kept: Any, keep: Tensor | None, x: Any) -> Gradients:
        """The gradients of the linear's input, weight and bias. `x` is that input, if it is to be cast again."""
        dy = as_rows(dy)
        if keep is not None:
            dy = torch.ops.aten.native_dropout_backward(dy, keep, self._keep_scale())
        return row.row_backward(dy, kept, x, row.bias is not None)

    def _keep_scale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


def for_autograd(parameters: tuple[Tensor | None, ...], x: Tensor) -> tuple[Tensor | None, ...]:
    """The last arguments of a function of `x`: none, if an optimizer takes all their gradients directly.

    Autograd would visit each of them for nothing. It ignores further gradients of None.
    """
    for parameter in parameters:
        if parameter is not None and not bypasses_autograd(parameter):
            return parameters
    return () if x.requires_grad else parameters  # which then are why there is a backward pass


class BeforeAttention(torch.autograd.Function):
    """From [s, b, h] to itself and the queries, keys and values of the whole sequence."""

    @staticmethod
    def forward(ctx: Any, layer: LayerPass, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        normed = normalized(x, *layer.first_norm)
        joined, kept = layer.qkv.column_forward(normed, layer.qkv.bias)
        ctx.layer = layer
        save(ctx, kept, x, layer.first_norm.kept_mean(normed.mean), normed.rstd)
        (tokens, cols), samples = joined.shape, x.shape[1]
        shape = (tokens // samples, samples, layer.heads, cols // (layer.heads + 2 * layer.groups))
        return x.detach(), *split_heads(joined, shape, layer.groups, layer.table)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, residual_grad: Tensor, *heads: Tensor) -> Gradients:
        layer: LayerPass = ctx.layer
        kept, x, mean, rstd = saved(ctx)
        d_joined = join_heads(Heads(*heads), layer.table)
        d_normed, dw, db = layer.qkv.column_backward(d_joined, kept, layer.qkv.bias is not None)
        return None, *layer.first_norm.backward(d_normed, x, mean, rstd, residual_grad), dw, db


class Rotation(torch.autograd.Function):
    """Turns [s, b, heads, width] by a `rotary_table`, where `BeforeAttention` cannot. It keeps nothing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor) -> Tensor:
        ctx.table = table
        return turned(x, table, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        return turned(dy, ctx.table, backward=True), None


class AttentionOutput(torch.autograd.Function):
    """The first part of `AfterAttention`, up to the residual sum, for a layer that has no dense MLP."""

    @staticmethod
    def forward(ctx: Any, layer: LayerPass, residual: Tensor, context: Tensor, *parameters: Any) -> Tensor:
        rows, rebuild = as_rows(context), layer.rebuild_context
        x, kept, keep, _, _ = layer.end_branch(layer.projection, rows, rebuild, residual)
        ctx.layer, ctx.context_shape = layer, context.shape
        save(ctx, kept, keep, rows if rebuild else None)
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        d, *projection = ctx.layer.end_branch_backward(ctx.layer.projection, dy, *saved(ctx))
        return None, dy, d.view(ctx.context_shape), *projection


class AfterAttention(torch.autograd.Function):
    """From the residual stream and attention's [s, b, heads * width] to the layer's output."""

    @staticmethod
    def forward(ctx: Any, layer: LayerPass, residual: Tensor, context: Tensor, *parameters: Any) -> Tensor:
        norm, rebuild = layer.second_norm, layer.rebuild_context
        rows = as_rows(context)
        x, kept0, keep0, mean, rstd = layer.end_branch(layer.projection, rows, rebuild, residual, norm)
        normed = Produced(Production.NORM, as_rows(x), norm.shift, None, norm.gain, mean, rstd)
        hidden, kept1 = layer.fc1.column_forward(normed, None)
        activated = Produced(layer.activation, hidden, layer.fc1.bias)
        out, kept2, keep2, _, _ = layer.end_branch(layer.fc2, activated, layer.rebuild_activation, x)
        ctx.layer, ctx.context_shape, mean = layer, context.shape, norm.kept_mean(mean)
        save(ctx, kept0, keep0, rows if rebuild else None, x, mean, rstd, kept1, hidden, kept2, keep2)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        layer: LayerPass = ctx.layer
        kept0, keep0, context, x, mean, rstd, kept1, hidden, kept2, keep2 = saved(ctx)
        activated = Produced(layer.activation, hidden, layer.fc1.bias)
        again = activated if layer.rebuild_activation else None
        d, *fc2 = layer.end_branch_backward(layer.fc2, dy, kept2, keep2, again)
        d, *fc1 = layer.fc1.column_backward(Produced(*activated[:3], d), kept1, layer.fc1.bias is not None)
        dx, *norm = layer.second_norm.backward(d, x, mean, rstd, dy)
        d, *projection = layer.end_branch_backward(layer.projection, dx, kept0, keep0, context)
        return None, dx, d.view(ctx.context_shape), *projection, *norm, *fc1, *fc2
