import inspect
import io
import itertools

import pytest
import torch
from torch import nn

import fp8
from tests.support.numerics import same_bits, snr_db


def optimize(optimizer, gradients):
    (param,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        param.grad = gradient.to(param.dtype)
        before = param.detach().clone()
        optimizer.step()
        yield param.detach() - before


def noisy_gradients(steps, sizes):
    generator = torch.Generator().manual_seed(1)
    drift = torch.randn(sizes.shape, generator=generator)
    return [sizes * (0.3 * drift + torch.randn(sizes.shape, generator=generator)) for _ in range(steps)]


def test_fp32_state_is_torchs_adamw():
    start, gradients = torch.randn(8, 3, 5), noisy_gradients(20, torch.ones(8, 3, 5))
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    list(optimize(fp8.optim.AdamW([ours], lr=1e-2, weight_decay=0.1, compact=False), gradients))
    list(optimize(torch.optim.AdamW([theirs], lr=1e-2, weight_decay=0.1), gradients))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


def test_compact_state_tracks_fp32_adam_on_gradients_from_1e_8_to_1():
    sizes = torch.logspace(-8, 0, 128).expand(32, 128)
    gradients = noisy_gradients(500, sizes)
    ours, theirs = nn.Parameter(torch.zeros(32, 128)), nn.Parameter(torch.zeros(32, 128))
    optimizer = fp8.optim.AdamW([ours], lr=1e-3)
    largest = max(update.abs().max() for update in optimize(optimizer, gradients))
    exact_largest = max(
        update.abs().max() for update in optimize(torch.optim.AdamW([theirs], lr=1e-3), gradients)
    )
    errors = (ours - theirs).norm(dim=0) / theirs.norm(dim=0)  # for each size of gradient
    assert errors.max() < 0.05
    assert largest < 1.2 * exact_largest
    assert sum(x.nbytes for x in optimizer.state[ours].values() if torch.is_tensor(x)) == 3 * ours.numel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_far_below_a_16_bit_parameters_last_place_add_up(dtype):
    param = nn.Parameter(torch.ones(64, 64, dtype=dtype))
    list(optimize(fp8.optim.AdamW([param], lr=5e-5, weight_decay=0), [torch.ones(64, 64)] * 200))
    assert param.float().mean().item() == pytest.approx(1 - 200 * 5e-5, abs=4e-4)


def test_a_saved_state_continues_bit_for_bit():
    gradients = noisy_gradients(6, torch.ones(16, 16))
    whole, halves = (nn.Parameter(torch.ones(16, 16, dtype=torch.bfloat16)) for _ in range(2))
    list(optimize(fp8.optim.AdamW([whole]), gradients))
    first, second, file = fp8.optim.AdamW([halves]), fp8.optim.AdamW([halves]), io.BytesIO()
    list(optimize(first, gradients[:3]))
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    list(optimize(second, gradients[3:]))
    assert same_bits(whole, halves)


def test_it_takes_over_from_torchs_adamw():
    gradients = noisy_gradients(6, torch.ones(16, 16))
    whole, halves = (nn.Parameter(torch.ones(16, 16)) for _ in range(2))
    list(optimize(torch.optim.AdamW([whole]), gradients))
    first, second = torch.optim.AdamW([halves]), fp8.optim.AdamW([halves])
    list(optimize(first, gradients[:3]))
    second.load_state_dict(first.state_dict())
    list(optimize(second, gradients[3:]))
    torch.testing.assert_close(halves, whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchs_adamw_takes_over_from_it(dtype):
    gradients = noisy_gradients(30, torch.logspace(-6, 0, 16).expand(16, 16))
    whole, halves = (nn.Parameter(torch.zeros(16, 16, dtype=dtype)) for _ in range(2))
    expected = list(optimize(torch.optim.AdamW([whole]), gradients))[20:]
    first, second = fp8.optim.AdamW([halves]), torch.optim.AdamW([halves])
    list(optimize(first, gradients[:20]))
    second.load_state_dict(first.state_dict())
    assert snr_db(sum(optimize(second, gradients[20:])), sum(expected)) > 20


def test_every_ratio_survives_the_state_dict_and_so_does_the_first_releases_form():
    codes = torch.arange(256).to(torch.uint8).view(fp8.E4M3.dtype)
    ratio = codes.float()[~codes.float().isnan()].expand(60, -1).contiguous().to(codes.dtype)
    v = torch.logspace(-37, 30, 60)[:, None].expand_as(ratio).bfloat16().contiguous()
    param = nn.Parameter(torch.zeros(ratio.shape))
    first, second = fp8.optim.AdamW([param]), fp8.optim.AdamW([param])
    first.state[param] = {"step": 1, "exp_avg": ratio, "exp_avg_sq": v}
    for saved in (first.state_dict(), torch.optim.Optimizer.state_dict(first)):
        second.load_state_dict(saved)
        assert same_bits(second.state[param]["exp_avg"], ratio)


def test_each_of_torchs_keywords_does_the_same_or_is_refused():
    gradients, refused = noisy_gradients(3, torch.ones(4, 4)), []
    signature = inspect.signature(torch.optim.AdamW).parameters.values()
    for name, value in itertools.product([p.name for p in signature if not p.default], [False, True]):
        ours, theirs = (nn.Parameter(torch.ones(4, 4)) for _ in range(2))
        try:
            optimizer = fp8.optim.AdamW([ours], compact=False, **{name: value})
        except ValueError as refusal:
            refused.append(f"{name}={value}")
            assert refused[-1] in str(refusal)
        else:
            list(optimize(optimizer, gradients))
            list(optimize(torch.optim.AdamW([theirs], **{name: value}), gradients))
            torch.testing.assert_close(ours, theirs)
    assert refused == ["amsgrad=True", "capturable=True", "differentiable=True"]


def test_an_option_is_also_refused_in_a_group_and_in_a_saved_state():
    param = nn.Parameter(torch.ones(4, 4))
    with pytest.raises(ValueError, match="amsgrad"):
        fp8.optim.AdamW([{"params": [param], "amsgrad": True}])
    with pytest.raises(ValueError, match="amsgrad"):
        fp8.optim.AdamW([param]).load_state_dict(torch.optim.AdamW([param], amsgrad=True).state_dict())


def test_a_parameter_that_is_not_contiguous_is_updated():
    start, gradients = torch.randn(4, 3, 2, 2), noisy_gradients(3, torch.ones(4, 3, 2, 2))
    plain, strided = nn.Parameter(start.clone()), nn.Parameter(start.to(memory_format=torch.channels_last))
    for param in (plain, strided):
        list(optimize(fp8.optim.AdamW([param]), gradients))
    assert same_bits(plain, strided) and not torch.equal(plain, start)
