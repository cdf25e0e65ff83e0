"""Lays a command line over the run that it resumes, evaluates or starts from.

What is left out is inherited, what cannot be right is refused, and what may change is named. Each flag's `Scope`
says which applies to it.
"""

import dataclasses
import functools
import math
import os
import re

from fp8.scaling import USUAL_OUTLIER_CHANNELS
from megatron.trainer.arguments import data_paths
from megatron.trainer.arguments.fitting import fitted
from megatron.trainer.arguments.megatron_flags import ALTERNATIVES
from megatron.trainer.arguments.script_flags import still_overruled
from megatron.trainer.arguments.stored_run import StoredRun
from megatron.trainer.config.blends import SPLITS
from megatron.trainer.config.data import SOURCE_FIELDS, TOKENIZER_FILE_FIELDS, TokenizerConfig
from megatron.trainer.config.flags import FlagDict, FlagValues, Scope, as_json, flag_name
from megatron.trainer.config.precision import PrecisionConfig
from megatron.trainer.config.resolving import resolve_run
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.config.schedule import Curve, ScheduleConfig
from megatron.trainer.config.settings import SETTINGS, names_in
from megatron.trainer.config.tuning import TuningConfig
from megatron.trainer.families import FAMILIES
from megatron.trainer.support.errors import Problems, UserError

LENGTHS = {"train_iters", "train_samples", "train_epochs"}
_OF_A_MODEL = names_in(Scope.WEIGHTS, Scope.FUNCTION, Scope.MODEL)
_RATES = names_in(ScheduleConfig) - names_in(Scope.LAUNCH)
_ONLY_IN_TRAINING = (
    LENGTHS | _RATES | {"rampup_batch_size", "step_batch_size_schedule", "seq_length_schedule"}
)
_PARALLEL_SIZES = {
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
}
_PER_SPLIT = {f"{split}_data_path" for split in SPLITS}
_TOKENIZER_FILES = set(TOKENIZER_FILE_FIELDS)
_TOKENIZER_SOURCE = _TOKENIZER_FILES | {"tokenizer_type", "vocab_size"}
# A new value for one of a group takes the place of the others' stored ones.
_RIVALS = [
    *({name for name in SETTINGS if flag_name(name) in flags} for flags in ALTERNATIVES),
    {"eval_iters", "full_validation"},
    {"recompute_granularity", "recompute_per_stage"},
]
# These differ from run to run of one model, so --use-checkpoint-args leaves them to the command line.
_ALWAYS_THE_USERS = {"seq_length", "attention_dropout", "hidden_dropout", "eod_token", "moe_router_dtype"}
_YARN_LENGTH = "yarn_original_max_position_embeddings"


def laid_over(given: FlagValues, stored: StoredRun, world_size: int, fallbacks: FlagValues) -> RunConfig:
    """`given` has the command line's fields in their order. `fallbacks` are for those that neither has."""
    given, notices = accepted(given, stored)
    inherited = inherit(given, stored)
    if stored.resumed is None:
        inherited = {
            name: x for name, x in _for_trained_weights(stored).items() if name not in given
        } | inherited
    if stored.description is not None:
        fallbacks = {**fallbacks, "imported_as": stored.description.imported_as}
    folder = _other_data_folder(stored)
    if folder:
        inherited = data_paths.anchored(inherited, folder)
    if not inherited.keys() & data_paths.FILES:
        folder = None  # no relative path is left

    def resolve(settings: FlagValues, sizes: FlagValues) -> RunConfig:
        values = data_paths.with_files_read(settings, folder) if folder else settings
        values = with_fallbacks({**values, **sizes}, fallbacks)
        config = resolve_run(values, world_size, inherited=frozenset(values.keys() - given.keys()))
        return config.with_origin(str(stored.directory), settings, folder)

    fit = functools.partial(
        fitted, resolve, given=given, stored_batch=_stored_batch(given, stored), world_size=world_size
    )
    try:
        config = fit(inherited=inherited)
        if _YARN_LENGTH not in given and _gains_yarn(config, stored):
            config = fit(inherited=inherited | {_YARN_LENGTH: stored.settings["max_position_embeddings"]})
    except UserError as error:
        raise _with_hint(error, inherited, stored) from None
    if stored.resumed and stored.description:
        _check_tuning(config.tuning, stored.description.tuning, stored)
        config = config.with_overruled(stored.description.overruled)
    return config.with_notices(*notices, *_changes(config, stored))


