"""What attention is asked to compute: the heads, how far a query sees, and where the documents lie."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Reach(NamedTuple):
    """How many tokens to each side a query sees; -1 is all."""

    left: int
    right: int

    def within(self, length: int) -> "Reach":
        """Without the limits that bar nothing at this length. Those of causal attention stay."""
        return Reach(
            -1 if self.left >= length - 1 else self.left,
            -1 if self.right >= max(length - 1, 1) else self.right,
        )

    @property
    def is_window(self) -> bool:
        return self.left >= 0 or self.right > 0

    @property
    def is_causal(self) -> bool:
        return self.right == 0


class Problem(NamedTuple):
    """One rank's attention, apart from its documents. This much is known at start-up."""

    dtype: torch.dtype
    length: int  # of a sample
    heads: int
    groups: int  # heads of keys and of values
    width: int
    reach: Reach
    dropout: float = 0.0
    scale: float | None = None

    @classmethod
    def of(
        cls, query: Tensor, key: Tensor, *, reach: Reach, scale: float | None, dropout: float = 0.0
    ) -> "Problem":
        """`query` is [s, b, heads, d], and `key` is [s, b, groups, d]."""
        length, _, heads, width = query.shape
        return cls(
            dtype=query.dtype,
            length=length,
            heads=heads,
            groups=key.shape[2],
            width=width,
            reach=reach,
            dropout=dropout,
            scale=scale,
        )


class Documents:
    """`edges` are where they start among a micro-batch's tokens, sample after sample, and then the tokens' count.

    No document spans two samples.
    """

    def __init__(self, edges: tuple[int, ...]) -> None:
        self.edges = edges
        self.sizes = [end - start for start, end in itertools.pairwise(edges)]
        self.tokens = edges[-1]
        self.longest = max(self.sizes)


@functools.lru_cache(maxsize=64)
def documents_of(edges: tuple[int, ...]) -> Documents:
    """All layers share them."""
    return Documents(edges)


def edges_in(mask: Tensor | None, length: int, samples: int) -> tuple[int, ...]:
    """Of what a mixer gets as its `attention_mask`. Without one, each sample is one document."""
    if mask is not None and mask.dim() > 1:
        raise ValueError("this mixer takes the documents' edges as its mask, and no matrix")
    tokens = length * samples
    edges = tuple(range(0, tokens + 1, length) if mask is None else mask.tolist())
    if edges[0] or edges[-1] != tokens:
        raise ValueError(f"the documents' edges run from {edges[0]} to {edges[-1]}, not from 0 to {tokens}")
    return edges


def edges_of(sizes: Sequence[int]) -> tuple[int, ...]:
    return (0, *itertools.accumulate(sizes))


@functools.lru_cache(maxsize=128)
@torch.inference_mode(False)  # or a later training pass could not save it
def on_device(edges: tuple[int, ...], device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    starts = torch.tensor(edges, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return starts.to(device, non_blocking=True)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def places_in_documents(edges: tuple[int, ...], samples: int, device: torch.device) -> Tensor:
    """[b, s]: how many tokens of its document come before each."""
    places = torch.cat([torch.arange(size, device="cpu") for size in documents_of(edges).sizes])
    if device.type == "cuda":
        places = places.pin_memory()
    return places.view(samples, -1).to(device, non_blocking=True)
