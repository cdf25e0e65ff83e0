"""Attention within documents and within a window, in memory that grows only with the tokens."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8.mcore.layers.dense_attention import attend
from fp8.mcore.layers.documents import Documents, Problem, Reach, documents_of
from fp8.mcore.layers.varlen_attention import Kernel, kernels_for
from fp8.target import CUDNN_ATTENTION, Target

_BLOCKS = (64, 1024)  # the least and the most queries that go together under a window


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
    """[s, b, heads, d] to [s, b, heads * d], by the fastest kernel that takes the `Documents` of these edges."""
    problem = Problem.of(query, key, reach=reach, scale=scale, dropout=dropout)
    documents = documents_of(edges)
    willing = (kernel for kernel in kernels_for(problem, target) if kernel.takes(documents, problem))
    return attend_by(
        query, key, value, kernel=next(willing, None), documents=documents, problem=problem, target=target
    )


def attend_by(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    kernel: Kernel | None,
    documents: Documents,
    problem: Problem,
    target: Target,
) -> Tensor:
    """Without a `kernel`, the documents go one at a time to torch's dense kernels."""
    length, samples = query.shape[:2]
    q, k, v = (x.transpose(0, 1).flatten(0, 1) for x in (query, key, value))
    if kernel is not None:
        out = kernel.run(q, k, v, documents, problem, target)
    else:
        target = target.without(CUDNN_ATTENTION)  # which would build a plan for each new length
        pieces = zip(*(x[:, None].split(documents.sizes) for x in (q, k, v)), strict=True)
        out = torch.cat([part for heads in pieces for part in _blocks(heads, problem, target)])
    return out.view(samples, length, -1).transpose(0, 1).contiguous()


def _blocks(heads: Sequence[Tensor], problem: Problem, target: Target) -> list[Tensor]:
    """One document's output. Each block of queries takes only the blocks of keys that it can see."""
    query, key, value = heads
    reach = problem.reach.within(len(query))
    dense = functools.partial(attend, dropout=problem.dropout, scale=problem.scale, target=target)
    if not reach.is_window:
        return [dense(query, key, value, allowed=None, causal=reach.is_causal)]
    least, most = _BLOCKS
    size = min(max(1 << max(reach).bit_length(), least), most)
    # Split, because a slice's gradient would be as large as the whole.
    queries, keys, values = (x.split(size) for x in heads)
    before, after = (len(queries) - 1 if side < 0 else -(-side // size) for side in reach)
    band = _band(size, before=before, after=after, reach=reach, dtype=query.dtype, device=query.device)
    outputs = []
    for index, q in enumerate(queries):
        seen = slice(max(index - before, 0), index + after + 1)
        k, v = torch.cat(keys[seen]), torch.cat(values[seen])
        first = (seen.start - index + before) * size
        outputs.append(dense(q, k, v, allowed=band[: len(q), first : first + len(k)], causal=False))
    return outputs


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)  # or a later training pass could not save it
def _band(
    size: int, *, before: int, after: int, reach: Reach, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """What to add to a block's scores. Blocks keep views of it, where they would copy a boolean mask."""
    cols = (before + 1 + after) * size
    own = before * size  # where the block's own keys start
    allowed = torch.ones(size, cols, dtype=torch.bool, device=device)
    allowed.triu_(-cols if reach.left < 0 else own - reach.left)
    allowed.tril_(cols if reach.right < 0 else own + reach.right)
    return torch.zeros(size, cols, dtype=dtype, device=device).masked_fill_(~allowed, -torch.inf)
