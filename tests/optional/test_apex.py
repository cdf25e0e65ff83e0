"""When NVIDIA Apex's norms are chosen. Its kernels need a GPU."""

import sys
from types import ModuleType

import pytest

from megatron.trainer.quiet import quiet_megatron

with quiet_megatron():
    from fp8.mcore.norm import apex_norms

NORMS, EXTENSION = "apex.normalization.fused_layer_norm", "fused_layer_norm_cuda"


@pytest.mark.parametrize(
    ("installed", "device", "used"),
    [
        ((NORMS, EXTENSION), "cuda", True),
        ((NORMS, EXTENSION), "cpu", False),
        ((NORMS,), "cuda", False),  # it would fail in the first forward pass
        ((), "cuda", False),
    ],
)
def test_apex_is_used_only_on_a_gpu_and_with_its_extension(monkeypatch, installed, device, used):
    for name in (NORMS, EXTENSION):
        monkeypatch.setitem(sys.modules, name, ModuleType(name) if name in installed else None)
    assert apex_norms.__wrapped__(device) is (sys.modules[NORMS] if used else None)
