"""The statistics of the rounding in Muon's two kernels."""

import math

import pytest
import torch

from fp8.kernels.muon import descend
from fp8.optim.momentum import Momentum
from tests.support.numerics import snr_db


def advanced(momentum, grad, beta=0.95, key=0):
    direction = torch.empty_like(grad)
    momentum.advance(grad, direction, beta=beta, nesterov=False, key=key)
    return direction.cpu()


def test_codes_track_an_fp64_momentum_in_rows_of_every_size(device):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-30, 10, 5)[:, None]
    momentum, exact = Momentum.zeros((5, 300), device, compact=True), torch.zeros(5, 300, dtype=torch.float64)
    for step in range(100):
        grad = torch.randn(5, 300, generator=generator) * sizes
        direction = advanced(momentum, grad.to(device), key=step)
        exact.lerp_(grad.double(), 0.05)
    assert snr_db(direction / sizes, exact / sizes) > 26


def test_a_faint_value_beside_a_large_one_fades_at_the_true_rate(device):
    """Rounded to nearest, a code of 5 would stay for ever."""
    start = torch.full((64, 128), 5.0, device=device)
    start[:, 0] = 100
    momentum = Momentum.of(start, compact=True)
    for step in range(14):
        advanced(momentum, start * (start > 5), key=step)
    assert momentum.decoded()[:, 1:].mean().item() == pytest.approx(5 * 0.95**14, rel=0.02)


def test_the_largest_codes_and_non_finite_values_do_not_wrap(device):
    grad = torch.tensor([[127, -127, 126.999, math.inf, math.nan, 0] * 20] * 50, device=device)
    momentum = Momentum.zeros(grad.shape, device, compact=True)
    direction = advanced(momentum, grad, beta=0)
    torch.testing.assert_close(momentum.decoded().cpu(), grad.nan_to_num(0, 0, 0).cpu(), atol=1, rtol=0)
    assert torch.equal(direction.isfinite(), grad.isfinite().cpu())


@pytest.mark.parametrize(("dtype", "spacing"), [(torch.float16, 2.0**-10), (torch.bfloat16, 2.0**-7)])
def test_masters_round_without_bias_and_alike_however_they_are_cut(device, dtype, spacing):
    whole = torch.full((64, 500), 1.5, dtype=dtype, device=device)
    part = whole[3:9, 70:270].clone()
    for master, first_index in ((whole, 0), (part, 3 * 500 + 70)):
        descend(torch.ones_like(master), master, None, None, 1, first_index, 500, 1.0, 0.25 * spacing)
    steps = (1.5 - whole.double()) / spacing
    assert steps.unique().tolist() == [0, 1] and torch.equal(part, whole[3:9, 70:270])
    assert steps.mean().item() == pytest.approx(0.25, abs=4 * math.sqrt(0.25 * 0.75 / whole.numel()))
