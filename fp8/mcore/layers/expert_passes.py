"""The forward and backward passes of a rank's experts, with the four transfers around them.

forward    send x; fc1; the activation times the router's weight; fc2; bring the results back
backward   send dy; the same steps in reverse; bring dx back, behind the GEMMs of the weights' gradients
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8.comm import Pending
from fp8.delayed import GRADIENT, INPUT
from fp8.gemm import plain_gemm
from fp8.grouped_gemm import Groups
from fp8.kernels.experts import weigh_activation
from fp8.kernels.producers import Produced, Production
from fp8.matmuls import Matmuls, Operand
from fp8.mcore.layers.saving import Context, Gradients, save, saved
from fp8.mcore.parallel.dispatcher import Routes
from fp8.scaled_tensor import ScaledTensor
from fp8.weights import LazyGradient, deliver_gradient, deliver_vector_grad


class StackPass(NamedTuple):
    """One of the two linears, for all of a rank's experts. A bias is theirs one after the other."""

    matmuls: Matmuls
    weight: Tensor
    bias: Tensor | None
    groups: Groups
    training: bool
    has_backward: bool
    fast_accumulate: bool

    def cast(self, x: Operand, operand: int, transposed_too: bool) -> tuple[Operand, Operand | None]:
        """A weight that is frozen needs no transposed operand."""
        record = self.training and (transposed_too or operand == GRADIENT)
        transposed_too &= self.weight.requires_grad
        if isinstance(x, ScaledTensor):  # the message is the operand
            return x, self.matmuls.retile(x, operand) if transposed_too else None
        if transposed_too:
            cast, x_t, _ = self.matmuls.cast_both(x, operand, self.training)
            return cast, x_t
        return self.matmuls.cast(x, operand, record), None

    def output(self, x: Operand, weights: Tensor | None = None) -> Tensor:
        """`weights` are those that the rows of `x` were multiplied by, which the bias must be too."""
        y = self.groups.output(x, self._weight(transposed=False), self.fast_accumulate)
        if self.bias is not None:
            plain_gemm(self._members(weights), self._biases().T, self.groups.target, out=y, accumulate=True)
        return y

    def input_grad(self, dy: Operand) -> Tensor:
        return self.groups.input_grad(dy, self._weight(transposed=True))

    def weight_grad(self, dy_t: Operand | None, x_t: Operand | None) -> Tensor | None:
        if not self.weight.requires_grad:
            return None
        assert dy_t is not None and x_t is not None
        return deliver_gradient(
            self.weight, LazyGradient(self.weight, self.groups.add_weight_grad, (dy_t, x_t))
        )

    def bias_grad(self, dy: Operand, weights: Tensor | None = None) -> Tensor | None:
        if self.bias is None or not self.bias.requires_grad:
            return None
        assert isinstance(dy, Tensor)
        sums = dy.new_empty(len(self.groups.ends), dy.shape[1], dtype=torch.float32)
        plain_gemm(self._members(weights).T, dy.T, self.groups.target, out=sums)
        return deliver_vector_grad(self.bias, sums.view(1, -1))

    def weights_grad_through_bias(self, dy: Operand) -> Tensor:
        assert isinstance(dy, Tensor)
        return (plain_gemm(dy, self._biases(), self.groups.target) * self._members(None)).sum(1)

    def _weight(self, transposed: bool) -> Operand:
        return self.matmuls.weight_operand(self.weight, transposed, self.groups.dtype, self.training)

    def _biases(self) -> Tensor:
        assert self.bias is not None
        return self.bias.detach().view(len(self.groups.ends), -1)

    def _members(self, weights: Tensor | None) -> Tensor:
        """[rows, experts], with a row's weight, or 1, under its expert."""
        ends = self.groups.device_ends
        is_before = torch.arange(self.groups.ends[-1], device=ends.device)[:, None] < ends
        members = is_before.to(self.groups.dtype).diff(prepend=ends.new_zeros(len(is_before), 1))
        return members if weights is None else members.mul_(weights[:, None])


