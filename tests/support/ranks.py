"""Runs a function on real CPU ranks, each a fresh process."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from megatron.trainer.support.errors import UserError

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])


def run_ranks(world, function, *args, timeout=240, hosts=1, **kwargs):
    """Returns what the module-level `function(*args, **kwargs)` returned on each rank, with gloo already up.

    A `UserError` of any rank is raised again here, and any other failure as an AssertionError with its traceback.
    `hosts` makes the ranks believe that they are spread over that many.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = (world, hosts, folder, os.getcwd(), function, args, kwargs)
        ranks = [CONTEXT.Process(target=_rank_main, args=(rank, *job)) for rank in range(world)]
        for process in ranks:
            process.start()
        try:
            _wait(ranks, folder, time.monotonic() + timeout)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        return [torch.load(folder / f"result{rank}", weights_only=False) for rank in range(world)]


def loopback_bytes():
    """What the kernel has counted on the loopback device of this network namespace."""
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if line.split()[0] == "lo:")
    return int(line.split()[9])


def _wait(ranks, folder, deadline):
    running = {process.sentinel: process for process in ranks}
    while running:
        ended = multiprocessing.connection.wait(running, max(0, deadline - time.monotonic()))
        assert ended, f"ranks {[ranks.index(process) for process in running.values()]} did not finish in time"
        for process in map(running.pop, ended):
            process.join()
            if process.exitcode:
                _raise_first_failure(folder, ranks.index(process), process.exitcode)


def _raise_first_failure(folder, rank, exitcode):
    for path in sorted(folder.glob("failure*")):
        text = path.read_text()
        raise UserError(text) if path.suffix == ".user" else AssertionError(text)
    raise AssertionError(f"rank {rank} ended with status {exitcode}")


def _rank_main(rank, world, hosts, folder, cwd, function, args, kwargs):
    os.chdir(cwd)
    local = world // hosts
    ids = {"RANK": rank, "WORLD_SIZE": world, "LOCAL_RANK": rank % local, "LOCAL_WORLD_SIZE": local}
    os.environ.update({name: str(value) for name, value in {**ids, "GROUP_RANK": rank // local}.items()})
    torch.set_num_threads(1)
    try:
        store = dist.FileStore(str(folder / "store"), world)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=world, timeout=datetime.timedelta(minutes=3)
        )
        torch.save(function(*args, **kwargs), folder / f"result{rank}")
        dist.barrier()
    except BaseException as error:
        user = isinstance(error, UserError)
        (folder / f"text{rank}").write_text(str(error) if user else f"rank {rank}: {traceback.format_exc()}")
        (folder / f"text{rank}").rename(folder / f"failure{time.time_ns()}{'.user' * user}")
        os._exit(1)
    for helper in multiprocessing.active_children():  # Megatron's checkpoint writer leaves one
        helper.kill()
    sys.stdout.flush()
    os._exit(0)
