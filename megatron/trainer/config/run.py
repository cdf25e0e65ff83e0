"""The whole configuration of a run, and its command line."""

import dataclasses
import math
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron.trainer.config import megatron_flags
from megatron.trainer.config.checkpoint import CheckpointConfig
from megatron.trainer.config.data import DataConfig, TokenizerConfig
from megatron.trainer.config.flags import Parser, add_flags, build, flag_name
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.config.parallel import PP_FLAG, ParallelConfig
from megatron.trainer.config.precision import PrecisionConfig
from megatron.trainer.config.schedule import ScheduleConfig
from megatron.trainer.config.training import LoggingConfig, TrainingConfig
from megatron.trainer.errors import UserError

# The most micro-batches whose gradients each type can sum. Beyond them, additions are rounded away.
_MOST_ACCUMULATIONS = {"fp8": 8, "bf16": 32, "fp32": math.inf}


@dataclass
class RunConfig:
    model: ModelConfig
    training: TrainingConfig
    schedule: ScheduleConfig
    precision: PrecisionConfig
    parallel: ParallelConfig
    tokenizer: TokenizerConfig
    data: DataConfig
    checkpoint: CheckpointConfig
    logging: LoggingConfig
    world_size: int = 1
    notices: list[str] = dataclasses.field(default_factory=list)  # for the user, from one rank
    given: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)  # the user's own fields

    @classmethod
    def parts(cls) -> dict[str, type]:
        return {
            name: kind
            for name, kind in typing.get_type_hints(cls).items()
            if isinstance(kind, type) and dataclasses.is_dataclass(kind)
        }

    @classmethod
    def from_values(cls, values: Mapping[str, Any], world_size: int) -> "RunConfig":
        """Builds and checks a run from the fields that the user gave."""
        parts: dict[str, Any] = {name: build(kind, values) for name, kind in cls.parts().items()}
        config = cls(**parts, world_size=world_size, given=values)
        config._resolve()
        config._check()
        config.notices += _idle_flags(config, values)
        return config

    def flat(self) -> dict[str, Any]:
        """Every field by its Megatron-LM argument name, as JSON values."""
        fields = {k: v for part in self.parts() for k, v in dataclasses.asdict(getattr(self, part)).items()}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}

    @property
    def data_parallel_size(self) -> int:
        return self.parallel.data_parallel_size(self.world_size)

    @property
    def bucket_size(self) -> int:
        """A rank's part of a bucket must stay large enough to fill a link, so buckets grow with the ranks."""
        return self.parallel.ddp_bucket_size or max(1 << 24, self.data_parallel_size << 20)

    def micro_batches(self, batch_size: int) -> int:
        return batch_size // (self.training.micro_batch_size * self.data_parallel_size)

    def needs_wide_gradients(self, micro_batches: int) -> bool:
        """Whether the level's BF16 gradients must give way to FP32 ones, for a step of so many."""
        is_preset = self.precision.main_grads_dtype == "bf16" and not self.given.get("main_grads_dtype")
        return is_preset and micro_batches > _MOST_ACCUMULATIONS["bf16"]

    def samples_needed(self) -> tuple[int, int, int]:
        """Of the training, validation and test data."""
        training = self.training
        evaluated = (training.eval_iters or 0) * training.global_batch_size
        return 0 if training.skip_train else training.remaining(0, 0)[1], evaluated, evaluated

    def _resolve(self) -> None:
        training, parallel = self.training, self.parallel
        training.global_batch_size = (
            training.global_batch_size or training.micro_batch_size * self.data_parallel_size
        )
        if self.needs_wide_gradients(count := self.micro_batches(training.global_batch_size)):
            self.precision.main_grads_dtype = "fp32"
            self.notices.append(
                f"gradients accumulate in FP32, for 2 more bytes a parameter: a step has {count} micro-batches, "
                f"and BF16 sums at most {_MOST_ACCUMULATIONS['bf16']} accurately"
            )
        parallel.use_distributed_optimizer |= self.precision.fp8_param_gather
        if parallel.sequence_parallel and parallel.tensor_model_parallel_size == 1:
            parallel.sequence_parallel = False
            self.notices.append("--sequence-parallel has nothing to split at TP 1")

    def _check(self) -> None:
        model, training, parallel = self.model, self.training, self.parallel
        parallel.check(model)
        self._check_batches()
        if training.cuda_graph_impl != "none":
            self._check_graphs()
        if self.schedule.lr is None and not training.skip_train and training.remaining(0, 0)[0]:
            raise UserError("the run has no learning rate; give --lr, for example 1.5e-4")
        if parallel.overlap_param_gather and not parallel.use_distributed_optimizer:
            raise UserError(
                "--overlap-param-gather has nothing to gather without --use-distributed-optimizer"
            )
        if training.recompute_granularity == "full" and training.recompute_method == "uniform":
            chunks = parallel.virtual_stages(model.num_layers) or 1
            for layers in parallel.stage_layers(model.num_layers):
                if layers // chunks % training.recompute_num_layers:
                    raise UserError(
                        f"--recompute-num-layers {training.recompute_num_layers} does not divide the "
                        f"{layers // chunks} layers that a stage runs at a time; 1 would work"
                    )
        if model.family == "bert" and (model.rotary_base != 10000 or model.use_rope_scaling):
            raise UserError(
                "Megatron Core's BERT takes neither --rotary-base nor --use-rope-scaling; drop them"
            )

    def _check_graphs(self) -> None:
        model, precision, parallel = self.model, self.precision, self.parallel
        needs = {
            "our own FP8 layers with fused casts": precision.fp8_gemms
            and precision.fused_casts
            and not precision.uses_te,
            "cached FP8 weights": precision.fp8_weight_cache,
            "a --main-grads-dtype other than fp8": precision.main_grads_dtype != "fp8",
            "--attention-dropout 0 and --hidden-dropout 0": not (
                model.attention_dropout or model.hidden_dropout
            ),
            "no recomputation": self.training.recompute_granularity is None,
            "a GPT without --reset-attention-mask": model.family == "gpt"
            and not self.data.reset_attention_mask,
            "NCCL between TP ranks": parallel.tensor_model_parallel_size == 1
            or parallel.distributed_backend != "gloo",
        }
        if unmet := [need for need, met in needs.items() if not met]:
            raise UserError(f"--cuda-graph-impl local needs {'; '.join(unmet)}")

    def _check_batches(self) -> None:
        training, stages = self.training, self.parallel.pipeline_model_parallel_size
        unit = training.micro_batch_size * self.data_parallel_size
        what = (
            f"--micro-batch-size {training.micro_batch_size} x {self.data_parallel_size} data-parallel ranks"
        )
        if self.parallel.virtual_stages(self.model.num_layers):
            unit, what = unit * stages, f"{what} x {PP_FLAG} {stages}, as interleaving needs"
        for size in reversed(training.batch_sizes()):
            if size % unit:
                name = (
                    "--global-batch-size" if size == training.global_batch_size else "--rampup-batch-size's"
                )
                raise UserError(
                    f"{name} {size} is not divisible by {what}; {-(-size // unit) * unit} would work"
                )
        count = self.micro_batches(training.global_batch_size)
        if count > (most := _MOST_ACCUMULATIONS[dtype := str(self.precision.main_grads_dtype)]):
            wider = next(name for name, limit in _MOST_ACCUMULATIONS.items() if count <= limit)
            self.notices.append(
                f"warning: --main-grads-dtype {dtype} rounds the gradient {count} times a step, and above "
                f"{most} that noise can cost loss; use {wider}, or larger micro-batches"
            )


