"""The dry run: what a step asks of a GPU at full size, and that it sees what a GPU would refuse."""

import contextlib
import io
import itertools
import json
import shlex

import pytest
import torch
import torch.distributed as dist

from fp8.kernels.tensor_cores import TORCH_RELEASE
from megatron.trainer.arguments.parsing import parse_run
from megatron.trainer.plan.stages import Stage
from megatron.trainer.support.errors import UserError
from tests.support.ranks import run_ranks
from tests.support.training import INTERLEAVED, PP2, SP, TINY, TP2, first_batches
from tests.trainer.cluster.test_scripts import MOCK, NODE, trainer_flags

GPT_13B = (
    "--num-layers 40 --hidden-size 5120 --num-attention-heads 40 --seq-length 2048 --micro-batch-size 2 "
    f"--attention-dropout 0 --hidden-dropout 0 --global-batch-size 1280 {TP2} {SP} --fp8-opt-level O3 "
    "--fp8-comm tp-gather pp dp --overlap-grad-reduce --overlap-param-gather"
)
LLAMA = "--swiglu --normalization RMSNorm --position-embedding-type rope --group-query-attention --num-query-groups"
SMALL = f"{TINY} --hidden-size 256 --seq-length 128 --num-layers 2 --global-batch-size 32 --gpus-per-node 4"
UNFUSED = f"{SMALL} --bf16 --no-fused-casts"  # in which the norms are called
HAS_BLOCK_SCALES = pytest.mark.skipif(
    torch.__version__ < "2.9", reason="the recipe is refused with this torch"
)


def run_plan(words, fault=None):
    from megatron.trainer.plan.command import main

    dist.destroy_process_group()
    if fault is not None:
        fault()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([*words, "--trace", "--layouts", "0"])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return output.getvalue()


def plan(flags, fault=None):
    return json.loads(run_ranks(1, run_plan, [*shlex.split(flags), "--json"], fault)[0])


def beyond_tensors(planned):
    """Of a stage's plan."""
    return planned["estimated_slack_bytes"] + planned["estimated_runtime_bytes"]


def tensor_bytes(planned):
    return sum(value for name, value in planned.items() if name.endswith("_bytes")) - beyond_tensors(planned)


def test_a_13b_layer_and_its_loss_stay_within_their_counts():
    trace = plan(f"{GPT_13B} --num-layers 2")["trace"]
    layer = trace["layer"]
    assert layer["launches"] <= 45
    assert layer["bytes"] <= 1.6e9
    assert layer["python_calls"] <= 900
    assert layer["host_syncs"] == trace["stages"][0]["host_syncs"] == 0
    assert trace["loss_bytes_per_logit"] <= 8
    assert layer["gemms"] <= 12 + 6  # six are split
    assert layer["collectives"] <= 10  # six gathers and four sums, and none for a scale


@pytest.mark.parametrize("model", ["", f"{LLAMA} 8"], ids=["gpt", "llama"])
def test_saving_activations_in_fp8_takes_no_more_launches(model):
    flags = f"{GPT_13B} --num-layers 2 {model}"
    usual = plan(f"{flags} --no-fp8-saved-activations")["trace"]["layer"]
    saving = plan(f"{flags} --fp8-saved-activations")["trace"]["layer"]
    assert saving["launches"] <= usual["launches"]
    assert saving["python_calls"] <= 900


@HAS_BLOCK_SCALES
def test_mxfp8_costs_a_13b_layer_no_more_than_tensorwise():
    usual, ours = (
        plan(f"{GPT_13B} --num-layers 1 --fp8-recipe {name}")["trace"]["layer"]
        for name in ("tensorwise", "mxfp8")
    )
    print({name: (usual[name], ours[name]) for name in ("launches", "bytes", "python_calls", "collectives")})
    assert ours["launches"] <= usual["launches"] and ours["bytes"] <= 1.1 * usual["bytes"]
    assert (ours["gemms"], ours["host_syncs"]) == (usual["gemms"], 0)
    assert ours["by_operation"].keys() <= usual["by_operation"].keys()  # so no scale is moved by torch
    assert "cast_produced" in ours["by_operation"]


def test_a_plan_for_mxfp8_on_hopper_says_that_its_gemms_stay_16_bit():
    found = plan(f"{SMALL} --fp8-opt-level O3 --fp8-recipe mxfp8 --gpu H100")
    assert any(
        "no GEMM for --fp8-recipe mxfp8" in note and "use tensorwise" in note for note in found["notes"]
    )
    assert "cast_produced" not in found["trace"]["layer"]["by_operation"]


