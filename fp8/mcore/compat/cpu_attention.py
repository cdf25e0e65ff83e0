"""16-bit attention on a CPU, computed in FP32 and kept for backward in 16 bits.

Without BF16 instructions the CPU's own 16-bit kernel is several times slower than its FP32 one. Widening the
inputs outside of it would double what autograd keeps.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class CPUAttention(torch.autograd.Function):
    """Takes [b, heads, s, d] with no groups and no dropout. The result's memory is in [s, b, heads, d] order."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None, causal: bool, scale: Any
    ) -> Tensor:
        ctx.causal, ctx.scale = causal, scale
        wide, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q.float(), k.float(), v.float(), 0.0, causal, attn_mask=_additive(allowed), scale=scale
        )
        out = torch.empty_permuted(q.shape, (2, 0, 1, 3), dtype=q.dtype, device=q.device).copy_(wide)
        ctx.save_for_backward(q, k, v, out, logsumexp, allowed)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *narrow, logsumexp, allowed = ctx.saved_tensors
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(x.float() for x in (grad, *narrow)),
            logsumexp,
            0.0,
            ctx.causal,
            attn_mask=_additive(allowed),
            scale=ctx.scale,
        )
        return *grads, None, None, None


def _additive(allowed: Tensor | None) -> Tensor | None:
    if allowed is None or allowed.is_floating_point():
        return None if allowed is None else allowed.float()
    return torch.where(allowed, 0.0, -torch.inf)
