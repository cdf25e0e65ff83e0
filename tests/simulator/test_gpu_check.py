"""The GPU check on simulated GPUs: some of its cases for every change, and all of it among the slow tests."""

import json

import pytest

from tests.gpu import check
from tests.gpu.cases import CASES, CP2, O1, O2, O3, OUTLIERS, OVERLAP, RECIPES, TE
from tests.simulator.running import on_gpus, output_of
from tests.support.experts import EP2, UNEVEN, fix_routing
from tests.support.training import PP2, SP, TP2

GPUS = ("H100", "B200", "A100")
# The GPU, the ranks, and their cases.
CROSS_SECTION = [
    ("H100", 1, [("gpt", O3), ("llama", "--bf16"), ("experts", f"{O1} {RECIPES[3]}"), ("gpt", f"{TE} {O2}")]),
    ("H100", 2, [("gpt", f"{TP2} {SP} {O3} --cuda-graph-impl local"), ("experts", f"{EP2} {O3} {OVERLAP}")]),
    ("H100", 2, [("lora", f"{TP2} {SP} {O3} {OUTLIERS}"), ("frozen", f"{O3} --use-megatron-fsdp {EP2}")]),
    ("H100", 2, [("muon", f"{O3} {EP2} {OVERLAP} --ddp-bucket-size 100000")]),
    ("H100", 4, [("llama", f"{TP2} {SP} {PP2} {O3}")]),
    ("B200", 2, [("gpt", f"{TP2} {SP} {O2} {RECIPES[4]}"), ("documents", f"{CP2} {O3} {OVERLAP}")]),
    ("B200", 2, [("one-group", f"{TP2} {SP} {O3}"), ("experts", f"{EP2} {O3}")]),
    ("A100", 1, [("bert", O3)]),
]


def compare_cases(folder, cases):
    from tests.gpu import training

    fix_routing(UNEVEN)
    training.join_ranks()
    for model, flags in cases:
        assert training.reason_to_skip(flags) is None
        training.compare(folder, model, flags)
    training.dist.destroy_process_group()
    return len(cases)


@pytest.mark.parametrize(
    ("gpu", "ranks", "cases"), CROSS_SECTION, ids=[f"{row[1]}x{row[0]}" for row in CROSS_SECTION]
)
def test_a_cross_section_has_the_gradients_and_losses_of_fp32_on_a_cpu(references, gpu, ranks, cases):
    folder = references(*(model for model, _ in cases))
    assert on_gpus(compare_cases, folder, cases, gpu=gpu, ranks=ranks) == len(cases)


def run_check(folder, parts, **options):
    report = folder / "report.json"
    chosen = [word for part in parts for word in ("--only", part)]
    output_of(
        "bash",
        "scripts/gpu_check.sh",
        "--report",
        report,
        "--seconds",
        5000,
        *chosen,
        timeout=5100,
        **options,
    )
    return json.loads(report.read_text())["checks"]


@pytest.mark.slow
@pytest.mark.timeout(5200)
@pytest.mark.parametrize("gpu", GPUS)
def test_every_case_passes(tmp_path, gpu):
    parts = run_check(tmp_path, check.CHECKS, gpu=gpu, gpus=4)
    lacking = {"H100": ("mxfp8",), "B200": ("blockwise",), "A100": ("blockwise", "mxfp8")}[gpu]
    for part, group in check.GROUPS.items():
        for model, flags in CASES[group]:
            outcome = "skipped: this GPU lacks the recipe" if any(name in flags for name in lacking) else "ok"
            assert f"{model} {flags}: {outcome}" in parts[part]["output"]
    assert parts["kernels"]["status"] == "passed"


@pytest.mark.slow
@pytest.mark.timeout(5200)
def test_its_benchmarks_run_to_their_ends_at_full_size(tmp_path):
    parts = run_check(tmp_path, check.BENCHMARKS, values=False)
    assert [part["status"] for part in parts.values()] == ["passed"] * len(check.BENCHMARKS)
