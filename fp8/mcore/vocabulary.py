"""The vocabulary-parallel ends of a language model: the embedding and the loss.

Megatron Core's own make their collectives outside any spec, where they cannot be counted or staged, and let the
rows that pad the vocabulary take part in the softmax, so that the loss depends on the TP size.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fp8.comm import Link


class Embedding(nn.Module):
    """Has the parameter names of Megatron's `LanguageModelEmbedding`. A size of 0 leaves that table out."""

    # Tells Megatron Core 0.21 that, under sequence parallelism, the output is already this rank's part.
    scatter_to_sequence_parallel = True

    def __init__(
        self, config: TransformerConfig, link: Link, padded_vocab: int, positions: int, types: int
    ) -> None:
        super().__init__()
        self.link, self.sequence_parallel = link, config.sequence_parallel

        def table(rows: int) -> nn.Embedding:
            weight = torch.empty(rows, config.hidden_size, dtype=config.params_dtype)
            return nn.Embedding.from_pretrained(weight, freeze=False)

        self.word_embeddings = table(padded_vocab // link.size)
        set_tensor_model_parallel_attributes(self.word_embeddings.weight, True, 0, 1)
        self.position_embeddings = table(positions) if positions else None
        self.tokentype_embeddings = table(types) if types else None
        for added in (self.position_embeddings, self.tokentype_embeddings):
            if added is not None:
                added.weight.sequence_parallel = self.sequence_parallel  # type: ignore[attr-defined]
        self.embedding_dropout = nn.Dropout(config.hidden_dropout)

    def forward(self, input_ids: Tensor, position_ids: Tensor, tokentype_ids: Tensor | None = None) -> Tensor:
        """[b, s] ids to [s, b, h], or to this rank's part of s under sequence parallelism."""
        rows = self.word_embeddings.num_embeddings
        local = input_ids.T - self.link.rank * rows
        x = self.word_embeddings(local.clamp(0, rows - 1))
        if self.link.size > 1:
            x = x.masked_fill(((local < 0) | (local >= rows))[..., None], 0)
            x = sum_over_ranks(x, self.link, scatter=self.sequence_parallel)
        first = self.link.rank * len(x) if self.sequence_parallel else 0
        for table, ids in (
            (self.position_embeddings, position_ids),
            (self.tokentype_embeddings, tokentype_ids),
        ):
            if table is not None and ids is not None:
                x = x + table(ids.T[first : first + len(x)])
        if not self.sequence_parallel:
            return self.embedding_dropout(x)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            return self.embedding_dropout(x)


def sum_over_ranks(x: Tensor, link: Link, scatter: bool = False) -> Tensor:
    """The ranks' sum, or with `scatter` this rank's slice of it, for a computation that all ranks go on with."""
    return _Sum.apply(x, link, scatter)


def cross_entropy(logits: Tensor, labels: Tensor, link: Link, vocab_size: int) -> Tensor:
    """The FP32 loss of each token, from this rank's [..., padded vocabulary / TP] logits."""
    return _CrossEntropy.apply(logits, labels, link, vocab_size)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, link: Link, scatter: bool) -> Tensor:
        ctx.link, ctx.scatter = link, scatter
        return (link.reduce_scatter(x) if scatter else link.all_reduce(x.clone())).wait().detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return ctx.link.all_gather(dy).wait() if ctx.scatter else dy, None, None


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, link: Link, vocab_size: int) -> Tensor:
        columns = logits.shape[-1]
        first = link.rank * columns
        scores = logits.to(torch.float32, copy=True)
        scores[..., max(vocab_size - first, 0) :] = -torch.inf
        scores -= link.all_reduce_exact(scores.amax(dim=-1, keepdim=True), dist.ReduceOp.MAX)
        local = labels[..., None] - first
        here, index = (local >= 0) & (local < columns), local.clamp(0, columns - 1)
        target = scores.gather(-1, index).where(here, 0)
        target, total = link.all_reduce_exact(torch.stack([target, scores.exp_().sum(dim=-1, keepdim=True)]))
        # The gradient is softmax - one-hot. Taking the difference now lets it be kept in the logits' own type.
        gradient = scores.div_(total).scatter_add_(-1, index, -here.float())
        ctx.save_for_backward(gradient.to(logits.dtype))
        return (total.log() - target)[..., 0].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        (gradient,) = ctx.saved_tensors
        return torch.mul(gradient, dy[..., None], out=torch.empty_like(gradient)), None, None, None
