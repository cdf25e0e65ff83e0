"""The plan of one configuration. What the trainer also measures has the name that it has in the metrics."""

from dataclasses import dataclass
from statistics import fmean

from fp8 import mesh
from fp8.target import Target
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.model.costs import choose_loss_tiles
from megatron.trainer.plan import activations, allocator, deferral, muon, saving, timing
from megatron.trainer.plan.cluster import Cluster
from megatron.trainer.plan.groups import Grid, Sent
from megatron.trainer.plan.stages import Stage
from megatron.trainer.plan.traffic import bookkeeping, stage_traffic

_DAY_SECONDS = 24 * 60 * 60
_BUSY_HOST = 2  # how many times as long a busy host takes


@dataclass(frozen=True)
class StagePlan:
    """For the stage's fullest rank."""

    layers: int
    parameters: int
    state_bytes: int
    weight_cache_bytes: int
    estimated_activation_bytes: int  # with the operands of deferred weight gradients
    estimated_scratch_bytes: int
    estimated_slack_bytes: int
    estimated_runtime_bytes: int

    @property
    def reserved_bytes(self) -> int:
        """By torch's allocator."""
        estimated = (
            self.estimated_activation_bytes + self.estimated_scratch_bytes + self.estimated_slack_bytes
        )
        return self.state_bytes + self.weight_cache_bytes + estimated

    @property
    def total_bytes(self) -> int:
        return self.reserved_bytes + self.estimated_runtime_bytes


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
    estimated_host_seconds: float
    estimated_host_load: float
    estimated_samples_per_second: float
    estimated_tokens_per_second_per_gpu: float
    # These are None unless the flags give a length, saves, or --async-save.
    steps: int | None
    estimated_days: float | None
    checkpoints: saving.Checkpoints | None
    estimated_async_save_bytes: int | None

    @property
    def waits_for_a_busy_host(self) -> bool:
        return _BUSY_HOST * self.estimated_host_load > 1

    @property
    def cautious_step_seconds(self) -> float:
        """With a busy host, such as one that also reads data and serves other ranks."""
        gpu_seconds = self.estimated_step_seconds - self.estimated_seconds["host"]
        return gpu_seconds * max(1, _BUSY_HOST * self.estimated_host_load)


def make_plan(config: RunConfig, vocab_size: int, cluster: Cluster, exact: bool = True) -> Plan:
    """For a step at the full batch size. Unless `exact`, data-parallel shards are taken to be even."""
    config = choose_loss_tiles(config, vocab_size, on_gpu=True)
    parallel = config.parallel
    batch_size = config.training.global_batch_size
    grid = Grid(
        tp=parallel.tensor_model_parallel_size,
        dp=config.shards,
        pp=parallel.pipeline_model_parallel_size,
        ranks_per_host=cluster.gpus_per_node,
        nccl=parallel.distributed_backend != "gloo",
        cp=parallel.context_parallel_size,
        experts=parallel.expert_ranks if config.model.num_experts else 0,
        instances=parallel.num_distributed_optimizer_instances,
    )
    micro_batches = config.micro_batches(batch_size)
    has_fp8_cores = cluster.kind.multiplies(config.precision.scaling)
    target = Target(gpu=True, capability=cluster.kind.capability)
    stages = [Stage(config, vocab_size, index, has_fp8_cores, target=target) for index in range(grid.pp)]
    states = [stage.state_bytes() if exact else [stage.even_state_bytes] for stage in stages]
    rooms = deferral.rooms(stages, micro_batches)
    memory = [
        StagePlan(
            layers=len(stage.layers),
            parameters=stage.num_parameters,
            state_bytes=max(state),
            weight_cache_bytes=stage.weight_cache_bytes(),
            estimated_activation_bytes=activations.activation_bytes(stage, micro_batches)
            + deferral.deferred_bytes(stage, room),
            estimated_scratch_bytes=max(
                activations.scratch_bytes(stage),
                # The update takes the activations' place.
                muon.scratch_bytes(stage) - activations.activation_bytes(stage, micro_batches),
            ),
            estimated_slack_bytes=allocator.slack_bytes(stage, micro_batches)
            + deferral.slack_bytes(stage, room),
            estimated_runtime_bytes=allocator.RUNTIME_BYTES,
        )
        for stage, state, room in zip(stages, states, rooms, strict=True)
    ]
    traffic = [stage_traffic(stage, grid, exact) for stage in stages]
    links = dict.fromkeys(mesh.axes_in_use(grid.cp, bool(grid.experts)), Sent())
    links[mesh.OTHER] = bookkeeping(grid, config.model)
    for part in traffic:
        own = part.by_link(micro_batches)
        links = {name: sent + own[name] for name, sent in links.items()}
    time = timing.step_time(stages, traffic, cluster, micro_batches=micro_batches, rooms=rooms)
    fullest = max(stage.total_bytes for stage in memory)
    seconds = sum(time.parts.values())
    rate = batch_size / seconds
    steps = saving.run_steps(config)
    async_save_bytes = None
    if config.checkpoint.async_save:
        async_save_bytes = saving.async_save_bytes(config, vocab_size, cluster.gpus_per_node)
    return Plan(
        parameters=sum(stage.distinct_parameters for stage in stages),
        micro_batches=micro_batches,
        stages=memory,
        state_bytes_per_param=fmean(
            fmean(state) / stage.num_parameters for stage, state in zip(stages, states, strict=True)
        ),
        wire_bytes={name: sent.bytes for name, sent in links.items()},
        wire_bytes_between_hosts={name: sent.between_hosts for name, sent in links.items()},
        bubble_fraction=time.bubble_fraction,
        estimated_memory_bytes=fullest,
        estimated_to_fit=fullest <= cluster.gpu_memory_gb * 1e9,
        estimated_seconds=time.parts,
        estimated_step_seconds=seconds,
        estimated_host_seconds=time.host_seconds,
        estimated_host_load=time.host_load,
        estimated_samples_per_second=rate,
        estimated_tokens_per_second_per_gpu=rate * config.model.seq_length / config.world_size,
        steps=steps,
        estimated_days=steps and config.training.samples_in(steps) / rate / _DAY_SECONDS,
        checkpoints=saving.plan_checkpoints(config, vocab_size),
        estimated_async_save_bytes=async_save_bytes,
    )
