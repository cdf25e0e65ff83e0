"""The fused AdamW step against torch's, and the statistics of its rounding."""

import math

import pytest
import torch

from fp8.cast import quantize
from fp8.formats import E4M3
from fp8.kernels.rounding import random_bits
from fp8.kernels.selfcheck import differences
from fp8.optim.slots import AdamSlot, AdamUpdate, SumOfSquares, adamw_step, sum_of_squares

HYPER = {"beta1": 0.9, "beta2": 0.95, "eps": 1e-8}


def new_slot(master, grad, compact, **options):
    first, second = (E4M3.dtype, torch.bfloat16) if compact else (torch.float32, torch.float32)
    zeros = torch.zeros_like(master, dtype=torch.float32)
    return AdamSlot(master, grad, zeros.to(first, copy=True), zeros.to(second, copy=True), **options)


def train_both(device, compact, steps, grad_sizes):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(3, 700, generator=generator)
    param = start.clone()
    optimizer = torch.optim.AdamW([param], lr=1e-2, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1)
    slot = new_slot(start.to(device, copy=True), None, compact, weight_decay=0.1)
    for step in range(1, steps + 1):
        grad = (torch.randn(3, 700, generator=generator) + 0.3) * grad_sizes
        param.grad, slot.grad, slot.key = grad * 0.5, grad.to(device), step
        optimizer.step()
        adamw_step([slot], lr=1e-2, step=step, grad_scale=0.5, **HYPER)
    return start, slot.master.cpu(), param


def test_fp32_state_follows_torch(device):
    _, ours, theirs = train_both(device, False, 20, 1.0)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


def test_compact_moments_track_torch_on_gradients_of_every_size(device):
    start, ours, theirs = train_both(device, True, 200, torch.logspace(-8, 0, 700))
    assert (ours - theirs).norm() / (theirs - start).norm() < 0.03


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [(torch.float16, 1.5, 2.0**-10), (torch.float16, 2.0**-20, 2.0**-24), (torch.bfloat16, -1.5, 2.0**-7)],
)
def test_masters_round_without_bias(device, dtype, start, spacing):
    master = torch.full((64, 512), start, dtype=dtype, device=device)
    slot = new_slot(master, torch.ones_like(master), True, key=1)
    adamw_step([slot], lr=0.25 * spacing, step=1, **HYPER)
    steps = (start - master.double()) / spacing
    assert steps.unique().tolist() == [0, 1]
    assert steps.mean().item() == pytest.approx(0.25, abs=4 * math.sqrt(0.25 * 0.75 / master.numel()))


def test_fp16_saturates_while_nan_zeros_and_tiny_gradients_keep_their_meaning(device):
    master = torch.tensor([[65504.0, 1.0, 0.0, 0.0]], dtype=torch.float16, device=device)
    grad = torch.tensor([[-1.0, math.nan, 0.0, 1e-40]], device=device)
    slot = new_slot(master, grad, True, weight=torch.empty_like(grad), amax=torch.zeros((), device=device))
    adamw_step([slot], lr=100.0, step=1, **HYPER)
    assert differences(slot.weight, torch.tensor([[65504.0, math.nan, 0.0, -0.0]])) == 0
    assert slot.exp_avg.float()[0, 2:].tolist() == [0, 0]
    assert slot.amax == 65504


def test_a_shard_rounds_as_the_whole_parameter_does(device):
    values = torch.randn(2, 10, 300, generator=torch.Generator().manual_seed(0)).to(device, torch.float16)
    whole = new_slot(values[0].clone(), values[1], True, key=7)
    where = {"row_offset": 4, "col_offset": 170, "full_cols": 300}
    shard = new_slot(values[0, 4:, 170:].clone(), values[1, 4:, 170:], True, key=7, **where)
    adamw_step([whole, shard], lr=1e-3, step=1, **HYPER)
    for name in ("master", "exp_avg", "exp_avg_sq"):
        assert differences(getattr(shard, name), getattr(whole, name)[4:, 170:]) == 0


