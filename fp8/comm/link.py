"""Collectives and point-to-point transfers on one process group, in FP8 or in the tensors' own type.

Nothing is ever summed in FP8. A reduce-scatter is quantize, all-to-all, and a sum in FP32 in rank order; an
all-reduce is that and an all-gather, or between two ranks one swap of their whole tensors. Every rank decodes
the same messages, its own included, so all end with the same bits.
"""

import copy
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fp8.comm.codec import VALUES_PER_SCALE, FP8Codec, PlainCodec, round_up
from fp8.comm.hosts import HostGroups, members_per_host
from fp8.comm.ledger import Ledger, Work
from fp8.comm.pending import Pending, Steps
from fp8.comm.transport import Reduction, Transport
from fp8.kernels.operand import SEGMENT
from fp8.kernels.packing import pack, unpack
from fp8.scaled_tensor import ScaledTensor


class Link:
    """Every method starts its operation and returns a `Pending`; the input must not change until that is done.

    `name` is the link's name in `ledger`. `hosts` has a number for each member's host (see `find_hosts`).
    Without FP8 the backend sums, in the tensors' type. With `wide_sums`, 16-bit tensors are summed here in FP32.
    `corrected` is `FP8Codec`'s, and `time_every` is `Transport`'s. A sum by hosts uses `host_groups` if they are
    given, and otherwise sends from member to member.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        *,
        fp8: bool = True,
        name: str = "default",
        ledger: Ledger | None = None,
        hosts: Sequence[int] | None = None,
        wide_sums: bool = False,
        corrected: bool = False,
        host_groups: HostGroups | None = None,
        time_every: int = 1,
    ) -> None:
        self.fp8 = fp8
        self._wide_sums = wide_sums
        self.codec = FP8Codec(corrected) if fp8 else PlainCodec()
        self.transport = Transport(group, name, ledger, hosts, time_every=time_every)
        self.rank = group.rank()
        self.size = group.size()
        local = members_per_host(self.transport.hosts)
        # Otherwise every member would send its own copy of each remote chunk between the hosts, which at four
        # members a host is more than a BF16 ring sends.
        self.sums_by_host = 1 < local < self.size
        place = self.rank % local
        self._within_host = range(self.rank - place, self.rank - place + local)
        self._across_hosts = range(place, self.size, local)
        if host_groups is not None:
            self.transport.subgroups[self._within_host] = host_groups.within
            self.transport.subgroups[self._across_hosts] = host_groups.across
        self._one_for_each_other = [int(member != self.rank) for member in range(self.size)]

    def __deepcopy__(self, memo: dict[int, object]) -> "Link":
        return self  # a process group cannot be copied, and Megatron deep-copies specs and configs

    def without_fp8(self) -> "Link":
        """One among the same members that rounds nothing, and counts nothing."""
        plain = copy.copy(self)
        plain.fp8 = False
        plain.codec = PlainCodec()
        plain.transport = copy.copy(self.transport)
        plain.transport.ledger = None
        return plain

    def all_gather(self, x: Tensor) -> Pending[Tensor]:
        """Joins the members' tensors along dimension 0."""
        return self._start("all_gather", x, self._all_gather(x, x.dtype, "all_gather"))

    def all_to_all(self, x: Tensor) -> Pending[Tensor]:
        """Sends `x[i]` to member i, and returns what each sent here, in the same shape. The own part is not rounded."""
        if x.dim() == 0 or len(x) != self.size:
            raise ValueError(
                f"a tensor of shape {tuple(x.shape)} does not have one part for each of {self.size} ranks"
            )
        return self._start("all_to_all", x, self._all_to_all(x))

    def all_to_all_rows(self, rows: Tensor, sent: list[int], received: list[int]) -> Pending[Tensor]:
        """An all-to-all of a matrix's rows as they are: `sent[i]` go to member i, and `received[i]` come from it."""
        return self._start("all_to_all", rows, self.transport.deal(rows, sent, received, "all_to_all"))

    def gather_messages(self, message: Tensor, messages: Tensor | None = None) -> Pending[Tensor]:
        """Gathers bytes as they are, into [size, bytes]: `messages`, or a new tensor."""
        self.transport.count_call("all_gather")
        if messages is None:
            messages = message.new_empty(self.size, message.numel())
        return Pending(self.transport.gather(message, messages, "all_gather"))

    def gather_scaled(self, own: ScaledTensor) -> Pending[ScaledTensor]:
        """Joins the rows of FP8 matrices as they are. Each has whole blocks, or all have the same single scale."""
        self.transport.count_call("all_gather")
        return Pending(self._gather_scaled(own))

    def exchange(self, parts: Tensor) -> Pending[Tensor]:
        """The part of a reduce-scatter that needs nothing of this member's own slice.

        Sends `parts`, [size - 1, ...], to the other members in order. Returns [k, ...] that add up to what they sent.
        """
        self.transport.count_call("reduce_scatter")
        if self.fp8:
            return Pending(self._trade_in_fp8(parts))
        counts = self._one_for_each_other
        return Pending(self.transport.deal(parts, counts, counts, "reduce_scatter"))

    def reduce_scatter(self, x: Tensor, multiplier: float = 1.0) -> Pending[Tensor]:
        """Sums over the members, times `multiplier`, and returns this member's slice of dimension 0."""
        if x.dim() == 0 or x.shape[0] % self.size:
            raise ValueError(
                f"cannot scatter a tensor of shape {tuple(x.shape)} evenly over {self.size} ranks"
            )
        if self._sums_itself(x) or not self.transport.is_nccl(x) or not x.numel():
            steps = self._scatter_and_sum(x, multiplier)
            transfers = 2 if self.sums_by_host else 1
        else:
            steps = self._reduce_scatter_by_backend(x, multiplier)
            transfers = 1
        return self._start("reduce_scatter", x, steps, multiplier, transfers=transfers)

    def all_reduce(self, x: Tensor, multiplier: float = 1.0) -> Pending[Tensor]:
        """Sums over the members, times `multiplier`. Where the backend sums, it does so in `x` itself."""
        transfers = 1
        if self._sums_itself(x) and self.size > 2:
            transfers = 3 if self.sums_by_host else 2
        return self._start("all_reduce", x, self._all_reduce(x, multiplier), multiplier, transfers=transfers)

    def all_reduce_exact(self, x: Tensor, op: Reduction = dist.ReduceOp.SUM) -> Tensor:
        """Reduces a small tensor in place and in its own type, whatever the link carries, and waits."""
        return self._start("all_reduce", x, self.transport.all_reduce(x, op, "all_reduce")).wait()

    def raise_to_largest(self, x: Tensor) -> None:
        self.all_reduce_exact(x, dist.ReduceOp.MAX)

    def pack(self, x: Tensor, peer: int) -> Tensor:
        """The message that carries `x` to `peer`, ready for a point-to-point call."""
        message = self.codec.encode(_as_rows(x, 1), x.dtype)[0]
        self.transport.count_call("send")
        self.transport.count_bytes("send", peer, len(message))
        return self.transport.outgoing(message)

    def unpack(self, out: Tensor) -> tuple[Tensor, Pending[Tensor]]:
        """A buffer for the message that fills the contiguous `out`, and what to wait on once it has come."""
        values = out.detach().view(1, -1)
        inbox = self.codec.inbox(values)
        message = inbox[0]
        buffer = self.transport.incoming(message)

        def steps() -> Steps[Tensor]:
            yield
            self.transport.deliver(buffer, message)
            self.codec.decode(inbox, values)
            return out

        self.transport.count_call("recv")
        return buffer, Pending(steps())

    def send(self, x: Tensor, peer: int, tag: int = 0) -> Pending[None]:
        message = self.pack(x, peer)
        group = self.transport.group
        work = dist.isend(message, dist.get_global_rank(group, peer), group, tag)
        assert work is not None  # as it would be outside the group
        return Pending(self.await_transfer([work], "send", message, peer))

    def recv(self, out: Tensor, peer: int, tag: int = 0) -> Pending[None]:
        buffer, decoding = self.unpack(out)
        group = self.transport.group
        work = dist.irecv(buffer, dist.get_global_rank(group, peer), group, tag)
        assert work is not None
        return Pending(self.await_transfer([work], "recv", buffer, peer, then=decoding))

    def await_transfer(
        self,
        works: Sequence[Work],
        operation: str,
        buffer: Tensor,
        peer: int,
        then: Pending[Tensor] | None = None,
    ) -> Steps[None]:
        yield
        self.transport.wait(works, operation, buffer, [peer])
        if then is not None:
            then.wait()

    def _sums_itself(self, x: Tensor) -> bool:
        return self.fp8 or (self._wide_sums and x.itemsize < 4)

    def _start(
        self, operation: str, x: Tensor, steps: Steps[Tensor], multiplier: float = 1.0, transfers: int = 1
    ) -> Pending[Tensor]:
        if self.size == 1:
            return Pending.finished(x if multiplier == 1 else x * multiplier)
        self.transport.count_call(operation)
        return Pending(steps, transfers)

    def _gather_scaled(self, own: ScaledTensor) -> Steps[ScaledTensor]:
        data = own.data.new_empty(self.size * own.data.shape[0], own.data.shape[1])
        scale = own.scale
        scales = None
        repack = own.packed and own.data.shape[0] % SEGMENT  # the members' rows share tiles
        if own.block is not None:
            part = unpack(scale, *own.shape).contiguous() if repack else scale
            scale = part.new_empty(self.size * part.shape[0], *part.shape[1:])
            scales = Pending(self.transport.gather(part, scale, "all_gather"))
        yield from self.transport.gather(own.data.view(torch.uint8), data.view(torch.uint8), "all_gather")
        if scales is not None:
            scales.wait()
        return ScaledTensor(data, pack(scale) if repack else scale, own.block)

    def _all_to_all(self, x: Tensor) -> Steps[Tensor]:
        chunks = _as_rows(x, self.size)
        received = yield from self.transport.exchange(
            self.codec.encode(chunks, x.dtype), range(self.size), "all_to_all"
        )
        if not self.fp8:
            return received.view(x.dtype).view(x.shape)
        out = torch.empty_like(chunks)
        self.codec.decode(received, out)
        out[self.rank] = chunks[self.rank]
        return out.view(x.shape)

    def _trade_in_fp8(self, parts: Tensor) -> Steps[Tensor]:
        chunks = parts.flatten(1)
        counts = self._one_for_each_other
        messages = self.codec.encode(chunks, parts.dtype)
        received = yield from self.transport.deal(messages, counts, counts, "reduce_scatter")
        total = self.codec.sum(received, chunks.shape[1], parts.dtype, multiplier=1.0, dtype=parts.dtype)
        return total.view(1, *parts.shape[1:])

    def _all_gather(self, x: Tensor, dtype: torch.dtype, operation: str) -> Steps[Tensor]:
        out = torch.empty(self.size, x.numel(), dtype=dtype, device=x.device)
        if x.numel():
            message = self.codec.encode(_as_rows(x, 1), dtype)[0]
            messages = yield from self.transport.gather(message, self.codec.inbox(out), operation)
            self.codec.decode(messages, out)
        return out.view(self.size * len(x), *x.shape[1:]) if x.dim() else out.view(-1)

    def _scatter_and_sum(self, x: Tensor, multiplier: float) -> Steps[Tensor]:
        shape = (len(x) // self.size, *x.shape[1:])
        if not x.numel():
            return x.new_empty(shape)
        total = yield from self._sum(_as_rows(x, self.size), multiplier, x.dtype, "reduce_scatter")
        return total.view(shape)

    def _reduce_scatter_by_backend(self, x: Tensor, multiplier: float) -> Steps[Tensor]:
        total = yield from self.transport.reduce_scatter(x.contiguous(), "reduce_scatter")
        return total if multiplier == 1 else total.mul_(multiplier)

    def _all_reduce(self, x: Tensor, multiplier: float) -> Steps[Tensor]:
        if not x.numel():
            return x
        if not self._sums_itself(x):
            total = yield from self.transport.all_reduce(x.contiguous(), dist.ReduceOp.SUM, "all_reduce")
            return total if multiplier == 1 else total.mul_(multiplier)
        if self.size == 2:  # the same bytes as the general way, in one transfer and with one rounding
            message = self.codec.encode(_as_rows(x, 1), x.dtype)[0]
            both = yield from self.transport.gather(message, message.new_empty(2, len(message)), "all_reduce")
            total = self.codec.sum(both, x.numel(), x.dtype, multiplier=multiplier, dtype=x.dtype)
            return total.view(x.shape)
        # Chunks end where scales do, so that neighbours in `x` share a scale as they would in any message.
        values = x.detach().reshape(-1)
        padding = round_up(x.numel(), self.size * VALUES_PER_SCALE) - x.numel()
        chunks = _as_rows(torch.nn.functional.pad(values, (0, padding)) if padding else values, self.size)
        part = yield from self._sum(chunks, multiplier, torch.float32, "all_reduce")
        return (yield from self._all_gather(part, x.dtype, "all_reduce"))[: x.numel()].view(x.shape)

    def _sum(self, chunks: Tensor, multiplier: float, dtype: torch.dtype, operation: str) -> Steps[Tensor]:
        """The sum over members of their `chunks[self.rank]`."""
        count = chunks.shape[1]
        sent = chunks.dtype
        peers = range(self.size)
        if self.sums_by_host:
            local = len(self._within_host)
            hosts = len(self._across_hosts)
            by_place = chunks.view(hosts, local, count).transpose(0, 1).reshape(self.size, count)
            messages = self.codec.encode(by_place, sent).view(local, -1)
            received = yield from self.transport.exchange(messages, self._within_host, operation)
            chunks = self.codec.sum(
                received.view(local, hosts, -1), count, sent, multiplier=1.0, dtype=torch.float32
            )
            peers = self._across_hosts
        received = yield from self.transport.exchange(self.codec.encode(chunks, sent), peers, operation)
        return self.codec.sum(received, count, sent, multiplier=multiplier, dtype=dtype)


def _as_rows(x: Tensor, rows: int) -> Tensor:
    return x.detach().contiguous().view(rows, -1)


class LoneLink(Link):
    """Of a rank with itself, for a layer that takes links and is not cut. It has no group, and sends nothing."""

    def __init__(self) -> None:
        self.fp8 = False
        self.rank = 0
        self.size = 1