def with_fallbacks(values: FlagValues, fallbacks: FlagValues) -> FlagDict:
    if values.keys() & LENGTHS:
        fallbacks = {name: value for name, value in fallbacks.items() if name not in LENGTHS}
    return {**fallbacks, **values}


def accepted(given: FlagValues, stored: StoredRun) -> tuple[FlagDict, list[str]]:
    """The given fields that count, and notices about the others. It refuses what contradicts the checkpoint."""
    _check_kind_of_run(given, stored)
    dropped = set()
    notices = []
    if stored.description is not None:
        if stored.resumed:
            left_out = still_overruled(given, stored.description.overruled)
            given = {name: value for name, value in given.items() if name not in left_out}
        replaced = _replaced_by_checkpoint_args(given, stored)
        if replaced:
            flags = ", ".join(SETTINGS[name].flag for name in replaced)
            notices.append(f"--use-checkpoint-args replaces the earlier {flags}")
        dropped |= set(replaced)
        _check_model({name: given[name] for name in given if name not in dropped}, stored)
    if stored.resumed and given.get("use_checkpoint_opt_param_scheduler"):
        dropped |= _RATES
    is_same_kind = given.get("tokenizer_type") == stored.arguments.get("tokenizer_type")
    if is_same_kind and stored.settings.get("tokenizer_type") and not given.keys() & _TOKENIZER_FILES:
        # The checkpoint's copy may be of another kind than the files that it came from.
        dropped.add("tokenizer_type")
    return {name: value for name, value in given.items() if name not in dropped}, notices


def inherit(given: FlagValues, stored: StoredRun) -> FlagDict:
    """The stored settings that `given` neither has nor displaces, without those that are at their defaults."""
    if given.get("skip_train"):
        names = SETTINGS.keys() - _ONLY_IN_TRAINING
    else:
        names = set(SETTINGS) if stored.resumed else _OF_A_MODEL
    names = names - given.keys() - _displaced(given, stored.settings)
    inherited = {
        name: value
        for name, value in stored.settings.items()
        if name in names and value != SETTINGS[name].default
    }
    has_no_table = inherited.get("position_embedding_type") in ("rope", "yarn", "none")
    if has_no_table and given.get("seq_length", 0) > inherited.get("max_position_embeddings", 0):
        inherited.pop("max_position_embeddings", None)  # so it follows the length
    if not stored.resumed and given.get("max_position_embeddings", math.inf) < inherited.get("seq_length", 0):
        del inherited["seq_length"]  # so it follows the limit
    return inherited | _kept_decay(given, stored)


def _for_trained_weights(stored: StoredRun) -> FlagDict:
    """The defaults of a run that starts from them. Its checkpoints keep these as settings."""
    defaults: FlagDict = {"fp8_outlier_channels": USUAL_OUTLIER_CHANNELS}
    family = FAMILIES.get(stored.description.imported_as or "") if stored.description else None
    if family is not None and family.has_large_logits:
        defaults["output_logit_dtype"] = "fp32"
    return defaults


def _gains_yarn(config: RunConfig, stored: StoredRun) -> bool:
    return stored.description is not None and config.model.has_yarn and not stored.description.model.has_yarn


def _unset_fields(stored: StoredRun) -> FlagDict:
    """A model without YaRN stores the default of its length, which a message must not give as the model's."""
    assert stored.description is not None
    return {} if stored.description.model.has_yarn else {_YARN_LENGTH: None}


def _displaced(given: FlagValues, stored: FlagValues) -> set[str]:
    """A flag that only repeats the stored value displaces nothing, but for a layout, which is given whole."""
    new = {name for name in given.keys() & SETTINGS.keys() if _is_new(name, given[name], stored)}
    displaced: set[str] = set()
    for rivals in _RIVALS:
        if new & rivals:
            displaced |= rivals
    if new & _PER_SPLIT:
        displaced |= set(SOURCE_FIELDS) - _PER_SPLIT
    elif new.intersection(SOURCE_FIELDS):
        displaced |= set(SOURCE_FIELDS)
    if new & {*_PER_SPLIT, "per_split_data_args_path"}:
        displaced.add("split")
    if new & {"tokenizer_type", "vocab_file"}:
        displaced |= _TOKENIZER_SOURCE
    if "step_batch_size_schedule" in new:
        displaced.add("global_batch_size")
    if "multiple_validation_sets" in new:
        displaced.add("eval_iters")
    if "fp8_opt_level" in new and given["fp8_opt_level"] != "none":
        displaced.add("bf16")  # which every level implies
    if _leaves_fp8(given, new, stored):
        displaced |= names_in(PrecisionConfig) - {"bf16", "transformer_impl", "output_logit_dtype"}
    if given.keys() & _PARALLEL_SIZES:
        displaced |= names_in(Scope.LAYOUT)
    return displaced


