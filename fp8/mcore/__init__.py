"""FP8 layers, pipeline sends and optimizer for Megatron Core."""

from fp8.mcore.cpu import enable_cpu_ranks
from fp8.mcore.linear import ColumnParallelLinear, RowParallelLinear
from fp8.mcore.links import Links
from fp8.mcore.p2p import P2PCommunicator
from fp8.mcore.spec import block_spec

__all__ = [
    "ColumnParallelLinear",
    "Links",
    "P2PCommunicator",
    "RowParallelLinear",
    "block_spec",
    "enable_cpu_ranks",
]
