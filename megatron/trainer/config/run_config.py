"""The whole configuration of a run."""

import dataclasses
import functools
import math
import typing
from dataclasses import dataclass

from megatron.trainer.config import recomputation
from megatron.trainer.config.checkpoint import CheckpointConfig
from megatron.trainer.config.data import DataConfig, TokenizerConfig
from megatron.trainer.config.experts import BalanceConfig
from megatron.trainer.config.flags import FlagDict, FlagValues, Freezable, as_json, checked
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.config.optimizer import OptimizerConfig
from megatron.trainer.config.parallel import ParallelConfig
from megatron.trainer.config.precision import PrecisionConfig
from megatron.trainer.config.schedule import ScheduleConfig
from megatron.trainer.config.training import LoggingConfig, TrainingConfig
from megatron.trainer.config.tuning import TuningConfig

# The most micro-batches whose gradients each type can sum. Beyond them, additions are rounded away.
MOST_ACCUMULATIONS = {"fp8": 8, "bf16": 32, "fp32": math.inf}


@dataclass
class RunConfig(Freezable):
    """`resolving.resolve_run` makes one, and freezes it. The `with_` methods derive others from it."""

    model: ModelConfig
    training: TrainingConfig
    schedule: ScheduleConfig
    optimizer: OptimizerConfig
    precision: PrecisionConfig
    parallel: ParallelConfig
    tokenizer: TokenizerConfig
    data: DataConfig
    checkpoint: CheckpointConfig
    logging: LoggingConfig
    world_size: int = 1
    notices: list[str] = dataclasses.field(default_factory=list)  # for the user, from one rank
    given: FlagValues = dataclasses.field(default_factory=dict, compare=False)  # or inherited
    balance: BalanceConfig = dataclasses.field(default_factory=BalanceConfig)
    tuning: TuningConfig = dataclasses.field(default_factory=TuningConfig)
    origin: str | None = None  # the checkpoint that the flags were laid over
    inherited: frozenset[str] = frozenset()  # those of `given` that the command line did not have
    # For a resume to inherit: `given` without what holds for this launch alone, and where its data paths start.
    settings: FlagValues = dataclasses.field(default_factory=dict, compare=False)
    data_folder: str | None = None  # None for the working folder
    overruled: FlagValues = dataclasses.field(default_factory=dict)  # see `arguments.script_flags`

    @classmethod
    @functools.cache
    def parts(cls) -> dict[str, type]:
        return {
            name: kind
            for name, kind in typing.get_type_hints(cls).items()
            if isinstance(kind, type) and dataclasses.is_dataclass(kind)
        }

    @classmethod
    @functools.cache
    def _parts_by_field(cls) -> dict[str, str]:
        return {field.name: part for part, kind in cls.parts().items() for field in dataclasses.fields(kind)}

    def make_frozen(self) -> None:
        for name in self.parts():
            getattr(self, name).make_frozen()
        super().make_frozen()

    def with_fields(self, **fields: object) -> "RunConfig":
        """A copy with these fields of its parts changed, each of which checks itself again.

        An unknown field or a wrong type is a `TypeError`, a value that the flag would refuse a `ValueError`, and one
        that contradicts its part a `UserError`. What was derived from the old value stays, and the parts are not
        checked against each other: for another model or layout, resolve a new run from `given`.
        """
        changes: dict[str, FlagDict] = {}
        for name, value in fields.items():
            if name not in self._parts_by_field():
                raise TypeError(f"no part of a run's config has the field {name}")
            changes.setdefault(self._parts_by_field()[name], {})[name] = value
        parts = {
            part: dataclasses.replace(getattr(self, part), **checked(self.parts()[part], values))
            for part, values in changes.items()
        }
        return _frozen(dataclasses.replace(self, **parts))

    def with_notices(self, *notices: str) -> "RunConfig":
        """A copy with more to tell the user."""
        return _frozen(dataclasses.replace(self, notices=[*self.notices, *notices]))

    def with_origin(self, origin: str, settings: FlagValues, data_folder: str | None) -> "RunConfig":
        """A copy that records the checkpoint which the flags were laid over, and the result."""
        return _frozen(dataclasses.replace(self, origin=origin, settings=settings, data_folder=data_folder))

    def with_overruled(self, overruled: FlagValues) -> "RunConfig":
        return _frozen(dataclasses.replace(self, overruled=overruled))

    def flat(self) -> FlagDict:
        """Every field by its Megatron-LM argument name, as JSON values."""
        return {
            name: as_json(getattr(getattr(self, part), name)) for name, part in self._parts_by_field().items()
        }

    @property
    def data_parallel_size(self) -> int:
        return self.parallel.data_parallel_size(self.world_size)

    @property
    def shards(self) -> int:
        """DP x CP: the ranks that average a gradient, and that share a sharded optimizer's state."""
        return self.data_parallel_size * self.parallel.context_parallel_size

    @property
    def expert_shards(self) -> int:
        """The same for experts: the ranks that hold the same part of the same ones."""
        return self.shards * self.parallel.tensor_model_parallel_size // self.parallel.expert_ranks

    def owners(self, of_experts: bool) -> int:
        """The ranks that divide a matrix's state among them, if it is sharded."""
        ranks = self.expert_shards if of_experts else self.shards
        return ranks // self.parallel.num_distributed_optimizer_instances

    @property
    def rank_seq_length(self) -> int:
        """The tokens of a sample that one context-parallel rank holds."""
        return self.model.seq_length // self.parallel.context_parallel_size

    @property
    def has_documents(self) -> bool:
        """Whether a GPT's attention stops inside a sample."""
        has_chats = self.data.sft or self.data.chat_splits
        return bool(self.data.reset_attention_mask or has_chats or self.training.seq_length_schedule)

    @property
    def chunk_layers(self) -> list[int]:
        """The most layers that each pipeline stage runs at a time."""
        sizes = self.parallel.chunk_sizes(self.model.num_layers)
        stages = self.parallel.pipeline_model_parallel_size
        return [max(sizes[stage::stages]) for stage in range(stages)]

    @property
    def chooses_recomputation(self) -> bool:
        """Whether there is an `auto` that a dry run has yet to settle."""
        return self.training.recompute_granularity == "auto" and not self.training.recompute_per_stage

    def on_stage(self, stage: int) -> "RunConfig":
        """With that stage's recomputation in Megatron's own fields. Until `auto` is settled, it counts as full."""
        words = (recomputation.FULL,) if self.chooses_recomputation else self.training.recompute_per_stage
        if not words:
            return self
        return self.with_fields(
            recompute_per_stage=(), **recomputation.megatron_fields(words[stage % len(words)])
        )

    @property
    def bucket_size(self) -> int:
        """A rank's part of a bucket must stay large enough to fill a link, so buckets grow with the ranks."""
        return self.parallel.ddp_bucket_size or max(1 << 24, self.shards << 20)

    def micro_batches(self, batch_size: int) -> int:
        return batch_size // (self.training.micro_batch_size * self.data_parallel_size)

    @property
    def additions(self) -> int:
        """How often the longest step adds to a layer's gradient."""
        return self.micro_batches(self.largest_batch) * self.training.mlp_tiles

    def has_long_sums(self, additions: int) -> bool:
        """Whether the level's BF16 gradients cannot hold a step that adds to one so often."""
        is_preset = self.precision.main_grads_dtype == "bf16" and not self.given.get("main_grads_dtype")
        return is_preset and additions > MOST_ACCUMULATIONS["bf16"]

    def drained_sum_bytes(self, of_experts: bool) -> int | None:
        """Of a value in the shards that long BF16 sums are drained into. None if there are no such shards.

        Long sums are then FP32 on every rank: where that takes no more memory, or nothing could drain them.
        """
        if not self.has_long_sums(self.additions):
            return None
        if self.parallel.fsdp_shards("grads") or self.training.cuda_graph_impl != "none":
            return None
        value_bytes = 2 if self.additions <= MOST_ACCUMULATIONS["bf16"] ** 2 else 4
        return value_bytes if value_bytes < 2 * self.owners(of_experts) else None

    @property
    def deferral_obstacle(self) -> str | None:
        """The flag for which a pipeline computes its weights' gradients at once."""
        if not self.parallel.defer_weight_grads:
            return "--no-defer-weight-grads"
        if self.parallel.virtual_stages(self.model.num_layers):
            return "interleaving"
        if self.training.cuda_graph_impl != "none":
            return "--cuda-graph-impl"
        if self.training.mlp_tiles > 1:
            return "--mlp-tiles"
        if self.tuning.freezing_flag:
            return self.tuning.freezing_flag
        return "Transformer Engine" if self.precision.uses_te else None

    def samples_needed(self, iteration: int = 0, consumed: int = 0) -> tuple[int, int, int]:
        """Of the training, validation and test data, by the end of a run that is now at `iteration`."""
        training = self.training
        evaluated = (training.eval_iters or int(training.full_validation)) * training.global_batch_size
        trained = 0
        if not training.skip_train and training.remaining(0, 0).steps:
            trained = consumed + training.remaining(iteration, consumed).samples
        return trained, evaluated, evaluated

    @property
    def largest_batch(self) -> int:
        if self.training.step_batch_size_schedule:
            return max(self.training.batch_sizes())
        return self.training.global_batch_size


def _frozen(config: RunConfig) -> RunConfig:
    config.make_frozen()
    return config
