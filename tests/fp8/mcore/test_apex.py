"""When NVIDIA Apex's norms are chosen, with a stand-in. tests/simulator/test_apex.py needs a build of the real one."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch.nn import functional

from megatron.trainer.support.quiet import quiet_megatron

with quiet_megatron():
    from megatron.core.transformer.transformer_config import TransformerConfig

    from fp8.mcore.layers import norm


@pytest.mark.parametrize("has_extension", [True, False])
@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_apex_computes_the_norm_only_if_it_has_its_extension(monkeypatch, kind, has_extension):
    calls = []

    def layer_norm(input, weight, bias, normalized_shape, eps, memory_efficient):
        calls.append(memory_efficient)
        return functional.layer_norm(input, normalized_shape, weight, bias, eps)

    def rms_norm(input, weight, normalized_shape, eps, memory_efficient):
        calls.append(memory_efficient)
        return functional.rms_norm(input, normalized_shape, weight, eps)

    apex = ModuleType("apex.normalization.fused_layer_norm")
    apex.FusedLayerNormAffineFunction = SimpleNamespace(apply=layer_norm)
    apex.FusedRMSNormAffineFunction = SimpleNamespace(apply=rms_norm)
    monkeypatch.setitem(sys.modules, apex.__name__, apex)
    monkeypatch.setitem(
        sys.modules, "fused_layer_norm_cuda", ModuleType("extension") if has_extension else None
    )
    find = norm.apex_norms.__wrapped__
    assert find("cpu") is None
    monkeypatch.setattr(norm, "apex_norms", lambda device_type: find("cuda"))
    sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 1, "use_cpu_initialization": True}
    module = norm.Norm(
        TransformerConfig(**sizes, normalization=kind, layernorm_zero_centered_gamma=True), 8, 0.5
    )
    for param in module.parameters():
        param.data.normal_()
    x = torch.randn(5, 8)
    centered = x - x.mean(1, keepdim=True) * (kind == "LayerNorm")
    exact = centered / (centered.square().mean(1, keepdim=True) + 0.5).sqrt() * (module.weight + 1)
    torch.testing.assert_close(module(x), exact if module.bias is None else exact + module.bias)
    assert calls == [False] * has_extension
