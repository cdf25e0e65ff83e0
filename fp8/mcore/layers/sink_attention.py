"""Attention with a sink for each head: a learned score that takes part in the softmax, and has no value.

A kernel without sinks serves, if it gives each query's log-sum-exp. A sink only adds to that, which shrinks the output.
Given the new output and log-sum-exp, the kernel's own backward pass is exact too: it rebuilds the probabilities from
the second, and their weighted mean gradient from the first.

Queries, keys, values and outputs are [tokens, heads, d], and a log-sum-exp is FP32 [heads, tokens].
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8.mcore.layers.documents import Documents, Problem, Reach, documents_of, on_device
from fp8.mcore.layers.saving import Context, Gradients
from fp8.mcore.layers.varlen_attention import FLASH_2, flash_2_forward
from fp8.target import FUSED_ATTENTION, Target

FLASH_WITH_SINKS = "FlashAttention 2 under sinks"
_QUERIES = 256  # whose scores the plain kernel holds at a time


class _Kernel(Protocol):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...

    def backward(self, kept: "_Kept", upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]: ...


class _Kept(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    logsumexp: Tensor


def attend_with_sinks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    sinks: Tensor,
    edges: tuple[int, ...],
    reach: Reach,
    scale: float | None,
    target: Target,
) -> Tensor:
    """[s, b, heads, d] to [s, b, heads * d]. `sinks` is [heads]."""
    length, samples = query.shape[:2]
    problem = Problem.of(query, key, reach=reach, scale=scale)
    documents = documents_of(edges)
    kind = _Flash if flash_fits(problem, target) and FLASH_2.takes(documents, problem) else _Plain
    q, k, v = (x.transpose(0, 1).flatten(0, 1) for x in (query, key, value))
    out = _WithSinks.apply(q, k, v, sinks, kind(documents, problem))
    return out.view(samples, length, -1).transpose(0, 1).contiguous()


def flash_fits(problem: Problem, target: Target) -> bool:
    is_on = target.turned_off.isdisjoint((FLASH_WITH_SINKS, FLASH_2.name, FUSED_ATTENTION))
    if target.torch_release < (2, 7):  # whose log-sum-exp pads each document
        return False
    return is_on and problem.dtype.itemsize == 2 and problem.width % 8 == 0 and FLASH_2.fits(problem, target)


class _WithSinks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context[_Kernel], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, kernel: _Kernel
    ) -> Tensor:
        out, of_keys = kernel.forward(q, k, v)
        logsumexp = torch.logaddexp(of_keys, sinks.float()[:, None])
        out = out.mul_((of_keys - logsumexp).exp_().T[..., None]).to(q.dtype)
        ctx.state = kernel
        ctx.save_for_backward(sinks, q, k, v, out, logsumexp)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Context[_Kernel], upstream: Tensor) -> Gradients:
        sinks, *others = ctx.saved_tensors
        kept = _Kept(*others)
        upstream = upstream.contiguous()
        probabilities = (sinks.float()[:, None] - kept.logsumexp).exp_()
        d_sinks = -(probabilities * _mean_gradient(kept.out, upstream)).sum(1)
        return *ctx.state.backward(kept, upstream), d_sinks.to(sinks.dtype), None


def _mean_gradient(out: Tensor, upstream: Tensor) -> Tensor:
    """FP32 [heads, tokens]: that of a query's probabilities, weighted by them."""
    return (out.float() * upstream).sum(2).T


class _Flash:
    def __init__(self, documents: Documents, problem: Problem) -> None:
        self._documents = documents
        self._problem = problem
        self._dropout_state: list[Tensor] = []

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        documents = self._documents
        out, logsumexp, *self._dropout_state, _ = flash_2_forward(
            q, k, v, query_edges=documents.edges, documents=documents, problem=self._problem
        )
        return out, logsumexp

    def backward(self, kept: _Kept, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        starts = on_device(self._documents.edges, upstream.device)
        longest = self._documents.longest
        reach = self._problem.reach
        return torch.ops.aten._flash_attention_backward(
            upstream,
            *kept,
            starts,
            starts,
            longest,
            longest,
            0.0,
            reach.is_causal,
            *self._dropout_state,
            scale=self._problem.scale,
            window_size_left=reach.left,
            window_size_right=reach.right,
        )


class _Block(NamedTuple):
    queries: slice
    keys: slice  # all that those can see


class _Plain:
    """In FP32, on a few queries at a time. Inside, a block's tensors are [groups, heads in each, tokens, n]."""

    def __init__(self, documents: Documents, problem: Problem) -> None:
        self._documents = documents
        self._groups = problem.groups
        self._scale = problem.width**-0.5 if problem.scale is None else problem.scale
        self._left, self._right = (problem.length if side < 0 else side for side in problem.reach)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out = q.new_empty(q.shape, dtype=torch.float32)
        logsumexp = out.new_empty(q.shape[1], len(q))
        for block in self._blocks():
            scores = self._scores(q, k, block)
            totals = scores.logsumexp(3, keepdim=True)
            logsumexp[:, block.queries] = totals.view(q.shape[1], -1)
            out[block.queries] = _by_token(scores.sub_(totals).exp_() @ self._by_group(v[block.keys]))
        return out, logsumexp

    def backward(self, kept: _Kept, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, out, logsumexp = kept
        dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
        totals = logsumexp.view(self._groups, -1, len(q), 1)
        means = _mean_gradient(out, upstream).reshape(totals.shape)
        for block in self._blocks():
            queries, keys = block
            d_out = self._by_group(upstream[queries])
            probabilities = self._scores(q, k, block).sub_(totals[:, :, queries]).exp_()
            d_scores = (d_out @ self._by_group(v[keys]).mT).sub_(means[:, :, queries])
            d_scores.mul_(probabilities).mul_(self._scale)
            dq[queries] = _by_token(d_scores @ self._by_group(k[keys]))
            dk[keys] += _by_token((d_scores.mT @ self._by_group(q[queries])).sum(1, keepdim=True))
            dv[keys] += _by_token((probabilities.mT @ d_out).sum(1, keepdim=True))
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)

    def _blocks(self) -> Iterator[_Block]:
        for start, size in zip(self._documents.edges, self._documents.sizes, strict=False):
            end = start + size
            for first in range(start, end, _QUERIES):
                stop = min(first + _QUERIES, end)
                keys = slice(max(first - self._left, start), min(stop + self._right, end))
                yield _Block(slice(first, stop), keys)

    def _scores(self, q: Tensor, k: Tensor, block: _Block) -> Tensor:
        scores = (self._by_group(q[block.queries]) @ self._by_group(k[block.keys]).mT).mul_(self._scale)
        own = block.queries.start - block.keys.start  # the first query's own key
        allowed = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device)
        allowed.triu_(own - self._left).tril_(own + self._right)
        return scores.masked_fill_(~allowed, -torch.inf)

    def _by_group(self, x: Tensor) -> Tensor:
        return x.float().unflatten(1, (self._groups, -1)).movedim(0, 2)


def _by_token(x: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1)
