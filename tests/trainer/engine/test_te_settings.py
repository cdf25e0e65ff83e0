"""What Megatron Core is told for Transformer Engine's layers, and what is refused for them.

The library itself runs in tests/simulator/test_transformer_engine.py.
"""

import shlex
from importlib import util

import pytest
import torch
from megatron.core.fusions.fused_bias_gelu import bias_gelu_impl
from torch.nn import functional

from megatron.trainer.arguments.parsing import parse_run
from megatron.trainer.cluster.device_paths import fast_paths_of
from megatron.trainer.engine import te_layers
from megatron.trainer.support.errors import UserError
from tests.support.training import SP, TINY, TP2, train

TE = "--transformer-impl transformer_engine"
BLOCKWISE = f"{TP2} --fp8-format hybrid --fp8-recipe blockwise"


def config_of(flags):
    return parse_run(shlex.split(f"{TINY} {TE} {flags}"), "gpt", 2)


@pytest.mark.parametrize(
    ("flags", "compiles", "fusions"),
    [
        ("", True, set()),
        ("--openai-gelu", True, {"bias_activation_fusion"}),
        ("--openai-gelu --disable-bias-linear", True, set()),
        ("--swiglu --position-embedding-type rope", True, {"bias_activation_fusion", "apply_rope_fusion"}),
        ("--swiglu --position-embedding-type rope", False, {"apply_rope_fusion"}),
    ],
)
def test_a_fusion_is_on_where_it_computes_the_model_and_can_run(monkeypatch, flags, compiles, fusions):
    monkeypatch.setattr(te_layers, "can_compile", lambda: compiles)
    settings = te_layers.fusion_settings(config_of(flags).model)
    assert {name for name, value in settings.items() if value is True} == fusions


@torch.compiler.set_stance("force_eager")
def test_megatrons_fused_gelu_is_the_tanh_form():
    x, bias = torch.linspace(-5, 5, 101), torch.tensor(0.5)
    torch.testing.assert_close(bias_gelu_impl(x, bias), functional.gelu(x + bias, approximate="tanh"))


@pytest.mark.parametrize(
    ("flags", "share"),
    [
        ("--seq-length 64 --hidden-size 128", "--seq-length x --micro-batch-size is 64"),
        ("--seq-length 128 --hidden-size 192", "--hidden-size is 192"),
    ],
)
def test_blockwise_gathers_only_whole_blocks(flags, share):
    te_layers._check_sizes(config_of(f"{BLOCKWISE} {flags}"))
    with pytest.raises(UserError, match=f"multiples of 128 for --fp8-recipe blockwise with {SP}.*{share}"):
        te_layers._check_sizes(config_of(f"{BLOCKWISE} {SP} {flags}"))


def test_our_fp8_gemms_are_proved_only_if_the_output_layer_uses_them():
    assert not fast_paths_of(config_of("--fp8-format hybrid")).fp8_gemms
    assert fast_paths_of(config_of("--fp8-format hybrid --fp8-output-layer")).fp8_gemms


@pytest.mark.parametrize(
    "flags",
    [
        "--fp8-opt-level O3",
        "--fp8-param-gather",
        "--fp8-comm tp",
        "--fp8-recipe rowwise",
        "--fp8-recipe delayed",
        "--main-grads-dtype fp8",
    ],
)
def test_what_cannot_work_is_refused_by_name(flags):
    with pytest.raises(UserError, match=f"{TE} cannot be used with {flags}"):
        config_of(f"--fp8-format hybrid {flags}")


@pytest.mark.skipif(
    util.find_spec("transformer_engine") is not None, reason="Transformer Engine is installed"
)
def test_without_transformer_engine_the_flag_says_so():
    with pytest.raises(
        UserError, match=r"Transformer Engine, which is not installed.*--transformer-impl local"
    ):
        train(TE)
