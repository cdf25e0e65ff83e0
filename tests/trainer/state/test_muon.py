"""Muon in the trainer: against FP64 and Megatron's own, and under every layout."""

import importlib
import itertools
import shlex
import statistics
import sys

import pytest
import torch

import fp8
from megatron.trainer.arguments.parsing import parse_run
from megatron.trainer.support.errors import UserError
from tests.support import families
from tests.support.experts import BALANCED, EP2, EXPERTS, WHOLE_EXPERTS
from tests.support.muon import LR, MUON, by_singular_values, clipped, recorded_steps, relative_error
from tests.support.training import INTERLEAVED, PP2, SP, TINY, TP2, cached_train, with_trainer
from tests.trainer.checkpoint.helpers import LLAMA

SLOW = pytest.mark.slow
EXACT = f"{MUON} --muon-fp32-matmul-prec highest --num-layers 2 --weight-decay 0.1"
FSDP, O3 = "--use-megatron-fsdp", "--fp8-opt-level O3"
INSTANCES = "--num-distributed-optimizer-instances 2"
MANY_ROUNDS = "--ddp-bucket-size 2000"
MOE = f"{LLAMA} {EXPERTS} {BALANCED}"
OF_ADAMW = ("embedding", "output_layer", "conv_weight")


def rows_apart(name, rows, config):
    """The rows of each matrix that is orthogonalized by itself."""
    model, everything = config.model, torch.arange(rows)
    if ".experts." in name:
        return everything.chunk(model.num_experts)
    if "linear_down_proj" in name:
        return everything[: model.q_lora_rank], everything[model.q_lora_rank :]
    if "linear_qkv" in name:
        heads = everything.view(model.num_query_groups, -1, model.kv_channels)
        queries = heads[:, :-2].chunk(2 if model.attention_output_gate else 1, 1)
        return [part.flatten() for part in (*queries, heads[:, -2], heads[:, -1])]
    return [everything]


def exact_updates(config, gradients):
    """Each weight's, for all steps, in FP64 and without the decay."""
    updates = {}
    steps = list(map(clipped, gradients))
    for name, first in steps[0].items():
        has_muon = first.dim() == 2 and not any(word in name for word in OF_ADAMW)
        param = torch.zeros_like(first, dtype=torch.float64)
        adam = torch.optim.AdamW([param], lr=LR, weight_decay=0)
        momentum = torch.zeros_like(param)
        for gradient in steps:
            param.zero_()
            param.grad = gradient[name].double()
            if has_muon:
                momentum.lerp_(param.grad, 0.1)
                for rows in rows_apart(name, len(first), config):
                    scale = 0.2 * max(len(rows), first.shape[1]) ** 0.5
                    param[rows] = -LR * scale * by_singular_values(momentum[rows])
            else:
                adam.step()
            updates.setdefault(name, []).append(param.clone())
    return updates


def updates_made(masters):
    return {
        name: [
            after[name] - before[name].double() * (1 - LR * 0.1 * (x.dim() == 2))
            for before, after in itertools.pairwise(masters)
        ]
        for name, x in masters[0].items()
    }


def worst_errors(actual, exact):
    return {name: max(map(relative_error, actual[name], steps)) for name, steps in exact.items()}


