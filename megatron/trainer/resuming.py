"""A job that starts again goes on from its own last save, whatever its flags told it to start from."""

import dataclasses
from pathlib import Path

from megatron.trainer.checkpoint.folder import TRACKER
from megatron.trainer.config.run import RunConfig

# Set to 1 by a batch script whose job has saved before it was requeued.
HAS_SAVED = "MEGATRON_FP8_HAS_SAVED"


def save_marker(config: RunConfig) -> str:
    """Changes with each save. That tells this job's checkpoints from those that it found in --save."""
    if config.checkpoint.save is None:
        return "none"
    tracker = Path(config.checkpoint.save, TRACKER)
    try:
        with tracker.open("rb") as file:  # opening is what refreshes NFS's cache of the time
            return f"{file.read(64).hex()}-{tracker.stat().st_mtime_ns}"
    except OSError:
        return "none"


def resume_from_own_save(config: RunConfig) -> None:
    """Otherwise each restart would follow --finetune or --ckpt-step again, and drop the work done since."""
    given = config.checkpoint
    config.checkpoint = dataclasses.replace(
        given,
        load=given.save,
        ckpt_step=None,
        finetune=False,
        no_load_optim=given.no_save_optim,
        no_load_rng=False,
    )
    if config.checkpoint != given:
        config.notices.append(f"this job has saved before, so it goes on from --save {given.save}")
