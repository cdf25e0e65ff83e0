"""The attention kernel that each GPU takes, its values, and what the banner says of it."""

import contextlib
import io
import re

import pytest
import torch

from tests.gpu.cases import BASE, MODELS
from tests.simulator.running import on_gpus
from tests.support import attention as stand_ins
from tests.support.experts import UNEVEN, fix_routing
from tests.support.numerics import snr_db
from tests.support.ranks import run_ranks
from tests.support.training import call_with_trainer

CUDNN, FA2 = "cuDNN's attention", "FlashAttention 2"
SLOW = pytest.mark.slow
SMALL = "--num-layers 1 --train-iters 1"
DOCUMENTS = "--reset-attention-mask"
# A rank's share of the 128k script's attention.
LONG = f"{DOCUMENTS} --seq-length 131072 --kv-channels 128 --group-query-attention --num-query-groups 1"


def banner_and_gradients(trainer):
    from tests.gpu.training import gradients_and_losses

    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        trainer.console.banner(0)
        gradients, _ = gradients_and_losses(trainer)  # which refuses a run whose proofs failed
    return re.search(r"^attn +(.*)", output.getvalue(), re.MULTILINE)[1], gradients


def train_cases(cases):
    """For each: the banner's words and the first gradients, or the refusal and None."""
    from megatron.core import parallel_state

    from megatron.trainer.support.errors import UserError
    from tests.gpu.training import join_ranks

    if not torch.distributed.is_initialized():
        join_ranks()
    fix_routing(UNEVEN)
    results = []
    for model, flags in cases:
        family, shape = MODELS[model]
        try:
            argv = f"{BASE} {SMALL} {shape} {flags}".split()
            results.append(call_with_trainer(banner_and_gradients, argv, family))
        except UserError as error:
            parallel_state.destroy_model_parallel()
            results.append((str(error), None))
    return results


def check_cases(gpu, expected, shared="", **variables):
    """`expected` has a pattern for each case. Without dropout, BF16's gradients are also those of FP32 on a CPU."""
    results = on_gpus(
        train_cases, [(model, f"--bf16 {shared} {flags}") for model, flags in expected], gpu=gpu, **variables
    )
    (references,) = run_ranks(1, train_cases, [(model, shared) for model, _ in expected])
    for case, (words, gradients), (_, exact) in zip(expected, results, references, strict=True):
        assert re.fullmatch(expected[case], words), case
        if gradients is not None and "dropout" not in case[1]:
            name = next(name for name in exact if name.endswith(("linear_qkv.weight", "in_proj.weight")))
            assert snr_db(gradients[name], exact[name]) > 30, case


@pytest.mark.parametrize(
    ("gpu", "whole"),
    [("H100", CUDNN), pytest.param("B200", CUDNN, marks=SLOW), pytest.param("A100", FA2, marks=SLOW)],
)
def test_the_banner_names_the_kernels(gpu, whole):
    expected = {
        ("llama", ""): whole,
        ("llama", "--attention-dropout 0.1"): FA2,
        ("llama", "--attention-dropout 0.125"): whole,
        ("llama", "--attention-backend flash"): FA2,
        ("llama", "--attention-backend fused"): CUDNN,
        ("llama", "--attention-backend unfused"): "unfused attention",
        (
            "llama",
            "--attention-backend fused --attention-dropout 0.1",
        ): ".* cannot be honoured: .* sixteenths.*",
        ("documents", ""): f"documents: {FA2}; whole samples: {whole}",
        ("window", "--attention-dropout 0.1"): f"windows: {FA2}",
    }
    check_cases(gpu, expected)


@SLOW
@pytest.mark.parametrize(("gpu", "version"), [("H100", 3), ("B200", 4), ("A100", 2)])
def test_an_installed_flash_attention_is_taken_where_it_fits(tmp_path, gpu, version):
    """The packages are stand-ins, which compute in plain torch."""
    for package in (3, 4):
        stand_ins.install_flash_attention(tmp_path, package)
    expected = {
        ("documents", ""): f"documents: FlashAttention {version}; .*",
        ("window", ""): f"windows: FlashAttention {version}",
        ("bert", ""): f"documents: FlashAttention {version}; .*",
        ("bert", "--attention-dropout 0.1"): f"documents: {FA2}; whole samples: {FA2}",
    }
    check_cases(gpu, expected, PYTHONPATH=str(tmp_path))


def attend_long_documents():
    """The banner of a 128k run after its proofs. Then shorter documents' results, with the bar for long lowered."""
    from fp8.mcore.layers.documents import Reach
    from fp8.mcore.layers.packed_attention import attend_packed
    from fp8.mcore.layers.varlen_attention import CudnnLongDocuments
    from megatron.trainer.arguments.parsing import parse_run
    from megatron.trainer.cluster import ranks
    from megatron.trainer.cluster.attention_backend import describe_attention
    from simulated_gpu.counts import counts

    config = parse_run(f"{BASE} --bf16 {LONG}".split(), "gpt", 1)
    with ranks.join(config) as rank:
        assert not rank.notices, rank.notices
        banner = describe_attention(config, rank.target, rank.device)
    CudnnLongDocuments.least_work, CudnnLongDocuments.least_mean_length = 200**2 * 4 * 128, 100
    edges, generator = (0, 7, 400, 450, 1000, 1024), torch.Generator().manual_seed(0)
    *heads, upstream = (
        torch.randn(1024, count, 128, generator=generator).bfloat16() for count in (4, 1, 1, 4)
    )
    on_gpu, before = [x.cuda().requires_grad_() for x in heads], counts()
    out = attend_packed(*(x[:, None] for x in on_gpu), edges, Reach(-1, 0), 0.0, None, rank.target).view(
        1024, 4, 128
    )
    results = out, *torch.autograd.grad(out, on_gpu, upstream.cuda())
    wide = [x.double().requires_grad_() for x in heads]
    exact = stand_ins.exact(*wide, edges, edges, -1, 0)
    references = exact, *torch.autograd.grad(exact, wide, upstream.double())
    decibels = [
        float(snr_db(got.cpu(), reference)) for got, reference in zip(results, references, strict=True)
    ]
    return banner, counts().since(before).attentions, min(decibels)


@pytest.mark.parametrize(
    ("gpu", "has_cudnn"),
    [("H100", True), pytest.param("B200", True, marks=SLOW), pytest.param("A100", False, marks=SLOW)],
)
def test_long_documents_reach_cudnn_from_hopper_on(gpu, has_cudnn):
    banner, cudnn_calls, decibels = on_gpus(attend_long_documents, gpu=gpu)
    first = f"{CUDNN} on long documents, else " if has_cudnn else ""
    assert banner.startswith(f"documents: {first}{FA2};")
    assert cudnn_calls == (4 if has_cudnn else 0)  # two documents, forward and backward
    assert decibels > 45