def test_rotary_positions_take_one_launch_each_way():
    layer = plan(f"{GPT_13B} --num-layers 1 {LLAMA} 8")["trace"]["layer"]
    assert layer["by_operation"]["rotary"]["launches"] == 2
    assert layer["launches"] <= 45


@pytest.mark.parametrize(
    "layout", [pytest.param("", marks=pytest.mark.slow), f"{TP2} {SP}"], ids=["TP1", "TP2"]
)
@pytest.mark.parametrize(
    ("model", "launches"),
    [
        ("--hidden-size 5120 --num-attention-heads 40 --seq-length 2048", 20),
        (f"{LLAMA} 8 --hidden-size 4096 --ffn-hidden-size 14336 --seq-length 8192 --disable-bias-linear", 13),
    ],
    ids=["13B", "Llama 3 8B"],
)
def test_a_bf16_layer_is_fused_too(model, launches, layout):
    flags = f"{TINY} --num-attention-heads 32 {model} --num-layers 1 --bf16 --global-batch-size 64 {layout}"
    layer = plan(flags)["trace"]["layer"]
    separate_sums = 0 if TORCH_RELEASE >= (2, 10) else 4  # an older GEMM cannot add into an FP32 gradient
    assert layer["launches"] <= launches + separate_sums
    assert layer["by_operation"]["produce"]["launches"] == 4  # two norms, the activation and its gradient


def test_64_data_parallel_ranks_launch_no_more_than_8():
    few, many = (
        plan(f"{GPT_13B} --num-layers 2 --nodes {nodes}")["trace"]["stages"][0]["update"] for nodes in (2, 16)
    )
    assert 0 < many["launches"] <= few["launches"]


def test_muon_on_the_13b_job_is_balanced_cheap_and_never_waits_for_the_gpu():
    job = f"{GPT_13B} --pipeline-model-parallel-size 4 --nodes 4"
    adam, muon = (
        plan(f"{job} --num-layers 4 --global-batch-size 32 {flags}") for flags in ("", "--optimizer muon")
    )
    for before, after in zip(adam["trace"]["stages"], muon["trace"]["stages"], strict=True):
        assert after["update"]["host_syncs"] == before["update"]["host_syncs"]
        assert after["update"]["gemm_flops"] == 5 * 18 * 5120**3  # one of a layer's large matrices

    config = parse_run(
        shlex.split(f"{job.removesuffix('--nodes 4')} --optimizer muon --train-iters 1 --lr 1"), "gpt", 32
    )
    flops = Stage(config, 50304, 0).homes.flops
    assert sum(flops) == 10 * 5 * (3 * 18 + 6) * 5120**3
    assert max(flops) <= 1.2 * sum(flops) / 8 and max(flops) < 0.03 * 6 * 12.6e9 * 1280 * 2048 / 32


@pytest.mark.slow
def test_muons_scratch_is_planned_and_does_not_grow_with_the_instances():
    model = f"{LLAMA} 8 --num-layers 4 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32"
    peaks = []
    for hosts in (1, 32):
        layout = f"--nodes {hosts} --num-distributed-optimizer-instances {hosts} --ddp-bucket-size {2**24}"
        found = plan(f"{model} --seq-length 128 --fp8-opt-level O3 --optimizer muon {layout}")
        peaks.append(found["trace"]["peak_memory_bytes"])
        assert peaks[-1] <= tensor_bytes(found["given"]["stages"][0]) < 1.25 * peaks[-1]
    assert peaks[1] < 1.1 * peaks[0]


def test_the_13b_scripts_own_flags_pass_on_its_first_and_last_stage(tmp_path):
    result = plan(f"{shlex.join(trainer_flags(tmp_path, MOCK, **NODE))} --nodes 4")
    stages = result["trace"]["stages"]
    assert [(stage["stage"], stage["host_syncs"]) for stage in stages] == [(0, 0), (3, 0)]
    for stage in stages:
        estimate = tensor_bytes(result["given"]["stages"][stage["stage"]])
        assert estimate == pytest.approx(stage["peak_memory_bytes"], rel=0.05)


