"""Attention within documents and within a window, in memory that grows only with the tokens.

`edges` are where the documents start among a micro-batch's tokens, sample after sample, and then the tokens' count.
No document spans two samples.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8.mcore.layers.dense_attention import attend
from fp8.target import VARLEN_ATTENTION, Target

_BLOCKS = (64, 1024)  # the least and the most queries that go together under a window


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


def has_varlen_kernel(target: Target, dtype: torch.dtype, width: int) -> bool:
    """FlashAttention 2, as torch ships it."""
    fits = target.capability >= (8, 0) and dtype.itemsize == 2 and width % 8 == 0 and width <= 192
    return fits and VARLEN_ATTENTION not in target.turned_off


def _offsets_fit(edges: tuple[int, ...], heads: int, width: int) -> bool:
    """The kernel's backward pads each document by 128 tokens, and up to torch 2.10 indexes those in 32 bits."""
    return (edges[-1] + 128 * len(edges)) * heads * math.ceil(width / 64) * 64 < 2**31


def attend_packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edges: tuple[int, ...],
    reach: Reach,
    dropout: float,
    scale: float | None,
    target: Target,
) -> Tensor:
    """[s, b, heads, d] to [s, b, heads * d]."""
    length, samples = query.shape[:2]
    q, k, v = (x.transpose(0, 1).flatten(0, 1) for x in (query, key, value))
    if has_varlen_kernel(target, q.dtype, q.shape[2]) and _offsets_fit(edges, *q.shape[1:]):
        starts, longest = _on_device(edges, q.device)
        # The operator under torch's `varlen_attn`, which came only with 2.10, and has no dropout.
        out = torch.ops.aten._flash_attention_forward(
            *(q, k, v, starts, starts, longest, longest, dropout, reach.right == 0, False),
            scale=scale,
            window_size_left=reach.left,
            window_size_right=reach.right,
        )[0]
    else:
        sizes = [end - start for start, end in itertools.pairwise(edges)]
        documents = zip(*(x[:, None].split(sizes) for x in (q, k, v)), strict=True)
        out = torch.cat(
            [part for heads in documents for part in _blocks(heads, reach, dropout, scale, target)]
        )
    return out.view(samples, length, -1).transpose(0, 1).contiguous()


def _blocks(
    heads: Sequence[Tensor], reach: Reach, dropout: float, scale: float | None, target: Target
) -> list[Tensor]:
    """One document's output. Each block of queries takes only the blocks of keys that it can see."""
    query, key, value = heads
    if not (reach := reach.within(len(query))).is_window:
        return [attend(query, key, value, None, reach.right == 0, dropout, scale, target)]
    size = min(max(1 << max(reach).bit_length(), _BLOCKS[0]), _BLOCKS[1])
    queries, keys, values = (
        x.split(size) for x in heads
    )  # a slice's gradient would be as large as the whole
    before, after = (len(queries) - 1 if side < 0 else -(-side // size) for side in reach)
    band, outputs = _band(size, before, after, reach, query.dtype, query.device), []
    for index, q in enumerate(queries):
        seen = slice(max(index - before, 0), index + after + 1)
        k, v, first = torch.cat(keys[seen]), torch.cat(values[seen]), (seen.start - index + before) * size
        outputs.append(attend(q, k, v, band[: len(q), first : first + len(k)], False, dropout, scale, target))
    return outputs


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)  # or a later training pass could not save it
def _band(
    size: int, before: int, after: int, reach: Reach, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """What to add to a block's scores. Blocks keep views of it, where they would copy a boolean mask."""
    cols, own = (before + 1 + after) * size, before * size
    allowed = torch.ones(size, cols, dtype=torch.bool, device=device)
    allowed.triu_(-cols if reach.left < 0 else own - reach.left).tril_(
        cols if reach.right < 0 else own + reach.right
    )
    return torch.zeros(size, cols, dtype=dtype, device=device).masked_fill_(~allowed, -torch.inf)


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _on_device(edges: tuple[int, ...], device: torch.device) -> tuple[Tensor, int]:
    """All layers share them, and the longest document's length."""
    starts = torch.tensor(edges, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return starts.to(device, non_blocking=True), max(end - start for start, end in itertools.pairwise(edges))
