"""`fp8.optim.Muon` against torch's, and its iteration against FP64."""

import copy
import io
import itertools

import pytest
import torch
import torch.distributed as dist

import fp8
from fp8.optim.orthogonal import orthogonalized
from fp8.polynomials import ITERATIONS
from tests.support.muon import QUINTIC, by_singular_values, relative_error
from tests.support.ranks import run_ranks

SHAPES = [(96, 300), (257, 64), (128, 128), (1, 40)]
with_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="it needs torch 2.9")


def new_params(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.nn.Parameter((0.02 * torch.randn(shape, generator=generator)).to(dtype)) for shape in SHAPES
    ]


def step(optimizer, params, numbers, cut=lambda grad, param: grad):
    for number in numbers:
        generator = torch.Generator().manual_seed(number)
        for param in params:
            param.grad = cut(torch.randn(param.shape, generator=generator).to(param.dtype), param)
        optimizer.step()
    return params


def worst_error(actual, expected):
    pairs = zip(actual, expected, new_params(), strict=True)
    return max(relative_error(a - start, b - start) for a, b, start in pairs)


@with_torchs
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 3},
        {"ns_coefficients": (2, -1.5, 0.5), "ns_steps": 3},
    ],
)
def test_it_is_as_near_to_torchs_as_bf16_lets_that_be_to_itself(options):
    def trained(kind, factor=1.0, **others):
        params = new_params()
        return step(kind(params, **options, **others), params, range(10), lambda grad, _: grad * factor)

    theirs = trained(torch.optim.Muon)
    # The size of a gradient means nothing to it.
    own_noise = worst_error(trained(torch.optim.Muon, 1.3), theirs)
    wide, compact = (
        worst_error(trained(fp8.optim.Muon, compact=compact), theirs) for compact in (False, True)
    )
    print(f"{own_noise:.4f} {wide:.4f} {compact:.4f}")
    assert wide < 1.5 * own_noise < 0.05 and compact < 0.1


@pytest.mark.parametrize(
    "shape", [(3, 40, 200), (2, 200, 40), pytest.param((1, 2048, 8192), marks=pytest.mark.slow)]
)
def test_the_iteration_keeps_a_batchs_matrices_apart_and_holds_at_rank_one(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    x[0] = 1 + 0.01 * x[0]  # where too small a norm would make it diverge
    x[1:2] *= 1e4
    exact = torch.stack([by_singular_values(matrix) for matrix in x])
    assert relative_error(orthogonalized(x.clone(), QUINTIC, scale=3), 3 * exact) < 2e-3
    assert torch.linalg.matrix_norm(orthogonalized(x.bfloat16(), QUINTIC).float(), 2).max() < 1.3
    assert not orthogonalized(torch.zeros(1, 8, 8), QUINTIC).any()


@pytest.mark.parametrize("name", ITERATIONS)
def test_no_iteration_diverges_in_bf16_at_a_singular_value_of_one(name):
    generator = torch.Generator().manual_seed(0)
    row = torch.randn(200, 1, 256, generator=generator)
    noisy = torch.randn(200, 32, 1, generator=generator) * row + 0.04 * torch.randn(
        200, 32, 256, generator=generator
    )
    for x, steps in itertools.product((row, torch.cat([row, -row], 1), noisy), (5, 12)):
        result = orthogonalized(x.bfloat16(), ITERATIONS[name].first(steps, in_bf16=True))
        assert torch.linalg.matrix_norm(result.float(), 2).max() < 1.4


def test_a_flattened_state_dict_loads():
    from torch.distributed.checkpoint import state_dict as dcp

    options = dcp.StateDictOptions(flatten_optimizer_state_dict=True)
    models = [torch.nn.ParameterList(new_params()) for _ in range(2)]
    first, second = (fp8.optim.Muon(model.parameters()) for model in models)
    step(first, models[0], range(2))
    dcp.set_optimizer_state_dict(
        models[1], second, dcp.get_optimizer_state_dict(models[0], first, options=options), options=options
    )
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize("compact", [True, False])
def test_a_state_dict_and_a_copy_go_on_bit_for_bit(compact):
    params = new_params(torch.bfloat16)
    optimizer = fp8.optim.Muon(params, compact=compact)
    step(optimizer, params, range(3))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    copied = copy.deepcopy(optimizer)
    loaded = fp8.optim.Muon(copy.deepcopy(params), lr=9)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    results = [
        step(each, each.param_groups[0]["params"], range(3, 6)) for each in (optimizer, copied, loaded)
    ]
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(*results, strict=True))
    held = sum(x.nbytes for x in optimizer.state[params[2]]["momentum_buffer"] if x is not None)
    assert held == 128 * (129 if compact else 512)


@with_torchs
def test_it_and_torchs_load_each_others_state():
    expected = new_params()
    step(torch.optim.Muon(expected), expected, range(9))
    params, saved = new_params(), None
    for first, kind in zip((0, 3, 6), (torch.optim.Muon, fp8.optim.Muon, torch.optim.Muon), strict=True):
        optimizer = kind(params)
        optimizer.load_state_dict(saved or optimizer.state_dict())
        step(optimizer, params, range(first, first + 3))
        saved = optimizer.state_dict()
    assert worst_error(params, expected) < 0.05


def sharded_steps():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    cuts = [Shard(1), Shard(0), Shard(0), Shard(0)]  # unevenly, and one rank gets none of the last
    params = [
        torch.nn.Parameter(distribute_tensor(x.data, mesh, [cut]))
        for x, cut in zip(new_params(), cuts, strict=True)
    ]
    saved = None
    for numbers in (range(2), range(2, 4)):
        optimizer = fp8.optim.Muon(params, compact=False)
        optimizer.load_state_dict(saved or optimizer.state_dict())
        step(optimizer, params, numbers, lambda grad, param: distribute_tensor(grad, mesh, param.placements))
        saved = optimizer.state_dict()
    return [param.full_tensor().detach() for param in params]


def test_shards_get_the_update_of_the_whole_matrix():
    params = new_params()
    step(fp8.optim.Muon(params, compact=False), params, range(4))
    assert worst_error(run_ranks(2, sharded_steps)[1], params) < 1e-2


def test_it_trains_an_fp8_model_beside_adamw_and_advances_delayed_scales():
    torch.manual_seed(0)
    model = fp8.convert(
        torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 32)), "delayed"
    )
    matrices, vectors = ([param for param in model.parameters() if param.dim() == dim] for dim in (2, 1))
    optimizers = [fp8.optim.Muon(matrices, lr=0.02), fp8.optim.AdamW(vectors)]
    losses = []
    for _ in range(40):
        x = torch.randn(128, 32)
        (loss := (model(x) - x).square().mean()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.5 * losses[0] and (model[0].matmuls.amax.history[0] > 0).sum() == 40


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4,), {}, "give that to fp8.optim.AdamW"),
        ((4, 4), {"adjust_lr_fn": "rms"}, "match_rms_adamw"),
        ((4, 4), {"momentum": 1}, "below 1"),
    ],
)
def test_what_it_cannot_take_is_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        fp8.optim.Muon([torch.zeros(shape)], **options)