@pytest.mark.parametrize(
    "flags",
    [
        f"{TP2} {SP} {PP2} --nodes 4 --fp8-opt-level O3 --fp8-recipe delayed --overlap-grad-reduce --fp8-output-layer",
        f"{TP2} {LLAMA} 2 --fp8-opt-level O2 --fp8-recipe rowwise --recompute-granularity full --window-size 7,0",
        f"{TP2} {SP} --model-family bert --bf16 --use-distributed-optimizer --hidden-dropout 0.1",
        f"{TP2} {SP} --model-family bert --fp8-opt-level O1 --fp8-comm pp --recompute-activations --nodes 2",
        pytest.param(
            f"{INTERLEAVED} --num-layers 4 --fp8-opt-level O2 --fp8-recipe blockwise --first-last-layers-bf16 "
            "--main-grads-dtype fp8",
            marks=HAS_BLOCK_SCALES,
        ),
        pytest.param(
            f"{TP2} {SP} --seq-length 2048 --fp8-opt-level O3 --fp8-recipe blockwise", marks=HAS_BLOCK_SCALES
        ),
        pytest.param(
            f"{TP2} {SP} {LLAMA} 2 --seq-length 34 --fp8-opt-level O3 --fp8-recipe mxfp8 --fp8-output-layer",
            marks=HAS_BLOCK_SCALES,
        ),
        pytest.param("--fp8-opt-level O3 --fp8-recipe mxfp8 --use-megatron-fsdp", marks=HAS_BLOCK_SCALES),
        "--fp8-opt-level O1 --seq-length 17 --reset-attention-mask --attention-dropout 0.1 --hidden-dropout 0.1",
        f"{TP2} {SP} --fp8-opt-level O3 --gpu A100",
        "--fp8-opt-level O2 --gpu L40S --no-fused-casts --no-fp8-weight-cache",
    ],
)
def test_every_feature_passes_a_gpus_rules_without_waiting_for_it(flags):
    trace = plan(f"{SMALL} {flags}")["trace"]
    assert all(stage["host_syncs"] == 0 and stage["layer"]["gemms"] >= 12 for stage in trace["stages"])


def test_an_fp16_weight_is_converted_once_a_step_and_gradients_are_added_by_their_gemms():
    layer = plan(f"{SMALL} --fp8-opt-level O2 --fp8-format none --disable-bias-linear")["trace"]["layer"]
    assert not {"add_", "_to_copy"} & layer["by_operation"].keys()


def with_a_norm_that(misbehave):
    from fp8.mcore.layers.norm import Norm

    forward = Norm.forward
    Norm.forward = lambda norm, x: (misbehave(x.detach()), forward(norm, x))[1]


def do_known_work():
    def work(x):
        dist.all_reduce(x.neg())
        torch.mm(x[0], x[0].T)
        x[0, 0, 0].item()
        x[0, 0].tolist()

    with_a_norm_that(work)


def mix_devices():
    with_a_norm_that(lambda x: x.index_select(0, torch.zeros(1, dtype=torch.long)))


def reduce_a_strided_tensor():
    with_a_norm_that(lambda x: dist.all_reduce(x[:, 0]))


def multiply_unpadded():
    def product(x):
        a, one = x.new_empty(16, 24, dtype=torch.float8_e4m3fn), x.new_ones((), dtype=torch.float32)
        torch._scaled_mm(a, a.t(), one, one, out_dtype=torch.bfloat16)

    with_a_norm_that(product)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (mix_devices, "both the CPU and the GPU"),
        (reduce_a_strided_tensor, "NCCL's all-reduce needs contiguous tensors"),
        (multiply_unpadded, "cuBLASLt needs k and n that are multiples of 16"),
    ],
)
def test_what_a_gpu_would_refuse_fails_with_its_place(fault, message):
    with pytest.raises(UserError, match=rf"stage 0 failed in test_dry_run\.py, line \d+: .*{message}"):
        plan(UNFUSED, fault)


def test_known_work_is_counted_exactly():
    """The other tests only bound the counts from above, which a meter that saw nothing would pass."""
    usual, more = (
        plan(f"{UNFUSED} --num-layers 1", fault)["trace"]["layer"] for fault in (None, do_known_work)
    )
    added = {name: more[name] - usual[name] for name in usual.keys() - {"by_operation"}}
    norms, stream_bytes = 2, 2 * 128 * 256 * 2
    assert added.pop("python_calls") >= norms * 2
    assert added == {
        "launches": norms,
        "bytes": norms * 2 * stream_bytes,
        "gemms": norms,
        "gemm_flops": norms * 2048,
        "collectives": norms,
        "host_syncs": norms * 2,
    }


