"""Runs a function of single tokens on one piece of the sequence at a time, so that its insides never exist whole.

The price is a second forward pass, made during backward.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from megatron.core.transformer.mlp import MLP
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8.weights import ManagedParameter

TileFunction = Callable[[Tensor, int], Tensor]  # of a piece and its number; it must draw no random numbers


def in_tiles(function: TileFunction, x: Tensor, count: int, parameters: Iterable[Tensor]) -> Tensor:
    """Cuts `x` as `tensor_split` does, and joins the results along dimension 0. `parameters` are the function's."""
    return _Tiles.apply(x, function, count, [p for p in parameters if isinstance(p, ManagedParameter)])


class TiledMLP(MLP):
    """Keeps only its input for backward."""

    def __init__(self, *args: Any, tiles: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tiles = tiles

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        whole, count = functools.partial(MLP.forward, self), min(self.tiles, len(hidden_states))
        out = in_tiles(lambda x, _: whole(x, *args, **kwargs)[0], hidden_states, count, self.parameters())
        return out, self.linear_fc2.bias


class _Tiles(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, function: TileFunction, count: int, managed: list[ManagedParameter]
    ) -> Tensor:
        outputs = [function(tile, number) for number, tile in enumerate(x.tensor_split(count))]
        ctx.function, ctx.managed, ctx.sizes = function, managed, [len(output) for output in outputs]
        ctx.save_for_backward(x)
        return torch.cat(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,), count = ctx.saved_tensors, len(ctx.sizes)
        dx = torch.empty_like(x)
        pieces = zip(x.tensor_split(count), dy.split(ctx.sizes), dx.tensor_split(count), strict=True)
        for number, (tile, upstream, place) in enumerate(pieces):
            for param in ctx.managed:
                param.more_to_come = number < count - 1
            with torch.enable_grad():
                output = ctx.function(leaf := tile.detach().requires_grad_(), number)
            output.backward(upstream)
            place.copy_(leaf.grad)
            del output, leaf
        return dx, None, None, None
