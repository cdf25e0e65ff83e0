"""The kernels that move tokens and weigh activations, against `ml_dtypes` and float64."""

import ml_dtypes
import pytest
import torch
from torch.nn import functional

from fp8 import E4M3
from fp8.kernels.experts import pick_rows, weigh_activation
from fp8.kernels.producers import Production
from tests.fp8.kernels.test_layer_kernels import assert_rounded, draw


def messages(rows, cols, device):
    """Codes and scales that share rows of bytes, at no better than 4-byte alignment."""
    start = -(-cols // 4) * 4
    buffer = torch.zeros(rows, start + 4 * -(-cols // 128), dtype=torch.uint8, device=device)
    return buffer[:, :cols].view(E4M3.dtype), buffer[:, start:].view(torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("cols", [1, 128, 131, 2052])
def test_tokens_are_permuted_and_cast_and_then_decoded_and_summed(device, cols, dtype):
    x = (draw(13, cols) * 10.0 ** torch.arange(-6, 7)[:, None]).to(dtype)
    generator = torch.Generator().manual_seed(cols)
    order, picks = (
        torch.randint(13, (37, 1), generator=generator),
        torch.randint(-1, 37, (9, 8), generator=generator),
    )
    codes, scales = messages(37, cols, device)
    pick_rows(order.to(device), x.to(device), None, codes, scales)
    blocks = x[order[:, 0]].double().split(128, 1)
    exact_scales = torch.stack([2 ** (block.abs().amax(1) / 448).log2().ceil() for block in blocks], 1)
    wide = exact_scales.repeat_interleave(128, 1)[:, :cols]
    rounded = torch.from_numpy(
        (torch.cat(blocks, 1) / wide).numpy().astype(ml_dtypes.float8_e4m3fn).astype("float64")
    )
    assert torch.equal(scales.cpu().double(), exact_scales) and torch.equal(codes.cpu().double(), rounded)

    pick_rows(
        picks.to(device), codes, scales, total := torch.empty(9, cols, dtype=dtype, device=device), None
    )
    assert_rounded(total, ((rounded * wide)[picks] * (picks >= 0)[..., None]).sum(1))
    again = messages(37, cols, device)
    pick_rows(torch.arange(37, device=device)[:, None], codes, scales, *again)
    assert torch.equal(
        again[0].cpu().double() * again[1].cpu().repeat_interleave(128, 1)[:, :cols], rounded * wide
    )


def test_no_rows_give_zeros_and_a_nan_stays_in_its_row(device):
    out, nothing = torch.ones(3, 200, device=device), torch.full((3, 1), -1, device=device)
    pick_rows(nothing, *messages(0, 200, device), out, None)
    assert not out.any()
    x, packed, order = (
        draw(3, 200).to(device),
        messages(3, 200, device),
        torch.tensor([[2], [0], [1]], device=device),
    )
    x[0, 5] = torch.inf
    pick_rows(order, x, None, *packed)
    pick_rows(order, *packed, out, None)
    assert out.isnan().nonzero().tolist() == [[2, 5]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "kind", [Production.SWIGLU, Production.GELU, Production.GELU_TANH], ids=lambda kind: kind.name
)
@pytest.mark.parametrize("shape", [(1, 2), (19, 272), (3, 28672)], ids=str)
def test_the_weighted_activation_and_its_gradients(device, shape, kind, dtype):
    x, weights = draw(*shape).to(dtype), draw(shape[0], seed=1)
    exact_x, exact_weights = x.double().requires_grad_(), weights.double().requires_grad_()
    if kind == Production.SWIGLU:
        exact = functional.silu(exact_x.chunk(2, 1)[0]) * exact_x.chunk(2, 1)[1]
    else:
        exact = functional.gelu(exact_x, approximate="none" if kind == Production.GELU else "tanh")
    exact, upstream = exact * exact_weights[:, None], draw(*exact.shape, seed=2).to(dtype)
    exact.backward(upstream.double())
    x, weights, upstream = x.to(device), weights.to(device), upstream.to(device)
    out, dx, d_weights = torch.empty_like(upstream), torch.empty_like(x), torch.empty_like(weights)
    weigh_activation(x, None, int(kind), weights, out, None)
    weigh_activation(x, upstream, int(kind), weights, dx, d_weights)
    for got, expected in ((out, exact.detach()), (dx, exact_x.grad), (d_weights, exact_weights.grad)):
        assert_rounded(got, expected, noise=1e-5)
