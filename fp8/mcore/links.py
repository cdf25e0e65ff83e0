"""The links of one rank, on Megatron Core's process groups."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from fp8.comm import Ledger, Link
from fp8.comm.hosts import find_hosts
from fp8.kernels.tensor_cores import target_of
from fp8.target import Target

FP8_LINKS = ("tp", "tp-gather", "pp", "dp")


@dataclass(frozen=True)
class Links:
    """In the ledger these are `tp`, `pp` and `dp`, and `other` for the last four."""

    ledger: Ledger
    tp_gather: Link  # the layers' all-gathers
    tp_reduce: Link  # the layers' reduce-scatters and all-reduces
    pp: Link
    dp: Link
    vocab: Link  # the embedding, the head, the loss and replicated gradients, over TP; never FP8
    tied: Link | None  # the two copies of a tied embedding; None between the first and last stages
    stage: Link  # all ranks of this pipeline stage; never FP8
    world: Link  # never FP8
    target: Target | None = None  # what this rank's layers are built for, if not the device of their tensors

    @classmethod
    def create(
        cls,
        fp8: Collection[str],
        device: torch.device,
        target: Target | None = None,
        hosts: Sequence[int] | None = None,
    ) -> "Links":
        """`fp8` names those of `FP8_LINKS` that carry FP8. Every rank must call it, after `parallel_state` is up.

        A dry run gives the `target` and each rank's host; otherwise they are found out.
        """
        if unknown := set(fp8) - set(FP8_LINKS):
            raise ValueError(f"unknown links {sorted(unknown)}; the links are {', '.join(FP8_LINKS)}")
        target = target or target_of(device)
        world: Any = dist.group.WORLD
        ledger, hosts = Ledger(), hosts or find_hosts(world, device)

        def link(group: dist.ProcessGroup, name: str, in_fp8: bool = False) -> Link:
            members = [hosts[rank] for rank in dist.get_process_group_ranks(group)]
            # A ring rounds at every rank, and only data parallelism has hundreds of them.
            return Link(group, fp8=in_fp8, name=name, ledger=ledger, hosts=members, wide_sums=name == "dp")

        tensor = parallel_state.get_tensor_model_parallel_group()
        pipeline = parallel_state.get_pipeline_model_parallel_group()
        embedding = parallel_state.get_embedding_group(check_initialized=False)
        # NCCL needs all of a group's members in its first call, and a pipeline's first send has only two.
        Link(pipeline, fp8=False).all_reduce_exact(torch.zeros(1, device=device))
        return cls(
            ledger=ledger,
            tp_gather=link(tensor, "tp", "tp" in fp8 or "tp-gather" in fp8),
            tp_reduce=link(tensor, "tp", "tp" in fp8),
            pp=link(pipeline, "pp", "pp" in fp8),
            dp=link(parallel_state.get_data_parallel_group(), "dp", "dp" in fp8),
            vocab=link(tensor, "other"),
            tied=None if embedding is None else link(embedding, "other", "pp" in fp8),
            stage=link(parallel_state.get_tensor_and_data_parallel_group(), "other"),
            world=link(world, "other"),
            target=target,
        )
