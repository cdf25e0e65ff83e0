"""FP8 on the wire, over stock NCCL and gloo."""

from fp8.comm.ddp import HookState, all_reduce_hook
from fp8.comm.functional import all_gather, all_reduce, irecv, isend, recv, reduce_scatter, send
from fp8.comm.ledger import Ledger, Traffic
from fp8.comm.link import Link
from fp8.comm.pending import Pending
from fp8.comm.transport import LinkError

__all__ = [
    "HookState",
    "Ledger",
    "Link",
    "LinkError",
    "Pending",
    "Traffic",
    "all_gather",
    "all_reduce",
    "all_reduce_hook",
    "irecv",
    "isend",
    "recv",
    "reduce_scatter",
    "send",
]
