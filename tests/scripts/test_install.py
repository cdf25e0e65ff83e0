"""The package, installed in a clean environment outside the checkout. It needs a package index."""

import os
import shlex
import sys

import pytest

from tests.support.shell import ROOT, column, shell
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
