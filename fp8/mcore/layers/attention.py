"""Megatron Core's core attention: by document boundaries and windows, and across context-parallel ranks.

Its own local attention stores the score matrix.
"""

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor, nn

from fp8.comm import Link
from fp8.kernels.tensor_cores import target_of
from fp8.mcore.layers.dense_attention import attend
from fp8.mcore.layers.documents import Reach, edges_in
from fp8.mcore.layers.packed_attention import attend_packed
from fp8.mcore.layers.sink_attention import attend_with_sinks
from fp8.mcore.parallel.context import own_heads, to_heads, to_tokens
from fp8.target import Target


def window_of(config: TransformerConfig, layer: int) -> tuple[int, int] | None:
    """Of a layer that is counted from 0 in the whole model."""
    if not is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer + 1):
        return None
    left, right = config.window_size
    return left, right


class Attention(nn.Module):
    """`window` is how many tokens a query sees to its left and to its right, with -1 for all.

    With `has_sinks`, each head has a learned score that takes part in the softmax and has no value.
    """

    def __init__(
        self,
        config: TransformerConfig,
        attn_mask_type: AttnMaskType,
        *,
        window: tuple[int, int] | None,
        softmax_scale: float | None = None,
        target: Target | None = None,
        context: Link | None = None,
        has_sinks: bool = False,
        **unused: object,
    ) -> None:
        super().__init__()
        if config.context_parallel_size > 1:
            raise ValueError("give the context-parallel size to Links.create, and leave the config's at 1")
        self.config = config
        self.causal = attn_mask_type in (AttnMaskType.causal, AttnMaskType.padding_causal)
        self.window = window
        self.scale = softmax_scale
        self.target = target
        self.context = context
        self.softmax_offset = None
        if has_sinks:
            if config.attention_dropout:
                raise ValueError("attention with sinks has no dropout")
            heads = config.num_attention_heads // config.tensor_model_parallel_size
            self.softmax_offset = nn.Parameter(torch.zeros(heads, dtype=config.params_dtype))

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: object = None,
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
        if dropout and not self.config.sequence_parallel:
            with tensor_parallel.get_cuda_rng_tracker().fork():
                out = self._attend(query, key, value, mask=attention_mask, dropout=dropout)
        else:
            out = self._attend(query, key, value, mask=attention_mask, dropout=dropout)
        return out if self.context is None else to_tokens(out, self.context)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor | None, dropout: float
    ) -> Tensor:
        target = self.target or target_of(query.device)
        allowed = None
        causal = self.causal
        if self.softmax_offset is not None:
            length, samples = query.shape[:2]
            return attend_with_sinks(
                query,
                key,
                value,
                sinks=own_heads(self.softmax_offset, self.context),
                edges=edges_in(mask, length, samples),
                reach=self._reach(length),
                scale=self.scale,
                target=target,
            )
        if mask is not None or self.window is not None:
            length, samples = query.shape[:2]
            reach = self._reach(length)
            if mask is not None and mask.dim() > 1:
                allowed = _within_reach(~mask, reach, length)
                causal = False
            else:
                edges = edges_in(mask, length, samples)
                if len(edges) != samples + 1 or reach.is_window:
                    return attend_packed(
                        query,
                        key,
                        value,
                        edges,
                        reach=reach,
                        dropout=dropout,
                        scale=self.scale,
                        target=target,
                    )
                causal = reach.is_causal  # whole samples, for which there are faster kernels
        return attend(
            query, key, value, allowed, causal=causal, dropout=dropout, scale=self.scale, target=target
        )

    def _reach(self, length: int) -> Reach:
        left, right = self.window or (-1, -1)
        return Reach(left, 0 if self.causal else right).within(length)


def _within_reach(allowed: Tensor, reach: Reach, length: int) -> Tensor:
    if reach == (-1, -1):
        return allowed
    band = torch.ones(length, length, dtype=torch.bool, device=allowed.device)
    band.triu_(-reach.left if reach.left >= 0 else -length)
    band.tril_(reach.right if reach.right >= 0 else length)
    return allowed & band
