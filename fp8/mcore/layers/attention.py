"""Core attention through `scaled_dot_product_attention`, which never stores the full score matrix."""

import contextlib
import functools
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp8.kernels.tensor_cores import target_of
from fp8.mcore.compat.cpu_attention import CPUAttention
from fp8.target import CUDNN_ATTENTION, FUSED_ATTENTION, Target


class Attention(nn.Module):
    def __init__(
        self,
        config: TransformerConfig,
        attn_mask_type: AttnMaskType,
        softmax_scale: float | None = None,
        target: Target | None = None,
        layer_number: int = 1,
        **unused: Any,
    ) -> None:
        super().__init__()
        if config.context_parallel_size > 1:
            raise ValueError("context parallelism is not supported")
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
        """Takes [s, b, heads, d] and a mask that is true where attention is barred. Returns [s, b, heads * d]."""
        if attention_bias is not None or packed_seq_params is not None or query.shape[0] != key.shape[0]:
            raise ValueError("attention biases, packed sequences and key-value caches are not supported")
        allowed = self._allowed(attention_mask, query.shape[0], query.device)
        dropout = self.config.attention_dropout if self.training else 0.0
        target, causal = self.target or target_of(query.device), self.causal and allowed is None
        # Ranks hold different heads and must drop differently. Sequence parallelism has already seen to that.
        fork = dropout > 0 and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if fork else contextlib.nullcontext():
            return attend(query, key, value, allowed, causal, dropout, self.scale, target)

    def _allowed(self, barred: Tensor | None, length: int, device: torch.device) -> Tensor | None:
        # A window that bars nothing is dropped, since a mask rules out the fastest kernel.
        left, right = (-1 if side >= length - 1 else side for side in self.window or (-1, -1))
        if left < 0 and (barred is None if self.causal else right < 0):
            return None if barred is None else ~barred
        band = _band(length, left, 0 if self.causal else right, device)
        return band if barred is None else band & ~barred


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float | None,
    target: Target,
) -> Tensor:
    q, k, v = query.permute(1, 2, 0, 3), key.permute(1, 2, 0, 3), value.permute(1, 2, 0, 3)
    groups = q.shape[1] // k.shape[1]
    # Of the fused kernels only the GPU's unmasked 16-bit ones take groups.
    if groups > 1 and (allowed is not None or not target.gpu or q.dtype == torch.float32):
        k, v = k.repeat_interleave(groups, dim=1), v.repeat_interleave(groups, dim=1)
    if not (target.gpu or dropout or q.dtype == torch.float32 or FUSED_ATTENTION in target.turned_off):
        return CPUAttention.apply(q, k, v, allowed, causal, scale).permute(2, 0, 1, 3).flatten(2)
    chosen = backends(target, allowed is not None, q.shape[2])
    with contextlib.nullcontext() if chosen is None else sdpa_kernel(chosen, set_priority=True):
        out = nn.functional.scaled_dot_product_attention(
            q, k, v, allowed, dropout, causal, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
        )
    return out.permute(2, 0, 1, 3).flatten(2)


def backends(target: Target, masked: bool, length: int) -> list[SDPBackend] | None:
    """The kernels that attention may use, best first. None leaves the choice to torch."""
    if FUSED_ATTENTION in target.turned_off:
        return [SDPBackend.MATH]
    if not target.gpu:
        return None
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return [SDPBackend.CUDNN_ATTENTION, *others] if may_use_cudnn(target, masked, length) else others


def may_use_cudnn(target: Target, masked: bool, length: int) -> bool:
    # It is the fastest from Hopper on. But it can read out of bounds before CUDA 12.9 (pytorch 171627), and with a
    # mask it gives NaN gradients at some lengths that are no multiple of 128 (pytorch 196678).
    fits = target.capability >= (9, 0) and target.cuda_release >= (12, 9) and not (masked and length % 128)
    return fits and CUDNN_ATTENTION not in target.turned_off


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)  # or a later training pass could not save it
def _band(length: int, left: int, right: int, device: torch.device) -> Tensor:
    """[length, length], true within `left` and `right` of the diagonal; -1 is unlimited."""
    band = torch.ones(length, length, dtype=torch.bool, device=device)
    return band.triu_(-length if left < 0 else -left).tril_(length if right < 0 else right)
