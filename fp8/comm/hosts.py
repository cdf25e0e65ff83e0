"""Which ranks of a group share a host."""

import hashlib
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist


class HostGroups(NamedTuple):
    """Two parts of a group that spans hosts evenly, for the two hops of a sum."""

    within: dist.ProcessGroup  # the members on this host
    across: dist.ProcessGroup  # the members that have this one's place on each host


def host_name() -> str:
    """This host, and torchrun's number for it: containers and network namespaces can share a name."""
    node = os.environ.get("GROUP_RANK")
    return socket.gethostname() + ("" if node is None else f" (node {node})")


def has_nccl(group: dist.ProcessGroup) -> bool:
    # `get_backend` says "undefined" when torch was left to choose.
    return "nccl" in dist.get_backend_config(group)


def find_hosts(group: dist.ProcessGroup, device: torch.device) -> list[int]:
    """A number for each member's host. Every member must call it."""
    digest = hashlib.blake2b(host_name().encode(), digest_size=7).digest()
    where = device if has_nccl(group) else "cpu"
    hosts = torch.zeros(group.size(), dtype=torch.int64, device=where)
    hosts[group.rank()] = int.from_bytes(digest, "little")
    dist.all_reduce(hosts, group=group)
    return hosts.tolist()


def members_per_host(hosts: Sequence[int]) -> int:
    """How many consecutive members each host has, or 1 if the hosts differ in that or interleave."""
    size = len(hosts) // len(set(hosts))
    even = size * len(set(hosts)) == len(hosts) and all(h == hosts[i - i % size] for i, h in enumerate(hosts))
    return size if even else 1
