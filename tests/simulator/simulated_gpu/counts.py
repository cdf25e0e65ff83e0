"""What a program has asked of the simulated GPU, for tests and benchmarks."""

import contextlib
import ctypes
from typing import NamedTuple

from simulated_gpu.native import simulator


class Counts(NamedTuple):
    """`Counts` of native/simulator.h."""

    launches: int  # of kernels, copies and memsets, apart from the next three
    gemms: int
    attentions: int  # cuDNN's
    transfers: int
    connections: int  # peers that were sent to point to point, in each communicator
    events: int
    syncs: int
    graph_launches: int
    gemm_workspace_bytes: int  # of the last product
    transfer_priority: int  # of the last transfer's stream; lower is more urgent

    def since(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


simulator.simulated_counts.restype = ctypes.POINTER(ctypes.c_int64)
simulator.simulated_max_connections.restype = ctypes.c_char_p


def counts():
    return Counts(*simulator.simulated_counts()[: len(Counts._fields)])


def max_connections():
    """CUDA_DEVICE_MAX_CONNECTIONS as it was at the process's first CUDA call, or None."""
    return simulator.simulated_max_connections().decode() or None


@contextlib.contextmanager
def only_counting():
    """Computes and sends nothing at all. So one rank can be timed without its peers, and without the simulator."""
    simulator.simulated_only_count(True)
    try:
        yield
    finally:
        simulator.simulated_only_count(False)
