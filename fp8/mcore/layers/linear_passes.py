"""The forward and backward passes of the parallel linears, on [tokens, features] matrices.

             forward                          backward
    column   (all-gather x), GEMM             GEMM, reduce dx; (all-gather x again), GEMM for dw
    row      GEMM, reduce y                   (all-gather dy), GEMM for dx, GEMM for dw

The bracketed steps and a reduce-scatter belong to sequence parallelism; without it the reduction is an
all-reduce. The column's backward hides the gather behind the first GEMM and the reduction behind the second.
The other transfers of sequence parallelism hide behind a GEMM of this rank's own tokens, where that pays; see
`fp8.mcore.parallel.waves`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8.comm import Link, Pending
from fp8.delayed import GRADIENT, INPUT
from fp8.kernels.tensor_cores import target_of
from fp8.matmuls import Source
from fp8.mcore.layers.operands import Gather, Operand, gather_again, gather_operand, rows_of
from fp8.mcore.parallel.waves import Product, best_split, own_rows_apart, splitting_pays
from fp8.target import Target
from fp8.weights import deliver_vector_grad, deliver_weight_grad

# Multiplies some tokens by the weight, into a given tensor or a new one.
Multiply = Callable[[Operand, Tensor | None], Tensor]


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
        dtype = x.dtype
        multiply = self._forward_gemm(bias, dtype)
        if not self.sequence_parallel:
            cast, x_t = self._cast_input(x, transposed_too=self.has_backward)
            return multiply(cast, None), x_t
        gather = gather_operand(self.matmuls, self.gather, x, INPUT, self.training and self.has_backward)
        return self._multiply_arriving(multiply, gather, x.shape[0], dtype, backward=False), gather.kept

    def column_backward(
        self, dy: Source, kept: Operand, with_bias: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of the input, the weight and the bias; None for those that an optimizer took."""
        matmuls, weight, dtype = self.matmuls, self.weight, dy.dtype
        gather = dw = None
        if self.sequence_parallel and weight.requires_grad:
            rows = dy.shape[0] // self.gather.size
            gather = gather_again(matmuls, self.gather, kept, rows, weight.shape[1], dtype)
        sums = matmuls.new_sums(dy) if with_bias else None
        cast, dy_t = matmuls.cast_both(dy, GRADIENT, self.training, partial_sums=sums)
        dx = self._reduction(matmuls.input_grad(cast, weight, dtype, self.training))
        del cast
        db = deliver_vector_grad(self.bias, sums)
        if weight.requires_grad:
            x_t = kept if gather is None else gather.transposed()
            del gather
            dx.hasten()  # the GEMM can hide only one transfer
            dw = deliver_weight_grad(matmuls, weight, dy_t, x_t)
        return dx.wait(), dw, db

    def row_forward(self, x: Source, rebuild: bool) -> tuple[Tensor, Tensor | None, Operand | None]:
        """The output; [k, tokens, features] that are still to be added to it, or None; and what `row_backward` needs.

        With `rebuild` that is at most a scale, and `x` again.
        """
        cast, x_t = self._cast_input(x, transposed_too=self.has_backward and not rebuild)
        kept = cast.scale if rebuild and cast.block is None else x_t
        link, dtype = self.reduce, x.dtype
        multiply = self._forward_gemm(None, dtype)
        rows, spare = divmod(cast.shape[0], link.size)
        if self.sequence_parallel and not spare and not link.sums_by_host:
            cols, depth = self.weight.shape
            sent_row_bytes = cols if link.fp8 else cols * dtype.itemsize
            product = Product(link.size, rows, cols, depth, _itemsize(cast), sent_row_bytes)
            if splitting_pays(product, self._target().gpu):
                return *self._multiply_departing(multiply, cast, product, dtype), kept
        return self._reduction(multiply(cast, None)).wait(), None, kept

    def row_backward(
        self, dy: Tensor, kept: Any, rebuilt_from: Source | None, with_bias: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """As `column_backward`, for a bias that was added after the reduction."""
        matmuls, weight, dtype, training = self.matmuls, self.weight, dy.dtype, self.training

        def multiply(rows: Operand, out: Tensor | None) -> Tensor:
            return matmuls.input_grad(rows, weight, dtype, training, out)

        if self.sequence_parallel:
            gather = gather_operand(matmuls, self.gather, dy, GRADIENT, training, with_bias)
            dx = self._multiply_arriving(multiply, gather, dy.shape[0], dtype, backward=True)
            dy_t, sums = gather.transposed(), gather.sums
            del gather
        else:
            sums = matmuls.new_sums(dy) if with_bias else None
            cast, dy_t = matmuls.cast_both(dy, GRADIENT, training, partial_sums=sums)
            dx = multiply(cast, None)
            del cast
        dw = None
        if weight.requires_grad:
            x_t = kept if rebuilt_from is None else matmuls.retile(rebuilt_from, INPUT, scale=kept)
            dw = deliver_weight_grad(matmuls, weight, dy_t, x_t)
        return dx, dw, deliver_vector_grad(self.bias, sums)

    def _forward_gemm(self, bias: Tensor | None, dtype: torch.dtype) -> Multiply:
        matmuls, weight, training = self.matmuls, self.weight, self.training
        return lambda rows, out: matmuls.output(rows, weight, bias, dtype, training, out)

    def _multiply_arriving(
        self, multiply: Multiply, gather: Gather, own_rows: int, dtype: torch.dtype, backward: bool
    ) -> Tensor:
        """The product of an operand that is being gathered."""
        link, own, hiding = self.gather, gather.own, None
        tokens = link.size * own_rows
        if own is not None:
            cols, depth = reversed(self.weight.shape) if backward else self.weight.shape
            itemsize = _itemsize(own)
            product = Product(link.size, own_rows, cols, depth, itemsize, depth * itemsize)
            hiding, rest = best_split(product, link.rank, self._target())
        if own is None or hiding is None:
            return multiply(gather.rows(slice(0, tokens), transposed_next=backward), None)
        out = torch.empty(tokens, cols, dtype=dtype, device=own.device)
        if hiding.stop - hiding.start < own_rows:
            own = rows_of(own, _shifted(hiding, -link.rank * own_rows))
        multiply(own, out[hiding])
        for rows in rest:
            multiply(gather.rows(rows, transposed_next=backward), out[rows])
        return out

    def _multiply_departing(
        self, multiply: Multiply, x: Operand, product: Product, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """This rank's rows of the product, and what the other ranks made of the same rows."""
        link, own_rows = self.reduce, product.own_rows
        hiding, rest = best_split(product, link.rank, self._target())
        if hiding is None:
            hiding, rest = own_rows_apart(product, link.rank)
        assert hiding is not None
        out = torch.empty(link.size, own_rows, product.cols, dtype=dtype, device=x.device)
        # The other ranks' rows must be consecutive, so a rank in the middle moves its own to the end.
        own, theirs = (out[0], out[1:]) if link.rank == 0 else (out[-1], out[:-1])
        out = out.view(-1, product.cols)
        for rows in rest:
            is_moved = link.rank > 0 and rows.start >= hiding.stop
            multiply(rows_of(x, rows), out[_shifted(rows, -own_rows) if is_moved else rows])
        arriving = link.trade(theirs)
        is_all = hiding.stop - hiding.start == own_rows
        multiply(rows_of(x, hiding), own if is_all else out[hiding])
        return own, arriving.wait()

    def _target(self) -> Target:
        return self.matmuls.target or target_of(self.weight.device)

    def _cast_input(self, x: Source, transposed_too: bool) -> tuple[Any, Operand | None]:
        if transposed_too:
            return self.matmuls.cast_both(x, INPUT, self.training and self.has_backward)
        return self.matmuls.cast(x, INPUT, self.training and self.has_backward), None

    def _reduction(self, x: Tensor) -> Pending[Tensor]:
        return self.reduce.reduce_scatter(x) if self.sequence_parallel else self.reduce.all_reduce(x)


def _itemsize(x: Operand) -> int:
    return x.itemsize if isinstance(x, Tensor) else 1


def _shifted(rows: slice, by: int) -> slice:
    return slice(rows.start + by, rows.stop + by)