@pytest.mark.parametrize(
    ("model", "layout", "ranks"),
    [
        (LLAMA, "", 1),
        (MOE, "--num-distributed-optimizer-instances 3 --global-batch-size 6", 3),
        (LLAMA, f"{TP2} {SP} {MANY_ROUNDS}", 4),
        (families.DEEPSEEK, f"{TP2} {SP} {EP2} {FSDP}", 4),
        (families.QWEN3_5, f"{TP2} {INSTANCES} --hidden-size 96", 4),
        pytest.param(f"{LLAMA} --num-query-groups 1", f"{TP2} {PP2}", 4, marks=SLOW),
        pytest.param(MOE, f"{TP2} {SP} {WHOLE_EXPERTS} --expert-model-parallel-size 4", 4, marks=SLOW),
        pytest.param(MOE, f"{EP2} {INSTANCES} {MANY_ROUNDS} --context-parallel-size 2", 4, marks=SLOW),
        pytest.param(f"{MOE} --global-batch-size 6", "", 3, marks=SLOW),
        pytest.param(
            f"{LLAMA} --hidden-size 1024 --num-attention-heads 16 --num-layers 1", TP2, 2, marks=SLOW
        ),
    ],
)
def test_every_fp32_update_is_that_of_the_whole_matrix_in_fp64(model, layout, ranks):
    config, masters, gradients = recorded_steps(f"{EXACT} {model} {layout}", ranks)
    errors = worst_errors(updates_made(masters), exact_updates(config, gradients))
    print(f"{max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


def test_at_o3_the_updates_lose_little_more_than_the_gradients_rounding_on_the_link():
    """That is much here, where gradients have a low rank and their faint directions are all rounding."""
    flags = f"{MUON} --num-layers 2 --weight-decay 0.1 {MOE} --hidden-size 256 {O3} {TP2} {SP} {EP2} {MANY_ROUNDS}"
    config, masters, gradients = recorded_steps(
        f"{flags} --global-batch-size 32 --moe-ffn-hidden-size 256", 4
    )
    sent = [
        {name: fp8.quantize(x, fp8.E4M3, block=(1, 128)).dequantize() for name, x in step.items()}
        for step in gradients
    ]
    exact = exact_updates(config, gradients)
    errors = worst_errors(updates_made(masters), exact)
    by_the_link = worst_errors(exact_updates(config, sent), exact)
    ratios = [errors[name] / by_the_link[name] for name in exact if "linear" in name]
    print(min(ratios), max(ratios))
    assert min(ratios) > 0.8 and max(ratios) < 1.5


@pytest.fixture(scope="module")
def megatrons_muon():
    """Of megatron-core 0.21, on Python 3.12. It imports SOAP by a name that emerging-optimizers 0.3 lacks."""
    soap = pytest.importorskip("emerging_optimizers.soap")
    theirs = pytest.importorskip("megatron.core.optimizer.emerging_optimizers")
    if not theirs.HAVE_EMERGING_OPTIMIZERS:
        sys.modules["emerging_optimizers.legacy_soap"] = soap
        importlib.reload(theirs)
    return theirs.TensorParallelMuon


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--muon-nesterov --muon-momentum 0.95", {"nesterov": True, "momentum": 0.95}),
        (
            "--muon-no-split-qkv --muon-scale-mode shape_scaling",
            {"split_qkv": False, "scale_mode": "shape_scaling"},
        ),
        (
            "--muon-split-qkv-per-head --muon-scale-mode unit_rms_norm",
            {"split_qkv_per_head": True, "scale_mode": "unit_rms_norm"},
        ),
        (f"{families.LATENT} --muon-split-mla-qkv", {}),
        *(
            (
                f"--muon-coefficient-type {name} --muon-num-ns-steps {steps}",
                {"coefficient_type": name, "num_ns_steps": steps},
            )
            for name, steps in (
                ("simple", 5),
                ("polar_express", 9),
                ("cans", 6),
                ("aol", 8),
                ("deepseekv4", 11),
            )
        ),
    ],
)
def test_the_flags_mean_what_they_do_to_megatrons_muon(flags, options, megatrons_muon):
    from megatron.core.transformer.qkv_layout import QKVLayout

    groups = "" if "latent" in flags else LLAMA
    config, masters, gradients = recorded_steps(f"{EXACT} {groups} --global-batch-size 32 {flags}")
    model = config.model
    params = {name: x.clone() for name, x in masters[0].items() if "linear_" in name and "down" not in name}
    layouts = {
        "linear_qkv": QKVLayout.from_transformer_config(model),
        "linear_q_up": QKVLayout.for_mla_up_projection(4, (model.qk_head_dim, model.qk_pos_emb_head_dim)),
        "linear_kv_up": QKVLayout.for_mla_up_projection(4, (model.qk_head_dim, model.v_head_dim)),
    }
    for name, param in params.items():
        if layout := next((layout for word, layout in layouts.items() if word in name), None):
            is_per_head = options.get("split_qkv_per_head")
            param.qkv_split_shapes = list(
                layout.per_head_split_shapes if is_per_head else layout.projection_split_shapes
            )
    usual = {"momentum": 0.9, "nesterov": False, "split_qkv": True, "extra_scale_factor": 0.2}
    optimizer = megatrons_muon(
        params.values(),
        lr=LR,
        weight_decay=0.1,
        fp32_matmul_prec="highest",
        is_qkv_fn=lambda param: hasattr(param, "qkv_split_shapes"),
        **usual | options,
    )
    for step in map(clipped, gradients):
        for name, param in params.items():
            param.grad = step[name]
        optimizer.step()
    errors = [
        relative_error(masters[-1][name] - masters[0][name], x - masters[0][name])
        for name, x in params.items()
    ]
    print(f"{max(errors):.1e}")
    assert max(errors) < 1e-4


