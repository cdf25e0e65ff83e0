"""The links of one rank, on Megatron Core's process groups."""

import datetime
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from fp8 import mesh
from fp8.comm import Ledger, Link
from fp8.comm.hosts import HostGroups, find_hosts, members_per_host
from fp8.kernels.tensor_cores import target_of
from fp8.target import Target


@dataclass(frozen=True)
class Links:
    """This rank's place in `fp8.mesh`."""

    ledger: Ledger
    tp_gather: Link  # the layers' all-gathers
    tp_reduce: Link  # the layers' reduce-scatters and all-reduces
    pp: Link
    dp: Link  # DP x CP: the gradients and the optimizer's shards
    vocab: Link  # the embedding, the head, the loss and replicated gradients, over TP; never FP8
    tied: Link | None  # the two copies of a tied embedding; None between the first and last stages
    stage: Link  # all ranks of this pipeline stage; never FP8
    homes: Link  # the same ranks, for gradients and updates of whole matrices
    world: Link  # never FP8
    target: Target | None = None  # what this rank's layers are built for, if not the device of their tensors
    cp: Link | None = None  # the ranks that hold parts of one sample; None without context parallelism
    samples: Link | None = None  # then also the ranks that read different samples
    # These are None without experts. The members of the first two hold all of a layer's, once: EP x expert TP.
    ep_dispatch: Link | None = None
    ep_combine: Link | None = None
    expert_dp: Link | None = None  # the ranks that hold the same part of the same experts
    expert_tp: Link | None = None  # the ranks that hold the parts of the same experts; never FP8
    # These divide `dp` and `expert_dp`, and are None with one instance of the optimizer.
    shards: Link | None = None  # the ranks of this instance
    instances: Link | None = None  # the ranks that hold the same shard in each
    expert_shards: Link | None = None
    expert_instances: Link | None = None
    device: torch.device | None = None

    @classmethod
    def create(
        cls,
        fp8: Collection[str],
        device: torch.device,
        target: Target | None = None,
        hosts: Sequence[int] | None = None,
        context_size: int = 1,
        timeout: datetime.timedelta | None = None,
        experts: bool = False,
        instances: int = 1,
        fp8_tied: bool = True,
    ) -> "Links":
        """`fp8` names those of `mesh.FP8_CHOICES` that carry FP8. Every rank calls it, after `parallel_state` is up.

        A dry run gives the `target` and each rank's host; otherwise they are found out. `context_size` of Megatron's
        data-parallel ranks share each sample. A model with `experts` needs their links too. The optimizer's
        state is held `instances` times. Without `fp8_tied`, `pp` leaves the sum of a tied embedding's gradients wide.
        """
        if unknown := set(fp8) - set(mesh.FP8_CHOICES):
            raise ValueError(f"unknown links {sorted(unknown)}; the links are {', '.join(mesh.FP8_CHOICES)}")
        target = target or target_of(device)
        world = dist.group.WORLD
        assert world is not None
        ledger = Ledger()
        hosts = hosts or find_hosts(world, device)
        host_groups: dict[tuple[int, ...], HostGroups | None] = {}  # by the ranks that they divide

        def link(group: dist.ProcessGroup, kind: mesh.LinkKind) -> Link:
            members = tuple(dist.get_process_group_ranks(group))
            if kind.wide_sums and members not in host_groups:  # the gradients' links
                host_groups[members] = _host_groups(members, hosts, timeout)
            stays_wide = kind is mesh.LINKS["tied"] and not fp8_tied
            return Link(
                group,
                fp8=not (stays_wide or set(fp8).isdisjoint(kind.fp8_with)),
                name=kind.counted_as,
                ledger=ledger,
                hosts=[hosts[rank] for rank in members],
                wide_sums=kind.wide_sums,
                corrected=kind.corrected,
                host_groups=host_groups.get(members),
                time_every=kind.time_every,
            )

        def group_of(name: str, kind: mesh.LinkKind) -> dist.ProcessGroup | None:
            """None if this run, or this rank, has no such link."""
            if kind.cut_from is None:
                if kind.group.startswith("expert_") and not experts:
                    return None
                options = {"check_initialized": False} if name == "tied" else {}
                return getattr(parallel_state, f"get_{kind.group}_group")(**options)
            whole = links[kind.cut_from]
            if whole is None:
                return None
            within = kind.group in (mesh.WITHIN_SAMPLE, mesh.WITHIN_INSTANCE)
            if kind.group in (mesh.WITHIN_SAMPLE, mesh.ACROSS_SAMPLES):
                return _cut_from(whole, context_size, within, timeout) if context_size > 1 else None
            return _cut_from(whole, whole.size / instances, within, timeout) if instances > 1 else None

        links: dict[str, Any] = {}  # by field; whether it may be None differs among them
        for name, kind in mesh.LINKS.items():
            group = group_of(name, kind)
            links[name] = None if group is None else link(group, kind)
        # NCCL needs all of a group's members in its first call, and a pipeline's first send has only two.
        Link(links["pp"].transport.group, fp8=False).all_reduce_exact(torch.zeros(1, device=device))
        return cls(ledger=ledger, world=link(world, mesh.LinkKind("")), target=target, device=device, **links)

    def without_fp8(self) -> "Links":
        """For work beside the training steps: see `Link.without_fp8`."""
        links: dict[str, Any] = {
            name: x.without_fp8() for name, x in vars(self).items() if isinstance(x, Link)
        }
        return replace(self, **links)

    def along(self, axis: str) -> Link:
        return getattr(self, mesh.AXES[axis])

    @property
    def axes(self) -> tuple[str, ...]:
        return mesh.axes_in_use(self.cp.size if self.cp else 1, self.ep_dispatch is not None)

    @property
    def readers(self) -> Link:
        """Its members read different samples."""
        return self.samples or self.dp

    @property
    def seed(self) -> tuple[int, ...]:
        """Equal on the ranks that share dropout's seed."""
        return tuple(self.along(axis).rank for axis in mesh.SEED_AXES)


