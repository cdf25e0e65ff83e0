"""The machines that a run is planned for."""

from dataclasses import dataclass

from megatron.trainer.config.flags import flag
from megatron.trainer.model.costs import EFFICIENCY, GPU, GPUS


@dataclass
class Cluster:
    """Cluster.

    A field left at 0 is derived: from the layout for `nodes`, and from the kind of GPU for the others.
    """

    nodes: int = flag(
        0, "hosts; the fewest that hold TP x PP x CP if left out", aliases=["--nnodes"], at_least=1
    )
    gpus_per_node: int = flag(8, "ranks on each host", at_least=1)
    gpu: str = flag("H100", "kind of GPU", choices=list(GPUS))
    gpu_memory_gb: float = flag(0, "memory of one GPU, if not that of its kind", at_least=0.001)
    intra_node_bandwidth: float = flag(
        0, "GB/s that one GPU can send to the others of its host, if not that of its kind", at_least=0.001
    )
    inter_node_bandwidth: float = flag(
        100, "GB/s that one host can send to the others, over all its network cards", at_least=0.001
    )
    efficiency: float = flag(
        EFFICIENCY,
        "share of its nominal rate that a GEMM, the memory or a link reaches",
        at_least=0.01,
        below=1,
    )

    def __post_init__(self) -> None:
        self.gpu_memory_gb = self.gpu_memory_gb or self.kind.memory_gb
        self.intra_node_bandwidth = self.intra_node_bandwidth or self.kind.link_gb_per_second

    @property
    def kind(self) -> GPU:
        return GPUS[self.gpu]

    @property
    def world_size(self) -> int:
        return self.nodes * self.gpus_per_node
