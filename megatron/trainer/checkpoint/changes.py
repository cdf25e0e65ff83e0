"""The settings of a resumed run that bear on its result and differ from its checkpoint's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from megatron.trainer.config.data import SOURCE_FIELDS
from megatron.trainer.config.flags import spelling
from megatron.trainer.config.run_config import RunConfig

# These leave the training alone, or have a notice of their own. A new field is reported until it is listed here.
_QUIET_PARTS = ("checkpoint", "logging", "parallel")
_QUIET_FIELDS = {
    *SOURCE_FIELDS,
    *("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "data_cache_path", "num_workers"),
    *("eval_interval", "eval_iters", "full_validation", "multiple_validation_sets", "skip_train"),
    *("exit_interval", "exit_duration_in_mins", "exit_signal_handler", "build_data_cache_only"),
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "recompute_linear_inputs"),
    *("recompute_per_stage", "memory_budget_gb", "moe_per_layer_logging"),
    *("override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler", "fp8_weight_cache"),
}


def changed_settings(config: RunConfig, saved: Mapping[str, Any]) -> list[str]:
    """Each as a flag with its value, and what that was."""
    quiet = {*_QUIET_PARTS, *["schedule"] * config.schedule.use_checkpoint_opt_param_scheduler}
    now, changes = config.flat(), []
    for field in (
        f for name, part in config.parts().items() if name not in quiet for f in dataclasses.fields(part)
    ):
        if "flag" not in field.metadata or field.name in _QUIET_FIELDS or not saved:
            continue
        before, after = _words(saved.get(field.name, field.default)), _words(now[field.name])
        if isinstance(field.default, bool):
            changes += [f"{spelling(field)} is {'gone' if now[field.name] == field.default else 'new'}"] * (
                before != after
            )
        elif before != after:
            changes.append(f"{spelling(field)} is {after}, and was {before}")
    return changes


def _words(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(str, value)) or "not given"
    return "not given" if value is None else str(value).removesuffix(".0" * isinstance(value, float))
