"""Gives every data-parallel rank the rows of the weights that the others have updated."""

import functools
from collections import defaultdict, deque
from typing import Any

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from fp8.comm import Link, Pending
from fp8.comm.pending import Steps
from megatron.trainer.state.model_state import ModelState
from megatron.trainer.state.reducer import BUCKETS_IN_FLIGHT


class WeightGather:
    """Weights travel as the bytes that they are held in: FP8 ones with their scales, and nothing is rounded."""

    def __init__(self, held: ModelState) -> None:
        buckets = held.buckets if held.is_sharded else {}
        self._held, self._links = held, list(buckets.values())
        # For each bucket and rank, views of the bytes that the rank contributes.
        self._views = [
            [
                [view for piece in pieces for view in piece.state.weight_bytes(piece.rows)]
                for pieces in bucket.pieces
            ]
            for bucket in buckets
        ]
        self._last_bucket = {
            id(state.param): i for i, bucket in enumerate(buckets) for state in bucket.states
        }
        self._in_flight: deque[Pending[None]] = deque()
        self._started = len(buckets)

    def wait_before_use(self, model: nn.Module) -> None:
        """Makes each module wait for its own weights, so that the gather can overlap the forward pass."""
        # A layer waits for all of its weights, since it may use its children's without calling them.
        is_layer = isinstance(model, TransformerLayer)
        needed = [self._last_bucket.get(id(param), -1) for param in model.parameters(recurse=is_layer)]
        if (last := max(needed, default=-1)) >= 0:
            model.register_forward_pre_hook(functools.partial(self._before_forward, last))
        for child in () if is_layer else model.children():
            self.wait_before_use(child)

    @torch.no_grad()
    def start(self) -> None:
        """Rebuilds this rank's rows of the weights after the masters have changed, and begins to send them."""
        self.finish()
        states = self._held.states
        by_link: defaultdict[Link, list[Tensor]] = defaultdict(list)
        for state in states:
            if state.amax is not None:
                by_link[self._held.sharers(state.entry)].append(state.amax)
        for link, amaxes in by_link.items():
            if link.size > 1:
                link.raise_to_largest(largest := torch.stack(amaxes))
                torch._foreach_copy_(amaxes, list(largest))
        for state in states:
            state.cast_weight()
            for cache in state.param.caches:
                cache.drop_casts()
        self._started = 0
        self._finish_through(-1)

    def finish(self) -> None:
        self._finish_through(len(self._views) - 1)

    def _before_forward(self, last: int, module: nn.Module, inputs: Any) -> None:
        self._finish_through(last)

    def _finish_through(self, last: int) -> None:
        while True:
            while len(self._in_flight) < BUCKETS_IN_FLIGHT and self._started < len(self._views):
                self._in_flight.append(
                    Pending(self._gather(self._views[self._started], self._links[self._started]))
                )
                self._started += 1
            if self._started - len(self._in_flight) > last:
                return
            self._in_flight.popleft().wait()

    def _gather(self, views: list[list[Tensor]], link: Link) -> Steps[None]:
        sizes = [[len(view) for view in part] for part in views]
        longest = max(views, key=lambda part: sum(map(len, part)))
        padding = longest[0].new_zeros(sum(map(len, longest)) - sum(sizes[link.rank]))
        messages = yield from link.gather_messages(torch.cat([*views[link.rank], padding])).steps()
        others = [rank for rank, part in enumerate(views) if part and rank != link.rank]
        if others:
            torch._foreach_copy_(
                [view for rank in others for view in views[rank]],
                [part for rank in others for part in messages[rank, : sum(sizes[rank])].split(sizes[rank])],
            )
