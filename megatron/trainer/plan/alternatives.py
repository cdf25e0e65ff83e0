"""Other ways to run the same model and global batch: in another precision, or under another layout."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron.trainer.config.flags import flag_name
from megatron.trainer.config.precision import PrecisionConfig
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.plan.cluster import Cluster
from megatron.trainer.plan.run import Plan, make_plan
from megatron.trainer.support.errors import UserError

# What a suggested layout replaces, so that nothing of the given one lingers in it.
_LAYOUT_FIELDS = (
    "num_layers_per_virtual_pipeline_stage",
    "num_virtual_stages_per_pipeline_rank",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "sequence_parallel",
    "use_distributed_optimizer",
    "overlap_grad_reduce",
    "overlap_param_gather",
    "recompute_granularity",
    "recompute_method",
    "recompute_num_layers",
)
_MICRO_BATCH_SIZES = (1, 2, 4, 8, 16)
_CHUNKS = (1, 2, 4, 5)
_MOST_OF_MEMORY = 0.9  # published runs have needed a tenth more than the estimate


@dataclass(frozen=True)
class Layout:
    flags: str
    plan: Plan


def in_precision(config: RunConfig, **precision: Any) -> RunConfig:
    """The same layout, with these as its only flags of precision."""
    dropped = {field.name for field in dataclasses.fields(PrecisionConfig)}
    values = {name: value for name, value in config.flat().items() if name not in dropped}
    return RunConfig.from_values(values | precision, config.world_size)


def best_layouts(config: RunConfig, vocab_size: int, cluster: Cluster, count: int) -> list[Layout]:
    """The `count` fastest that are estimated to fit, with at most one for each pair of TP and PP sizes."""
    base = {name: value for name, value in config.flat().items() if name not in _LAYOUT_FIELDS}
    base["main_grads_dtype"] = config.given.get("main_grads_dtype")  # the preset follows the micro-batches
    found = []
    for grid in _grids(config, cluster) if count else ():
        # Recomputation only ever costs time, so it is tried where nothing else fits.
        for recompute in ({}, {"recompute_granularity": "full"}):
            if fitting := list(_fitting(base, grid | recompute, vocab_size, cluster)):
                found.append(min(fitting, key=_seconds))
                break
    return sorted(found, key=_seconds)[:count]


def _seconds(layout: Layout) -> float:
    return layout.plan.estimated_step_seconds


def _grids(config: RunConfig, cluster: Cluster) -> Iterator[dict[str, Any]]:
    """TP stays within a host."""
    layers, world = config.model.num_layers, cluster.world_size
    for tp, pp in itertools.product(range(1, cluster.gpus_per_node + 1), range(1, layers + 1)):
        if cluster.gpus_per_node % tp or world % (tp * pp):
            continue
        grid: dict[str, Any] = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
        if layers % pp:  # the two ends, which also have the embedding and the head, take fewer
            ends = layers - (pp - 2) * -(-layers // pp)
            if ends < 2:
                continue
            grid["decoder_first_pipeline_num_layers"] = ends - ends // 2
            grid["decoder_last_pipeline_num_layers"] = ends // 2
        if tp > 1 and config.model.seq_length % tp == 0:
            grid["sequence_parallel"] = True
        if world > tp * pp:
            grid |= dict.fromkeys(
                ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"), True
            )
        yield grid


def _fitting(
    base: dict[str, Any], grid: dict[str, Any], vocab_size: int, cluster: Cluster
) -> Iterator[Layout]:
    for chunks in _CHUNKS:
        for size in _MICRO_BATCH_SIZES:
            layout = grid | {"micro_batch_size": size}
            if chunks > 1:
                layout["num_virtual_stages_per_pipeline_rank"] = chunks
            try:
                config = RunConfig.from_values(base | layout, cluster.world_size)
            except UserError:
                break  # nor will twice the size divide
            plan = make_plan(config, vocab_size, cluster, exact=False)
            if plan.estimated_memory_bytes > _MOST_OF_MEMORY * cluster.gpu_memory_gb * 1e9:
                break
            words = (
                flag_name(name) + ("" if value is True else f" {value}") for name, value in layout.items()
            )
            yield Layout(" ".join(words), plan)
