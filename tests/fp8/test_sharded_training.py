"""The library under FSDP2 and under DeepSpeed's ZeRO, against the same library on one rank."""

import functools
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8
from tests.support.ranks import run_ranks

STEPS, BATCH, ADAM = 50, 96, {"lr": 1e-3, "betas": [0.9, 0.95], "weight_decay": 0.1}


def new_model():
    """Two ranks cannot share the last layer's rows evenly, and one gets none of the gate's."""
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 192), nn.GELU(), nn.Linear(192, 64)) for _ in range(2)
    )
    return Gated(*blocks, nn.Linear(64, 11))


class Gated(nn.Sequential):
    def __init__(self, *layers):
        super().__init__(*layers)
        self.register_parameter("gate", nn.Parameter(torch.ones(1, 11)))

    def forward(self, x):
        return super().forward(x) * self.gate


def loss_of(model, step, dtype=torch.float32):
    """Each rank takes its part of the same batch."""
    x = torch.randn(BATCH, 64, generator=torch.Generator().manual_seed(step)).chunk(dist.get_world_size())[
        dist.get_rank()
    ]
    return nn.functional.cross_entropy(model(x.to(dtype)).float(), x[:, :11].argmax(1))


def mean(loss):
    dist.all_reduce(loss := loss.detach().clone())
    return loss.item() / dist.get_world_size()


