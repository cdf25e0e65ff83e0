"""The mesh of ranks: its axes, each link's group, and who shares what. Nothing else lists the links."""

from typing import NamedTuple

OTHER = "other"


class LinkKind(NamedTuple):
    group: str  # X in Megatron Core's `parallel_state.get_X_group`, or one of the four below
    counted_as: str = OTHER  # in the ledger and the metrics
    fp8_with: tuple[str, ...] = ()  # the values of --fp8-comm that make it carry FP8
    wide_sums: bool = False  # a ring rounds at every rank, which matters in a group of hundreds
    operations: tuple[str, ...] = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send", "recv")
    cut_from: str | None = None  # the link whose group one of those four divides
    corrected: bool = False  # whether its FP8 messages keep outliers exact; see `FP8Codec`
    time_every: int = 1  # on a GPU, one wait in so many is timed, and stands for them all


# To Megatron Core, ranks that hold parts of one sample are data-parallel ranks with shorter samples. So its
# data-parallel group is DP x CP, and these are cut from it: runs of CP neighbours, and every CP-th member.
WITHIN_SAMPLE = "within a sample"
ACROSS_SAMPLES = "across samples"
# In the same way for instances: runs of neighbours that each hold the whole optimizer state once.
WITHIN_INSTANCE = "within an instance"
ACROSS_INSTANCES = "across instances"

# Timing each of TP's ten waits in a layer would cost twenty events. A prime, so that each of the ten has its turn.
_TP_TIME_EVERY = 29
_EXPERTS = "expert_tensor_and_model_parallel"

# By their attributes in `fp8.mcore.Links`.
LINKS = {
    "tp_gather": LinkKind(
        "tensor_model_parallel", "tp", ("tp", "tp-gather"), corrected=True, time_every=_TP_TIME_EVERY
    ),
    "tp_reduce": LinkKind("tensor_model_parallel", "tp", ("tp",), time_every=_TP_TIME_EVERY),
    "pp": LinkKind("pipeline_model_parallel", "pp", ("pp",)),
    # Between a matrix's owners and the one rank of their stage that needs it whole, as Muon does.
    "homes": LinkKind("tensor_and_data_parallel", "dp", ("dp",)),
    "expert_dp": LinkKind("expert_data_parallel", "dp", ("dp",), wide_sums=True),
    "dp": LinkKind("data_parallel", "dp", ("dp",), wide_sums=True),
    "cp": LinkKind(
        WITHIN_SAMPLE, "cp", ("cp",), operations=("all_to_all", "all_reduce", "all_gather"), cut_from="dp"
    ),
    # Tokens and their gradients go out to the experts on the first, and come back on the second.
    "ep_dispatch": LinkKind(_EXPERTS, "ep", ("ep", "ep-dispatch"), operations=("all_to_all",)),
    "ep_combine": LinkKind(_EXPERTS, "ep", ("ep",), operations=("all_to_all",)),
    "expert_tp": LinkKind("expert_tensor_parallel"),
    "samples": LinkKind(ACROSS_SAMPLES, cut_from="dp"),
    "shards": LinkKind(WITHIN_INSTANCE, "dp", ("dp",), wide_sums=True, cut_from="dp"),
    "instances": LinkKind(ACROSS_INSTANCES, "dp", ("dp",), wide_sums=True, cut_from="dp"),
    "expert_shards": LinkKind(WITHIN_INSTANCE, "dp", ("dp",), wide_sums=True, cut_from="expert_dp"),
    "expert_instances": LinkKind(ACROSS_INSTANCES, "dp", ("dp",), wide_sums=True, cut_from="expert_dp"),
    "vocab": LinkKind("tensor_model_parallel"),
    "tied": LinkKind("embedding", fp8_with=("pp",)),
    "stage": LinkKind("tensor_and_data_parallel"),
}
# Each axis, and the link that sums along it.
AXES = {
    kind.counted_as: name
    for name, kind in LINKS.items()
    if kind.counted_as != OTHER and kind.group not in (WITHIN_INSTANCE, ACROSS_INSTANCES)
}
COUNTED = (*AXES, OTHER)
OPTIONAL_AXES = ("cp", "ep")  # a run that does not use one never mentions it
FP8_CHOICES = tuple(dict.fromkeys(choice for kind in LINKS.values() for choice in kind.fp8_with))

# The axis whose members average a gradient, and within an instance each update a shard.
GRADIENTS = "dp"
# The axes along which dropout's seed differs. From one seed, Megatron Core derives the streams of the TP ranks.
SEED_AXES = ("pp", "dp")


def axes_in_use(context_size: int, has_experts: bool = False) -> tuple[str, ...]:
    is_used = {"cp": context_size > 1, "ep": has_experts}
    return tuple(axis for axis in AXES if is_used.get(axis, True))
