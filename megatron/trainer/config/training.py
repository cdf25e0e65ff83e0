"""Batches, the length of a run, and what is reported."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from megatron.trainer.config.flags import Freezable, Scope, flag
from megatron.trainer.support.errors import UserError

# As in Megatron-LM.
USUAL_EVAL_ITERS = 100
USUAL_EVAL_INTERVAL = 1000

_MULTIPLES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_STAIR = re.compile(r"(\d{1,18}(?:\.\d*)?|\.\d+)([KMBT]?):(\d{1,9}(?:\.\d*)?)([KM]?)")


class Work(NamedTuple):
    """A number of steps, and the samples that they consume."""

    steps: int
    samples: int


class _Stair(NamedTuple):
    """From so many consumed tokens on, a batch or a sequence has this size."""

    tokens: int
    size: int


class _Phase(NamedTuple):
    batch_size: int
    steps: float  # that are still to come; the last phase has no end


@dataclass
class TrainingConfig(Freezable):
    """Training."""

    micro_batch_size: int = flag(1, "samples in one forward pass of one rank", at_least=1)
    global_batch_size: int = flag(0, "samples in a step; micro-batch x DP size if left out", at_least=1)
    rampup_batch_size: tuple[int, ...] = flag(
        (),
        "START INCREMENT SAMPLES: grow the batch to --global-batch-size over that many samples",
        at_least=0,
    )
    train_iters: int | None = flag(None, "steps of the whole run", at_least=0)
    train_samples: int | None = flag(None, "samples of the whole run", at_least=0)
    seed: int = flag(
        1234, "seed of the weights, the data order, dropout and rounding", at_least=0, below=2**32
    )
    recompute_granularity: str | None = flag(
        None,
        "recompute whole layers in backward, or only attention, or the least that fits --memory-budget-gb",
        choices=["full", "selective", "auto"],
        scope=Scope.LAYOUT,
    )
    recompute_method: str = flag(
        "uniform",
        "full recomputation of all layers in groups, or of each stage's first ones",
        choices=["uniform", "block"],
        scope=Scope.LAYOUT,
    )
    recompute_num_layers: int = flag(
        1, "the size of those groups, or how many first layers", at_least=1, scope=Scope.LAYOUT
    )
    eval_interval: int | None = flag(
        None,
        "steps between validations, 1000 if the flags hold data out; there is also one at the end",
        at_least=0,
        scope=Scope.ROUTINE,
    )
    eval_iters: int | None = flag(
        None,
        "global batches in a validation; if left out, up to 100 with --eval-interval or held-out data, else none",
        at_least=0,
        scope=Scope.ROUTINE,
    )
    skip_train: bool = flag(False, "only evaluate", scope=Scope.LAUNCH)
    iterations_to_skip: tuple[str, ...] = flag(
        (), "pass over the data of these steps, counted from 1; 100-120 is a range with both ends"
    )
    max_skipped_steps: int = flag(10, "stop after this many non-finite steps in a row", at_least=2)
    exit_interval: int | None = flag(
        None, "save and exit at a step that this divides", at_least=1, scope=Scope.LAUNCH
    )
    exit_duration_in_mins: float | None = flag(
        None, "save and exit after this long", at_least=0, scope=Scope.LAUNCH
    )
    exit_signal_handler: bool = flag(
        False, "end the step on SIGTERM or SIGUSR1; with --save that is always done", scope=Scope.LAUNCH
    )
    deterministic_mode: bool = flag(False, "use only repeatable GPU kernels, at some cost in speed")
    bias_dropout_fusion: bool = flag(
        True,
        "do not compile bias, dropout and residual into one GPU kernel",
        off=["--no-bias-dropout-fusion"],
        scope=Scope.EXECUTION,
    )
    cuda_graph_impl: str = flag(
        "none",
        "local replays the fused layers as CUDA graphs",
        choices=["none", "local"],
        scope=Scope.EXECUTION,
    )
    build_data_cache_only: bool = flag(
        False, "build this run's sample indices in one process, and exit", scope=Scope.LAUNCH
    )
    step_batch_size_schedule: tuple[str, ...] = flag(
        (), "TOKENS:BATCH pairs, such as 0:768 250B:1536: the global batch size from that many tokens on"
    )
    mtp_loss_scaling_factor: float = flag(0.1, "the weight of the mean loss of --mtp-num-layers", at_least=0)
    calculate_per_token_loss: bool = flag(
        False, "weigh every unmasked token of a step equally, instead of every micro-batch"
    )
    skip_grad_norm_factor: float | None = flag(
        None, "skip a step whose gradient norm is over X times the median of the last 50 steps'", at_least=1
    )
    full_validation: bool = flag(
        False, "evaluate on every token of the validation and test data, once", scope=Scope.ROUTINE
    )
    multiple_validation_sets: bool = flag(
        False,
        "give each validation dataset a loss of its own; all of it counts, unless --eval-iters is given",
        scope=Scope.ROUTINE,
    )
    mlp_tiles: int = flag(
        1, "run each MLP on so many pieces of the sequence in turn, to save memory", at_least=1, below=2**16
    )
    loss_tiles: int | None = flag(
        None, "the same for the head and the loss; if left out, as many as keep the logits small", at_least=1
    )
    seq_length_schedule: tuple[str, ...] = flag(
        (),
        "TOKENS:LENGTH pairs, such as 0:2048 10B:8192: from that many tokens on, cut samples to that length",
    )
    memory_budget_gb: float | None = flag(
        None,
        "what a rank may take under --recompute-granularity auto; 90% of a GPU if left out",
        at_least=1e-6,
        below=1e6,
        scope=Scope.LAYOUT,
    )
    recompute_per_stage: tuple[str, ...] = flag(
        (),
        "each pipeline stage's own recomputation: none, selective, full, or how many first layers",
        scope=Scope.LAYOUT,
    )
    train_epochs: float | None = flag(
        None, "passes over the training data, rounded up to a whole step", at_least=1e-9, below=1e6
    )
    attention_backend: str = flag(
        "auto",
        "the fastest kernel that fits; only FlashAttention; only cuDNN (fused); or plain PyTorch (unfused, local)",
        choices=["auto", "flash", "fused", "unfused", "local"],
        scope=Scope.EXECUTION,
    )
    # The run sets these.
    tokens_per_sample: int = 1
    token_offset: int = 0  # what earlier samples of other lengths have added to the count of tokens
    epoch_size: int = 0  # in samples, under --train-epochs

    def __post_init__(self) -> None:
        if self.train_iters is None and self.train_samples is None:
            if not (self.skip_train or self.train_epochs):
                raise UserError(
                    "the run has no length; give --train-iters, --train-samples or --train-epochs"
                )
            self.train_iters = 0
        _ = self.skipped_ranges  # which refuses what it cannot read
        self.full_validation |= self.multiple_validation_sets and not self.eval_iters
        if self.eval_iters is None or (self.skip_train and not self.eval_iters):
            self.eval_iters = USUAL_EVAL_ITERS if self.eval_interval or self.skip_train else 0
        if self.rampup_batch_size and (len(self.rampup_batch_size) != 3 or 0 in self.rampup_batch_size[:2]):
            raise UserError("--rampup-batch-size takes START INCREMENT SAMPLES, the first two above 0")
        if self.step_batch_size_schedule:
            last = self._scheduled()[-1].size
            if self.global_batch_size not in (0, last):
                raise UserError(
                    f"--step-batch-size-schedule ends at {last}, but --global-batch-size is "
                    f"{self.global_batch_size}; make them agree"
                )
            self.global_batch_size = last

    def batch_sizes(self) -> Sequence[int]:
        """Every global batch size of the run, in order."""
        if self.step_batch_size_schedule:
            return [stair.size for stair in self._scheduled()]
        start, increment, _ = self.rampup_batch_size or (self.global_batch_size, 1, 0)
        if start > self.global_batch_size or (self.global_batch_size - start) % increment:
            raise UserError(
                f"--rampup-batch-size from {start} in steps of {increment} never reaches --global-batch-size "
                f"{self.global_batch_size}; the increment must divide the difference"
            )
        return range(start, self.global_batch_size + 1, increment)

    def piece_length(self, consumed_samples: int) -> int:
        """By --seq-length-schedule, the most tokens that see each other in the step after so many samples."""
        if not self.seq_length_schedule:
            return self.tokens_per_sample
        tokens = self.tokens_in(consumed_samples)
        return [stair.size for stair in self._lengths() if stair.tokens <= tokens][-1]

    def tokens_in(self, consumed_samples: int) -> int:
        return self.token_offset + consumed_samples * self.tokens_per_sample

    def longest_piece(self) -> int:
        return max(stair.size for stair in self._lengths()) if self.seq_length_schedule else 1

    def batch_size(self, consumed_samples: int) -> int:
        return next(phase.batch_size for phase in self._phases(consumed_samples) if phase.steps)

    def remaining(self, iteration: int, consumed_samples: int) -> Work:
        """The steps and samples that are left. A run by samples leaves out a last, partial batch."""
        steps_left = math.inf if self.train_iters is None else self.train_iters - iteration
        samples_left = math.inf if self.train_samples is None else self.train_samples - consumed_samples
        return self._as_far_as(steps_left, samples_left, consumed_samples)

    def samples_in(self, steps: int, consumed_samples: int = 0) -> int:
        """What the next steps consume."""
        return self._as_far_as(steps, math.inf, consumed_samples).samples

    def steps_in(self, samples: int, consumed_samples: int = 0) -> int:
        """The whole steps within the next samples."""
        return self._as_far_as(math.inf, samples, consumed_samples).steps

    @property
    def evaluates_once(self) -> bool:
        """Whether an evaluation takes each dataset by itself, and no sample twice."""
        return self.full_validation or self.multiple_validation_sets

    @cached_property
    def skipped_ranges(self) -> list[range]:
        text = re.sub(r"\s*-\s*", "-", " ".join(map(str, self.iterations_to_skip)))
        ranges = []
        for word in re.findall(r"[^\s,]+", text):
            match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", word)
            if not (match and 1 <= int(match[1]) <= int(match[2] or match[1])):
                raise UserError(
                    f"--iterations-to-skip {word} is neither a step from 1 on, nor a range such as 100-120"
                )
            ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
        return ranges

    def _as_far_as(self, most_steps: float, most_samples: float, consumed: int) -> Work:
        steps = samples = 0
        for size, count in self._phases(consumed):
            by_samples = math.inf if most_samples == math.inf else (most_samples - samples) // size
            taken = int(max(0, min(count, most_steps - steps, by_samples)))
            steps += taken
            samples += taken * size
            if taken < count:
                break
        return Work(steps, samples)

    def _phases(self, consumed: int) -> Iterator[_Phase]:
        *sizes, last = self.batch_sizes()
        if self.step_batch_size_schedule:
            starts = [stair.tokens - self.token_offset for stair in self._scheduled()[1:]]
            ends = [tokens // self.tokens_per_sample for tokens in starts]
        else:
            _, _, ramp_samples = self.rampup_batch_size or (0, 0, 0)
            ends = [-(-(index + 1) * ramp_samples // len(sizes)) for index in range(len(sizes))]
        for size, end in zip(sizes, ends, strict=True):
            steps = max(0, -(-(end - consumed) // size))
            yield _Phase(size, steps)
            consumed += steps * size
        yield _Phase(last, math.inf)

    def _scheduled(self) -> list[_Stair]:
        return _stairs("--step-batch-size-schedule", self.step_batch_size_schedule)

    def _lengths(self) -> list[_Stair]:
        return _stairs("--seq-length-schedule", self.seq_length_schedule)


def _stairs(name: str, words: Sequence[str]) -> list[_Stair]:
    text = " ".join(words)
    matches = [_STAIR.fullmatch(word) for word in re.findall(r"[^\s,'\"]+", text.upper())]
    stairs = sorted(_Stair(_number(m[1], m[2]), _number(m[3], m[4])) for m in matches if m)
    starts = {stair.tokens for stair in stairs}
    if len(starts) != len(matches) or 0 not in starts or not all(stair.size for stair in stairs):
        raise UserError(
            f"{name} {text} is not TOKENS:SIZE pairs that start at 0 tokens; 0:768 250B:1536 would work"
        )
    return stairs


def _number(digits: str, suffix: str) -> int:
    return int(float(digits) * _MULTIPLES[suffix])


@dataclass
class LoggingConfig(Freezable):
    """Logging."""

    usual_scope = Scope.LAUNCH

    log_interval: int = flag(
        10, "steps between progress lines; the first and last always have one", at_least=1
    )
    log_throughput: bool = flag(
        False,
        "add model TFLOP/s per rank to the progress lines and the metrics. On a known GPU they always have the MFU: "
        "that rate over the GPU's dense BF16 peak, in FP8 runs too",
    )
    metrics_file: str | None = flag(None, "append a line of JSON for every step and every validation")
    fp8_stats_interval: int | None = flag(
        None, "steps between reports of FP8 error, saturation and underflow, per layer and link", at_least=1
    )
    tensorboard_dir: str | None = flag(None, "also write the metrics for TensorBoard")
    tensorboard_log_interval: int = flag(
        1, "steps between writes to TensorBoard and Weights & Biases", at_least=1
    )
    wandb_project: str | None = flag(None, "also send the metrics to this Weights & Biases project")
    wandb_exp_name: str | None = flag(None, "the run's name there")
    wandb_entity: str | None = flag(None, "the team that owns the project")
    wandb_save_dir: str | None = flag(None, "folder for Weights & Biases' local files")
    profile: bool = flag(False, "mark some steps for `nsys profile --capture-range=cudaProfilerApi`")
    profile_step_start: int = flag(10, "begin after this step", at_least=0)
    profile_step_end: int = flag(12, "end after this step", at_least=0)
    profile_ranks: tuple[int, ...] = flag((), "the ranks to profile; all if left out", at_least=0)
    use_pytorch_profiler: bool = flag(
        False, "write Chrome traces instead, to torch_profile beside --tensorboard-dir"
    )
    log_params_norm: bool = flag(
        False, "add the norm of all the weights to the progress lines and the metrics"
    )

    def __post_init__(self) -> None:
        if self.profile and self.profile_step_end <= self.profile_step_start:
            raise UserError(f"--profile-step-end {self.profile_step_end} must be above --profile-step-start")
