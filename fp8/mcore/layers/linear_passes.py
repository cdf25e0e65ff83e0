"""The forward and backward passes of the parallel linears, on [tokens, features] matrices.

             forward                          backward
    column   (all-gather x), GEMM             GEMM, reduce dx; (all-gather x again), GEMM for dw
    row      GEMM, reduce y                   (all-gather dy), GEMM for dx, GEMM for dw

The bracketed steps and a reduce-scatter belong to sequence parallelism; without it the reduction is an
all-reduce. The column's backward hides the gather behind the first GEMM and the reduction behind the second.
The other transfers of sequence parallelism hide behind the GEMM of this rank's own tokens.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8.comm import Link, Pending
from fp8.delayed import GRADIENT, INPUT
from fp8.matmuls import Source
from fp8.mcore.layers.operands import Operand, gather_again, gather_operand, rows_of
from fp8.weights import deliver_vector_grad, deliver_weight_grad

# With fewer tokens on a rank, a GEMM of theirs alone would leave too much of a GPU idle. An estimate.
FEWEST_ROWS_TO_OVERLAP = 1024


class Pass(NamedTuple):
    """One micro-batch's way through one layer.

    The parameters are kept here as the objects that they are: saved-tensor hooks would hand back plain copies.
    """

    matmuls: Any
    gather: Link
    reduce: Link
    sequence_parallel: bool
    weight: Tensor
    training: bool
    has_backward: bool
    bias: Tensor | None = None

    def column_forward(self, x: Source, bias: Tensor | None) -> tuple[Tensor, Operand | None]:
        """The output, and what `column_backward` needs of the input."""
        product = functools.partial(
            self.matmuls.output, weight=self.weight, bias=bias, dtype=x.dtype, training=self.training
        )
        if not self.sequence_parallel:
            cast, x_t = self._cast_input(x, transposed_too=self.has_backward)
            return product(cast), x_t
        own, whole, _ = gather_operand(
            self.matmuls, self.gather, x, INPUT, self.training and self.has_backward
        )
        return self._multiply_arriving(product, own, whole, self.weight.shape[0])[0], own

    def column_backward(
        self, dy: Source, kept: Operand, with_bias: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of the input, the weight and the bias; None for those that an optimizer took."""
        matmuls, weight, dtype, dw = self.matmuls, self.weight, dy.dtype, None
        regather = self.sequence_parallel and weight.requires_grad
        gathering = gather_again(self.gather, kept, dtype) if regather else None
        sums = matmuls.new_sums(dy) if with_bias else None
        cast, dy_t = matmuls.cast_both(dy, GRADIENT, self.training, partial_sums=sums)
        dx = self._reduction(matmuls.input_grad(cast, weight, dtype, self.training))
        del cast
        db = deliver_vector_grad(self.bias, sums)
        if weight.requires_grad:
            x_t = kept if gathering is None else matmuls.retile(gathering.wait(), INPUT)
            dx.hasten()  # the GEMM can hide only one transfer
            dw = deliver_weight_grad(matmuls, weight, dy_t, x_t)
        return dx.wait(), dw, db

    def row_forward(self, x: Source, rebuild: bool) -> tuple[Tensor, Tensor | None, Operand | None]:
        """The output; [k, tokens, features] that are still to be added to it, or None; and what `row_backward` needs.

        With `rebuild` that is at most a scale, and `x` again.
        """
        cast, x_t = self._cast_input(x, transposed_too=self.has_backward and not rebuild)
        kept = cast.scale if rebuild and cast.block is None else x_t
        link, dtype, tokens = self.reduce, x.dtype, cast.shape[0]
        product = functools.partial(
            self.matmuls.output, weight=self.weight, bias=None, dtype=dtype, training=self.training
        )
        rows, spare = divmod(tokens, link.size)
        if not self.sequence_parallel or rows < FEWEST_ROWS_TO_OVERLAP or spare or link.sums_by_host:
            return self._reduction(product(cast)).wait(), None, kept
        start = link.rank * rows
        theirs = torch.empty(tokens - rows, self.weight.shape[0], dtype=dtype, device=self.weight.device)
        if start:
            product(rows_of(cast, 0, start), out=theirs[:start])
        if start + rows < tokens:
            product(rows_of(cast, start + rows, tokens), out=theirs[start:])
        arriving = link.trade(theirs.view(link.size - 1, rows, -1))
        return product(rows_of(cast, start, start + rows)), arriving.wait(), kept

    def row_backward(
        self, dy: Tensor, kept: Any, rebuilt_from: Source | None, with_bias: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """As `column_backward`, for a bias that was added after the reduction."""
        matmuls, weight, dw = self.matmuls, self.weight, None
        product = functools.partial(matmuls.input_grad, weight=weight, dtype=dy.dtype, training=self.training)
        if self.sequence_parallel:
            own, whole, sums = gather_operand(matmuls, self.gather, dy, GRADIENT, self.training, with_bias)
            dx, whole = self._multiply_arriving(product, own, whole, weight.shape[1])
            dy_t = matmuls.retile(whole, GRADIENT)
        else:
            sums = matmuls.new_sums(dy) if with_bias else None
            whole, dy_t = matmuls.cast_both(dy, GRADIENT, self.training, partial_sums=sums)
            dx = product(whole)
        del whole
        if weight.requires_grad:
            x_t = kept if rebuilt_from is None else matmuls.retile(rebuilt_from, INPUT, scale=kept)
            dw = deliver_weight_grad(matmuls, weight, dy_t, x_t)
        return dx, dw, deliver_vector_grad(self.bias, sums)

    def _multiply_arriving(
        self, product: functools.partial[Tensor], own: Operand, whole: Any, cols: int
    ) -> tuple[Tensor, Operand]:
        """The product of the whole operand, and that operand."""
        rows, link = own.shape[0], self.gather
        if not isinstance(whole, Pending):
            return product(whole), whole
        if rows < FEWEST_ROWS_TO_OVERLAP:
            return product(whole.wait()), whole.wait()
        start, tokens = link.rank * rows, link.size * rows
        out = torch.empty(tokens, cols, dtype=product.keywords["dtype"], device=self.weight.device)
        product(own, out=out[start : start + rows])
        whole = whole.wait()
        for first, last in ((0, start), (start + rows, tokens)):
            if first < last:
                product(rows_of(whole, first, last), out=out[first:last])
        return out, whole

    def _cast_input(self, x: Source, transposed_too: bool) -> tuple[Any, Operand | None]:
        if transposed_too:
            return self.matmuls.cast_both(x, INPUT, self.training and self.has_backward)
        return self.matmuls.cast(x, INPUT, self.training and self.has_backward), None

    def _reduction(self, x: Tensor) -> Pending[Tensor]:
        return self.reduce.reduce_scatter(x) if self.sequence_parallel else self.reduce.all_reduce(x)
