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
from typing import NamedTuple

import torch
from torch import Tensor

from fp8.comm import Link, Pending
from fp8.delayed import GRADIENT, INPUT
from fp8.matmuls import FP8Matmuls, Matmuls, Operand, Part, Source
from fp8.mcore.layers.operands import Gather, gather_again, gather_operand
from fp8.mcore.layers.shard_products import Gathered, gathered_product
from fp8.mcore.parallel.parts import Parts, arriving_parts, departing_parts
from fp8.scaled_tensor import ScaledTensor
from fp8.target import Target
from fp8.weights import deliver_vector_grad, deliver_weight_grad

# Multiplies tokens by the weight. It may be given a `Part`, and then the result that an earlier part began.
Multiply = Callable[[Operand, Part | None, Tensor | None], Tensor]


class LinearPass(NamedTuple):
    """One micro-batch's way through one linear.

    The parameters are kept here as the objects that they are: saved-tensor hooks would hand back plain copies.
    """

    matmuls: Matmuls
    target: Target
    gather: Link
    reduce: Link
    sequence_parallel: bool
    gathers_shards: bool  # in FP8, each with one scale of its own; see `shard_products`
    weight: Tensor
    bias: Tensor | None
    training: bool
    has_backward: bool

    def column_forward(
        self, x: Source, bias: Tensor | None, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Operand | None]:
        """The output, in `dtype` or the input's, and what `column_backward` needs of the input."""
        is_trained = self.weight.requires_grad
        if self.gathers_shards:
            assert dtype is None
            gathered = self._multiply_shards(x, bias, INPUT, summed=False)
            return gathered.product, gathered.message if is_trained else None
        matmuls = self.matmuls
        dtype = dtype or x.dtype
        if not self.sequence_parallel:
            cast, x_t = self._cast_input(x, transposed_too=self.has_backward and is_trained)
            return matmuls.output(cast, self.weight, bias, dtype, training=self.training), x_t

        def multiply(rows: Operand, part: Part | None, out: Tensor | None) -> Tensor:
            return matmuls.output(rows, self.weight, bias, dtype, training=self.training, part=part, out=out)

        record = self.training and self.has_backward
        gather = gather_operand(matmuls, self.gather, x, operand=INPUT, record=record)
        y = self._multiply_arriving(multiply, gather, x.shape[0], backward=False)
        return y, gather.kept if is_trained else None

    def column_backward(
        self, dy: Source, kept: Operand | None, with_bias: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of the input, the weight and the bias; None for those that an optimizer took."""
        matmuls = self.matmuls
        weight = self.weight
        dtype = dy.dtype
        gather = dw = None
        if self.sequence_parallel and weight.requires_grad:
            assert kept is not None
            shape = dy.shape[0] // self.gather.size, weight.shape[1]
            gather = gather_again(matmuls, self.gather, kept, shape=shape, dtype=dtype)
        cast, dy_t, sums = self._cast_gradient(dy, with_bias)
        dx = matmuls.input_grad(cast, weight, dtype, self.training)
        reduction = None
        if self.reduce.size > 1:
            reduction = self._reduction(dx)
            del dx  # which the link frees once it has sent it
        del cast
        db = deliver_vector_grad(self.bias, sums)
        if weight.requires_grad:
            x_t = kept if gather is None else gather.transposed()
            del gather
            assert dy_t is not None and x_t is not None
            if reduction is not None:
                reduction.start_next_transfer()  # the GEMM can hide only one transfer
            dw = deliver_weight_grad(matmuls, weight, dy_t, x_t)
        return dx if reduction is None else reduction.wait(), dw, db

    def row_forward(self, x: Source, rebuild: bool) -> tuple[Tensor, Tensor | None, Operand | None]:
        """The output; [k, tokens, features] that are still to be added to it, or None; and what `row_backward` needs.

        With `rebuild` that is at most a scale, and `x` again.
        """
        keeps_operand = self.has_backward and self.weight.requires_grad and not rebuild
        cast, kept = self._cast_input(x, transposed_too=keeps_operand)
        if rebuild and isinstance(cast, ScaledTensor) and cast.block is None:
            kept = cast.scale
        link = self.reduce
        dtype = x.dtype
        if self.sequence_parallel and not link.sums_by_host:
            cols, depth = self.weight.shape
            parts = departing_parts(
                link.size,
                link.rank,
                self.target,
                tokens=cast.shape[0],
                cols=cols,
                depth=depth,
                itemsize=_itemsize(cast),
                sent_itemsize=1 if link.fp8 else dtype.itemsize,
            )
            if parts is not None:
                own, others = self._multiply_departing(cast, dtype, parts)
                return own, others, kept
        y = self.matmuls.output(cast, self.weight, None, dtype, training=self.training)
        if link.size == 1:
            return y, None, kept
        reduction = self._reduction(y)
        del y
        return reduction.wait(), None, kept

    def row_backward(
        self, dy: Tensor, kept: Operand | None, rebuilt_from: Source | None, with_bias: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """As `column_backward`, for a bias that was added after the reduction."""
        matmuls = self.matmuls
        weight = self.weight
        training = self.training

        def multiply(rows: Operand, part: Part | None, out: Tensor | None) -> Tensor:
            return matmuls.input_grad(rows, weight, dy.dtype, training, part=part, out=out)

        dy_t: Operand | None
        if self.gathers_shards:
            gathered = self._multiply_shards(dy, None, GRADIENT, with_bias)
            dx, dy_t, sums = gathered.product, gathered.transposed, gathered.sums
            del gathered
        elif self.sequence_parallel:
            gather = gather_operand(
                matmuls, self.gather, dy, operand=GRADIENT, record=training, summed=with_bias
            )
            dx = self._multiply_arriving(multiply, gather, dy.shape[0], backward=True)
            dy_t = gather.transposed() if weight.requires_grad else None
            sums = gather.sums
            del gather
        else:
            cast, dy_t, sums = self._cast_gradient(dy, with_bias)
            dx = matmuls.input_grad(cast, weight, dy.dtype, training)
            del cast
        dw = None
        if weight.requires_grad:
            x_t = kept
            if rebuilt_from is not None:
                assert not isinstance(kept, ScaledTensor)
                x_t = matmuls.retile(rebuilt_from, INPUT, scale=kept)
            assert dy_t is not None and x_t is not None
            dw = deliver_weight_grad(matmuls, weight, dy_t, x_t)
        return dx, dw, deliver_vector_grad(self.bias, sums)

    def _multiply_shards(self, x: Source, bias: Tensor | None, operand: int, summed: bool) -> Gathered:
        matmuls = self.matmuls
        assert isinstance(matmuls, FP8Matmuls)
        link = self.gather
        backward = operand == GRADIENT
        weight = matmuls.weight_operand(self.weight, backward, x.dtype, self.training)
        cols, depth = weight.data.shape
        parts = arriving_parts(
            link.size, link.rank, self.target, own_rows=x.shape[0], cols=cols, depth=depth, itemsize=1
        )
        record = self.training and (backward or self.has_backward)
        return gathered_product(
            matmuls,
            link,
            x,
            weight,
            bias=bias,
            operand=operand,
            record=record,
            summed=summed,
            parts=parts,
            transposed=backward and self.weight.requires_grad,
        )

    def _multiply_arriving(self, multiply: Multiply, gather: Gather, own_rows: int, backward: bool) -> Tensor:
        """The product of an operand that is being gathered."""
        own = gather.own
        if own is None:
            return multiply(gather.whole(), None, None)
        link = self.gather
        cols, depth = reversed(self.weight.shape) if backward else self.weight.shape
        parts = arriving_parts(
            link.size,
            link.rank,
            self.target,
            own_rows=own_rows,
            cols=cols,
            depth=depth,
            itemsize=_itemsize(own),
        )
        if parts is None:
            return multiply(gather.whole(), None, None)
        out = multiply(own, parts.hiding, None)
        for part in parts.rest:
            multiply(gather.whole(), part, out)
        return out

    def _multiply_departing(self, x: Operand, dtype: torch.dtype, parts: Parts) -> tuple[Tensor, Tensor]:
        """This rank's rows of the product, and what the other ranks made of the same rows."""
        link = self.reduce
        output = self.matmuls.output
        out = None
        for part in parts.rest:
            out = output(x, self.weight, None, dtype, training=self.training, part=part, out=out)
        assert out is not None
        own, theirs = (out[0], out[1:]) if link.rank == 0 else (out[-1], out[:-1])
        arriving = link.exchange(theirs)
        output(x, self.weight, None, dtype, training=self.training, part=parts.hiding, out=out)
        return own, arriving.wait()

    def _cast_input(self, x: Source, transposed_too: bool) -> tuple[Operand, Operand | None]:
        record = self.training and self.has_backward
        if not transposed_too:
            return self.matmuls.cast(x, INPUT, record), None
        cast, x_t, _ = self.matmuls.cast_both(x, INPUT, record)
        return cast, x_t

    def _cast_gradient(self, dy: Source, summed: bool) -> tuple[Operand, Operand | None, Tensor | None]:
        """As `Matmuls.cast_both`. Only a weight that is trained needs the transpose."""
        if self.weight.requires_grad:
            return self.matmuls.cast_both(dy, GRADIENT, self.training, summed)
        cast, sums = self.matmuls.cast_and_sum(dy, GRADIENT, self.training, summed)
        return cast, None, sums

    def _reduction(self, x: Tensor) -> Pending[Tensor]:
        return self.reduce.reduce_scatter(x) if self.sequence_parallel else self.reduce.all_reduce(x)


def _itemsize(x: Operand) -> int:
    return x.itemsize if isinstance(x, Tensor) else 1