def _is_new(name: str, value: object, stored: FlagValues) -> bool:
    """Whether a flag chooses something else than was stored. A 0 does, as for a warm-up, but a --no-NAME does not."""
    is_undone = value is None or value is False or value == ()
    is_repeated = value == stored.get(name) != SETTINGS[name].default
    return not (is_undone or is_repeated)


def _leaves_fp8(given: FlagValues, new: set[str], stored: FlagValues) -> bool:
    if "fp8_opt_level" in given:
        return given["fp8_opt_level"] in (None, "none") and stored.get("fp8_opt_level") not in (None, "none")
    asks_for_bf16 = "bf16" in new or (given.get("bf16") and given.get("skip_train"))
    return bool(asks_for_bf16) and not any(name.startswith("fp8_") for name in given)


def _kept_decay(given: FlagValues, stored: StoredRun) -> FlagDict:
    """The saved schedule ends where it did, whatever the run's new length."""
    resumed = stored.resumed
    settings = stored.settings
    if not (resumed and given.get("use_checkpoint_opt_param_scheduler")):
        return {}
    is_same_length = all(given[name] == settings.get(name) for name in given.keys() & LENGTHS)
    if is_same_length or settings.get("lr_decay_iters") or settings.get("lr_decay_samples"):
        return {}
    curve = Curve(**resumed.progress.curve)
    if curve.samples_per_step:
        return {"lr_decay_iters": curve.decay_samples // curve.samples_per_step}
    return {"lr_decay_samples": curve.decay_samples}


def _stored_batch(given: FlagValues, stored: StoredRun) -> int:
    """The run's global batch size, whether or not it was given; 0 for a new run."""
    if stored.resumed or given.get("skip_train"):
        return stored.arguments.get("global_batch_size", 0)
    return 0


def _other_data_folder(stored: StoredRun) -> str | None:
    folder = stored.description.data_folder if stored.description else None
    return None if folder == os.getcwd() else folder


def _replaced_by_checkpoint_args(given: FlagValues, stored: StoredRun) -> list[str]:
    """The last flag wins, so those of a launch script give way. Later ones are honoured or refused."""
    if not given.get("use_checkpoint_args"):
        return []
    replaced = []
    for name in list(given)[: list(given).index("use_checkpoint_args")]:
        is_same = name not in stored.settings or given[name] == stored.settings[name]
        if is_same or name not in _OF_A_MODEL - _ALWAYS_THE_USERS:
            continue
        if name == "num_experts" and not stored.settings[name]:
            continue  # that asks for a conversion, which is refused
        changes_weights = SETTINGS[name].scope == Scope.WEIGHTS and _changes_model(
            stored, {name: given[name]}
        )
        if changes_weights or not given.get("override_checkpoint_args"):
            replaced.append(name)
    return replaced


def _check_kind_of_run(given: FlagValues, stored: StoredRun) -> None:
    where = stored.directory
    description = stored.description
    if description is None and given.get("use_checkpoint_args"):
        raise UserError(f"{where} has no args for --use-checkpoint-args; give the model's flags instead")
    if description is not None and description.model.family != given["family"]:
        family = description.model.family
        raise UserError(f"{where} holds a {family.upper()} model; load it with pretrain_{family}.py")
    if given.get("skip_train") or stored.weights_only:
        return
    if stored.progress is None:
        if stored.is_a_run_of_megatrons:
            raise UserError(
                f"{where} is from a run of Megatron's, whose optimizer and data cannot be resumed here; "
                "add --finetune to start a new run from its weights"
            )
        return
    is_mock = given.get("mock_data")
    has_files = any(given.get(name) for name in SOURCE_FIELDS if name != "mock_data")
    if stored.settings.get("mock_data") and has_files and not is_mock:
        raise UserError(
            f"{where} is from a trial on --mock-data, which a run on real data must not go on from; "
            "give --save and --load a new folder, or delete the trial's"
        )
    if is_mock and not stored.settings.get("mock_data"):
        raise UserError(
            f"{where} is from a run on real data, which a trial on --mock-data must not go on with; "
            "give --save and --load a new folder"
        )


def _check_model(given: FlagValues, stored: StoredRun) -> None:
    may_change = stored.resumed is None or given.get("override_checkpoint_args")
    fixed = names_in(Scope.WEIGHTS) if may_change else names_in(Scope.WEIGHTS, Scope.FUNCTION)
    named = {name: value for name, value in given.items() if name in fixed}
    differing = [name for name, value in named.items() if _changes_model(stored, {name: value})]
    if not differing and _changes_model(stored, named):  # as YaRN's type and its stretch do only together
        changed = [name for name, value in named.items() if value != stored.settings.get(name)]
        differing = [name for name in changed if name in names_in(Scope.FUNCTION)] or changed
    if not differing:
        return
    saved = {**stored.settings, **_unset_fields(stored)}
    changes = "; ".join(SETTINGS[name].conflict(saved[name], given[name]) for name in differing)
    if names_in(Scope.WEIGHTS).intersection(differing):
        advice = (
            "Its weights fit no other model; leave those flags out, or put --use-checkpoint-args after them"
        )
    else:
        advice = "Leave those flags out, or add --override-checkpoint-args to change what its weights compute"
    if "num_experts" in differing and not stored.settings["num_experts"]:
        advice = (
            "Leave --num-experts out; import --num-experts turns a dense Hugging Face model into a mixture"
        )
    raise UserError(f"the model in {stored.directory} differs from the flags: {changes}. {advice}")


def _check_tuning(now: TuningConfig, saved: TuningConfig, stored: StoredRun) -> None:
    pairs = {name: (getattr(saved, name), getattr(now, name)) for name in sorted(names_in(TuningConfig))}
    if changes := [SETTINGS[name].conflict(*pair) for name, pair in pairs.items() if pair[0] != pair[1]]:
        raise UserError(
            f"the run in {stored.directory} trains other parameters than the flags: {'; '.join(changes)}. Leave "
            "those flags out, or start a new run from its weights with --pretrained-checkpoint and another --save"
        )


def _changes_model(stored: StoredRun, change: FlagValues) -> bool:
    """Another spelling of the same thing does not, nor does a field that this model has no use for."""
    assert stored.description is not None
    model = dataclasses.replace(stored.description.model, seq_length=1)
    try:
        return dataclasses.replace(model, **change).in_effect() != model.in_effect()
    except UserError:
        return True


def _changes(config: RunConfig, stored: StoredRun) -> list[str]:
    """A notice of what differs. The data and the tokenizer are compared by their contents when they are opened."""
    if stored.description is None:
        return []
    before = dataclasses.asdict(stored.description.model)
    names = names_in(Scope.WEIGHTS, Scope.FUNCTION)
    if stored.resumed:
        before = {**stored.arguments, **stored.description.precision, **before}
        names |= names_in(Scope.MODEL, Scope.RUN) - {*SOURCE_FIELDS, *_TOKENIZER_SOURCE}
        before |= {name: stored.settings.get(name) for name in names & names_in(TokenizerConfig)}
    if config.training.skip_train:
        names -= _ONLY_IN_TRAINING
    if config.training.train_epochs:
        names.discard("train_iters")
    if config.precision.fp8_format == "auto":
        names.discard("fp8_format")
    if config.model.has_yarn:
        before |= _unset_fields(stored)
    now = config.flat()
    changes = []
    for name, setting in SETTINGS.items():
        old = before.get(name, setting.default)
        if name in names and as_json(old) != now[name]:
            changes.append(setting.change(old, now[name]))
    notices = [f"settings that differ from the checkpoint's: {'; '.join(changes)}"] if changes else []
    if stored.settings.get("mock_data") and not config.data.mock_data:
        notices.append(f"the weights of {stored.directory} come from a trial on --mock-data")
    return notices


def _with_hint(error: UserError, inherited: FlagValues, stored: StoredRun) -> UserError:
    """A refusal may name flags that the user never typed."""
    named = set(re.findall(r"--[\w-]+", str(error)))
    settings = [SETTINGS[name] for name in sorted(inherited) if SETTINGS[name].flag in named]
    if not settings:
        return error
    problems = Problems()
    with problems.collecting():
        raise error
    flags = ", ".join(setting.flag for setting in settings)
    hint = f"{flags}: inherited from {stored.directory}"
    free = [setting for setting in settings if setting.scope != Scope.WEIGHTS]
    if free:
        hint += f". Give another value, or a flag such as {free[0].undoing_flag} for the default"
    return problems.as_error(hint)
