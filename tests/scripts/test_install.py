"""The package, installed in a clean environment outside the checkout. It needs a package index."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.support.shell import ROOT, column, commands_in, shell
from tests.support.training import PP2, SP, TINY, TP2

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def run_in(folder, command):
    path = f"{folder}/venv/bin:{os.environ['PATH']}"
    done = shell(command, folder, timeout=1500, PATH=path, PYTHONPATH="", CHECKOUT=str(ROOT))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run_in(folder, f"{shlex.quote(sys.executable)} -m venv venv")
    run_in(folder, 'pip install build && python -m build --outdir dist "$CHECKOUT"')
    return folder


@pytest.mark.parametrize("source", ["dist/*.whl", "dist/*.tar.gz", '"git+file://$CHECKOUT"'])
def test_the_installed_command_trains_on_the_native_kernels(folder, source):
    run_in(folder, "rm -f metrics.jsonl && pip uninstall --yes megatron-fp8")
    run_in(folder, f'pip install --constraint "$CHECKOUT/constraints.txt" {source}')
    assert run_in(folder, "python -c 'import fp8; print(fp8.__file__)'").startswith(f"{folder}/venv/")
    launcher = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 --no-python"
    flags = f"{TINY} {TP2} {SP} {PP2} --fp8-opt-level O3 --metrics-file metrics.jsonl"
    assert "kernels  native" in run_in(folder, f"{launcher} megatron-fp8 pretrain-gpt {flags}")
    losses = column(folder / "metrics.jsonl")
    assert len(losses) == 10 and losses[-1] < losses[0] - 0.3


def test_the_installed_command_has_the_later_features_too(folder):
    run_in(
        folder,
        'pip uninstall --yes megatron-fp8 && pip install --constraint "$CHECKOUT/constraints.txt" dist/*.whl',
    )
    launcher = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --no-python"
    flags = (
        f"{TINY} --fp8-opt-level O3 --fp8-recipe mxfp8 --use-megatron-fsdp --context-parallel-size 2 "
        "--reset-attention-mask --num-experts 4 --swiglu --normalization RMSNorm --position-embedding-type rope "
        "--disable-bias-linear --qk-layernorm --optimizer muon --muon-extra-scale-factor 0.5"
    )
    run_in(folder, f"{launcher} megatron-fp8 pretrain-gpt {flags} --save saved --metrics-file later.jsonl")
    losses = column(folder / "later.jsonl")
    assert len(losses) == 10 and losses[-1] < losses[0] - 0.3
    run_in(folder, "megatron-fp8 export --load-dir saved --save-dir exported --dtype fp8")
    assert "qwen3_moe" in (folder / "exported/config.json").read_text()
    tuning = "--pretrained-checkpoint saved --lora-rank 4 --fp8-opt-level O3 --train-iters 2 --save tuned"
    run_in(folder, f"megatron-fp8 pretrain-gpt {TINY} {tuning}")
    run_in(folder, "megatron-fp8 export --load-dir tuned --save-dir adapter --adapter")
    assert (folder / "adapter/adapter_model.safetensors").exists()
    assert "launches" in run_in(folder, f"megatron-fp8 plan {flags} --gpus-per-node 2 --trace --layouts 0")


@pytest.mark.timeout(3600)
def test_the_readmes_first_commands_in_a_fresh_clone(tmp_path):
    """The second would run all the default tests again, so it gets only the kernels' own."""
    train, test = (line.split("#")[0] for line in commands_in("README.md")[0].splitlines())
    commands = f'git clone "{ROOT}" clone && cd clone && {train} && {test} tests/fp8/kernels/test_mxfp8.py'
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHON", "PYTHONPATH")}
    done = subprocess.run(
        ["bash", "-ec", commands],
        cwd=tmp_path,
        env=variables | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]
    losses = column(tmp_path / "clone/runs/gpt345m/metrics.jsonl")
    assert len(losses) == 20 and losses[-1] < losses[0] - 2
