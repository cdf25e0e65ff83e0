"""The vocabulary-parallel ends of a language model: the embedding and the loss.

Megatron Core's own make their collectives outside any spec, where they cannot be counted or staged, and let the
rows that pad the vocabulary take part in the softmax, so that the loss depends on the TP size.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fp8.comm import Link
from fp8.kernels.vocabulary import add_rows, softmax_gradient, softmax_statistics
from fp8.weights import LazyGradient, bypasses_autograd


class Embedding(nn.Module):
    """Has the parameter names of Megatron's `LanguageModelEmbedding`. A size of 0 leaves that table out.

    `scale` multiplies the words' vectors. Position 0 is the row `first_position` of its table.
    """

    # Tells Megatron Core 0.21 that, under sequence parallelism, the output is already this rank's part.
    scatter_to_sequence_parallel = True

    def __init__(
        self,
        config: TransformerConfig,
        link: Link,
        *,
        padded_vocab: int,
        positions: int,
        types: int,
        dropout: float,
        scale: float = 1.0,
        first_position: int = 0,
    ) -> None:
        super().__init__()
        self.link = link
        self.scale = scale
        self.first_position = first_position
        self.sequence_parallel = config.sequence_parallel

        def table(rows: int) -> nn.Embedding:
            weight = torch.empty(rows, config.hidden_size, dtype=config.params_dtype)
            return _Table.from_pretrained(weight, freeze=False)

        self.word_embeddings = table(padded_vocab // link.size)
        set_tensor_model_parallel_attributes(self.word_embeddings.weight, True, 0, 1)
        self.position_embeddings = table(first_position + positions) if positions else None
        self.tokentype_embeddings = table(types) if types else None
        for added in (self.position_embeddings, self.tokentype_embeddings):
            if added is not None:
                added.weight.sequence_parallel = self.sequence_parallel  # type: ignore[attr-defined]
        self.embedding_dropout = nn.Dropout(dropout)

    def forward(self, input_ids: Tensor, position_ids: Tensor, tokentype_ids: Tensor | None = None) -> Tensor:
        """[b, s] ids to [s, b, h], or to this rank's part of s under sequence parallelism."""
        x = look_up(
            self.word_embeddings,
            self.word_embeddings.num_embeddings,
            input_ids,
            self.link,
            scatter=self.sequence_parallel,
        )
        if self.scale != 1:
            x = x * self.scale
        if self.first_position:
            position_ids = position_ids + self.first_position
        if self.tokentype_embeddings is not None and tokentype_ids is None:
            tokentype_ids = torch.zeros_like(input_ids)
        first = self.link.rank * len(x) if self.sequence_parallel else 0
        for table, ids in (
            (self.position_embeddings, position_ids),
            (self.tokentype_embeddings, tokentype_ids),
        ):
            if table is not None and ids is not None:
                x = x + table(ids.T[first : first + len(x)])
        if torch.is_grad_enabled() and not x.requires_grad:
            x.requires_grad_()  # of frozen tables. Otherwise backward would skip a layer that is recomputed
        if not self.sequence_parallel:
            return self.embedding_dropout(x)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            return self.embedding_dropout(x)


class LaterEmbedding(nn.Module):
    """The words' vectors once more, on the last stage.

    It borrows the weight that `shared` gives. Without that it has a copy of the first stage's.
    """

    def __init__(
        self,
        config: TransformerConfig,
        link: Link,
        *,
        padded_vocab: int,
        scale: float,
        shared: Callable[[], Tensor] | None,
    ) -> None:
        super().__init__()
        self.link = link
        self.scale = scale
        self.sequence_parallel = config.sequence_parallel
        self._shared = shared
        if shared is None:
            shape = padded_vocab // link.size, config.hidden_size
            self.weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype))

    def table(self) -> Tensor:
        return self.weight if self._shared is None else self._shared()

    def forward(self, input_ids: Tensor) -> Tensor:
        weight = self.table()
        rows_of = functools.partial(_LookUp.apply, weight)
        x = look_up(rows_of, len(weight), input_ids, self.link, scatter=self.sequence_parallel)
        return x if self.scale == 1 else x * self.scale