def _cut_from(data: Link, run: float, within: bool, timeout: datetime.timedelta | None) -> dist.ProcessGroup:
    """This rank's `run` of neighbours in `data`, or the members that have its place in each run."""
    if run % 1 or data.size % run:
        raise ValueError(f"{data.size} data-parallel ranks cannot be divided into groups of {run:g}")
    cut = _runs if within else _places
    siblings = _siblings(dist.get_process_group_ranks(data.transport.group))
    return _own_group([part for members in siblings for part in cut(members, int(run))], timeout)


def _host_groups(
    members: Sequence[int], hosts: Sequence[int], timeout: datetime.timedelta | None
) -> HostGroups | None:
    """None if these ranks do not sum by hosts. Others of their kind may, so every rank must call it."""
    within: list[list[int]] = []
    across: list[list[int]] = []
    for ranks in _siblings(members):
        local = members_per_host([hosts[rank] for rank in ranks])
        if 1 < local < len(ranks):
            within += _runs(ranks, local)
            across += _places(ranks, local)
    if not within:
        return None
    groups = HostGroups(_own_group(within, timeout), _own_group(across, timeout))
    return None if groups.within is None else groups


def _siblings(members: Sequence[int]) -> list[list[int]]:
    """The members of all groups along one axis. They differ from this rank's only by an offset."""
    stride = members[1] - members[0] if len(members) > 1 else 1
    blocks = _runs(list(range(dist.get_world_size())), stride * len(members))
    return [ranks for block in blocks for ranks in _places(block, stride)]


def _runs(ranks: list[int], length: int) -> list[list[int]]:
    return [ranks[start : start + length] for start in range(0, len(ranks), length)]


def _places(ranks: list[int], length: int) -> list[list[int]]:
    """For each place in a run of this length, the ranks that have it."""
    return [ranks[place::length] for place in range(length)]


def _own_group(groups: list[list[int]], timeout: datetime.timedelta | None) -> dist.ProcessGroup:
    """All ranks make all the groups."""
    return dist.new_subgroups_by_enumeration(groups, timeout=timeout)[0]
