"""The plan's arithmetic against the trainer itself: small real runs, and the 13B model on the meta device."""

import shlex

import pytest
import torch
import torch.distributed as dist

from megatron.trainer.arguments.parsing import parse_run
from megatron.trainer.support.quiet import quiet_megatron
from tests.support import families
from tests.support.experts import DEEPSEEK, EP2, EXPERTS
from tests.support.ranks import run_ranks
from tests.support.training import INTERLEAVED, PP2, SP, TINY, TP2, first_batches, train, with_trainer

with quiet_megatron():
    from megatron.trainer.plan.activations import activation_bytes
    from megatron.trainer.plan.cluster import Cluster
    from megatron.trainer.plan.run import make_plan
    from megatron.trainer.plan.stages import Stage

VOCAB = 301
CP2, CP4 = "--context-parallel-size 2", "--context-parallel-size 4"
SHARDED = "--use-distributed-optimizer"
LLAMA = (
    "--swiglu --normalization RMSNorm --position-embedding-type rope --group-query-attention --num-query-groups 2 "
    "--disable-bias-linear --untie-embeddings-and-output-weights"
)
GPT_13B = (
    "--num-layers 40 --hidden-size 5120 --num-attention-heads 40 --seq-length 2048 --global-batch-size 1280 "
    f"--train-iters 1 --lr 2e-4 {TP2} {SP} --pipeline-model-parallel-size 4"
)


