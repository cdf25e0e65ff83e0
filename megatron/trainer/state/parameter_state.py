"""All that training keeps for one parameter on one rank: weight, gradient, master and moments."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fp8.cast import accumulate, finite_amax, quantize, scale_for
from fp8.formats import E4M3
from fp8.kernels.muon import descend
from fp8.kernels.operand import signed_key
from fp8.optim.keys import key_of
from fp8.optim.placement import Placement, StateBlock
from fp8.optim.slots import AdamSlot
from fp8.scaled_tensor import ScaledTensor
from fp8.weights import LazyGradient
from megatron.trainer.model.parameters import Parameter
from megatron.trainer.state.dtypes import GRADIENT_BLOCK, StateDtypes
from megatron.trainer.state.held_weight import HeldWeight, allocate, parts_of
from megatron.trainer.state.moments import MomentBlock, new_moments
from megatron.trainer.state.placements import runs_of


class ParameterState(HeldWeight):
    """A rank holds the master and the moments of the rows that it `owns`, and by default the whole weight and gradient.

    The moments of a rule that needs whole matrices are at their homes instead.
    Where master and weight have one dtype, the master is a view of the weight.
    """

    def __init__(
        self,
        entry: Parameter,
        placement: Placement,
        dtypes: StateDtypes,
        owns: range,
        dtype: torch.dtype,
        device: torch.device,
        outlier_channels: Tensor | None = None,
    ) -> None:
        super().__init__(entry, placement, dtypes, dtype, device, outlier_channels)
        self.owns = owns
        shape = placement.local_shape
        owned_shape = (len(owns), *shape[1:])
        if dtypes.whole_grad:
            self.grad = allocate(shape, dtypes.grad, GRADIENT_BLOCK, device)
        else:
            self.grad = allocate(owned_shape, torch.float32, None, device)
        self._grad_start = 0 if dtypes.whole_grad else owns.start
        if isinstance(self.weight, Tensor) and dtypes.weight == dtypes.master:
            self.master = self.weight[owns.start : owns.stop]
        else:
            self.master = torch.zeros(owned_shape, dtype=dtypes.master, device=device)
        self.moments = (
            () if dtypes.rule.needs_whole_matrices else new_moments(dtypes.moments, owned_shape, device)
        )
        per_tensor = dtypes.weight == E4M3.dtype and dtypes.weight_block is None
        self.amax = torch.zeros((), dtype=torch.float32, device=device) if per_tensor else None
        self._scale: Tensor | None = None
        self.contributions = 0
        # Views that every step needs. For a small model, making them anew takes a good part of the host's time.
        self._grad_views: dict[tuple[int, int], Tensor | ScaledTensor] = {}
        self._flat_grad_views: dict[range, Tensor] = {}

    def widen_grad(self) -> None:
        """From now on the gradient accumulates in FP32. Its values are dropped."""
        self.dtypes = replace(self.dtypes, grad=torch.float32)
        if self.dtypes.whole_grad:
            self.grad = allocate(self.param.shape, torch.float32, None, self.param.device)
            self._grad_views.clear()
            self._flat_grad_views.clear()

    def add_grad(self, grad: Tensor | LazyGradient, key: tuple[int, ...]) -> None:
        """Adds one micro-batch's gradient. A step's first overwrites, so gradients are never zeroed."""
        first = self.contributions == 0
        if isinstance(self.grad, ScaledTensor):
            grad = grad.values(torch.bfloat16) if isinstance(grad, LazyGradient) else grad
            accumulate(self.grad, grad, key=self._key("grad", *key, self.contributions), overwrite=first)
        else:
            add_to(self.grad, grad, first)
        self.contributions += 1

    def read_grad(self, rows: range) -> Tensor:
        """A view, or for FP8 gradients their exact values in BF16."""
        grad = self._grad_rows(rows.start, rows.stop)
        return grad.dequantize(torch.bfloat16) if isinstance(grad, ScaledTensor) else grad

    def read_flat_grad(self, rows: range) -> Tensor:
        """The same in one dimension."""
        if isinstance(self.grad, ScaledTensor):
            return self.read_grad(rows).view(-1)
        if rows not in self._flat_grad_views:
            self._flat_grad_views[rows] = self.read_grad(rows).view(-1)
        return self._flat_grad_views[rows]

    def write_grad(self, rows: range, values: Tensor, key: tuple[int, ...]) -> None:
        grad = self._grad_rows(rows.start, rows.stop)
        if isinstance(grad, ScaledTensor):
            rounding_key = self._key("reduced", *key, rows.start)
            accumulate(grad, values.view(grad.shape), key=rounding_key, overwrite=True)
        else:
            grad.copy_(values.view(grad.shape))

    @property
    def owned_grad(self) -> Tensor | ScaledTensor:
        return self._grad_rows(self.owns.start, self.owns.stop)

    def slots(self, weight_decay: float) -> Iterator[AdamSlot]:
        """AdamW's work on the owned rows. It also writes their 16-bit weights, or finds their amax."""
        place = self.placement
        separate = self._separate_weight
        exp_avg, exp_avg_sq = self.moments
        for start, stop, row in place.spans(self.owns.start, self.owns.stop):
            owned = slice(start - self.owns.start, stop - self.owns.start)
            grad = self._grad_rows(start, stop)
            yield AdamSlot(
                master=_matrix(self.master[owned]),
                grad=_matrix(grad) if isinstance(grad, Tensor) else grad,
                exp_avg=_matrix(exp_avg[owned]),
                exp_avg_sq=_matrix(exp_avg_sq[owned]),
                weight=None if separate is None else _matrix(separate[start:stop]),
                amax=self.amax,
                row_offset=row if self.entry.is_matrix else 0,
                col_offset=place.col_offset if self.entry.is_matrix else row,
                full_cols=place.shape[-1],
                weight_decay=weight_decay if self.entry.is_matrix else 0.0,
            )

    def descend(
        self, rows: range, update: Tensor, *, lr: float, weight_decay: float, key: tuple[int, ...]
    ) -> None:
        """Takes a rule's update off some owned rows that follow each other in the whole, and does as `slots` do."""
        place = self.placement
        (span,) = place.spans(rows.start, rows.stop)
        full_cols = place.shape[1]
        separate = self._separate_weight
        descend(
            update,
            self.master[rows.start - self.owns.start : rows.stop - self.owns.start],
            None if separate is None else separate[rows.start : rows.stop],
            self.amax,
            signed_key(key_of(*key, place.name)),
            span.row * full_cols + place.col_offset,
            full_cols,
            1.0 - lr * weight_decay,
            lr,
        )

    def blocks(self, primary: bool) -> Iterator[StateBlock]:
        for stored, offset, rows in runs_of(self.entry, self.placement, self.owns):
            yield StateBlock(stored.name, stored.shape, offset, master=self.master[rows], primary=primary)

    def moment_blocks(self, primary: bool) -> Iterator[MomentBlock]:
        for stored, offset, rows in runs_of(self.entry, self.placement, self.owns) if self.moments else ():
            yield MomentBlock(
                name=stored.name,
                shape=stored.shape,
                offset=offset,
                rule=self.dtypes.rule,
                form=self.dtypes.moments,
                moments=tuple(moment[rows] for moment in self.moments),
                primary=primary,
            )

    def read_master(self) -> None:
        """Does what an update does after changing the master, for a master that was written from outside."""
        if self.amax is not None:
            self.amax.copy_(finite_amax(self.master))
        elif (separate := self._separate_weight) is not None:
            separate[self.owns.start : self.owns.stop] = self.master

    def cast_weight(self) -> None:
        """Rebuilds the owned rows of an FP8 weight. `amax` must by now be that of all ranks' rows."""
        self._scale = None if self.amax is None else scale_for(self.amax, E4M3)
        if isinstance(self.weight, ScaledTensor):
            self._cast_into(self.weight, self.owns.start)

    def own_weight(self, ranks: int) -> Tensor | ScaledTensor:
        dtypes = self.dtypes
        shape = self._shape_of(dtypes.share(len(self.param), ranks))
        if dtypes.weight == E4M3.dtype:
            device = self.master.device
            cast = ScaledTensor.empty(shape, E4M3, dtypes.weight_block, device, packed=dtypes.packed)
            self._cast_into(cast, 0)
            return cast
        own = self.master.new_empty(shape, dtype=dtypes.weight)
        own[: len(self.owns)] = self.master
        return own

    def weight_bytes(self, rows: range) -> list[Tensor]:
        """Flat byte views of what a rank must be sent to have these rows of the weight."""
        weight = self.weight
        assert weight is not None
        parts = [(weight if isinstance(weight, Tensor) else weight.data)[rows.start : rows.stop]]
        if isinstance(weight, ScaledTensor) and weight.block is not None:
            height = self.dtypes.rows_per_scale  # a tile's scale travels with its first row
            parts.append(weight.scale[-(-rows.start // height) : -(-rows.stop // height)])
        return [part.view(-1).view(torch.uint8) for part in parts if len(part)]

    def tensors(self) -> Iterator[Tensor]:
        return parts_of(self.weight, self.grad, self.master, *self.moments)

    @property
    def _separate_weight(self) -> Tensor | None:
        """A 16-bit or FP32 weight that is not the master itself."""
        is_separate = self.dtypes.weight != self.dtypes.master
        return self.weight if is_separate and isinstance(self.weight, Tensor) else None

    def _cast_into(self, weight: ScaledTensor, first: int) -> None:
        if self.owns:
            unit = self.dtypes.rows_per_scale
            assert first % unit == 0 and (len(self.owns) % unit == 0 or self.owns.stop == len(self.param))
            out = weight.rows(first, first + len(self.owns))
            quantize(self.master, E4M3, weight.block, scale=self._scale, out=out, outliers=self.outliers)
        elif self._scale is not None:
            weight.scale.copy_(self._scale)

    def _grad_rows(self, start: int, stop: int) -> Tensor | ScaledTensor:
        if (start, stop) not in self._grad_views:
            self._grad_views[start, stop] = _rows(
                self.grad, start - self._grad_start, stop - self._grad_start
            )
        return self._grad_views[start, stop]

    def _key(self, *parts: int | str) -> int:
        place = self.placement
        return key_of(place.name, place.stack_range.start * place.parts + place.part, *parts)


def add_to(total: Tensor, grad: Tensor | LazyGradient, overwrite: bool) -> None:
    if isinstance(grad, LazyGradient):
        grad.add(total, overwrite, *grad.operands)
    elif overwrite:
        total.copy_(grad)
    else:
        total.add_(grad)


def _rows(x: Tensor | ScaledTensor, start: int, stop: int) -> Tensor | ScaledTensor:
    return x.rows(start, stop) if isinstance(x, ScaledTensor) else x[start:stop]


def _matrix(x: Tensor) -> Tensor:
    return x[None] if x.dim() == 1 else x
