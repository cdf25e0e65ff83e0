"""Attention by edges and windows, against float64 with a mask."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from fp8.target import Target
from megatron.trainer.support.quiet import quiet_megatron
from tests.support.numerics import snr_db

with quiet_megatron():
    from megatron.core.transformer.enums import AttnMaskType

    from fp8.mcore.layers import packed_attention
    from fp8.mcore.layers.attention import Attention

LENGTH, EDGES = 300, [0, 1, 2, 130, 300, 600]


def attention(window, causal, target=None):
    config = SimpleNamespace(
        context_parallel_size=1,
        window_size=window,
        window_attn_skip_freq=None,
        attention_dropout=0,
        sequence_parallel=False,
    )
    return Attention(config, AttnMaskType.causal if causal else AttnMaskType.padding, target=target)


def exact(q, k, v, edges, left, right):
    """[tokens, heads, d], each document by itself."""
    outputs = []
    for start, end in itertools.pairwise(edges):
        keys, values = (x[start:end].repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[start:end], keys) / q.shape[2] ** 0.5
        back = torch.arange(end - start)[:, None] - torch.arange(end - start)
        barred = ((back > left) & (left >= 0)) | ((-back > right) & (right >= 0))
        outputs.append(
            torch.einsum("hqk,khd->qhd", scores.masked_fill(barred, -torch.inf).softmax(2), values)
        )
    return torch.cat(outputs)


def check(module, edges, window, dtype, decibels):
    generator = torch.Generator().manual_seed(0)
    heads = [torch.randn(LENGTH, 2, n, 8, generator=generator).to(dtype).requires_grad_() for n in (4, 2, 2)]
    out = module(*heads, edges and torch.tensor(edges, dtype=torch.int32))
    left, right = window or (-1, -1)
    wide = [x.double().transpose(0, 1).flatten(0, 1) for x in heads]
    expected = exact(*wide, edges or [0, LENGTH, 2 * LENGTH], left, 0 if module.causal else right)
    expected = expected.view(2, LENGTH, -1).transpose(0, 1)
    upstream = torch.randn(out.shape, generator=generator).to(dtype)
    gradients = (torch.autograd.grad(x, heads, upstream.to(x.dtype)) for x in (out, expected))
    for got, reference in ((out, expected), *zip(*gradients, strict=True)):
        assert snr_db(got, reference) > decibels


@pytest.mark.parametrize(("dtype", "decibels"), [(torch.float32, 110), (torch.bfloat16, 40)])
@pytest.mark.parametrize("edges", [None, EDGES])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, (1, 0), (63, 64), (150, 3), (-1, 70), (20, -1), (299, 0)])
def test_on_a_cpu(window, causal, edges, dtype, decibels, monkeypatch):
    monkeypatch.setattr(packed_attention, "_BLOCKS", (16, 64))
    check(attention(window, causal), edges, window, dtype, decibels)


@pytest.mark.parametrize(("window", "causal"), [(None, True), ((9, 0), True), (None, False), ((9, 4), False)])
def test_what_a_gpus_kernel_is_asked_for(window, causal, monkeypatch):
    def kernel(q, k, v, starts, key_starts, longest, key_longest, dropout, is_causal, debug, **options):
        assert (
            starts.dtype == torch.int32
            and key_starts is starts
            and longest == key_longest == starts.diff().max()
        )
        left, right = options["window_size_left"], 0 if is_causal else options["window_size_right"]
        return [exact(q.double(), k.double(), v.double(), starts.tolist(), left, right).to(q.dtype)]

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", kernel)
    monkeypatch.setattr(packed_attention, "_blocks", None)
    check(attention(window, causal, Target(True, (9, 0))), EDGES, window, torch.bfloat16, 45)


@pytest.mark.parametrize(("length", "by_kernel"), [(128, True), (32, False)])
def test_documents_too_many_for_the_kernels_offsets_go_one_by_one(length, by_kernel, monkeypatch):
    """128k tokens of an 8B Llama. The kernel pads 4,096 documents to more than 2**31 values."""
    calls, heads = [], torch.empty(2**17, 1, 32, 128, dtype=torch.bfloat16, device="meta")
    monkeypatch.setattr(
        torch.ops.aten, "_flash_attention_forward", lambda q, *_, **__: calls.append(q) or [q]
    )
    monkeypatch.setattr(packed_attention, "_blocks", lambda heads, *_: heads[:1])
    edges, reach = tuple(range(0, 2**17 + 1, length)), packed_attention.Reach(-1, 0)
    packed_attention.attend_packed(heads, heads, heads, edges, reach, 0, None, Target(True, (9, 0)))
    assert len(calls) == by_kernel


def test_a_boolean_mask_still_serves_and_wrong_edges_are_refused():
    heads = torch.randn(3, 8, 1, 2, 4, generator=torch.Generator().manual_seed(0))
    document, module = torch.arange(8) // 5, attention((2, 0), causal=True)
    masked = module(*heads, (document[:, None] != document)[None, None])
    torch.testing.assert_close(masked, module(*heads, torch.tensor([0, 5, 8], dtype=torch.int32)))
    with pytest.raises(ValueError, match="not from 0 to 8"):
        module(*heads, torch.tensor([0, 5], dtype=torch.int32))
