"""Measures the table `COSTS` of megatron/trainer/plan/host.py, and prints it to be pasted there.

    scripts/simulate_gpu.sh --no-values python -m benchmarks.host_costs

It steps one rank of some small jobs on a simulated GPU, and fits the costs to their times and launches.
"""

import argparse
from typing import NamedTuple

import numpy as np

from benchmarks.lone_rank import typical_steps
from benchmarks.script_jobs import Job
from megatron.trainer.plan import host
from megatron.trainer.plan.cluster import Cluster
from megatron.trainer.plan.stages import Stage

BASE = (
    "--num-layers 4 --hidden-size 1024 --num-attention-heads 16 --seq-length 2048 --global-batch-size 128 "
    "--attention-dropout 0 --hidden-dropout 0 --fp8-opt-level O3 --fp8-comm tp-gather pp dp cp ep "
    "--overlap-grad-reduce --overlap-param-gather"
)
VOCABULARY = 4096
BF16 = "--fp8-opt-level O2 --fp8-format none --use-distributed-optimizer"
WIDE = (
    "--hidden-size 5120 --num-attention-heads 40 --ddp-bucket-size 200000000"  # so that TP splits its GEMMs
)
TP2 = f"{WIDE} --tensor-model-parallel-size 2 --sequence-parallel"
PP4 = "--pipeline-model-parallel-size 4"
EXPERTS = (
    "--num-experts 8 --moe-ffn-hidden-size 1024 --moe-aux-loss-coeff 0.01 --swiglu --disable-bias-linear"
)


class Probe(NamedTuple):
    flags: str
    ranks: int = 1
    stage: int = 0
    micro_batches: tuple[int, ...] = (1, 5)  # in each step that is timed


PROBES = [
    Probe(""),
    Probe("--num-layers 1"),
    Probe("--num-layers 12"),
    Probe(BF16),
    Probe(f"{BF16} --num-layers 12"),
    Probe(f"{BF16} --num-layers 12", ranks=8),
    Probe("--no-fused-casts"),
    Probe(f"{BF16} --hidden-dropout 0.1 --attention-dropout 0.1"),
    Probe("--position-embedding-type rope"),
    Probe("--reset-attention-mask"),
    Probe("--recompute-granularity full"),
    Probe("--recompute-granularity selective"),
    Probe("--mlp-tiles 4"),
    Probe("--loss-tiles 4"),
    Probe("--cuda-graph-impl local --num-layers 12", micro_batches=(12, 30)),
    Probe(TP2, ranks=2),
    Probe(f"{TP2} {BF16}", ranks=2),
    Probe(f"{TP2} --fp8-comm tp pp dp", ranks=2),
    Probe("--context-parallel-size 2", ranks=2),
    Probe(EXPERTS),
    Probe(f"{EXPERTS} --expert-model-parallel-size 8", ranks=8),
    *(Probe(PP4, ranks=4, stage=stage) for stage in (0, 1, 3)),
    Probe("--ddp-bucket-size 2000000", ranks=2),
    Probe("--ddp-bucket-size 2000000", ranks=8),
    Probe("", ranks=32),
    Probe("--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads", ranks=8),
    Probe("--use-megatron-fsdp", ranks=8),
    Probe("--lora-rank 16"),
    Probe("--lora-rank 16 --num-layers 12", ranks=8),
    Probe("--optimizer muon"),
    Probe("--optimizer muon --num-layers 12", ranks=8),
    Probe("--optimizer muon --num-layers 12 --ddp-bucket-size 2000000", ranks=2),
]


def job_of(probe: Probe) -> Job:
    cluster = Cluster(nodes=-(-probe.ranks // 8), gpus_per_node=min(probe.ranks, 8))
    return Job.of(f"{BASE} {probe.flags}".split(), "gpt", VOCABULARY, cluster)


def fit(work: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Costs with the least relative errors. `work` is [steps, costs]. One that comes out negative is held at 0."""
    relative = work / totals[:, None]
    while True:
        costs = np.linalg.lstsq(relative, np.ones(len(totals)), rcond=None)[0]
        if costs.min() > -1e-6:
            return costs.clip(min=0)
        relative[:, costs.argmin()] = 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15, help="timed steps; the median counts")
    args = parser.parse_args()
    steps = []
    rows = []
    for probe in PROBES:
        job = job_of(probe)
        steps += typical_steps(job, probe.stage, probe.micro_batches, args.rounds)
        stage = Stage(job.config, VOCABULARY, probe.stage)
        rows += [host.step_work(stage, count) for count in probe.micro_batches]
    work = np.array([list(row.values()) for row in rows], dtype=float)
    measured = np.array([1e6 * step.seconds for step in steps])
    microseconds = fit(work, measured)
    launches = fit(work, np.array([step.launches for step in steps]))
    print("COSTS = {")
    for name, time, count in zip(rows[0], microseconds, launches, strict=True):
        print(f'    "{name}": Cost({time:.0f}, {count:.1f}),')
    print("}")
    errors = np.abs(work @ microseconds / measured - 1)
    print(f"The fit is off by {errors.mean():.0%} on average, and by {errors.max():.0%} at most.")


if __name__ == "__main__":
    main()
