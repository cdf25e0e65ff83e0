"""What the layers' autograd functions share: saving records, and going between [s, b, h] and matrices."""

from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from fp8.scaled_tensor import ScaledTensor
from fp8.scaling import Block

State = TypeVar("State")
Gradients = tuple[Tensor | None, ...]  # None where there is none, or an optimizer took it


class Context(Protocol[State]):
    """Autograd's `ctx`. `state` is all that backward needs besides activations, which go through `save`."""

    state: State
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]
    record_types: list[type[NamedTuple]]
    scale_blocks: dict[int, Block]  # by the places of the `ScaledTensor`s among the records' fields

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def mark_dirty(self, *tensors: Tensor) -> None: ...


def save(ctx: Context[State], *records: NamedTuple) -> None:
    """`save_for_backward` for records whose fields are tensors, `ScaledTensor`s or None."""
    fields = list(chain(*records))
    scales = []
    blocks = {}
    for place, field in enumerate(fields):
        if type(field) is ScaledTensor:
            fields[place] = field.data
            scales.append(field.scale)
            blocks[place] = field.block
    ctx.record_types = list(map(type, records))
    ctx.scale_blocks = blocks
    ctx.save_for_backward(*fields, *scales)


def saved(ctx: Context[State]) -> list[Any]:
    """The records that `save` was given."""
    fields: list[Any] = list(ctx.saved_tensors)
    for place, block in reversed(ctx.scale_blocks.items()):
        fields[place] = ScaledTensor.unchecked(fields[place], fields.pop(), block)
    records = []
    start = 0
    for kind in ctx.record_types:
        stop = start + len(kind._fields)
        records.append(tuple.__new__(kind, fields[start:stop]))  # what `_make` does, without its call
        start = stop
    return records


def as_rows(x: Tensor) -> Tensor:
    return x.contiguous().view(-1, x.shape[-1])


def like_batch(rows: Tensor, like: Tensor) -> Tensor:
    """[tokens, n] to [s, b, n], with the batch dimensions of `like`."""
    # Detached, because autograd forbids in-place changes to a view made inside a Function, and Megatron makes them.
    return rows.reshape(-1, *like.shape[1:-1], rows.shape[-1]).detach()
