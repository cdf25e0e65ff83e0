"""The forward and backward passes of the parallel linears, on [tokens, features] matrices.

             forward                          backward
    column   (all-gather x), GEMM             GEMM, reduce dx; (all-gather x again), GEMM for dw
    row      GEMM, reduce y                   (all-gather dy), GEMM for dx, GEMM for dw

The bracketed steps and a reduce-scatter belong to sequence parallelism; without it the reduction is an
all-reduce. The column's backward hides the gather behind the first GEMM and the reduction behind the second.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8.comm import Link, Pending
from fp8.delayed import GRADIENT, INPUT
from fp8.matmuls import Source, deliver_weight_grad
from fp8.mcore.operands import Operand, gather_again, gather_operand


@dataclass(frozen=True)
class Pass:
    """One micro-batch's way through one layer.

    The weight is kept here as the object that it is: saved-tensor hooks would hand back a copy, without the
    attributes through which an optimizer holds it.
    """

    matmuls: Any
    gather: Link
    reduce: Link
    sequence_parallel: bool
    weight: Tensor
    training: bool
    has_backward: bool

    def column_forward(self, x: Source, bias: Tensor | None) -> tuple[Tensor, Operand | None]:
        """The output, and what `column_backward` needs of the input."""
        kept: Operand | None
        if self.sequence_parallel:
            cast, kept = gather_operand(self.matmuls, self.gather, x, INPUT, self._recording)
        else:
            cast, kept = self._cast_input(x, transposed_too=self.has_backward)
        return self.matmuls.output(cast, self.weight, bias, x.dtype, self.training), kept

    def column_backward(
        self, dy: Source, kept: Operand, with_bias: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of the input, the weight and the bias."""
        matmuls, weight, dw = self.matmuls, self.weight, None
        regather = self.sequence_parallel and weight.requires_grad
        gathering = gather_again(self.gather, kept, dy.dtype) if regather else None
        db = torch.empty(dy.shape[1], dtype=torch.float32, device=dy.device) if with_bias else None
        cast, dy_t = matmuls.cast_both(dy, GRADIENT, self.training, column_sums=db)
        dx = self._reduction(matmuls.input_grad(cast, weight, dy.dtype, self.training))
        if weight.requires_grad:
            x_t = kept if gathering is None else matmuls.retile(gathering.wait(), INPUT)
            if self.reduce.fp8 and not self.sequence_parallel:
                dx.advance()  # an FP8 all-reduce is two transfers, and the GEMM can hide only one
            dw = deliver_weight_grad(matmuls, weight, dy_t, x_t)
        return dx.wait(), dw, db

    def row_forward(self, x: Source, rebuild: bool) -> tuple[Tensor, Operand | None]:
        """The output, and what `row_backward` needs. With `rebuild` that is at most a scale, and `x` again."""
        cast, x_t = self._cast_input(x, transposed_too=self.has_backward and not rebuild)
        y = self.matmuls.output(cast, self.weight, None, x.dtype, self.training)
        return self._reduction(y).wait(), cast.scale if rebuild and cast.block is None else x_t

    def row_backward(
        self, dy: Tensor, kept: Any, rebuilt_from: Source | None
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of the input and the weight."""
        matmuls, weight = self.matmuls, self.weight
        if self.sequence_parallel:
            cast, _ = gather_operand(matmuls, self.gather, dy, GRADIENT, self.training)
            dy_t = matmuls.retile(cast, GRADIENT)
        else:
            cast, dy_t = matmuls.cast_both(dy, GRADIENT, self.training)
        dx = matmuls.input_grad(cast, weight, dy.dtype, self.training)
        if not weight.requires_grad:
            return dx, None
        x_t = kept if rebuilt_from is None else matmuls.retile(rebuilt_from, INPUT, scale=kept)
        return dx, deliver_weight_grad(matmuls, weight, dy_t, x_t)

    @property
    def _recording(self) -> bool:
        return self.training and self.has_backward

    def _cast_input(self, x: Source, transposed_too: bool) -> tuple[Any, Operand | None]:
        if transposed_too:
            return self.matmuls.cast_both(x, INPUT, self._recording)
        return self.matmuls.cast(x, INPUT, self._recording), None

    def _reduction(self, x: Tensor) -> Pending[Tensor]:
        return self.reduce.reduce_scatter(x) if self.sequence_parallel else self.reduce.all_reduce(x)
