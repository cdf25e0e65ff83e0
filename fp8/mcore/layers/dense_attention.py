"""Attention over whole sequences, through `scaled_dot_product_attention`, which never stores the score matrix."""

import contextlib

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp8.mcore.compat.cpu_attention import CPUAttention
from fp8.target import CUDNN_ATTENTION, FUSED_ATTENTION, Target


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
    """[s, b, heads, d] to [s, b, heads * d]. `allowed` is boolean, or is added to the scores."""
    q, k, v = query.permute(1, 2, 0, 3), key.permute(1, 2, 0, 3), value.permute(1, 2, 0, 3)
    groups = q.shape[1] // k.shape[1]
    # Of the fused kernels only the GPU's unmasked 16-bit ones take groups.
    if groups > 1 and (allowed is not None or not target.gpu or q.dtype == torch.float32):
        k, v = k.repeat_interleave(groups, dim=1), v.repeat_interleave(groups, dim=1)
    if not (target.gpu or dropout or q.dtype == torch.float32 or FUSED_ATTENTION in target.turned_off):
        return CPUAttention.apply(q, k, v, allowed, causal, scale).permute(2, 0, 1, 3).flatten(2)
    chosen = backends(target, allowed is not None, q.shape[2] | k.shape[2])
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
