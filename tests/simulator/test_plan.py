"""`megatron-fp8 plan` against torch's own allocator, and against what a step launches, at full size."""

import pytest

from benchmarks.script_jobs import job_of, with_recomputation
from megatron.trainer.plan import host
from megatron.trainer.plan.allocator import RUNTIME_BYTES
from megatron.trainer.plan.run import make_plan
from megatron.trainer.plan.stages import Stage
from tests.simulator.running import on_gpus

GPT_13B, LLAMA_8B = "gpt13b_fp8.sh", "llama8b_128k.sh"
SLOW = pytest.mark.slow


def reserved_on(job, stages):
    from benchmarks.lone_rank import peak_memory

    return [peak_memory(job, stage).reserved_bytes for stage in stages]


def planned_over_reserved(job, stages):
    planned = make_plan(job.config, job.vocab_size, job.cluster).stages
    reserved = on_gpus(reserved_on, job, stages, values=False)
    ratios = [planned[stage].reserved_bytes / real for stage, real in zip(stages, reserved, strict=True)]
    print(*(f"{ratio:.3f}" for ratio in ratios))
    return ratios


@pytest.mark.parametrize("stages", [[0, 3], pytest.param([1, 2], marks=SLOW)], ids=["ends", "middle"])
def test_the_13b_scripts_memory_is_never_below_the_allocators_and_within_8_percent(stages):
    assert all(1 <= ratio <= 1.08 for ratio in planned_over_reserved(job_of(GPT_13B), stages))


def the_128k_job_and_its_dry_run():
    from megatron.trainer.plan import recomputation

    job = with_recomputation(job_of(LLAMA_8B))
    (word,) = job.config.training.recompute_per_stage
    return job, recomputation.needed_bytes(job.question(), 0, word), *reserved_on(job, [0])


@SLOW
def test_the_128k_scripts_memory_is_too_by_the_formulas_and_by_the_dry_run():
    job, by_dry_run, reserved = on_gpus(the_128k_job_and_its_dry_run, values=False)
    (stage,) = make_plan(job.config, job.vocab_size, job.cluster).stages
    ratios = stage.reserved_bytes / reserved, (by_dry_run - RUNTIME_BYTES) / reserved
    print(job.config.training.recompute_per_stage, by_dry_run, reserved, ratios)
    assert all(1 <= ratio <= 1.08 for ratio in ratios)


@SLOW
@pytest.mark.parametrize(
    ("script", "arguments", "variables", "stages"),
    [
        (GPT_13B, "--micro-batch-size 1", {}, [0, 3]),
        (GPT_13B, "", {"NNODES": "12"}, [0, 2]),
        (GPT_13B, "", {"PP": "1"}, [0]),
        (GPT_13B, "--num-virtual-stages-per-pipeline-rank 2", {}, [0, 3]),
        (GPT_13B, "--fp8-opt-level none --bf16 --use-distributed-optimizer", {}, [0, 3]),
        (GPT_13B, "--use-megatron-fsdp --micro-batch-size 2", {"TP": "1", "PP": "1"}, [0]),
        (LLAMA_8B, "--recompute-per-stage full", {}, [0]),
        (LLAMA_8B, "--recompute-per-stage none --seq-length 8192", {"TP": "2", "CP": "1"}, [0]),
    ],
    ids=[
        "micro-batch 1",
        "TP1",
        "PP1",
        "interleaved",
        "BF16",
        "fully sharded",
        "all recomputed",
        "8k tokens",
    ],
)
def test_other_layouts_are_never_below_and_within_a_tenth(script, arguments, variables, stages):
    job = job_of(script, arguments=arguments, **variables)
    assert all(1 <= ratio <= 1.1 for ratio in planned_over_reserved(job, stages))


@SLOW
@pytest.mark.parametrize("script", ["gpt345m_fp8.sh", "bert345m_fp8.sh", "moe_fp8.sh"])
def test_the_small_models_are_never_below_and_within_3_gb(script):
    job = job_of(script)
    (planned,) = make_plan(job.config, job.vocab_size, job.cluster).stages
    (reserved,) = on_gpus(reserved_on, job, [0], values=False)
    assert 0 <= planned.reserved_bytes - reserved <= 3e9


def launches_in_a_step(job, micro_batches):
    from benchmarks.lone_rank import lone_engine, step

    with lone_engine(job, 0) as engine:
        step(engine, 1)
        return step(engine, micro_batches).launches


@pytest.mark.parametrize(
    ("script", "arguments"),
    [
        (GPT_13B, ""),
        pytest.param("gpt345m_fp8.sh", "", marks=SLOW),
        pytest.param("moe_fp8.sh", "", marks=SLOW),
        pytest.param("gpt345m_fp8.sh", "--optimizer muon", marks=SLOW),
        pytest.param("gpt345m_fp8.sh", "--lora-rank 16", marks=SLOW),
    ],
)
def test_the_hosts_costs_count_a_steps_launches_to_within_a_fifth(script, arguments):
    """If the layers have changed that much, `benchmarks.host_costs` gives the new table."""
    job = job_of(script, arguments=arguments)
    work = host.step_work(Stage(job.config, job.vocab_size, 0), 8)
    planned = sum(count * host.COSTS[name].launches for name, count in work.items())
    assert planned == pytest.approx(on_gpus(launches_in_a_step, job, 8, values=False), rel=0.2)
