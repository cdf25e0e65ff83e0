import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("ranks", "example"),
    [
        (2, "huggingface_ddp.py roberta"),
        (4, "megatron_core_loop.py"),
        *(
            pytest.param(2, example, marks=pytest.mark.slow)
            for example in ("huggingface_ddp.py vit", "sharded.py fsdp2", "sharded.py zero3")
        ),
    ],
)
def test_an_example_runs_and_learns(ranks, example):
    launcher = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *f"{launcher} examples/{example}".split()]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert len(losses) == 20 and losses[-1] < 0.5 * losses[0]