class WeighedActivation(NamedTuple):
    """The experts' activation, with each row times the router's weight.

    `limit` and `offset` are a gated one's `activation_func_clamp_value` and `glu_linear_offset`.
    """

    kind: Production
    limit: float | None
    offset: float

    def forward(self, hidden: Tensor, weights: Tensor) -> Tensor:
        out = hidden.new_empty(Produced(self.kind, hidden).shape)
        weigh_activation(hidden, None, int(self.kind), self.limit, self.offset, weights, out, None)
        return out

    def backward(self, hidden: Tensor, weights: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `hidden` and of `weights`."""
        d_hidden = torch.empty_like(hidden)
        d_weights = torch.empty_like(weights)
        weigh_activation(
            hidden, upstream, int(self.kind), self.limit, self.offset, weights, d_hidden, d_weights
        )
        return d_hidden, d_weights


@dataclass(slots=True)
class Arriving:
    """A micro-batch on its way to the experts."""

    tokens: Pending[Tensor] | Pending[ScaledTensor]
    weights: Pending[Tensor]  # the router's
    # The first linear's outlier channels, and their values, which an FP8 link would round.
    outliers: tuple[Tensor, Pending[Tensor]] | None = None

    def take_tokens(self) -> Operand:
        """Once only, so that their memory can be freed as soon as they have been cast."""
        tokens = self.tokens.wait()
        del self.tokens
        if self.outliers is not None:
            assert isinstance(tokens, Tensor)
            channels, values = self.outliers
            tokens.index_copy_(1, channels.long(), values.wait())
        return tokens


class ExpertPass(NamedTuple):
    """One micro-batch's way through one layer's experts. With `keeps_messages`, FP8 that arrives is an operand."""

    routes: Routes
    fc1: StackPass
    fc2: StackPass
    activation: WeighedActivation
    keeps_messages: bool
    rebuild_activation: bool


class _KeptByExperts(NamedTuple):
    x_t: Operand | None
    hidden: Tensor
    weights: Tensor
    activated_t: Operand | None


class FusedExperts(torch.autograd.Function):
    """`inputs` are for autograd: the tokens and weights that were sent, and the two linears' weights and biases."""

    @staticmethod
    def forward(
        ctx: Context[ExpertPass], experts: ExpertPass, arriving: Arriving, *inputs: Tensor | None
    ) -> Tensor:
        fc1 = experts.fc1
        fc2 = experts.fc2
        x, x_t = fc1.cast(arriving.take_tokens(), INPUT, transposed_too=fc1.has_backward)
        hidden = fc1.output(x)
        weights = arriving.weights.wait().view(-1)
        del x
        keeps_activation = fc2.has_backward and not experts.rebuild_activation
        activated, activated_t = fc2.cast(
            experts.activation.forward(hidden, weights), INPUT, transposed_too=keeps_activation
        )
        returning = experts.routes.bring_back(fc2.output(activated, weights))
        ctx.state = experts
        save(ctx, _KeptByExperts(x_t, hidden, weights, activated_t))
        return returning.wait()

    @staticmethod
    @once_differentiable
    def backward(ctx: Context[ExpertPass], upstream: Tensor) -> Gradients:
        experts = ctx.state
        routes = experts.routes
        fc1 = experts.fc1
        fc2 = experts.fc2
        kept: _KeptByExperts
        (kept,) = saved(ctx)
        send = routes.send_operand if experts.keeps_messages and fc2.bias is None else routes.send
        dy = send(upstream.contiguous()).wait()
        cast, dy_t = fc2.cast(dy, GRADIENT, transposed_too=True)
        d_hidden, d_weights = experts.activation.backward(kept.hidden, kept.weights, fc2.input_grad(cast))
        if fc2.bias is not None:
            d_weights += fc2.weights_grad_through_bias(dy)
        db1 = fc1.bias_grad(d_hidden)
        db2 = fc2.bias_grad(dy, kept.weights)
        cast, d_hidden_t = fc1.cast(d_hidden, GRADIENT, transposed_too=True)
        del dy, d_hidden
        dx = routes.bring_back(fc1.input_grad(cast))
        d_router = routes.bring_weights_back(d_weights[:, None])
        del cast
        activated_t = kept.activated_t
        if activated_t is None and fc2.weight.requires_grad:
            activated_t = fc2.matmuls.retile(experts.activation.forward(kept.hidden, kept.weights), INPUT)
        dw2 = fc2.weight_grad(dy_t, activated_t)
        dw1 = fc1.weight_grad(d_hidden_t, kept.x_t)
        return None, None, dx.wait(), d_router.wait(), dw1, db1, dw2, db2


class Dispatch(torch.autograd.Function):
    """The first of the functions that take the place of `FusedExperts` where a part must be called."""

    @staticmethod
    def forward(
        ctx: Context[Routes], routes: Routes, arriving: Arriving, x: Tensor, weights: Tensor
    ) -> tuple[Operand, Tensor]:
        ctx.state = routes
        return arriving.take_tokens(), arriving.weights.wait()

    @staticmethod
    @once_differentiable
    def backward(ctx: Context[Routes], d_rows: Tensor, d_weights: Tensor) -> Gradients:
        dx = ctx.state.bring_back(d_rows.contiguous())
        d_router = ctx.state.bring_weights_back(d_weights.contiguous())
        return None, None, dx.wait(), d_router.wait()


class _KeptByLinear(NamedTuple):
    x_t: Operand | None


class StackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context[StackPass], linear: StackPass, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        cast, x_t = linear.cast(x.contiguous(), INPUT, transposed_too=linear.has_backward)
        ctx.state = linear
        save(ctx, _KeptByLinear(x_t))
        return linear.output(cast)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context[StackPass], dy: Tensor) -> Gradients:
        linear = ctx.state
        (kept,) = saved(ctx)
        dy = dy.contiguous()
        cast, dy_t = linear.cast(dy, GRADIENT, transposed_too=True)
        return None, linear.input_grad(cast), linear.weight_grad(dy_t, kept.x_t), linear.bias_grad(dy)


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context[Routes], routes: Routes, results: Tensor) -> Tensor:
        ctx.state = routes
        return routes.bring_back(results.contiguous()).wait()

    @staticmethod
    @once_differentiable
    def backward(ctx: Context[Routes], dy: Tensor) -> Gradients:
        return None, ctx.state.send(dy.contiguous()).wait()
