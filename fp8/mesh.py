"""The mesh of ranks: its axes, each link's group, and who shares what. Nothing else lists the links."""

from typing import NamedTuple

OTHER = "other"


class LinkKind(NamedTuple):
    group: str  # X in Megatron Core's `parallel_state.get_X_group`
    counted_as: str = OTHER  # in the ledger and the metrics
    fp8_with: tuple[str, ...] = ()  # the values of --fp8-comm that make it carry FP8
    wide_sums: bool = False  # a ring rounds at every rank, which matters in a group of hundreds


# By their attributes in `fp8.mcore.Links`.
LINKS = {
    "tp_gather": LinkKind("tensor_model_parallel", "tp", ("tp", "tp-gather")),
    "tp_reduce": LinkKind("tensor_model_parallel", "tp", ("tp",)),
    "pp": LinkKind("pipeline_model_parallel", "pp", ("pp",)),
    "dp": LinkKind("data_parallel", "dp", ("dp",), wide_sums=True),
    "vocab": LinkKind("tensor_model_parallel"),
    "tied": LinkKind("embedding", fp8_with=("pp",)),
    "stage": LinkKind("tensor_and_data_parallel"),
}
# Each axis, and the link that sums along it.
AXES = {kind.counted_as: name for name, kind in LINKS.items() if kind.counted_as != OTHER}
COUNTED = (*AXES, OTHER)
FP8_CHOICES = tuple(dict.fromkeys(choice for kind in LINKS.values() for choice in kind.fp8_with))

# The link whose members read different samples, that whose members average a gradient, and that whose members
# each update a shard. Context and expert parallelism would pull them apart.
SAMPLES = GRADIENTS = SHARDS = "dp"
# The axes along which dropout's seed differs. From one seed, Megatron Core derives the streams of the TP ranks.
SEED_AXES = ("pp", "dp")