def look_up(
    rows_of: Callable[[Tensor], Tensor], rows: int, ids: Tensor, link: Link, *, scatter: bool
) -> Tensor:
    """[b, s] ids to [s, b, h], from a table of which each member of `link` has so many `rows`."""
    local = ids.T - link.rank * rows
    if link.size == 1:
        return rows_of(local.clamp(0, rows - 1))
    # Other ranks' tokens are spread over the rows: backward sums each row's zeros one after the other.
    x = rows_of(local % rows).masked_fill(((local < 0) | (local >= rows))[..., None], 0)
    return sum_over_ranks(x, link, scatter=scatter)


def share_with_ranks(x: Tensor, link: Link, gather: bool) -> Tensor:
    """`x`, or with `gather` all ranks' along dimension 0, for a computation of which each rank makes a part."""
    return x if link.size == 1 else _Share.apply(x, link, gather)


def sum_over_ranks(x: Tensor, link: Link, scatter: bool = False) -> Tensor:
    """The ranks' sum, or with `scatter` this rank's slice of it, for a computation that all ranks go on with."""
    return _Sum.apply(x, link, scatter)


def join_over_ranks(x: Tensor, link: Link) -> Tensor:
    """The ranks' tensors along dimension 0, never rounded, for a computation that every rank then makes alike."""
    return x if link.size == 1 else _Join.apply(x, link)


def cross_entropy(
    logits: Tensor, labels: Tensor, link: Link, vocab_size: int, overwrite: bool = False
) -> Tensor:
    """The FP32 loss of each token, from this rank's [..., padded vocabulary / TP] logits.

    With `overwrite`, backward writes their gradient over the logits.
    """
    return _CrossEntropy.apply(logits, labels, link, vocab_size, overwrite)


class _Table(nn.Embedding):
    """Its gradient touches only the rows that were used, and sums each row's in FP32."""

    def forward(self, input: Tensor) -> Tensor:
        return _LookUp.apply(self.weight, input)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> Tensor:
        ctx.weight = weight  # the object itself, which may be a `ManagedParameter`
        ctx.save_for_backward(ids)
        return nn.functional.embedding(ids, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None]:
        def add(total: Tensor, overwrite: bool) -> None:
            add_rows(total.zero_() if overwrite else total, ctx.saved_tensors[0], dy)

        gradient = LazyGradient(ctx.weight, add)
        if not bypasses_autograd(ctx.weight):
            return gradient.values(dy.dtype), None
        ctx.weight.deliver(gradient)
        return None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, link: Link, scatter: bool) -> Tensor:
        ctx.link = link
        ctx.scatter = scatter
        return (link.reduce_scatter(x) if scatter else link.all_reduce(x.clone())).wait().detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return ctx.link.all_gather(dy).wait() if ctx.scatter else dy, None, None


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, link: Link, gather: bool) -> Tensor:
        ctx.link = link
        ctx.gather = gather
        return (link.all_gather(x).wait() if gather else x).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        dy = dy.clone(memory_format=torch.contiguous_format)
        return (ctx.link.reduce_scatter(dy) if ctx.gather else ctx.link.all_reduce(dy)).wait(), None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, link: Link) -> Tensor:
        ctx.link = link
        messages = link.gather_messages(x.contiguous().view(-1).view(torch.uint8)).wait()
        return messages.view(-1).view(x.dtype).view(link.size * len(x), *x.shape[1:]).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy.chunk(ctx.link.size)[ctx.link.rank], None


class _CrossEntropy(torch.autograd.Function):
    """Reads the logits once in each direction."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, link: Link, vocab_size: int, overwrite: bool
    ) -> Tensor:
        labels = labels.long().contiguous()
        ctx.overwrite = overwrite
        ctx.first_token = link.rank * logits.shape[-1]
        ctx.columns = min(max(vocab_size - ctx.first_token, 0), logits.shape[-1])  # the rest are padding
        peak = logits.new_empty(labels.shape, dtype=torch.float32)
        sums = peak.new_empty(2, *labels.shape)
        total, target = sums
        softmax_statistics(logits, labels, ctx.first_token, ctx.columns, peak, total, target)
        if link.size > 1:
            own_peak = peak
            peak = link.all_reduce_exact(own_peak.clone(), dist.ReduceOp.MAX)
            total *= own_peak.sub_(peak).exp_()
            link.all_reduce_exact(sums)
        ctx.save_for_backward(logits, labels, peak, total)
        return total.log() - (target - peak)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels, peak, total = ctx.saved_tensors
        gradient = logits.detach() if ctx.overwrite else torch.empty_like(logits)
        softmax_gradient(logits, labels, ctx.first_token, ctx.columns, peak, total, dy, gradient)
        return gradient, None, None, None, None