def plan_of(flags, vocab_size, world, hosts=1, family="gpt"):
    config = parse_run(shlex.split(flags), family, world)
    gpu = "B200" if "mxfp8" in flags else "H100"
    return make_plan(config, vocab_size, Cluster(nodes=hosts, gpus_per_node=world // hosts, gpu=gpu))


@pytest.mark.parametrize(
    ("family", "world", "hosts", "flags"),
    [
        ("gpt", 8, 2, f"{TP2} {SP} {PP2} --fp8-opt-level O3"),
        (
            "gpt",
            4,
            2,
            f"{LLAMA} {EXPERTS} --moe-router-topk 4 {TP2} {SP} {EP2} --fp8-opt-level O3 --optimizer muon",
        ),
        (
            "gpt",
            4,
            2,
            "--bf16 --optimizer muon --num-distributed-optimizer-instances 2 --ddp-bucket-size 9000",
        ),
        ("gpt", 2, 1, "--fp8-opt-level O3 --num-layers 1 --micro-batch-size 1 --global-batch-size 132"),
        ("gpt", 2, 1, "--fp8-opt-level O2 --num-layers 1 --micro-batch-size 1 --global-batch-size 68"),
        ("gpt", 2, 1, f"{TP2} {SP} --fp8-opt-level O2 --group-query-attention --num-query-groups 1"),
        pytest.param(
            "gpt", 4, 2, f"{TP2} {SP} --bf16 {SHARDED} --recompute-granularity full", marks=pytest.mark.slow
        ),
        pytest.param(
            "gpt",
            4,
            2,
            "--fp8-opt-level O3 --fp8-recipe blockwise --hidden-size 192 --ddp-bucket-size 90000",
            marks=pytest.mark.slow,
        ),
        ("gpt", 4, 2, "--fp8-opt-level O3 --fp8-recipe mxfp8 --hidden-size 192 --ddp-bucket-size 90000"),
        (
            "gpt",
            4,
            2,
            f"{INTERLEAVED} {LLAMA} --fp8-opt-level O2 --fp8-recipe delayed --main-grads-dtype fp8",
        ),
        ("gpt", 4, 4, f"{TP2} {PP2} --fp8-comm tp --decoder-first-pipeline-num-layers 3"),
        (
            "bert",
            4,
            2,
            f"{TP2} {SP} {PP2} --fp8-opt-level O1 --fp8-recipe rowwise --fp8-comm tp-gather "
            "--first-last-layers-bf16 --recompute-granularity full --recompute-method block",
        ),
        (
            "gpt",
            4,
            2,
            f"{LLAMA} {DEEPSEEK} --moe-router-num-groups 1 --moe-router-group-topk 1 --moe-router-topk 12 {EP2} "
            "--fp8-opt-level O3 --fp8-recipe delayed --recompute-granularity full --ddp-bucket-size 30000",
        ),
        pytest.param(
            "gpt", 4, 2, f"{LLAMA} {EXPERTS} {TP2} {SP} --bf16 --fp8-comm ep-dispatch", marks=pytest.mark.slow
        ),
        (
            "gpt",
            4,
            2,
            "--fp8-opt-level O3 --use-megatron-fsdp --num-distributed-optimizer-instances 2 --global-batch-size 16",
        ),
        *(
            pytest.param(
                "gpt", 4, 2, f"--use-megatron-fsdp --global-batch-size 16 {flags}", marks=pytest.mark.slow
            )
            for flags in (
                f"{LLAMA} --fp8-opt-level O3 --fp8-recipe blockwise --hidden-size 192 --recompute-granularity full",
                f"{PP2} --bf16 --data-parallel-sharding-strategy optim_grads",
                f"{PP2} --bf16 --num-layers 8",
                f"{LLAMA} {EXPERTS} {EP2} --moe-router-topk 4 --fp8-opt-level O2",
            )
        ),
        ("gpt", 4, 2, f"{families.LATENT} {families.MTP} {TP2} {SP} {PP2} --fp8-opt-level O3"),
        *(
            pytest.param(
                "gpt", 4, 2, f"{model} --fp8-opt-level O3 --global-batch-size 16", marks=pytest.mark.slow
            )
            for model in (
                f"{families.LATENT} {families.MTP} --use-megatron-fsdp",
                f"{families.GEMMA3} --mtp-num-layers 2 {PP2} --use-megatron-fsdp",
                f"{families.QWEN3_5} {TP2} {CP2}",
            )
        ),
        ("gpt", 4, 2, f"{CP4} {LLAMA} --fp8-opt-level O3 --reset-attention-mask --recompute-activations"),
        pytest.param(
            "gpt",
            4,
            2,
            f"{TP2} {SP} {CP2} --fp8-opt-level O2 --fp8-comm tp --mlp-tiles 3 --loss-tiles 9 --ddp-bucket-size 30000",
            marks=pytest.mark.slow,
        ),
        *(
            pytest.param("gpt", 8, hosts, flags, marks=pytest.mark.slow)
            for hosts, flags in [
                (4, f"{CP2} {PP2} --fp8-opt-level O3 --recompute-per-stage 1 selective --window-size 7,0"),
                (2, f"{CP2} {TP2} {LLAMA} --bf16 --mlp-tiles 2 --loss-tiles 4 --recompute-granularity full"),
                (8, f"{CP2} {PP2} {TP2} {SP} --fp8-opt-level O2 --fp8-comm none --loss-tiles 16 {SHARDED}"),
            ]
        ),
    ],
)
def test_state_and_wire_bytes_are_within_two_percent_of_a_real_run(family, world, hosts, flags):
    flags += " --train-iters 2 --distributed-backend gloo"
    measured = train(flags, world, family, hosts=hosts).rows[-1]
    plan = plan_of(f"{TINY} {flags}", VOCAB, world, hosts, family)
    assert plan.state_bytes_per_param == pytest.approx(measured["state_bytes_per_param"], rel=1e-9)
    assert plan.wire_bytes == pytest.approx(measured["wire_bytes"], rel=0.02)
    assert plan.wire_bytes_between_hosts == pytest.approx(measured["wire_bytes_between_hosts"], rel=0.02)
    caches = [stage.weight_cache_bytes / stage.parameters for stage in plan.stages]
    assert sum(caches) / len(caches) == pytest.approx(measured["weight_cache_bytes_per_param"], rel=0.02)


def build_13b_without_memory(rank, precisions):
    """As one rank of 32, whose process groups send nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from megatron.trainer.cluster import ranks
    from megatron.trainer.engine import models
    from megatron.trainer.state.model_state import ModelState

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=32)
    configs = [parse_run(shlex.split(f"{GPT_13B} {flags}"), "gpt", 32) for flags in precisions]
    ranks.enable_cpu_ranks()
    ranks.parallel_state.initialize_model_parallel(2, 4, create_gloo_process_groups=False)
    links, built = ranks.Links.create((), torch.device("cpu")), []
    for config in configs:
        chunks = models.build_chunks(config, links, 50257, torch.device("cpu"))
        state = ModelState(chunks, config, 50257, links, torch.device("meta"))
        built.append((state.num_parameters, state.nbytes))
    return links.pp.rank, links.dp.rank, built


@pytest.mark.parametrize(("rank", "stage"), [(0, 0), (13, 1), (31, 3)])
def test_the_13b_model_has_exactly_the_planned_parameters_and_state(rank, stage):
    precisions = [f"--bf16 {SHARDED}", "--fp8-opt-level O3", "--fp8-opt-level O3 --fp8-recipe blockwise"]
    ((index, dp_rank, built),) = run_ranks(1, build_13b_without_memory, rank, precisions)
    assert index == stage
    for flags, actual in zip(precisions, built, strict=True):
        planned = Stage(parse_run(shlex.split(f"{GPT_13B} {flags}"), "gpt", 32), 50257, stage)
        assert (planned.num_parameters, planned.state_bytes()[dp_rank]) == actual


def test_the_13b_parameter_count_is_the_textbook_formula():
    hidden, padded_vocab = 5120, 50432
    expected = 40 * (12 * hidden + 13) * hidden + (padded_vocab + 2048 + 2) * hidden
    assert plan_of(f"{GPT_13B} --bf16", 50257, 32, 4).parameters == expected


def bytes_saved_for_backward(trainer):
    weights = {state.param.untyped_storage().data_ptr() for state in trainer.engine.optimizer.states}
    saved = {}

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage  # held, so that no address is used twice
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.engine.backward(first_batches(trainer), 0, 0)
    return sum(storage.nbytes() for storage in saved.values())


# The estimate is for a GPU. On a CPU, RMSNorm is several operations and keeps a second copy of its input.
@pytest.mark.parametrize(
    ("world", "flags"),
    [
        (1, ""),
        (1, f"{LLAMA} --normalization LayerNorm"),
        (1, "--bf16"),
        (1, f"{LLAMA} --normalization LayerNorm --bf16"),
        (2, f"{TP2} {SP} --fp8-opt-level O1"),
    ],
)
def test_the_estimate_of_activations_is_within_a_tenth_of_what_autograd_saves(world, flags):
    flags += " --global-batch-size 2"
    stage = Stage(parse_run(shlex.split(f"{TINY} {flags}"), "gpt", world), VOCAB, 0)
    saved = with_trainer(bytes_saved_for_backward, flags, world)[0]
    assert activation_bytes(stage, 1) == pytest.approx(saved, rel=0.1)
