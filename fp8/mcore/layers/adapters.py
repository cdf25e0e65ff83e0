"""LoRA's adapters: two thin matrices beside a linear, whose product is added to its output.

TP cuts the matrix that lies on the side where it cuts the linear, and each rank holds the other whole. So only the
thin [tokens, rank] values between the two travel, and any rank of adapter suits any TP size.
"""

from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fp8.comm import Link
from fp8.gemm import plain_gemm
from fp8.grouped_gemm import Groups
from fp8.mcore.layers.saving import Context, Gradients, as_rows
from fp8.target import Target
from fp8.weights import LazyGradient, deliver_gradient


class Cut(Enum):
    """What TP divides among the ranks."""

    OUTPUTS = auto()
    INPUTS = auto()


class Ranks(NamedTuple):
    """Those that share a linear."""

    link: Link
    cut: Cut
    sequence_parallel: bool

    def from_inputs(self, thin: Tensor) -> Tensor:
        """Makes what was computed from the linear's input fit its output."""
        return self._summed(thin) if self.cut == Cut.INPUTS else self._gathered(thin)

    def from_outputs(self, thin: Tensor) -> Tensor:
        """The same for a gradient, on its way back."""
        return self._gathered(thin) if self.cut == Cut.INPUTS else self._summed(thin)

    def _summed(self, x: Tensor) -> Tensor:
        return (self.link.reduce_scatter(x) if self.sequence_parallel else self.link.all_reduce(x)).wait()

    def _gathered(self, x: Tensor) -> Tensor:
        return self.link.all_gather(x).wait() if self.sequence_parallel else x


class Adapter(nn.Module):
    """For a weight of [outputs, inputs], or for so many `experts`' weights one below the other.

    The weight may stack parts, such as queries, keys and values, of which each that is adapted has `rank` rows of `A`.
    `scales` is FP32 [outputs, adapted parts]: alpha / rank under the part that a row belongs to, and otherwise 0.
    The parameters' values are left for the owner to write.
    """

    def __init__(
        self,
        weight: Tensor,
        scales: Tensor,
        *,
        rank: int,
        target: Target,
        ranks: Ranks | None,
        experts: int = 1,
    ) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.A = nn.Parameter(weight.new_empty(experts * scales.shape[1] * rank, inputs))
        self.B = nn.Parameter(weight.new_empty(outputs, rank))
        self.scales = scales
        self.target = target
        self.ranks = ranks

    def forward(self, x: Tensor, y: Tensor, groups: Groups | None = None) -> Tensor:
        """Adds to `y`, the linear's output for `x`, in place. Experts need their `groups`."""
        return _Adapted.apply(y, x, self.A, self.B, _Pass(self, groups or _OneGroup(self.target)))

    def spread(self) -> Tensor:
        """`B`, scaled, with each row under its own part's rows of `A`."""
        return (self.B.detach()[:, None, :] * self.scales[:, :, None]).flatten(1).to(self.B.dtype)

    def collected(self, d_spread: Tensor) -> Tensor:
        """The gradient of `B`, from that of `spread`."""
        return (d_spread.unflatten(1, (self.scales.shape[1], -1)) * self.scales[:, :, None]).sum(1)


class _OneGroup(NamedTuple):
    """The products of `Groups`, for a linear that is no stack of experts."""

    target: Target

    def output(self, x: Tensor, weight: Tensor) -> Tensor:
        return plain_gemm(x, weight, self.target)

    def input_grad(self, dy: Tensor, weight_t: Tensor) -> Tensor:
        return plain_gemm(dy, weight_t, self.target)

    def add_weight_grad(self, total: Tensor, overwrite: bool, dy_t: Tensor, x_t: Tensor) -> None:
        plain_gemm(dy_t, x_t, self.target, out=total, accumulate=not overwrite)


class _Pass(NamedTuple):
    adapter: Adapter
    products: Groups | _OneGroup


class _Adapted(torch.autograd.Function):
    """Backward reads the parameters from the module: under full sharding they are gathered again by then."""

    @staticmethod
    def forward(ctx: Context[_Pass], y: Tensor, x: Tensor, a: Tensor, b: Tensor, state: _Pass) -> Tensor:
        adapter, products = state
        thin = products.output(as_rows(x), a.detach())
        if adapter.ranks is not None:
            thin = adapter.ranks.from_inputs(thin)
        if isinstance(products, Groups):
            y.add_(products.output(thin, adapter.spread()))
        else:
            plain_gemm(thin, adapter.spread(), adapter.target, out=y.view(-1, y.shape[-1]), accumulate=True)
        ctx.state = state
        ctx.save_for_backward(x, thin)
        ctx.mark_dirty(y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Context[_Pass], dy: Tensor) -> Gradients:
        adapter, products = ctx.state
        x, thin = ctx.saved_tensors
        rows = as_rows(dy)
        spread = adapter.spread()
        d_thin = products.input_grad(rows, spread.T)
        if adapter.ranks is not None:
            d_thin = adapter.ranks.from_outputs(d_thin)
        dx = products.input_grad(d_thin, adapter.A.detach().T).view(x.shape)

        def add_to_b(total: Tensor, overwrite: bool) -> None:
            d_spread = torch.empty_like(spread, dtype=torch.float32)
            products.add_weight_grad(d_spread, True, rows.T, thin.T)
            if overwrite:
                total.copy_(adapter.collected(d_spread))
            else:
                total.add_(adapter.collected(d_spread))

        db = deliver_gradient(adapter.B, LazyGradient(adapter.B, add_to_b))
        da = deliver_gradient(
            adapter.A, LazyGradient(adapter.A, products.add_weight_grad, (d_thin.T, as_rows(x).T))
        )
        return dy, dx, da, db, None
