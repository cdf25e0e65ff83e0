"""Runs the trainer on ranks of this host, many times over. CPU ranks are forked with their imports done."""

import json
import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron.trainer import cli
from megatron.trainer.support.imports import heavy_imports

with heavy_imports():
    import torch
    import torch.distributed as dist
    from torch.multiprocessing import ProcessExitedException, start_processes

    import megatron.trainer.training.run  # noqa: F401


def pretrain_gpt(flags: list[str], ranks: int) -> bool:
    return run_on_ranks(cli.main, ["pretrain-gpt", *flags], ranks)


def run_on_ranks(main: Callable[[list[str]], None], argv: list[str], ranks: int) -> bool:
    """Whether it succeeded. If not, the ranks have said why."""
    multiprocessing.set_forkserver_preload([__name__])
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    method = "spawn" if torch.cuda.is_available() else "forkserver"  # CUDA does not survive a fork
    started = start_processes(_rank, (ranks, store.port, main, argv), ranks, join=False, start_method=method)
    assert started is not None
    try:
        while not started.join():
            pass
    except ProcessExitedException:
        return False
    finally:
        for process in started.processes:  # after Ctrl-C they would outlive the store that they met in
            process.kill()
    return True


def last_row(metrics: Path) -> dict[str, Any]:
    """Empty if the file is missing or its last line is torn."""
    try:
        return json.loads(metrics.read_text().splitlines()[-1])
    except (OSError, ValueError, IndexError):
        return {}


def _rank(rank: int, ranks: int, port: int, main: Callable[[list[str]], None], argv: list[str]) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
    os.environ.update({name: str(value) for name, value in (place | store).items()})
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    main(argv)