def test_the_table_names_each_operation():
    (table,) = run_ranks(1, run_plan, shlex.split(f"{SMALL} --fp8-opt-level O1"))
    assert any(line.split()[:2] == ["add_residual", "2,"] for line in table.splitlines())


def peak_of_a_real_step(words):
    """By the CPU allocator's own reports."""
    from tests.support.training import call_with_trainer

    def steps(trainer):
        batches = first_batches(trainer)
        for _ in range(2):
            trainer.engine.train_step(batches, trainer.progress, 1e-4)

    with torch.profiler.profile(profile_memory=True) as profile:
        call_with_trainer(steps, words, "gpt")
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(
        itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    )


@pytest.mark.parametrize("precision", [pytest.param("--bf16", marks=pytest.mark.slow), "--fp8-opt-level O3"])
def test_the_peak_memory_is_within_a_twentieth_of_a_real_runs(precision):
    # As deep as the 345M model, so that the FP32 copies with which a CPU multiplies are as small a part.
    flags = f"{TINY} --num-layers 24 --hidden-size 256 --seq-length 256 --global-batch-size 4 {precision}"
    (real,) = run_ranks(1, peak_of_a_real_step, shlex.split(flags))
    assert plan(f"{flags} --gpus-per-node 1")["trace"]["peak_memory_bytes"] == pytest.approx(real, rel=0.05)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch has no grouped GEMM")
@pytest.mark.parametrize(
    "precision",
    [
        "--fp8-opt-level O3",
        pytest.param("--fp8-opt-level O2 --fp8-recipe rowwise", marks=pytest.mark.slow),
        pytest.param("--fp8-opt-level O3 --fp8-recipe mxfp8", marks=pytest.mark.slow),
        "--bf16",
    ],
)
def test_a_layer_with_64_experts_asks_no_more_than_one_with_8(precision):
    model = (
        f"{SMALL} {LLAMA} 2 --disable-bias-linear --expert-model-parallel-size 2 --moe-aux-loss-coeff 0.01"
    )
    few, many = (
        plan(f"{model} {precision} --num-layers 1 --num-experts {2 * local} --moe-ffn-hidden-size 128")[
            "trace"
        ]["layer"]
        for local in (8, 64)
    )
    print({name: few[name] for name in ("launches", "gemms", "collectives", "python_calls")})
    assert all(few[name] == many[name] for name in ("launches", "gemms", "collectives", "python_calls"))
    assert few["host_syncs"] == many["host_syncs"] == 1


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(
            f"--fp8-opt-level O3 --fp8-recipe blockwise --disable-bias-linear {TP2} {SP}",
            marks=HAS_BLOCK_SCALES,
        ),
        "--fp8-opt-level O1 --gpu L40S --moe-router-score-function sigmoid --moe-router-enable-expert-bias",
    ],
)
def test_without_a_grouped_kernel_the_experts_run_one_by_one(flags):
    layer = plan(f"{SMALL} --num-layers 1 --num-experts 8 --expert-model-parallel-size 2 {flags}")["trace"][
        "layer"
    ]
    assert layer["gemms"] >= 4 * 6 and layer["host_syncs"] == 1


LLAMA_70B = (
    f"{LLAMA} 8 --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64 --seq-length 8192 "
    "--disable-bias-linear --untie-embeddings-and-output-weights --vocab-size 128256 --attention-dropout 0 "
    "--hidden-dropout 0 --micro-batch-size 1 --global-batch-size 512 --nodes 8 --fp8-opt-level O3"
)


@pytest.mark.parametrize("layers", [3, pytest.param(80, marks=pytest.mark.slow)])
def test_llama_3_70b_fits_64_gpus_fully_sharded_and_waits_for_one_gather(layers):
    found = plan(f"{LLAMA_70B} --num-layers {layers} --use-megatron-fsdp --recompute-granularity full")
    (stage,), estimate = found["trace"]["stages"], found["given"]["estimated_memory_bytes"]
    print(
        f"{stage['peak_memory_bytes'] / 1e9:.1f} GB; the plan has {estimate / 1e9:.1f} GB with its allowance"
    )
    assert (stage["late_gathers"], stage["host_syncs"]) == (1, 0)
    needed = stage["peak_memory_bytes"] + beyond_tensors(found["given"]["stages"][0])
    assert needed <= 0.9 * 80e9
    assert estimate == pytest.approx(needed, rel=0.15)
