"""Starts this process as one rank: its device, Megatron Core's process groups, and the links."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from fp8.mcore import Links, enable_cpu_ranks
from megatron.trainer.config.run import RunConfig
from megatron.trainer.errors import UserError


@dataclass(frozen=True)
class Rank:
    device: torch.device
    backend: str
    links: Links

    @property
    def is_first(self) -> bool:
        return self.links.world.rank == 0


@contextlib.contextmanager
def join(config: RunConfig) -> Iterator[Rank]:
    """Joins torchrun's ranks, or runs alone. A process group that already exists is used and left up."""
    parallel = config.parallel
    device, backend = _choose_device(config)
    if config.training.deterministic_mode:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    owned = not dist.is_initialized()
    if owned:
        timeout = datetime.timedelta(minutes=parallel.distributed_timeout_minutes)
        if "RANK" in os.environ:
            dist.init_process_group(backend, timeout=timeout)
        else:
            dist.init_process_group(backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tensor_model_parallel_size,
        pipeline_model_parallel_size=parallel.pipeline_model_parallel_size,
        virtual_pipeline_model_parallel_size=parallel.virtual_stages(config.model.num_layers),
        distributed_timeout_minutes=parallel.distributed_timeout_minutes,
        create_gloo_process_groups=False,
    )
    rank = Rank(device, backend, Links.create(config.precision.fp8_links, device))
    yield rank
    # Only after success: a rank that failed must not wait for others, which may be waiting for it.
    rank.links.world.all_reduce_exact(torch.zeros(1, device=device)).item()
    parallel_state.destroy_model_parallel()
    if owned:
        dist.destroy_process_group()


def _choose_device(config: RunConfig) -> tuple[torch.device, str]:
    backend = config.parallel.distributed_backend
    if not torch.cuda.is_available():
        if backend == "nccl":
            config.notices.append(
                "--distributed-backend nccl needs a GPU, and none was found; using gloo on the CPU"
            )
        enable_cpu_ranks()
        return torch.device("cpu"), "gloo"
    here, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if here > gpus > 0 and backend != "gloo":
        raise UserError(
            f"{here} ranks started on a host with {gpus} GPUs; start {gpus}, or let them share with "
            "--distributed-backend gloo"
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    torch.cuda.set_device(device)
    return device, backend or "nccl"
