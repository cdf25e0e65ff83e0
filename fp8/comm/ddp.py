"""FP8 gradient averaging for PyTorch's `DistributedDataParallel`."""

from collections import deque

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from fp8.comm.codec import VALUES_PER_SCALE, round_up
from fp8.comm.functional import reducing_link
from fp8.comm.link import Link
from fp8.comm.pending import Pending, Steps


class HookState:
    """The state to register with `all_reduce_hook`. `group` must be the one that the model was given."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.in_flight: deque[Pending[None]] = deque()


def all_reduce_hook(state: HookState | dist.ProcessGroup | None, bucket: dist.GradBucket) -> Future[Tensor]:
    """Use as `model.register_comm_hook(fp8.comm.HookState(), fp8.comm.all_reduce_hook)`.

    An all-reduce is several transfers. Starting the later ones from completion callbacks would order them
    differently on different ranks, so each call moves the earlier buckets on by one transfer, and the last
    bucket finishes them all. Given a process group or None as its state, it finishes each bucket at once.
    """
    kept = state if isinstance(state, HookState) else HookState(state)
    for pending in kept.in_flight:
        pending.advance()
    buffer = bucket.buffer()
    future: Future[Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
    sizes = [gradient.numel() for gradient in bucket.gradients()]
    kept.in_flight.append(Pending(_average(reducing_link(kept.group, buffer.device), buffer, sizes, future)))
    while kept.in_flight and (kept.in_flight[0].done or bucket.is_last() or kept is not state):
        kept.in_flight.popleft().wait()
    return future


def _average(link: Link, buffer: Tensor, sizes: list[int], future: Future[Tensor]) -> Steps[None]:
    if buffer.is_sparse:
        raise TypeError("sparse gradients cannot be averaged in FP8; build the embedding with sparse=False")
    # Each gradient starts a new scale: its neighbour in the bucket may be a million times larger.
    spaced = [round_up(size, VALUES_PER_SCALE) for size in sizes]
    staged, gradients = buffer.new_zeros(sum(spaced)), list(buffer.split(sizes))

    def parts(flat: Tensor) -> list[Tensor]:
        return [part[:size] for part, size in zip(flat.split(spaced), sizes, strict=True)]

    torch._foreach_copy_(parts(staged), gradients)
    torch._foreach_copy_(gradients, parts((yield from link.all_reduce(staged, 1 / link.size).steps())))
    future.set_result(buffer)
