"""Where and when checkpoints are saved, and what is taken from one."""

import math
from dataclasses import dataclass

from megatron.trainer.config.flags import Freezable, Scope, flag
from megatron.trainer.support.errors import UserError

FORMATS = ("torch_dist", "torch")
SAVING_ADVICE = "give --save DIR, or --no-save if the result is not wanted"
_CLOCK_MINUTES = 30


@dataclass
class CheckpointConfig(Freezable):
    """Checkpoints."""

    save: str | None = flag(None, "folder to save checkpoints in", scope=Scope.LAUNCH)
    load: str | None = flag(
        None, "folder to resume from; it may be empty if it is also --save", scope=Scope.LAUNCH
    )
    save_interval: int | None = flag(
        None,
        "iterations between saves",
        aliases=["--persistent-save-interval"],
        at_least=1,
        scope=Scope.ROUTINE,
    )
    save_interval_minutes: float | None = flag(
        None,
        f"also save when the last save is this old; {_CLOCK_MINUTES} without --save-interval",
        at_least=0,
        scope=Scope.ROUTINE,
    )
    no_save: bool = flag(
        False, "keep nothing of this run; a long run on real data needs this or --save", scope=Scope.LAUNCH
    )
    ckpt_format: str = flag(
        "torch_dist",
        "layout to save in: distributed, or one file per TP and PP rank",
        choices=FORMATS,
        scope=Scope.ROUTINE,
    )
    async_save: bool = flag(
        False, "copy the state to host memory and write it while training goes on", scope=Scope.ROUTINE
    )
    keep_last_checkpoints: int | None = flag(
        None,
        "after each save, delete all but this many of the newest checkpoints",
        at_least=1,
        scope=Scope.ROUTINE,
    )
    save_retain_interval: int | None = flag(
        None,
        "never delete checkpoints of iterations that this divides; of the others keep "
        "--keep-last-checkpoints, or else the newest",
        at_least=1,
        scope=Scope.ROUTINE,
    )
    no_save_optim: bool = flag(False, "leave the optimizer's moments out of checkpoints", scope=Scope.ROUTINE)
    ckpt_step: int | None = flag(
        None, "resume from this iteration instead of the newest", at_least=0, scope=Scope.LAUNCH
    )
    exit_on_missing_checkpoint: bool = flag(
        False, "never start from scratch when --load holds no checkpoint", scope=Scope.LAUNCH
    )
    no_load_optim: bool = flag(False, "resume with fresh moments in the optimizer", scope=Scope.LAUNCH)
    no_load_rng: bool = flag(
        False, "resume with the random streams of --seed instead of the saved ones", scope=Scope.LAUNCH
    )
    finetune: bool = flag(
        False, "take only the weights from --load, and start at iteration 0", scope=Scope.LAUNCH
    )
    pretrained_checkpoint: str | None = flag(
        None,
        "folder whose weights start the run for as long as --load holds no checkpoint",
        scope=Scope.LAUNCH,
    )
    use_checkpoint_args: bool = flag(
        False,
        "let the checkpoint's model and tokenizer replace the flags before this one, such as a script's",
        scope=Scope.LAUNCH,
    )
    override_checkpoint_args: bool = flag(
        False,
        "let the flags change what a resumed model computes, such as its rotary base, or the split of its data",
        scope=Scope.LAUNCH,
    )
    end_of_script_flags: bool = flag(
        False,
        "the flags before this one are a script's; at a resume, one that was overruled before stays so",
        scope=Scope.LAUNCH,
    )

    @property
    def seconds_between_saves(self) -> float:
        if self.save_interval_minutes is not None:
            return 60 * self.save_interval_minutes
        return math.inf if self.save_interval else 60 * _CLOCK_MINUTES

    def __post_init__(self) -> None:
        if self.no_save and self.save:
            raise UserError(f"--no-save contradicts --save {self.save}; drop one")
        if not (self.load or self.pretrained_checkpoint):
            advice = "needs a checkpoint; give --load or --pretrained-checkpoint"
            if self.ckpt_step is not None:
                raise UserError(f"--ckpt-step {advice}")
            if self.finetune:
                raise UserError(f"--finetune {advice}")
            if self.use_checkpoint_args:
                raise UserError(f"--use-checkpoint-args {advice}")
        retain = self.save_retain_interval
        interval = self.save_interval
        if retain and interval and retain % interval:
            raise UserError(
                f"--save-retain-interval {retain} is not a multiple of --save-interval {interval}, so some "
                f"milestones would never be saved; {-(-retain // interval) * interval} would work"
            )