def steps(model, optimizer, numbers):
    losses = []
    for step in numbers:
        (loss := loss_of(model, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(mean(loss))
    return losses


def alone():
    model = fp8.convert(new_model())
    return steps(model, fp8.optim.AdamW(model.parameters(), **ADAM), range(STEPS))


@functools.cache
def one_ranks_losses():
    return run_ranks(1, alone)[0]


def assert_learns_as_one_rank(losses):
    exact = one_ranks_losses()
    print(f"worst step: {max(abs(a / b - 1) for a, b in zip(losses, exact, strict=True)):.2%}")
    assert exact[-1] < 0.7 * exact[0] and losses == pytest.approx(exact, rel=0.01)


def sharded(recipe="tensorwise", in_fp8=True, on_meta=False, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta" if on_meta else "cpu"):
        model = fp8.convert(new_model(), recipe)
    if in_fp8:
        fp8.fsdp.gather_in_fp8(model)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[1], model):
        fully_shard(module, mesh=mesh, **options)
    if on_meta:
        model.to_empty(device="cpu")
    return model, fp8.optim.AdamW(model.parameters(), **ADAM)


def under_fsdp2(folder, resume):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, optimizer = sharded(on_meta=resume)
    losses = [] if resume else steps(model, optimizer, range(STEPS - 5))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if not resume:
        dcp.async_save(state, checkpoint_id=folder).result()  # which copies each tensor in its own way
    else:
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    moment = optimizer.state[model[0][1].weight]["exp_avg"].to_local()
    return losses + steps(model, optimizer, range(STEPS - 5, STEPS)), (moment.dtype, len(moment))


def test_fsdp2_trains_resumes_and_reshards(tmp_path):
    losses, moment = run_ranks(2, under_fsdp2, tmp_path, False)[0]
    assert_learns_as_one_rank(losses)
    assert run_ranks(2, under_fsdp2, tmp_path, True)[0] == (losses[-5:], moment)
    assert moment == (torch.float8_e4m3fn, 96)
    resharded, moment = run_ranks(3, under_fsdp2, tmp_path, True)[0]
    assert resharded == pytest.approx(losses[-5:], rel=0.01) and moment == (torch.float8_e4m3fn, 64)


def gathered_bytes_and_gradients(recipe):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    results, name = (
        [],
        "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor",
    )
    for in_fp8 in (True, False):
        model, _ = sharded(recipe, in_fp8, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        with torch.no_grad():
            for param in model.parameters():  # or the plain way would round twice
                param.copy_(param.bfloat16())
        with mock.patch.object(dist, name, wraps=getattr(dist, name)) as gather:
            loss_of(model, 0).backward()
        sent = sum(
            (call.args[1] if call.args else call.kwargs["input_tensor"]).nbytes
            for call in gather.call_args_list
        )
        results.append(
            (sent, torch.cat([param.grad.full_tensor().flatten() for param in model.parameters()]))
        )
    return results


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise", "mxfp8"])
def test_gathering_in_fp8_halves_the_bytes_and_changes_no_gradient(recipe):
    (ours, found), (plain, exact) = run_ranks(2, gathered_bytes_and_gradients, recipe)[0]
    print(f"{ours / plain:.3f} of BF16's bytes, gradients {(found - exact).norm() / exact.norm():.1e} apart")
    assert 0.5 < ours / plain < 0.55 and (found - exact).norm() < 1e-3 * exact.norm()


def one_shard():
    return steps(*sharded(), range(STEPS))


def test_fsdp2_on_one_rank():
    assert_learns_as_one_rank(run_ranks(1, one_shard)[0])


def residual_gradients():
    found = []
    for add in (torch.Tensor.add, torch.Tensor.add_):
        model, _ = sharded("delayed")
        model[1].register_forward_hook(lambda module, inputs, y, add=add: add(y, inputs[0]))
        loss_of(model, 0).backward()
        found.append(torch.cat([param.grad.full_tensor().flatten() for param in model.parameters()]))
    fp8.end_step(model)
    return found, model[0][1].matmuls.amax.known


def test_a_sharded_modules_output_can_be_changed_in_place_and_delayed_scales_advance():
    (apart, in_place), known = run_ranks(2, residual_gradients)[0]
    assert torch.equal(apart, in_place) and known == [True, True]


def test_a_frozen_weight_stays_frozen_when_fsdp2_moves_it():
    from torch.distributed.fsdp._fully_shard._fsdp_init import _move_states_to_device

    model = fp8.convert(new_model())
    model[0].requires_grad_(False)
    params = list(fp8.fsdp.gather_in_fp8(model).parameters())
    _move_states_to_device(params, [], torch.device("cpu", 0))  # which is not their device, "cpu"
    assert (
        not any(param.requires_grad for param in model[0].parameters()) and model[1][1].weight.requires_grad
    )


def test_the_calls_in_a_wrong_order_are_refused():
    with pytest.raises(ValueError, match=r"call fp8\.convert first"):
        fp8.fsdp.gather_in_fp8(new_model())
    with pytest.raises(RuntimeError, match="fully_shard has not taken it"):
        fp8.fsdp.gather_in_fp8(fp8.convert(new_model()))(torch.ones(1, 64))


def zero_config(stage, **others):
    return {
        "train_micro_batch_size_per_gpu": BATCH // 2,
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1e5,
            "stage3_param_persistence_threshold": 0,
        },
        "fp16": {"enabled": False},
        "gradient_clipping": 0,
        **others,
    }


def under_zero(stage, folder, bf16):
    os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    def run(engine, numbers):
        for step in numbers:
            engine.backward(loss := loss_of(engine, step, torch.bfloat16 if bf16 else torch.float32))
            engine.step()
            yield mean(loss)

    first, second = (
        fp8.deepspeed.initialize(new_model(), zero_config(stage, bf16={"enabled": bf16}))[0] for _ in range(2)
    )
    losses = list(run(first, range(STEPS - 5)))
    first.save_checkpoint(folder)
    losses += run(first, range(STEPS - 5, STEPS))
    second.load_checkpoint(folder)
    resumed = list(run(second, range(STEPS - 5, STEPS)))
    moments = [state["exp_avg"] for state in second.optimizer.optimizer.state.values()]
    return losses, resumed, sum(x.nbytes for x in moments) / sum(x.numel() for x in moments)


@pytest.mark.parametrize(
    ("stage", "bf16"),
    [
        (3, False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in ((1, False), (2, False), (2, True), (3, True))
        ),
    ],
)
def test_zero_trains_and_resumes(tmp_path, stage, bf16):
    losses, resumed, moment_bytes = run_ranks(2, under_zero, stage, tmp_path, bf16)[0]
    assert_learns_as_one_rank(losses)
    assert resumed == losses[-5:] and math.isclose(moment_bytes, 1, rel_tol=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fp16": {"enabled": True}}, "fp16: .*enable bf16"),
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type Lamb"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, "adam_w_mode False"),
        ({"optimizer": {"type": "Adam", "params": {"lr": "auto"}}}, "lr auto"),
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}, "offload_optimizer"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "rounded twice"),
        ({"compression_training": {"weight_quantization": {}}}, "compression_training"),
    ],
)
def test_what_cannot_be_right_under_deepspeed_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fp8.deepspeed.initialize(new_model(), zero_config(2, **settings))