def test_random_streams_are_uniform_and_uncorrelated():
    index = torch.arange(1 << 16)
    nearby = [
        (5, index),
        (6, index),
        (5 + 2**32, index),
        (5, index + 1),
        (5, index + 4096),
        (5, index + 2**32),
    ]
    streams = torch.stack([bits for key, where in nearby for bits in random_bits(key, where)]) / 65536
    error = 1 / math.sqrt(len(index))
    assert (streams.mean(1) - 0.5).abs().max() < 4.5 * error / math.sqrt(12)
    assert (streams.corrcoef() - torch.eye(len(streams))).abs().max() < 4.5 * error


def test_a_bad_slot_leaves_every_slot_untouched(device):
    good = new_slot(torch.ones(2, 3, device=device), torch.ones(2, 3, device=device), False)
    bad = new_slot(torch.ones(2, 3, device=device), torch.ones(2, 2, device=device), False)
    with pytest.raises(ValueError, match="grad must be"):
        adamw_step([good, bad], lr=0.1, step=1, **HYPER)
    assert (good.master == 1).all()


@pytest.mark.parametrize("compact", [False, True])
def test_a_kept_update_follows_every_number_that_changes_between_steps(device, compact):
    generator = torch.Generator().manual_seed(0)
    # Several launches.
    starts = [torch.randn(rows, 130, generator=generator).half() for rows in [3, 0, 1] * 20]
    grads = [torch.empty(start.shape, device=device) for start in starts]
    kept, fresh = (
        [
            new_slot(start.to(device, copy=True), grad, compact)
            for start, grad in zip(starts, grads, strict=True)
        ]
        for _ in range(2)
    )
    update, squares = AdamUpdate(kept), SumOfSquares(grads)
    for step in range(1, 4):
        for number, grad in enumerate(grads):
            grad.copy_(torch.randn(grad.shape, generator=generator))
            for slot in kept[number], fresh[number]:
                slot.key, slot.weight_decay = 2**63 + 100 * step + number, number / (10 * step)
        numbers = {"lr": 0.01 * step, "beta1": 0.3 * step, "beta2": 0.99 / step, "eps": 0.1**step}
        update.step(**numbers, step=step, grad_scale=1 / step)
        adamw_step(fresh, **numbers, step=step, grad_scale=1 / step)
        assert squares().item() == pytest.approx(torch.cat(grads).double().square().sum().item(), rel=1e-12)
    for ours, theirs in zip(kept, fresh, strict=True):
        for name in ("master", "exp_avg", "exp_avg_sq"):
            assert torch.equal(getattr(ours, name).float(), getattr(theirs, name).float())
    assert not torch.equal(kept[0].master.cpu(), starts[0])


def test_a_kept_update_refuses_a_tensor_that_it_could_only_copy(device):
    slot = new_slot(torch.ones(2, 3, device=device), torch.ones(3, 2, device=device).T, False)
    with pytest.raises(ValueError, match="must be contiguous"):
        AdamUpdate([slot])


def test_sum_of_squares_is_exact_to_float64_and_reports_non_finite_values(device):
    x = torch.randn(300, 1000, generator=torch.Generator().manual_seed(0)).to(device) * 1e30
    q = quantize(x, E4M3, (1, 128))
    expected = x.double().square().sum() + q.dequantize().double().square().sum()
    assert sum_of_squares([x, x[:0], q]).item() == pytest.approx(expected.item(), rel=1e-12)
    for bad in (math.inf, math.nan):
        x[-1, -1] = bad
        assert not sum_of_squares([x]).isfinite()
        assert not sum_of_squares([quantize(x, E4M3, (1, 128))]).isfinite()


def test_a_tiny_eps_gives_torchs_steps_where_v_is_below_bf16s_range(device):
    generator = torch.Generator().manual_seed(0)
    param, sizes = torch.zeros(16, 256), torch.logspace(-21, -16, 256)
    optimizer = torch.optim.AdamW([param], lr=1.0, betas=(0.9, 0.95), eps=1e-30, weight_decay=0)
    slot = new_slot(torch.zeros(16, 256, device=device), None, compact=True)
    for step in range(1, 21):
        param.grad = torch.randn(16, 256, generator=generator).sign() * sizes
        slot.grad, slot.key = param.grad.to(device), step
        before = slot.master.clone()
        optimizer.step()
        adamw_step([slot], lr=1.0, step=step, **{**HYPER, "eps": 1e-30})
        assert (slot.master - before).abs().max() < 3
        if step == 1:
            torch.testing.assert_close(slot.master.cpu(), param, rtol=0.01, atol=0)
