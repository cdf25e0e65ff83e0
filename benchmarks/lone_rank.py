"""One rank of a job of any size, stepped by itself on a simulated GPU that computes and sends nothing."""

import contextlib
import gc
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.script_jobs import Job
from benchmarks.yardstick import Yardstick
from megatron.trainer.config.progress import Progress
from megatron.trainer.support.imports import heavy_imports
from megatron.trainer.support.quiet import quiet_megatron
from simulated_gpu.counts import counts, only_counting

with heavy_imports():
    from megatron.core import parallel_state

    from fp8.kernels.dispatch import kernels_for
    from fp8.kernels.tensor_cores import target_of
    from fp8.mcore.parallel.dispatcher import Routes
    from megatron.trainer.cluster import ranks
    from megatron.trainer.engine.outliers import evenly_spread
    from megatron.trainer.engine.stepping import Engine
    from megatron.trainer.plan.dry_run.stand_ins import even_counts
    from megatron.trainer.plan.dry_run.trace import blank_batch, filling_micro_batches
from megatron.trainer.plan.deferral import deferral_of

DEVICE = torch.device("cuda", 0)
_NCCL_ID_BYTES = 128
_SETTLING_STEPS = 3  # the second step's tensors lie in what the first has left, and may need more


class Step(NamedTuple):
    seconds: float  # of the host
    launches: int  # with GEMMs, attention and transfers


class Memory(NamedTuple):
    """The peaks of torch's caching allocator."""

    tensor_bytes: int
    reserved_bytes: int


class _LoneStore(dist.Store):
    """It answers for the absent rank that would publish a communicator's id."""

    def set(self, key: str, value: object) -> None:
        """Nobody reads it."""

    def get(self, key: str) -> bytes:
        return uuid.uuid4().hex.encode().ljust(_NCCL_ID_BYTES, b"\0")

    def add(self, key: str, amount: int) -> int:
        return amount

    def check(self, keys: list[str]) -> bool:
        return False


_STORE = _LoneStore()  # torch keeps no reference to its Python half


@contextlib.contextmanager
def lone_rank(rank: int, world_size: int) -> Iterator[None]:
    """Its process group, with the trainer's settings of NCCL. Backward runs on this thread, whose clock has it all."""
    with (
        only_counting(),
        quiet_megatron(),
        torch.autograd.set_multithreading_enabled(False),
        mock.patch.object(sys, "excepthook", sys.excepthook),  # to which each process group adds its rank
    ):
        torch.cuda.set_device(DEVICE)
        ranks.tune_nccl()
        dist.init_process_group("nccl", store=_STORE, rank=rank, world_size=world_size)
        yield
        dist.destroy_process_group()


@contextlib.contextmanager
def lone_engine(job: Job, stage: int) -> Iterator[Engine]:
    """Of the stage's first rank. It begins with an empty allocator, and every expert gets the same load."""
    config = job.config
    world = job.config.world_size
    first_rank = stage * world // config.parallel.pipeline_model_parallel_size
    with lone_rank(first_rank, world), mock.patch.object(Routes, "_on_host", even_counts):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        ranks.make_groups(config)
        hosts = [rank // job.cluster.gpus_per_node for rank in range(world)]
        kernels_for(DEVICE).proves_at_first_use = False  # as after the trainer's own proofs
        rank = ranks.Rank(DEVICE, "nccl", ranks.make_links(config, DEVICE, target_of(DEVICE), hosts))
        deferral = deferral_of(config, job.vocab_size, rank.target, stage)
        engine = Engine(
            config,
            rank,
            job.vocab_size,
            draw_weights=False,
            deferral=deferral,
            outliers=evenly_spread(config),
        )
        yield engine
        engine.finish()
        parallel_state.destroy_model_parallel()


def step(engine: Engine, micro_batches: int) -> Step:
    """Without the reading of data."""
    batches = [blank_batch(engine.config, DEVICE) for _ in range(micro_batches)]
    before = counts()
    began = time.thread_time()
    engine.train_step(batches, Progress(), lr=1e-4)
    engine.rank.links.ledger.take()
    seconds = time.thread_time() - began
    asked = counts().since(before)
    launches = asked.launches + asked.gemms + asked.attentions + asked.transfers + asked.graph_launches
    return Step(seconds, launches)


def typical_steps(job: Job, stage: int, micro_batches: Sequence[int], rounds: int) -> list[Step]:
    """One for each count of micro-batches, as long as it would take on the yardstick's reference host."""
    with lone_engine(job, stage) as engine:
        for _ in range(_SETTLING_STEPS):  # which compile and record
            step(engine, min(max(micro_batches), 3))
        yardstick = Yardstick(DEVICE)
        return [_median_step(engine, count, rounds, yardstick) for count in micro_batches]


def _median_step(engine: Engine, micro_batches: int, rounds: int, yardstick: Yardstick) -> Step:
    steps = []
    for _ in range(rounds):
        before = yardstick.slowdown()
        seconds, launches = step(engine, micro_batches)
        slowdown = (before + yardstick.slowdown()) / 2
        steps.append(Step(seconds / slowdown, launches))
    return sorted(steps)[rounds // 2]


def peak_memory(job: Job, stage: int) -> Memory:
    with lone_engine(job, stage) as engine:
        for _ in range(_SETTLING_STEPS):
            step(engine, filling_micro_batches(job.config))
        return Memory(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
