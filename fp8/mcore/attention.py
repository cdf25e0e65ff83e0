"""Core attention through `scaled_dot_product_attention`, which never stores the full score matrix."""

import contextlib
import functools
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from fp8.mcore.cpu_attention import CPUAttention


class Attention(nn.Module):
    def __init__(
        self,
        config: TransformerConfig,
        attn_mask_type: AttnMaskType,
        softmax_scale: float | None = None,
        **unused: Any,
    ) -> None:
        super().__init__()
        if config.context_parallel_size > 1:
            raise ValueError("context parallelism is not supported")
        self.config, self.scale = config, softmax_scale
        self.causal = attn_mask_type in (AttnMaskType.causal, AttnMaskType.padding_causal)
        self.window = None if config.window_size is None else tuple(config.window_size)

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
        """Takes [s, b, heads, d] and a mask that is true where attention is barred. Returns [s, b, heads * d]."""
        if attention_bias is not None or packed_seq_params is not None or len(query) != len(key):
            raise ValueError("attention biases, packed sequences and key-value caches are not supported")
        q, k, v = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        allowed = self._allowed(attention_mask, len(query), query.device)
        causal, groups = self.causal and allowed is None, q.shape[1] // k.shape[1]
        # Of the fused kernels only the GPU's unmasked 16-bit one takes groups.
        if groups > 1 and (allowed is not None or not q.is_cuda or q.dtype == torch.float32):
            k, v = k.repeat_interleave(groups, dim=1), v.repeat_interleave(groups, dim=1)
        dropout = self.config.attention_dropout if self.training else 0.0
        if not q.is_cuda and q.dtype != torch.float32 and not dropout:
            return CPUAttention.apply(q, k, v, allowed, causal, self.scale).permute(2, 0, 1, 3).flatten(2)
        # Ranks hold different heads and must drop differently. Sequence parallelism has already seen to that.
        fork = dropout > 0 and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if fork else contextlib.nullcontext():
            out = nn.functional.scaled_dot_product_attention(
                q, k, v, allowed, dropout, causal, scale=self.scale, enable_gqa=k.shape[1] != q.shape[1]
            )
        return out.permute(2, 0, 1, 3).flatten(2)

    def _allowed(self, barred: Tensor | None, length: int, device: torch.device) -> Tensor | None:
        # A window that bars nothing is dropped, since a mask rules out the fastest kernel.
        left, right = (-1 if side >= length - 1 else side for side in self.window or (-1, -1))
        if left < 0 and (barred is None if self.causal else right < 0):
            return None if barred is None else ~barred
        band = _band(length, left, 0 if self.causal else right, device)
        return band if barred is None else band & ~barred


@functools.lru_cache(maxsize=4)
def _band(length: int, left: int, right: int, device: torch.device) -> Tensor:
    """[length, length], true within `left` and `right` of the diagonal; -1 is unlimited."""
    band = torch.ones(length, length, dtype=torch.bool, device=device)
    return band.triu_(-length if left < 0 else -left).tril_(length if right < 0 else right)
