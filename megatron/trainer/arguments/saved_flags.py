"""`--use-checkpoint-args`: the model and tokenizer flags of the checkpoint that a run would load."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from megatron.trainer.checkpoint.source import find_source
from megatron.trainer.config.checkpoint import CheckpointConfig
from megatron.trainer.config.data import MASK_FIELDS, SOURCE_FIELDS, TokenizerConfig
from megatron.trainer.config.flags import build, flag_name
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.config.precision import PrecisionConfig
from megatron.trainer.storage.files import Damaged, retried
from megatron.trainer.support.errors import UserError

# These fit the same weights and usually differ from run to run, so the command line always wins.
_FREE = ("seq_length", "attention_dropout", "hidden_dropout", "eod_token")


def with_checkpoint_flags(values: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """The run's fields, and a notice if the checkpoint's have replaced some that the user gave."""
    config = build(CheckpointConfig, values)
    saved, arguments = checkpoint_flags(config)
    if not saved:
        return dict(values), None
    if values.get("skip_train") and arguments:
        values = {**_for_evaluation(arguments, values), **values}
    from megatron.trainer.checkpoint.compatibility import weight_fields

    fixed = weight_fields(build(ModelConfig, saved | {"family": values["family"]}))
    differing = [
        name for name in saved if name in values and name not in _FREE and values[name] != saved[name]
    ]
    replaced = [name for name in differing if name in fixed or not config.override_checkpoint_args]
    notice = f"--use-checkpoint-args takes {', '.join(map(flag_name, replaced))} from the checkpoint instead"
    if free := [flag_name(name) for name in replaced if name not in fixed]:
        notice += f"; add --override-checkpoint-args to keep your {', '.join(free)}"
    return {**saved, **values, **{name: saved[name] for name in replaced}}, notice if replaced else None


def _for_evaluation(arguments: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What makes a checkpoint's loss the one that its run measured. The data and the precision are each taken whole."""
    precision = {field.name for field in dataclasses.fields(PrecisionConfig)}
    names = {*MASK_FIELDS, "seed"}
    names |= set() if given.keys() & precision else precision
    if not given.keys() & set(SOURCE_FIELDS):
        names |= {*SOURCE_FIELDS, "split"}
    elif given.get("data_path") or given.get("data_args_path"):
        names.add("split")
    return {name: arguments[name] for name in names if name in arguments}


def checkpoint_flags(config: CheckpointConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """Fields of `ModelConfig` and `TokenizerConfig`, and all the saved run's. Both are empty for a new run."""
    # Quiet, because loading finds the same faults and reports them from one rank.
    candidates = retried(lambda: find_source(config, notify=lambda message: None)).candidates
    if not candidates:
        return {}, {}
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
        tokenizer = {name: value for name, value in tokenizer.items() if name in known}
        return model | tokenizer, checkpoint.description.arguments
    raise UserError("no checkpoint is whole: " + "; ".join(faults))
