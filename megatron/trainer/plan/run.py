"""The plan of one configuration. What the trainer also measures has the name that it has in the metrics."""

from dataclasses import dataclass
from statistics import fmean

from fp8 import mesh
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.model.costs import choose_loss_tiles
from megatron.trainer.plan import activations, saving, timing
from megatron.trainer.plan.cluster import Cluster
from megatron.trainer.plan.groups import Grid, Sent
from megatron.trainer.plan.stages import Stage
from megatron.trainer.plan.traffic import bookkeeping, stage_traffic

_DAY_SECONDS = 24 * 60 * 60


@dataclass(frozen=True)
class StagePlan:
    """For the stage's fullest rank."""

    layers: int
    parameters: int
    state_bytes: int
    weight_cache_bytes: int
    estimated_activation_bytes: int
    estimated_other_bytes: int

    @property
    def total_bytes(self) -> int:
        estimated = self.estimated_activation_bytes + self.estimated_other_bytes
        return self.state_bytes + self.weight_cache_bytes + estimated


@dataclass(frozen=True)
class Plan:
    parameters: int
    micro_batches: int
    stages: list[StagePlan]
    state_bytes_per_param: float
    wire_bytes: dict[str, int]
    wire_bytes_between_hosts: dict[str, int]
    bubble_fraction: float
    estimated_memory_bytes: int
    estimated_to_fit: bool
    estimated_seconds: dict[str, float]
    estimated_step_seconds: float
    estimated_samples_per_second: float
    # These are None unless the flags give a length, saves, or --async-save.
    steps: int | None
    estimated_days: float | None
    checkpoints: saving.Checkpoints | None
    estimated_async_save_bytes: int | None


def make_plan(config: RunConfig, vocab_size: int, cluster: Cluster, exact: bool = True) -> Plan:
    """For a step at the full batch size. Unless `exact`, data-parallel shards are taken to be even."""
    config = choose_loss_tiles(config, vocab_size, on_gpu=True)
    parallel, batch_size = config.parallel, config.training.global_batch_size
    grid = Grid(
        tp=parallel.tensor_model_parallel_size,
        dp=config.shards,
        pp=parallel.pipeline_model_parallel_size,
        ranks_per_host=cluster.gpus_per_node,
        nccl=parallel.distributed_backend != "gloo",
        cp=parallel.context_parallel_size,
        experts=parallel.expert_ranks * bool(config.model.num_experts),
        instances=parallel.num_distributed_optimizer_instances,
    )
    micro_batches = config.micro_batches(batch_size)
    stages = [
        Stage(config, vocab_size, i, cluster.kind.multiplies(config.precision.scaling))
        for i in range(grid.pp)
    ]
    states = [stage.state_bytes() if exact else [stage.even_state_bytes()] for stage in stages]
    memory = [
        StagePlan(
            layers=len(stage.layers),
            parameters=stage.num_parameters,
            state_bytes=max(state),
            weight_cache_bytes=stage.weight_cache_bytes(),
            estimated_activation_bytes=activations.activation_bytes(stage, micro_batches),
            estimated_other_bytes=activations.scratch_bytes(stage) + activations.RUNTIME_BYTES,
        )
        for stage, state in zip(stages, states, strict=True)
    ]
    traffic = [stage_traffic(stage, grid, exact) for stage in stages]
    links = dict.fromkeys(mesh.axes_in_use(grid.cp, bool(grid.experts)), Sent()) | {
        mesh.OTHER: bookkeeping(grid, config.model)
    }
    for part in traffic:
        own = part.by_link(micro_batches)
        links = {name: sent + own[name] for name, sent in links.items()}
    seconds = timing.step_seconds(stages, traffic, cluster, micro_batches)
    fullest = max(stage.total_bytes for stage in memory)
    rate, steps = batch_size / sum(seconds.values()), saving.run_steps(config)
    return Plan(
        parameters=sum(stage.distinct_parameters for stage in stages),
        micro_batches=micro_batches,
        stages=memory,
        state_bytes_per_param=fmean(
            fmean(state) / stage.num_parameters for stage, state in zip(stages, states, strict=True)
        ),
        wire_bytes={name: sent.bytes for name, sent in links.items()},
        wire_bytes_between_hosts={name: sent.between_hosts for name, sent in links.items()},
        bubble_fraction=timing.bubble_fraction(stages, micro_batches),
        estimated_memory_bytes=fullest,
        estimated_to_fit=fullest <= cluster.gpu_memory_gb * 1e9,
        estimated_seconds=seconds,
        estimated_step_seconds=sum(seconds.values()),
        estimated_samples_per_second=rate,
        steps=steps,
        estimated_days=steps and config.training.samples_in(steps) / rate / _DAY_SECONDS,
        checkpoints=saving.plan_checkpoints(config, vocab_size),
        estimated_async_save_bytes=saving.async_save_bytes(config, vocab_size, cluster.gpus_per_node)
        if config.checkpoint.async_save
        else None,
    )
