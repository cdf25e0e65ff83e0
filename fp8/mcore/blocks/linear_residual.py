"""Row-parallel linear, then bias, dropout and the residual sum: how a branch returns to the residual stream.

The linear's cast can compute an activation as it reads. One kernel does all that follows the GEMM, and also finds the
statistics of the next norm.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fp8.kernels.producers import Produced, Production
from fp8.matmuls import Operand, Source
from fp8.mcore.blocks.activation import ActivationPass
from fp8.mcore.blocks.known import Known
from fp8.mcore.blocks.stream import Stream
from fp8.mcore.layers.linear import NormedRowLinear, RowParallelLinear
from fp8.mcore.layers.linear_passes import LinearPass
from fp8.mcore.layers.residual import NormPass, residual_sum, with_others
from fp8.mcore.layers.saving import Gradients, as_rows

ROW = Known(RowParallelLinear)
_NORMED_ROW = Known(NormedRowLinear)


def linear_residual(stream: Stream, linear: nn.Module, activation: ActivationPass | None = None) -> None:
    """Adds `dropout(linear(activation(branch)))` to the residual. A linear that is not known is called."""
    if ROW.matches(linear) and linear.lora is None:
        row = _row_of(linear, activation)
        stream.parameters += row.linear.weight, row.linear.bias
        stream.queued.append(LinearResidualPass(stream.dropout, row))
        return
    if _NORMED_ROW.matches(linear) and linear.bias is None and linear.lora is None:
        row = _row_of(linear, activation)
        stream.parameters.append(row.linear.weight)
        stream.queued.append(_RowPass(row))
        (output,) = stream.run()
        stream.branch = linear.post_layernorm(output)
    else:
        if activation is not None:
            stream.queued.append(activation)
        (branch,) = stream.run()
        output, bias = linear(branch)
        stream.branch = output if bias is None else output + bias
    stream.queued.append(LinearResidualPass(stream.dropout))


class _Kept(NamedTuple):
    x: Tensor | None = None  # the input, if there is an activation or the operand is to be rebuilt
    x_scale: Tensor | None = None  # if that is saved in FP8
    operand: Operand | None = None  # the linear's
    keep: Tensor | None = None  # dropout's mask


class _Row(NamedTuple):
    """A linear, and the activation that its cast computes."""

    linear: LinearPass
    activation: ActivationPass | None
    rebuilds_operand: bool
    saves_fp8: bool  # the activation's input

    def forward(self, branch: Tensor) -> tuple[Tensor, Tensor | None, _Kept]:
        """The first two are those of `LinearPass.row_forward`."""
        activation = self.activation
        x = branch if activation is not None or self.rebuilds_operand else None
        x_scale = None
        source: Source = branch
        if activation is not None:
            source = Produced(activation.kind, branch, activation.bias)
            if self.saves_fp8:
                source = source.saving()
                x = source.saved
                x_scale = source.saved_scale
        own, others, operand = self.linear.row_forward(source, self.rebuilds_operand)
        return own, others, _Kept(x, x_scale, operand)

    def backward(self, dy: Tensor, kept: _Kept) -> tuple[Source, Tensor | None, Tensor | None]:
        """The gradients of the branch, the weight and the bias."""
        linear = self.linear
        activation = self.activation
        with_bias = linear.bias is not None
        if activation is None:
            return linear.row_backward(dy, kept.operand, rebuilt_from=kept.x, with_bias=with_bias)
        assert kept.x is not None
        activated = None
        if self.rebuilds_operand:
            activated = Produced(activation.kind, kept.x, activation.bias, x_scale=kept.x_scale)
        dx, dw, db = linear.row_backward(dy, kept.operand, rebuilt_from=activated, with_bias=with_bias)
        return Produced(activation.kind, kept.x, activation.bias, upstream=dx, x_scale=kept.x_scale), dw, db


def _row_of(linear: RowParallelLinear, activation: ActivationPass | None) -> _Row:
    linear_pass = linear.new_pass()
    saves_fp8 = linear.saves_fp8 and activation is not None and linear_pass.has_backward
    rebuilds_operand = (linear.rebuild_input or saves_fp8) and linear_pass.weight.requires_grad
    return _Row(linear_pass, activation, rebuilds_operand, saves_fp8)


class _RowPass(NamedTuple):
    """The activation and the linear alone, where a norm stands between them and the residual sum."""

    row: _Row

    def forward(self, residual: Tensor, branch: Source | None) -> tuple[Tensor, Source, _Kept]:
        assert isinstance(branch, Tensor)
        own, others, kept = self.row.forward(branch)
        return residual, with_others(own, others), kept

    def backward(
        self, d_residual: Tensor, d_branch: Source | None, kept: _Kept
    ) -> tuple[Tensor, Source, Gradients]:
        assert isinstance(d_branch, Tensor)
        dx, dw, _ = self.row.backward(d_branch, kept)
        return d_residual, dx, (dw,)


@dataclass(slots=True)
class LinearResidualPass:
    """Without a `row`, the branch is the output of a linear that was called."""

    dropout: float
    row: _Row | None = None
    # If a fused one follows, the branch after this pass describes its result.
    next_norm: NormPass | None = None

    def forward(self, residual: Tensor, branch: Source | None) -> tuple[Tensor, Source | None, _Kept]:
        assert isinstance(branch, Tensor)
        row = self.row
        others = keep = None
        if row is None:
            kept = _Kept()
        else:
            branch, others, kept = row.forward(branch)
        if self.dropout:
            keep = torch.empty_like(branch, dtype=torch.bool).bernoulli_(1 - self.dropout)
            kept = kept._replace(keep=keep)
        norm = self.next_norm
        out, mean, rstd = residual_sum(
            residual,
            branch,
            others=others,
            bias=None if row is None else row.linear.bias,
            keep=keep,
            keep_scale=1.0 if keep is None else self._keep_scale(),
            next_norm=norm,
        )
        normed = None
        if norm is not None:
            normed = Produced(Production.NORM, as_rows(out), norm.shift, gain=norm.gain, mean=mean, rstd=rstd)
        return out, normed, kept

    def backward(
        self, d_residual: Tensor, d_branch: Source | None, kept: _Kept
    ) -> tuple[Tensor, Source, Gradients]:
        """The next norm has already added its gradient to `d_residual`, so there is no `d_branch`."""
        dy = as_rows(d_residual)
        if kept.keep is not None:
            dy = torch.ops.aten.native_dropout_backward(dy, kept.keep, self._keep_scale())
        if self.row is None:
            return d_residual, dy, ()
        dx, dw, db = self.row.backward(dy, kept)
        return d_residual, dx, (dw, db)

    def _keep_scale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0
