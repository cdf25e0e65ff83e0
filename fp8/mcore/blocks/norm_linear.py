"""Norm, then column-parallel linear: how a branch leaves the residual stream.

The linear's cast computes the norm as it reads the stream, so the norm's result is never stored.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from fp8.cast import normalized
from fp8.kernels.producers import Produced
from fp8.matmuls import Operand, Source
from fp8.mcore.blocks.known import Known
from fp8.mcore.blocks.linear_residual import LinearResidualPass
from fp8.mcore.blocks.stream import Stream
from fp8.mcore.layers.linear import ColumnParallelLinear
from fp8.mcore.layers.linear_passes import LinearPass
from fp8.mcore.layers.norm import Norm
from fp8.mcore.layers.residual import NormPass
from fp8.mcore.layers.saving import Gradients

NORM = Known(Norm)
COLUMN = Known(ColumnParallelLinear)


def norm_linear(
    stream: Stream, norm: nn.Module, linear: nn.Module, leave_bias: bool = False
) -> Tensor | None:
    """Makes `linear(norm(residual))` the stream's branch. Each of the two is fused if it is known, and else called.

    With `leave_bias`, a fused linear's bias is returned instead of added. The next pass must add it, and this one
    still finds its gradient.
    """
    norm_pass = None
    if NORM.matches(norm):
        norm_pass = norm.new_pass()
        stream.parameters += norm_pass.gain, norm_pass.shift
        if stream.queued and isinstance(stream.queued[-1], LinearResidualPass):
            stream.queued[-1].next_norm = norm_pass
    else:
        stream.run()
        stream.branch = norm(stream.residual)

    if COLUMN.matches(linear) and linear.lora is None:
        linear_pass = linear.new_pass()
        stream.parameters += linear_pass.weight, linear_pass.bias
        saves_fp8 = linear.saves_fp8 and linear_pass.has_backward
        stream.queued.append(NormLinearPass(norm_pass, linear_pass, not leave_bias, saves_fp8))
        return linear_pass.bias if leave_bias else None
    if norm_pass is not None:
        stream.queued.append(NormLinearPass(norm_pass, linear=None))
    (normed,) = stream.run()
    output, bias = linear(normed)
    stream.branch = output if bias is None else output + bias
    return None


class _Kept(NamedTuple):
    x: Tensor | None  # the norm's input
    x_scale: Tensor | None  # if that is saved in FP8
    mean: Tensor | None
    rstd: Tensor | None
    operand: Operand | None  # the linear's


@dataclass(slots=True)
class NormLinearPass:
    """A part that is None is called instead."""

    norm: NormPass | None
    linear: LinearPass | None
    adds_bias: bool = True
    saves_fp8: bool = False

    def forward(self, residual: Tensor, branch: Source | None) -> tuple[Tensor, Source, _Kept]:
        norm = self.norm
        linear = self.linear
        x = x_scale = mean = rstd = operand = None
        if norm is not None:
            if branch is None:  # or else the residual sum has found the statistics, and described the norm
                branch = normalized(residual, norm.gain, norm.shift, norm.eps)
            assert isinstance(branch, Produced)
            x = residual
            if self.saves_fp8:
                branch = branch.saving()
                assert branch.saved is not None
                x = branch.saved.view(residual.shape)
                x_scale = branch.saved_scale
            mean = None if norm.shift is None else branch.mean
            rstd = branch.rstd
        assert branch is not None
        if linear is not None:
            branch, operand = linear.column_forward(branch, linear.bias if self.adds_bias else None)
        return residual, branch, _Kept(x, x_scale, mean, rstd, operand)

    def backward(
        self, d_residual: Tensor, d_branch: Source | None, kept: _Kept
    ) -> tuple[Tensor, Source | None, Gradients]:
        assert d_branch is not None
        linear = self.linear
        of_linear: Gradients = ()
        if linear is not None:
            d_branch, dw, db = linear.column_backward(
                d_branch, kept.operand, with_bias=linear.bias is not None
            )
            of_linear = (dw, db)
        if self.norm is None:
            return d_residual, d_branch, of_linear
        assert isinstance(d_branch, Tensor) and kept.x is not None and kept.rstd is not None
        d_residual, d_gain, d_shift = self.norm.backward(
            d_branch, kept.x, mean=kept.mean, rstd=kept.rstd, residual_grad=d_residual, x_scale=kept.x_scale
        )
        return d_residual, None, (d_gain, d_shift, *of_linear)