@pytest.mark.parametrize(
    ("model", "layout", "ranks"),
    [
        ("", TP2, 2),
        ("", INTERLEAVED, 2),
        ("", "", 4),
        (MOE, EP2, 2),
        ("", f"{FSDP} {MANY_ROUNDS}", 2),
        pytest.param("", PP2, 2, marks=SLOW),
        pytest.param("", "--context-parallel-size 2", 2, marks=SLOW),
        pytest.param(families.DEEPSEEK, f"{TP2} {SP} {PP2} {EP2}", 8, marks=SLOW),
    ],
)
def test_a_layout_has_one_ranks_losses(model, layout, ranks):
    flags = f"{MUON} {model} --lr 3e-3"
    losses, exact = cached_train(f"{flags} {layout}", ranks).losses, cached_train(flags).losses
    print(f"{max(abs(a - b) for a, b in zip(losses, exact, strict=True)):.1e}")
    assert losses == pytest.approx(exact, abs=1e-3) and exact[-1] < exact[0] - 0.5


def test_at_o3_a_layers_matrices_take_three_bytes_and_three_over_the_ranks():
    def state_bytes(layers):
        flags = f"{MUON} {LLAMA} {O3} --hidden-size 512 --ffn-hidden-size 1024 --num-layers {layers} --train-iters 1"
        return statistics.mean(with_trainer(_state_bytes, flags, 4))

    each = (state_bytes(2) - state_bytes(1)) / (512 * (1024 + 512 + 3 * 1024))
    print(each)
    assert each == pytest.approx(3 + 3 / 4, abs=0.01)


def _state_bytes(trainer):
    return trainer.engine.state.nbytes


def test_bert_and_spared_routers_get_their_rules():
    _, masters, _ = recorded_steps(f"{MUON} {TP2}", 2, "bert", steps=1)
    _, spared, _ = recorded_steps(f"{MUON} {MOE} --moe-router-skip-muon", steps=1)

    def has_adams_first_step(run, word):  # which moves every value by the rate
        name = next(name for name in run[0] if word in name)
        return (run[1][name] - run[0][name]).abs().median().item() == pytest.approx(LR, rel=0.05)

    assert has_adams_first_step(masters, "position_embeddings") and has_adams_first_step(spared, "router")
    assert not has_adams_first_step(masters, "lm_head.dense.weight")
    assert not has_adams_first_step(spared, "linear_fc1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--muon-tp-mode blockwise", "orthogonalized whole"),
        ("--muon-scalar-optimizer lion", "gets AdamW"),
        ("--muon-no-split-qkv --muon-split-qkv-per-head", "contradicts"),
        ("--muon-num-ns-steps 6", "give a multiple of 5"),
        ("--lora-rank 4", "which --lora-rank freezes"),
        ("--optimizer soap", "adam"),
        ("--qk-clip", "clipping the attention's logits"),
    ],
)
def test_what_cannot_be_followed_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        parse_run(shlex.split(f"{TINY} {MUON} {flags}"), "gpt", 1)


def test_megatrons_other_spellings_are_taken_and_idle_flags_are_named():
    flags = "--optimizer dist_muon --muon-use-nesterov --muon-tp-mode distributed --muon-use-syrk"
    config = parse_run(shlex.split(f"{TINY} {flags}"), "gpt", 1)
    assert config.optimizer.uses_muon and config.optimizer.muon_nesterov
    assert any("five times AdamW's" in notice for notice in config.notices)
    notices = parse_run(shlex.split(f"{TINY} --muon-momentum 0.95"), "gpt", 1).notices
    assert "--muon-momentum has no effect without --optimizer muon" in notices
