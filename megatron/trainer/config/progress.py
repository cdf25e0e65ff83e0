"""How far a run has come: what a checkpoint holds besides tensors."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from megatron.trainer.config.flags import flag_name
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.config.schedule import Curve, ScheduleConfig
from megatron.trainer.support.errors import UserError


@dataclass
class Progress:
    """JSON values only. Dropout and rounding are keyed by `seed` and `iteration`, so those are the RNG's state."""

    iteration: int = 0
    consumed_samples: int = 0
    optimizer_steps: int = 0  # leaves out skipped steps
    seed: int = 0
    schedule_flags: dict[str, Any] = field(default_factory=dict)
    curve: dict[str, Any] = field(default_factory=dict)
    data_fingerprint: str = ""
    data_phases: list[dict[str, Any]] = field(default_factory=list)  # what was read when; see `data.history`
    grad_norms: list[float] = field(default_factory=list)  # of the last steps that were taken
    spikes_in_a_row: int = 0


def starting_point(
    config: RunConfig, saved: Progress | None, fingerprint: str, notify: Callable[[str], None]
) -> Progress:
    """The progress with which this run starts, given what a checkpoint held."""
    training = config.training
    flags = {k: v for k, v in dataclasses.asdict(config.schedule).items() if not k.endswith("_scheduler")}
    curve = dataclasses.asdict(config.schedule.curve_of(training))
    fresh = Progress(seed=training.seed, schedule_flags=flags, curve=curve, data_fingerprint=fingerprint)
    if saved is None:
        return fresh
    progress = dataclasses.replace(
        fresh,
        iteration=saved.iteration,
        consumed_samples=saved.consumed_samples,
        optimizer_steps=saved.optimizer_steps,
        grad_norms=saved.grad_norms,
        spikes_in_a_row=saved.spikes_in_a_row,
        seed=training.seed if config.checkpoint.no_load_rng else saved.seed,
    )
    if training.skip_train:
        return progress
    if saved.curve and config.schedule.use_checkpoint_opt_param_scheduler:
        progress.schedule_flags, progress.curve = saved.schedule_flags, saved.curve
    elif saved.curve and not config.schedule.override_opt_param_scheduler:
        if "samples_per_step" not in saved.curve:  # a run of the first release keeps counting in samples
            length = training.train_samples or (training.train_iters or 0) * training.global_batch_size
            progress.curve = dataclasses.asdict(config.schedule.curve(training.global_batch_size, length))
            del progress.curve["samples_per_step"]
        _check_same_schedule(saved, progress)
    if saved.curve:
        before, after = (
            Curve(**p.curve).rates(saved.iteration, saved.consumed_samples)[0] for p in (saved, progress)
        )
        if before != after:
            notify(
                f"the schedule, length or batch size changed, which moves the rate from {before:.3g} to {after:.3g}"
            )
    return progress


def _check_same_schedule(saved: Progress, now: Progress) -> None:
    defaults = dataclasses.asdict(ScheduleConfig())  # for the flags that an earlier release lacked
    changed = [
        f"{flag_name(name)} {value} (saved: {before})"
        for name, value in now.schedule_flags.items()
        if (before := saved.schedule_flags.get(name, defaults[name])) != value
    ]
    old, new = Curve(**saved.curve), Curve(**now.curve)
    if changed and new.style == "WSD" and old.style in ("constant", "WSD"):
        # An anneal needs no permission if it leaves all steps so far, and the next one, as they were.
        position = saved.iteration, saved.consumed_samples
        if old.rates(*position) == new.rates(*position) == (old.lr, old.decoupled_lr):
            return
        changed.append(
            "and the rate would jump: an anneal must start from the saved rate, at this step or later"
        )
    if changed:
        raise UserError(
            f"the learning-rate schedule differs from the checkpoint's: {', '.join(changed)}; add "
            "--override-opt_param-scheduler to follow the flags, or --use-checkpoint-opt_param-scheduler"
        )
