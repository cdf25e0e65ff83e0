"""Runs commands and functions on simulated GPUs, in processes of their own."""

import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
TORCHRUN = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node")


class Finished(NamedTuple):
    status: int
    output: str  # with the errors


class Failed(AssertionError):
    """Its text is the processes' output."""


def simulate(*command, gpu="H100", gpus=1, values=True, timeout=580, **variables):
    options = ["--gpu", gpu, "--gpus", str(gpus), *([] if values else ["--no-values"])]
    inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    process = subprocess.Popen(
        [ROOT / "scripts/simulate_gpu.sh", *options, *map(str, command)],
        cwd=ROOT,
        env={**inherited, "OMP_NUM_THREADS": "1", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)  # on which a launcher ends its ranks
    return Finished(process.returncode, output)


def output_of(*command, **options):
    """Of a command that must succeed."""
    status, output = simulate(*command, **options)
    if status:
        raise Failed(output)
    return output


def on_gpus(function, *arguments, ranks=1, **options):
    """Rank 0's result of a module's function, which makes its own process group if it needs one."""
    with tempfile.TemporaryDirectory() as folder:
        module = ".".join(Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
        Path(folder, "call").write_bytes(pickle.dumps((module, function.__name__, arguments)))
        starter = ["python"] if ranks == 1 else [*TORCHRUN, ranks]
        output_of(*starter, "-m", "tests.simulator.running", folder, **{"gpus": ranks, **options})
        return pickle.loads(Path(folder, "result").read_bytes())


def _call(folder):
    module, name, arguments = pickle.loads((folder / "call").read_bytes())
    result = getattr(importlib.import_module(module), name)(*arguments)
    if os.environ.get("RANK", "0") == "0":
        (folder / "result").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _call(Path(sys.argv[1]))
