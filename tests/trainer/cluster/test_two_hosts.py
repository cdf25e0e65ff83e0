"""Training across network namespaces, and what the kernel counts between them."""

import json
import shlex
from functools import partial
from pathlib import Path

import pytest

from benchmarks.namespaces import INTERFACE
from tests.support.netns import two_hosts
from tests.support.training import TINY
from tests.trainer.cluster.jobs import ROOT, assert_success, losses, rows, run_flags


@pytest.mark.slow
def test_the_13b_script_on_two_hosts_gives_the_losses_of_one(jobs, tmp_path):
    flags = f"{TINY} --train-iters 4 --lr-warmup-iters 0 --eval-iters 1"
    command = [ROOT / "scripts" / "gpt13b_fp8.sh", *shlex.split(flags)]
    with two_hosts() as cable:
        cluster = {"NNODES": 2, "GPUS_PER_NODE": 2, "MASTER_ADDR": cable.hosts[0].address, "DOCTOR": 0}
        nodes = [
            jobs.start(host.command(*command), NODE_RANK=number, RUN_DIR=tmp_path / "two", **cluster)
            for number, host in enumerate(cable.hosts)
        ]
        assert_success(nodes)
    assert "TP2 x PP2 x DP1" in nodes[0].output and "O3" in nodes[0].output
    assert_success([jobs.start(command, GPUS_PER_NODE=4, PP=2, DOCTOR=0, RUN_DIR=tmp_path / "one")])
    assert len(rows(tmp_path / "two")) == 4
    assert losses(tmp_path / "two") == losses(tmp_path / "one")
    step = rows(tmp_path / "two")[-1]
    assert step["wire_bytes_between_hosts"]["tp"] == 0
    assert step["wire_bytes_between_hosts"]["pp"] == step["wire_bytes"]["pp"] > 0


def count_the_cable(result, rank):
    """After step 2, records what crossed the cable in that step, and then in a BF16 ring of the same model."""
    import torch
    import torch.distributed as dist

    from megatron.trainer.training.loop import Trainer

    def carried():
        dist.barrier()
        lines = Path("/proc/self/net/dev").read_text().splitlines()
        counters = next(line for line in lines if f"{INTERFACE}:" in line).partition(":")[2].split()
        dist.barrier()
        return int(counters[0]) + int(counters[8])  # received and sent

    step = Trainer._step

    def counted_step(trainer, batches):
        if trainer.progress.iteration == 0:
            return step(trainer, batches)
        before = carried()
        stop = step(trainer, batches)
        after = carried()
        gradients = torch.zeros(trainer.engine.state.num_parameters, dtype=torch.bfloat16)
        dist.all_reduce(gradients)
        counts = {"step": after - before, "ring": carried() - after, "parameters": len(gradients)}
        if rank == 0:
            result.write_text(json.dumps(counts))
        return stop

    Trainer._step = counted_step


@pytest.mark.parametrize("level", ["O3", pytest.param("O2", marks=pytest.mark.slow)])
def test_two_hosts_of_four_ranks_exchange_at_most_055_of_a_bf16_ring(jobs, tmp_path, level):
    argv = run_flags(
        tmp_path, f"--fp8-opt-level {level} --hidden-size 256 --micro-batch-size 1 --train-iters 2"
    )
    with two_hosts() as cable:
        prepare = partial(count_the_cable, tmp_path / "counts.json")
        assert_success(jobs.fork([argv] * 8, hosts=2, cable=cable, prepare=prepare))
    counts = json.loads((tmp_path / "counts.json").read_text())
    ledger = sum(rows(tmp_path)[-1]["wire_bytes_between_hosts"].values())
    # A ring of 8 crosses the cable at two places, and each carries 2 x 7/8 of the two-byte values.
    ideal_ring = 7 * counts["parameters"]
    print(level, counts, "ledger", ledger, "ideal ring", ideal_ring)
    assert counts["ring"] == pytest.approx(ideal_ring, rel=0.05)
    assert counts["step"] <= 0.55 * ideal_ring
    assert ledger <= counts["step"] <= 1.05 * ledger
