"""Moves bytes with stock `torch.distributed` calls, and writes them in the ledger."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp8.comm.hosts import has_nccl
from fp8.comm.ledger import Ledger
from fp8.comm.pending import Steps

# torch 2.13 renamed these two and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_UNTIMED = contextlib.nullcontext()


class LinkError(RuntimeError):
    """A transfer failed or timed out, most often because another rank died or froze."""


class Transport:
    """One process group. Peers are ranks within it, and `operation` is the ledger's name for a transfer."""

    def __init__(
        self, group: dist.ProcessGroup, name: str, ledger: Ledger | None, hosts: Sequence[int] | None
    ) -> None:
        self.group, self.name, self.ledger = group, name, ledger
        self.rank, self.size = group.rank(), group.size()
        self.hosts = list(hosts) if hosts is not None else [0] * self.size
        self._has_nccl = has_nccl(group)
        self._next = (self.rank + 1) % self.size  # to which the backends' ring algorithms send everything

    def is_nccl(self, x: Tensor) -> bool:
        return self._has_nccl and not x.is_cpu

    def outgoing(self, x: Tensor) -> Tensor:
        """gloo moves host memory only, so a GPU's messages are staged there."""
        return x.cpu() if x.is_cuda and not self._has_nccl else x

    def incoming(self, out: Tensor) -> Tensor:
        """Where to receive what belongs in `out`. Pass both to `deliver` afterwards."""
        return torch.empty_like(out, device="cpu") if out.is_cuda and not self._has_nccl else out

    @staticmethod
    def deliver(received: Tensor, out: Tensor) -> Tensor:
        return out if received is out else out.copy_(received)

    def exchange(self, messages: Tensor, peers: Sequence[int], operation: str) -> Steps[Tensor]:
        """Sends row i of [k, bytes] to `peers[i]` (ascending), and returns the rows that they sent here."""
        if messages.is_cuda and not self._has_nccl:
            return (yield from self.exchange(messages.cpu(), peers, operation)).to(messages.device)
        out = torch.empty_like(messages)
        # Empty splits reach a part of the group without a new communicator for it.
        splits = None if len(peers) == self.size else _splits(tuple(peers), self.size)
        work = dist.all_to_all_single(out, messages, splits, splits, group=self.group, async_op=True)
        for peer in peers:
            self.count_bytes(operation, peer, messages.shape[1])
        yield
        self.wait([work], operation, messages, peers)
        return out

    def deal(self, rows: Tensor, sent: list[int], received: list[int], operation: str) -> Steps[Tensor]:
        """Sends `sent[i]` of the rows to member i, and returns the `received[i]` that each sent here."""
        if rows.is_cuda and not self._has_nccl:
            return (yield from self.deal(rows.cpu(), sent, received, operation)).to(rows.device)
        out = rows.new_empty(sum(received), rows.shape[1])
        work = dist.all_to_all_single(out, rows, received, sent, group=self.group, async_op=True)
        for peer, count in enumerate(sent):
            self.count_bytes(operation, peer, count * rows.shape[1] * rows.itemsize)
        yield
        self.wait([work], operation, rows, range(self.size))
        return out

    def gather(self, message: Tensor, out: Tensor, operation: str) -> Steps[Tensor]:
        """Fills `out`, [size, bytes], with every member's message."""
        if out.is_cuda and not self._has_nccl:
            return out.copy_((yield from self.gather(message.cpu(), self.incoming(out), operation)))
        work = _all_gather(out.view(-1), message.view(-1), group=self.group, async_op=True)
        self.count_bytes(operation, self._next, (self.size - 1) * message.nbytes)
        yield
        self.wait([work], operation, message, range(self.size))
        return out

    def all_reduce(self, x: Tensor, op: Any, operation: str) -> Steps[Tensor]:
        """The backend's own reduction, in place."""
        if x.is_cuda and not self._has_nccl:
            return x.copy_((yield from self.all_reduce(x.cpu(), op, operation)))
        work = dist.all_reduce(x, op, group=self.group, async_op=True)
        self.count_bytes(operation, self._next, 2 * (self.size - 1) * x.nbytes // self.size)
        yield
        self.wait([work], operation, x, range(self.size))
        return x

    def reduce_scatter(self, chunks: Tensor, operation: str) -> Steps[Tensor]:
        """NCCL's own reduction of [size, n]. gloo's is an all-reduce inside, at twice the bytes."""
        out = chunks.new_empty(chunks.shape[1])
        work = _reduce_scatter(out, chunks.view(-1), group=self.group, async_op=True)
        self.count_bytes(operation, self._next, (self.size - 1) * out.nbytes)
        yield
        self.wait([work], operation, chunks, range(self.size))
        return out

    def count_call(self, operation: str) -> None:
        if self.ledger is not None:
            self.ledger.entry(self.name, operation).calls += 1

    def count_bytes(self, operation: str, peer: int, nbytes: int) -> None:
        if self.ledger is not None and peer != self.rank:
            traffic = self.ledger.entry(self.name, operation)
            traffic.bytes += nbytes
            traffic.bytes_between_hosts += nbytes * (self.hosts[peer] != self.hosts[self.rank])

    def wait(self, works: Iterable[Any], operation: str, buffer: Tensor, peers: Iterable[int]) -> None:
        ledger = self.ledger
        timer = (
            _UNTIMED
            if ledger is None
            else ledger.waiting(self.name, operation, self._has_nccl and not buffer.is_cpu)
        )
        try:
            with timer:
                for work in works:
                    work.wait()
        except RuntimeError as error:
            ranks = [dist.get_global_rank(self.group, peer) for peer in peers if peer != self.rank]
            raise LinkError(
                f"rank {dist.get_rank()} was waiting for {operation} on the {self.name} link with "
                f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}: {str(error).strip().splitlines()[0]}"
            ) from error


@functools.lru_cache(maxsize=64)
def _splits(peers: tuple[int, ...], size: int) -> list[int]:
    return [int(rank in peers) for rank in range(size)]
