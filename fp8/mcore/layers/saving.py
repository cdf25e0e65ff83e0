"""What the layers' autograd functions share: saving operands, and going between [s, b, h] and matrices."""

from typing import Any

from torch import Tensor

from fp8.scaled_tensor import ScaledTensor


def save(ctx: Any, *items: Tensor | ScaledTensor | None) -> None:
    """`save_for_backward` that also takes a `ScaledTensor`."""
    tensors, scales, ctx.blocks = list(items), [], {}
    for index, item in enumerate(items):
        if isinstance(item, ScaledTensor):
            tensors[index], ctx.blocks[index] = item.data, item.block
            scales.append(item.scale)
    ctx.save_for_backward(*tensors, *scales)


def saved(ctx: Any) -> list[Any]:
    items = list(ctx.saved_tensors)
    for index, block in reversed(ctx.blocks.items()):
        items[index] = ScaledTensor.unchecked(items[index], items.pop(), block)
    return items


def as_rows(x: Tensor) -> Tensor:
    return x.contiguous().view(-1, x.shape[-1])


def like_batch(rows: Tensor, like: Tensor) -> Tensor:
    """[tokens, n] to [s, b, n], with the batch dimensions of `like`."""
    # Detached, because autograd forbids in-place changes to a view made inside a Function, and Megatron makes them.
    return rows.reshape(-1, *like.shape[1:-1], rows.shape[-1]).detach()