def make_parser(program: str) -> Parser:
    parser = Parser(
        prog=program,
        usage="%(prog)s [FLAGS]",
        description="Flags have Megatron-LM's spellings and meanings, and the last value of a flag wins.",
    )
    for kind in RunConfig.parts().values():
        add_flags(parser, kind)
    return parser


def parse_flags(
    argv: Sequence[str], family: str, parser: Parser | None = None
) -> tuple[dict[str, Any], list[str]]:
    """The fields that `argv` gives, and notices about flags that needed translating."""
    parser = parser or make_parser(f"pretrain_{family}.py")
    words, notices = megatron_flags.translate(argv, set(parser._option_string_actions))
    return {**vars(parser.parse_args(words)), "family": family}, notices


def parse_run(argv: Sequence[str], family: str, world_size: int) -> RunConfig:
    values, notices = parse_flags(argv, family)
    if values.get("use_checkpoint_args"):
        from megatron.trainer.checkpoint.saved_flags import checkpoint_flags

        saved = checkpoint_flags(build(CheckpointConfig, values))
        # A shorter sequence and another dropout fit the same weights, so there the command line wins.
        free: dict[str, Any] = {
            name: values[name]
            for name in ("seq_length", "attention_dropout", "hidden_dropout")
            if name in values
        }
        replaced = [
            flag_name(k) for k, v in saved.items() if k in values and k not in free and values[k] != v
        ]
        if replaced:
            notices.append(f"--use-checkpoint-args takes {', '.join(replaced)} from the checkpoint instead")
        values = {**values, **saved, **free, "family": family}
    config = RunConfig.from_values(values, world_size)
    config.notices[:0] = notices
    return config


def _idle_flags(config: RunConfig, given: Mapping[str, Any]) -> list[str]:
    """Notices for flags that were given but need another one to have any effect."""
    precision, model, bert = config.precision, config.model, config.model.family == "bert"
    needs = [
        (
            precision.fp8_gemms or precision.fp8_param_gather,
            "--fp8-format",
            "fp8_recipe first_last_layers_bf16",
        ),
        (precision.fp8_recipe == "delayed", "--fp8-recipe delayed", "fp8_margin fp8_amax_history_len"),
        (precision.fp8_recipe == "delayed", "--fp8-recipe delayed", "fp8_amax_compute_algo"),
        (precision.fp8_gemms and not precision.uses_te, "our own FP8 GEMMs", "recompute_linear_inputs"),
        (precision.fp8_gemms, "--fp8-format", "fp8_output_layer"),
        (precision.first_last_layers_bf16, "--first-last-layers-bf16", "num_layers_at_start_in_bf16"),
        (precision.first_last_layers_bf16, "--first-last-layers-bf16", "num_layers_at_end_in_bf16"),
        (
            model.position_embedding_type == "rope",
            "--position-embedding-type rope",
            "rotary_base rotary_percent",
        ),
        (config.training.recompute_granularity == "full", "--recompute-granularity full", "recompute_method"),
        (
            config.training.recompute_granularity == "full",
            "--recompute-granularity full",
            "recompute_num_layers",
        ),
        (config.checkpoint.save is not None, "--save", "save_interval async_save"),
        (
            config.logging.wandb_project is not None,
            "--wandb-project",
            "wandb_exp_name wandb_entity wandb_save_dir",
        ),
        (bert, "pretrain_bert.py", "mask_prob short_seq_prob"),
    ]
    # With --use-checkpoint-args every model field counts as given, so a default value is not worth a notice.
    defaults = {f.name: f.default for kind in config.parts().values() for f in dataclasses.fields(kind)}
    return [
        f"{flag_name(name)} has no effect without {other}"
        for met, other, names in needs
        for name in names.split()
        if not met and given.get(name, defaults[name]) != defaults[name]
    ]
