"""All that training keeps for one parameter on one rank: weight, gradient, master and moments."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp8.cast import accumulate, finite_amax, quantize, scale_for
from fp8.formats import E4M3
from fp8.kernels.operand import scale_shape
from fp8.optim.keys import key_of
from fp8.optim.moments import new_moments
from fp8.optim.placement import Placement, StateBlock
from fp8.optim.slots import AdamSlot
from fp8.scaled_tensor import ScaledTensor
from fp8.scaling import Block
from fp8.weights import LazyGradient, ManagedParameter
from megatron.trainer.model.parameters import Parameter, Shape
from megatron.trainer.state.storage import GRADIENT_BLOCK, Storage


class ParameterState:
    """Every rank holds the whole local weight and gradient, and the master and the moments of the rows that it `owns`.

    Where master and weight have one dtype, the master is a view of the weight. `dtype` is that of the activations.
    """

    def __init__(
        self,
        entry: Parameter,
        placement: Placement,
        storage: Storage,
        owns: range,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.entry, self.placement, self.storage, self.owns = entry, placement, storage, owns
        shape = placement.local_shape
        self.weight = _allocate(shape, storage.weight, storage.weight_block, device)
        self.grad = _allocate(shape, storage.grad, GRADIENT_BLOCK, device)
        if isinstance(self.weight, ScaledTensor):
            # Autograd would cast gradients to a float8 parameter's type. It gets one NaN in the weight's shape.
            self.param = ManagedParameter(torch.full((), torch.nan, dtype=dtype, device=device).expand(shape))
            self.param.quantized = self.weight
        else:
            self.param = ManagedParameter(self.weight)
        self.param.caches = set()
        owned_shape = (len(owns), *shape[1:])
        if isinstance(self.weight, Tensor) and storage.weight == storage.master:
            self.master = self.weight[owns.start : owns.stop]
        else:
            self.master = torch.zeros(owned_shape, dtype=storage.master, device=device)
        self.exp_avg, self.exp_avg_sq = new_moments(owned_shape, device, storage.compact_moments)
        per_tensor = isinstance(self.weight, ScaledTensor) and storage.weight_block is None
        self.amax = torch.zeros((), dtype=torch.float32, device=device) if per_tensor else None
        self.contributions = 0

    def widen_grad(self) -> None:
        """From now on a BF16 gradient accumulates in FP32. Its values are dropped."""
        if self.storage.grad == torch.bfloat16:
            self.storage = replace(self.storage, grad=torch.float32)
            self.grad = _allocate(self.param.shape, torch.float32, None, self.param.device)

    def add_grad(self, grad: Tensor | LazyGradient, key: tuple[int, ...]) -> None:
        """Adds one micro-batch's gradient. A step's first overwrites, so gradients are never zeroed."""
        first = self.contributions == 0
        if isinstance(self.grad, ScaledTensor):
            grad = grad.values(torch.bfloat16) if isinstance(grad, LazyGradient) else grad
            accumulate(self.grad, grad, key=self._key("grad", *key, self.contributions), overwrite=first)
        elif isinstance(grad, LazyGradient):
            grad.add(self.grad, first, *grad.operands)
        elif first:
            self.grad.copy_(grad)
        else:
            self.grad.add_(grad)
        self.contributions += 1

    def read_grad(self, rows: range) -> Tensor:
        """A view, or for FP8 gradients their exact values in BF16."""
        grad = _rows(self.grad, rows.start, rows.stop)
        return grad.dequantize(torch.bfloat16) if isinstance(grad, ScaledTensor) else grad

    def write_grad(self, rows: range, values: Tensor, key: tuple[int, ...]) -> None:
        grad = _rows(self.grad, rows.start, rows.stop)
        if isinstance(grad, ScaledTensor):
            accumulate(
                grad, values.view(grad.shape), key=self._key("reduced", *key, rows.start), overwrite=True
            )
        else:
            grad.copy_(values.view(grad.shape))

    @property
    def owned_grad(self) -> Tensor | ScaledTensor:
        return _rows(self.grad, self.owns.start, self.owns.stop)

    def slots(self, key: tuple[int, ...], weight_decay: float) -> Iterator[AdamSlot]:
        """The fused update's work on the owned rows. It also writes their 16-bit weights, or finds their amax."""
        place = self.placement
        separate = isinstance(self.weight, Tensor) and self.storage.weight != self.storage.master
        for start, stop, row in place.spans(self.owns.start, self.owns.stop):
            owned = slice(start - self.owns.start, stop - self.owns.start)
            yield AdamSlot(
                master=_matrix(self.master[owned]),
                grad=_matrix(_rows(self.grad, start, stop)),
                exp_avg=_matrix(self.exp_avg[owned]),
                exp_avg_sq=_matrix(self.exp_avg_sq[owned]),
                weight=_matrix(_rows(self.weight, start, stop)) if separate else None,
                amax=self.amax,
                key=key_of(*key, place.name),
                row_offset=row if self.entry.is_matrix else 0,
                col_offset=place.col_offset if self.entry.is_matrix else row,
                full_cols=place.shape[-1],
                weight_decay=weight_decay if self.entry.is_matrix else 0.0,
            )

    def blocks(self, primary: bool) -> Iterator[StateBlock]:
        """Each lies within one of a checkpoint's tensors, of which every expert has its own."""
        place = self.placement
        height = place.shape[0] // place.stack
        for start, stop, row in place.spans(self.owns.start, self.owns.stop):
            while start < stop:
                number, top = divmod(row, height)
                count, first = min(stop - start, height - top), start - self.owns.start
                stored = self.entry.of_expert(number) if self.entry.experts else self.entry
                owned = slice(first, first + count)
                state = self.master[owned], self.exp_avg[owned], self.exp_avg_sq[owned]
                offset = (top, place.col_offset)[: len(place.shape)]
                yield StateBlock(stored.name, stored.shape, offset, *state, primary)
                start, row = start + count, row + count

    def read_master(self) -> None:
        """Does what an update does after changing the master, for a master that was written from outside."""
        if self.amax is not None:
            self.amax.copy_(finite_amax(self.master))
        elif isinstance(self.weight, Tensor) and self.storage.weight != self.storage.master:
            self.weight[self.owns.start : self.owns.stop] = self.master

    def cast_weight(self) -> None:
        """Rebuilds the owned rows of an FP8 weight. `amax` must by now be that of all ranks' rows."""
        if not isinstance(self.weight, ScaledTensor):
            return
        scale = None if self.amax is None else scale_for(self.amax, E4M3)
        if self.owns:
            out = self.weight.rows(self.owns.start, self.owns.stop)
            quantize(self.master, E4M3, self.weight.block, scale=scale, out=out)
        elif scale is not None:
            self.weight.scale.copy_(scale)

    def weight_bytes(self, rows: range) -> list[Tensor]:
        """Flat byte views of what a rank must be sent to have these rows of the weight."""
        weight = self.weight
        parts = [(weight if isinstance(weight, Tensor) else weight.data)[rows.start : rows.stop]]
        if isinstance(weight, ScaledTensor) and weight.block is not None:
            height = weight.block[0]  # a tile's scale travels with its first row
            parts.append(weight.scale[-(-rows.start // height) : -(-rows.stop // height)])
        return [part.view(-1).view(torch.uint8) for part in parts if len(part)]

    def tensors(self) -> Iterator[Tensor]:
        """Everything held; some share storage."""
        for held in (self.weight, self.grad, self.master, self.exp_avg, self.exp_avg_sq):
            yield from (held.data, held.scale) if isinstance(held, ScaledTensor) else (held,)

    def _key(self, *parts: int | str) -> int:
        place = self.placement
        return key_of(place.name, place.held.start * place.parts + place.part, *parts)


def _allocate(shape: Shape, dtype: torch.dtype, block: Block, device: torch.device) -> Tensor | ScaledTensor:
    data = torch.zeros(shape, dtype=dtype, device=device)
    if dtype != E4M3.dtype:
        return data
    return ScaledTensor(
        data, torch.ones(scale_shape(shape, block), dtype=torch.float32, device=device), block
    )


def _rows(x: Tensor | ScaledTensor, start: int, stop: int) -> Tensor | ScaledTensor:
    return x.rows(start, stop) if isinstance(x, ScaledTensor) else x[start:stop]


def _matrix(x: Any) -> Any:
    return x[None] if isinstance(x, Tensor) and x.dim() == 1 else x
