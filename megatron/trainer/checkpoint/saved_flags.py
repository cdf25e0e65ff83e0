"""`--use-checkpoint-args`: the model and tokenizer flags of the checkpoint that a run would load."""

import dataclasses
import functools
from typing import Any

from megatron.trainer.checkpoint.files import Damaged, retried
from megatron.trainer.checkpoint.source import find_source
from megatron.trainer.config.checkpoint import CheckpointConfig
from megatron.trainer.config.data import TokenizerConfig
from megatron.trainer.errors import UserError


def checkpoint_flags(config: CheckpointConfig) -> dict[str, Any]:
    """Fields of `ModelConfig` and `TokenizerConfig`, or nothing when the run starts from scratch."""
    # Quiet, because loading finds the same faults and reports them from one rank.
    candidates = retried(lambda: find_source(config, notify=lambda message: None)).candidates
    if not candidates:
        return {}
    from megatron.trainer.checkpoint.reader import Checkpoint  # imports torch

    faults = []
    for directory in candidates:
        try:
            checkpoint = retried(functools.partial(Checkpoint, directory))
            tokenizer = retried(checkpoint.tokenizer_flags)
        except Damaged as fault:
            faults.append(str(fault))
            continue
        if checkpoint.description is None:
            raise UserError(
                f"{directory} has no args for --use-checkpoint-args; give the model's flags instead"
            )
        model = dataclasses.asdict(checkpoint.description.model)
        del model["family"]
        known = {field.name for field in dataclasses.fields(TokenizerConfig)}
        return model | {name: value for name, value in tokenizer.items() if name in known}
    raise UserError("no checkpoint is whole: " + "; ".join(faults))
