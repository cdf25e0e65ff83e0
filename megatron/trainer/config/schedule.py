"""The learning rate."""

import math
from dataclasses import dataclass

from megatron.trainer.config.flags import flag
from megatron.trainer.errors import UserError


@dataclass(frozen=True)
class Curve:
    """Megatron's schedule, as a function of the samples consumed before a step."""

    lr: float
    min_lr: float
    initial_lr: float
    style: str
    warmup_samples: float
    decay_samples: int

    def at(self, samples: int) -> float:
        if self.warmup_samples and samples <= self.warmup_samples:
            return self.initial_lr + (self.lr - self.initial_lr) * samples / self.warmup_samples
        if self.style == "constant":
            return self.lr
        if samples > self.decay_samples:
            return self.min_lr
        if self.style == "inverse-square-root":
            return max(self.min_lr, self.lr * math.sqrt(max(self.warmup_samples, 1) / max(samples, 1)))
        done = (samples - self.warmup_samples) / (self.decay_samples - self.warmup_samples)
        left = 1 - done if self.style == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_lr + left * (self.lr - self.min_lr)


@dataclass
class ScheduleConfig:
    """Learning rate."""

    lr: float | None = flag(None, "the peak rate", at_least=0)
    min_lr: float = flag(0.0, "the rate after the decay", at_least=0)
    lr_decay_style: str = flag(
        "linear", "shape of the decay", choices=["constant", "linear", "cosine", "inverse-square-root"]
    )
    lr_decay_iters: int | None = flag(None, "step at which the decay ends; the last if left out", at_least=1)
    lr_decay_samples: int | None = flag(None, "the same in samples", at_least=1)
    lr_warmup_fraction: float = flag(
        0.0, "linear warm-up, as a share of the decay's length", at_least=0, below=1
    )
    lr_warmup_iters: int = flag(0, "the same in steps", at_least=0)
    lr_warmup_samples: int = flag(0, "the same in samples", at_least=0)
    lr_warmup_init: float = flag(0.0, "the rate at which the warm-up starts", at_least=0)
    override_opt_param_scheduler: bool = flag(
        False, "on a resume, follow these flags", aliases=["--override-opt_param-scheduler"]
    )
    use_checkpoint_opt_param_scheduler: bool = flag(
        False, "on a resume, follow the saved schedule", aliases=["--use-checkpoint-opt_param-scheduler"]
    )

    def __post_init__(self) -> None:
        if self.lr is not None and self.min_lr > self.lr:
            raise UserError(f"--min-lr {self.min_lr} is above --lr {self.lr}; lower it")
        if self.override_opt_param_scheduler and self.use_checkpoint_opt_param_scheduler:
            raise UserError(
                "give one of --override-opt_param-scheduler and --use-checkpoint-opt_param-scheduler"
            )

    def curve(self, global_batch_size: int, run_samples: int) -> Curve:
        decay = self.lr_decay_samples or (self.lr_decay_iters or 0) * global_batch_size or max(run_samples, 1)
        warmup = (
            self.lr_warmup_samples
            or self.lr_warmup_iters * global_batch_size
            or self.lr_warmup_fraction * decay
        )
        return Curve(self.lr or 0.0, self.min_lr, self.lr_warmup_init, self.lr_decay_style, warmup, decay)
