"""How far a run has come: what a checkpoint holds besides tensors."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron.trainer.config.flags import flag_name
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.config.schedule import Curve
from megatron.trainer.config.timeline import BATCH_FIELDS, Stretch, Timeline
from megatron.trainer.config.upgrades import upgraded_phases, upgraded_schedule_flags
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
    # Of the training script. A checkpoint that names no objective has that of its model's pretraining.
    objective: str = ""
    script_flags: dict[str, object] = field(default_factory=dict)
    script_state: dict[str, object] = field(default_factory=dict)  # its callbacks'
    # The last step's row, if they were cut short.
    awaiting_callbacks: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Resumed:
    """What the checkpoint that a run resumes holds."""

    progress: Progress
    arguments: Mapping[str, Any]

    @property
    def timeline(self) -> Timeline:
        return Timeline.of_phases(upgraded_phases(self.progress.data_phases, self.arguments))


def counted_from(config: RunConfig, resumed: Resumed | None) -> RunConfig:
    """With its tokens and epochs counted on from what has been consumed, at whatever sizes."""
    progress = resumed.progress if resumed else Progress()
    iteration = progress.iteration
    samples = progress.consumed_samples
    if resumed:
        tokens = resumed.timeline.tokens_at(samples)
        config = config.with_fields(token_offset=tokens - samples * config.model.seq_length)
    training = config.training
    if not (training.train_epochs and training.epoch_size):
        return config
    epochs = float(resumed.timeline.epochs_at(samples, training.epoch_size)) if resumed else 0.0
    left = math.ceil(round((training.train_epochs - epochs) * training.epoch_size, 4))
    if left <= 0 and iteration:
        return config.with_fields(train_iters=iteration)
    return config.with_fields(train_iters=iteration + training.steps_in(left - 1, samples) + 1)


def starting_point(config: RunConfig, resumed: Resumed | None, notify: Callable[[str], None]) -> Progress:
    """The progress with which this run starts. Its data are for the caller to fill in."""
    training = config.training
    flags = {k: v for k, v in dataclasses.asdict(config.schedule).items() if not k.endswith("_scheduler")}
    if resumed is None:
        curve = _checked(config.schedule.curve_of(training), config)
        return Progress(seed=training.seed, schedule_flags=flags, curve=dataclasses.asdict(curve))
    saved = resumed.progress
    progress = dataclasses.replace(saved, seed=training.seed if config.checkpoint.no_load_rng else saved.seed)
    if training.skip_train or training.remaining(saved.iteration, saved.consumed_samples)[0] == 0:
        return progress
    curve = _resumed_curve(config, resumed, flags, notify)
    return dataclasses.replace(progress, schedule_flags=flags, curve=dataclasses.asdict(curve))


def _resumed_curve(
    config: RunConfig, resumed: Resumed, flags: Mapping[str, object], notify: Callable[[str], None]
) -> Curve:
    """The rate never jumps, unless the override flag asks for that."""
    saved = resumed.progress
    schedule = config.schedule
    arguments = config.flat()
    point = saved.iteration, saved.consumed_samples
    timeline = Timeline([*resumed.timeline.stretches, Stretch(*point, config.training)])
    old = Curve(**saved.curve)
    planned = schedule.curve_of(config.training, timeline)
    before = old.rates(*point)
    after = planned.rates(*point)
    jumps = not all(math.isclose(a or 0, b or 0) for a, b in zip(before, after, strict=True))
    jump = f"from {before[0]:.3g} to {after[0]:.3g}"
    if schedule.override_opt_param_scheduler:
        if jumps:
            notify(f"--override-opt_param-scheduler moves the rate {jump}")
        return _checked(planned, config)
    changed = _changed(flags, upgraded_schedule_flags(saved.schedule_flags))
    longer = _changed(_length(arguments), _length(resumed.arguments))
    if schedule.lr_decay_iters or schedule.lr_decay_samples:  # so the run's length has no part in the curve
        longer = []
    if schedule.use_checkpoint_opt_param_scheduler or not (changed or longer):
        pace = {name: arguments[name] for name in (*BATCH_FIELDS, "seq_length", "train_iters")}
        return old.ending_as(planned, *point) if _changed(pace, {**pace, **resumed.arguments}) else old
    # A new end or an anneal needs no permission if it leaves the steps so far, and the next one, as they were.
    is_anneal = planned.style == "WSD" and old.style in ("constant", "WSD") and before[0] == old.lr
    if not jumps and (is_anneal or not changed):
        return _checked(planned, config)
    fault = f"the learning-rate schedule differs from the checkpoint's: {', '.join(changed + longer)}"
    if jumps:
        fault += f", so the rate would jump {jump}"
    raise UserError(
        f"{fault}; add --override-opt_param-scheduler to follow the flags, or "
        "--use-checkpoint-opt_param-scheduler to keep the saved rates"
    )


def _checked(curve: Curve, config: RunConfig) -> Curve:
    training = config.training
    trains = not training.skip_train and (training.train_iters or training.train_samples)
    if trains and curve.style == "WSD" and curve.warmup_samples + curve.anneal_samples > curve.decay_samples:
        raise UserError(
            "WSD's anneal would begin before its warm-up ends; shorten one of them, or lengthen the run"
        )
    return curve


def _length(arguments: Mapping[str, object]) -> dict[str, object]:
    """As it was given. The steps of a run in epochs follow from its batches."""
    name = next((name for name in ("train_epochs", "train_samples") if arguments.get(name)), "train_iters")
    return {name: arguments[name]}


def _changed(now: Mapping[str, object], saved: Mapping[str, object]) -> list[str]:
    return [
        f"{flag_name(name)} {value} (saved: {saved.get(name)})"
        for name, value in now.items()
        if saved.get(name) != value
    ]
