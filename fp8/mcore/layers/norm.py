"""LayerNorm and RMSNorm that work under sequence parallelism, which Megatron Core's torch norm refuses."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from fp8.cast import normalized
from fp8.mcore.layers.fused_passes import NormPass
from fp8.mcore.layers.saving import as_rows


class Norm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **unused: Any) -> None:
        super().__init__()
        if config.normalization not in ("LayerNorm", "RMSNorm"):
            raise ValueError("the norm must be LayerNorm or RMSNorm")
        device = None if config.use_cpu_initialization else torch.cuda.current_device()
        self.eps, self.zero_centered = eps, config.layernorm_zero_centered_gamma
        initial = torch.zeros if self.zero_centered else torch.ones
        self.weight = nn.Parameter(initial(hidden_size, dtype=config.params_dtype, device=device))
        self.bias = (
            nn.Parameter(torch.zeros_like(self.weight)) if config.normalization == "LayerNorm" else None
        )
        for param in self.parameters():
            # Each rank sees a part of the sequence, so the gradients are summed over the ranks.
            param.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def new_pass(self) -> NormPass:
        return NormPass(self.weight + 1 if self.zero_centered else self.weight, self.bias, self.eps)

    def forward(self, x: Tensor) -> Tensor:
        gain, shape = self.new_pass().gain, self.weight.shape
        if (apex := apex_norms(x.device.type)) is not None:
            if self.bias is None:
                return apex.FusedRMSNormAffineFunction.apply(x, gain, shape, self.eps, False)
            return apex.FusedLayerNormAffineFunction.apply(x, gain, self.bias, shape, self.eps, False)
        if self.bias is None:
            return functional.rms_norm(x, shape, gain, self.eps)
        if x.is_cpu and x.itemsize == 2:
            return _CPULayerNorm.apply(x.contiguous(), gain, self.bias, self.eps)
        return functional.layer_norm(x, shape, gain, self.bias, self.eps)


class _CPULayerNorm(torch.autograd.Function):
    """torch's own backward pass on a CPU sums the tokens in 16 bits, which stalls after some hundreds of them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
        ctx.norm = NormPass(gain, shift, eps)
        ctx.save_for_backward(x)
        return functional.layer_norm(x, gain.shape, gain, shift, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        normed = normalized(x, *ctx.norm)
        return *ctx.norm.backward(as_rows(dy), x, normed.mean, normed.rstd, torch.zeros_like(x)), None


@functools.cache
def apex_norms(device_type: str) -> ModuleType | None:
    """NVIDIA Apex's fused norms, if it is installed with its CUDA extension and they can run."""
    if device_type != "cuda":
        return None
    try:
        # The extension comes first: Apex can be installed without it, and PyPI's `apex` is something else.
        importlib.import_module("fused_layer_norm_cuda")
        return importlib.import_module("apex.normalization.fused_layer_norm")
    except ImportError:
        return None


def describe_norms(device: torch.device) -> str:
    if apex_norms(device.type) is not None:
        return "NVIDIA Apex's fused kernels"
    return "PyTorch's" + " (NVIDIA Apex's extension is absent or did not load)" * (device.type == "cuda")
