"""Megatron Core's core attention: by document boundaries and windows, and across context-parallel ranks."""

import contextlib
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor, nn

from fp8.comm import Link
from fp8.kernels.tensor_cores import target_of
from fp8.mcore.layers.dense_attention import attend
from fp8.mcore.layers.documents import Reach
from fp8.mcore.layers.packed_attention import attend_packed
from fp8.mcore.parallel.context import to_heads, to_tokens
from fp8.target import Target


class Attention(nn.Module):
    def __init__(
        self,
        config: TransformerConfig,
        attn_mask_type: AttnMaskType,
        softmax_scale: float | None = None,
        target: Target | None = None,
        layer_number: int = 1,
        context: Link | None = None,
        **unused: Any,
    ) -> None:
        super().__init__()
        if config.context_parallel_size > 1:
            raise ValueError("give the context-parallel size to Links.create, and leave the config's at 1")
        self.context = context
        self.config, self.scale, self.target = config, softmax_scale, target
        self.causal = attn_mask_type in (AttnMaskType.causal, AttnMaskType.padding_causal)
        has_window = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        self.window = tuple(config.window_size) if has_window else None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """From [s, b, heads, d] to [s, b, heads * d].

        `attention_mask` is either the documents' edges, as a vector on the CPU, or is true where attention is barred.
        Under context parallelism it is that of the whole sequence.
        """
        if attention_bias is not None or packed_seq_params is not None or query.shape[0] != key.shape[0]:
            raise ValueError("attention biases, packed_seq_params and key-value caches are not supported")
        if self.context is not None:
            query, key, value = to_heads(query, key, value, self.context)
        dropout = self.config.attention_dropout if self.training else 0.0
        # Ranks hold different heads and must drop differently. Sequence parallelism has already seen to that.
        fork = dropout > 0 and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if fork else contextlib.nullcontext():
            out = self._attend(query, key, value, attention_mask, dropout)
        return out if self.context is None else to_tokens(out, self.context)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float
    ) -> Tensor:
        (length, samples), target = query.shape[:2], self.target or target_of(query.device)
        if mask is None and self.window is None:
            return attend(query, key, value, None, self.causal, dropout, self.scale, target)
        left, right = self.window or (-1, -1)
        reach = Reach(left, 0 if self.causal else right).within(length)
        if mask is not None and mask.dim() > 1:
            allowed = ~mask
            if reach != (-1, -1):
                band = torch.ones(length, length, dtype=torch.bool, device=mask.device)
                allowed = allowed & band.triu_(-reach.left if reach.left >= 0 else -length).tril_(
                    reach.right if reach.right >= 0 else length
                )
            return attend(query, key, value, allowed, False, dropout, self.scale, target)
        edges = tuple(range(0, length * samples + 1, length) if mask is None else mask.tolist())
        if edges[0] or edges[-1] != length * samples:
            raise ValueError(
                f"the documents' edges run from {edges[0]} to {edges[-1]}, not from 0 to {length * samples}"
            )
        if len(edges) == samples + 1 and not reach.is_window:  # for which there are faster kernels
            return attend(query, key, value, None, reach.is_causal, dropout, self.scale, target)
        return attend_packed(query, key, value, edges, reach, dropout, self.scale, target)
