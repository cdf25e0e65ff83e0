"""LayerNorm and RMSNorm that work under sequence parallelism, which Megatron Core's torch norm refuses."""

from typing import Any

import torch
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from torch.nn import functional


class Norm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **unused: Any) -> None:
        super().__init__()
        if config.normalization not in ("LayerNorm", "RMSNorm") or config.layernorm_zero_centered_gamma:
            raise ValueError("the norm must be LayerNorm or RMSNorm, without a zero-centred gain")
        device = None if config.use_cpu_initialization else torch.cuda.current_device()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype, device=device))
        self.bias = (
            nn.Parameter(torch.zeros_like(self.weight)) if config.normalization == "LayerNorm" else None
        )
        for param in self.parameters():
            # Each rank sees a part of the sequence, so the gradients are summed over the ranks.
            param.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
