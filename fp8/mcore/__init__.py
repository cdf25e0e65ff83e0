"""FP8 layers and links for Megatron Core."""

import sys

from fp8.mcore.compat import cpu
from fp8.mcore.compat.cpu import enable_cpu_ranks
from fp8.mcore.layers import attention, linear, norm, vocabulary
from fp8.mcore.layers.linear import ColumnParallelLinear, RowParallelLinear
from fp8.mcore.parallel import links, p2p
from fp8.mcore.parallel.links import Links
from fp8.mcore.parallel.p2p import P2PCommunicator
from fp8.mcore.spec import block_spec

for _module in (cpu, attention, linear, norm, vocabulary, links, p2p):  # as release 0.1 names them
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module

__all__ = [
    "ColumnParallelLinear",
    "Links",
    "P2PCommunicator",
    "RowParallelLinear",
    "block_spec",
    "enable_cpu_ranks",
]
