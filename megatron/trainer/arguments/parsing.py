"""Reads the trainer's command line."""

import argparse
import contextlib
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from megatron.trainer.arguments import megatron_flags, script_flags
from megatron.trainer.arguments.overlay import laid_over, with_fallbacks
from megatron.trainer.arguments.stored_run import StoredRun, reachable_run, restarted_run
from megatron.trainer.config.blends import SPLITS
from megatron.trainer.config.flags import FlagDict, FlagValues, Parser, Scope, add_flags, as_field
from megatron.trainer.config.progress import Resumed, counted_from, starting_point
from megatron.trainer.config.resolving import resolve_run
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.config.settings import SETTINGS
from megatron.trainer.model.options import check_blocks
from megatron.trainer.support.errors import Problems, UserError
from megatron.trainer.support.imports import heavy_imports
from megatron.trainer.tuning.table import Tuning


class _ReadFlags(NamedTuple):
    values: FlagDict  # in the order of their last flags
    notices: list[str]
    problems: Problems


def make_parser(program: str) -> Parser:
    parser = Parser(
        prog=program,
        usage="%(prog)s [FLAGS]",
        description="Flags have Megatron-LM's spellings and meanings, and the last value of a flag wins. "
        "At a resume, a flag that is left out keeps the checkpoint's value, and --no-NAME gives its default again.",
    )
    for kind in RunConfig.parts().values():
        add_flags(parser, kind)
    visible = parser.flags
    for name, setting in SETTINGS.items():
        if setting.undoing_flag not in visible and setting.scope not in (Scope.LAUNCH, Scope.WEIGHTS):
            parser.add_argument(
                setting.undoing_flag,
                dest=name,
                action="store_const",
                const=setting.default,
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
            )
    return parser


@functools.cache
def _trainers_parser(family: str) -> Parser:
    return make_parser(f"pretrain_{family}.py")


def parse_flags(argv: Sequence[str], family: str, parser: Parser | None = None) -> tuple[FlagDict, list[str]]:
    """The fields that `argv` gives, and notices about flags that needed translating."""
    values, notices, problems = _read_flags(argv, family, parser)
    problems.raise_all()
    return values, notices


def parse_run(
    argv: Sequence[str], family: str, world_size: int, fallbacks: FlagValues | None = None
) -> RunConfig:
    """Refuses all that is wrong in one message. `fallbacks` are for fields that no flag or checkpoint gives."""
    values, notices, problems = _read_flags(argv, family)
    with problems.collecting():
        config = _resolved(values, world_size, fallbacks or {})
        check_blocks(config)
        Tuning(config.model, config.tuning).check()
        megatron_flags.check_state_types(argv, config.precision.fp8_opt_level)
    problems.raise_all()
    if script_flags.END_FLAG in argv:
        script = _read_flags(argv[: argv.index(script_flags.END_FLAG)], family).values
        config = config.with_overruled(script_flags.overruled(script, config.settings))
    return config.with_notices(*notices)


def _resolved(given: FlagValues, world_size: int, fallbacks: FlagValues) -> RunConfig:
    # Flags that do not suit the run in --save are no restart of it, and the trainer refuses that folder.
    with contextlib.suppress(UserError):
        own = restarted_run(given)
        if own is not None:
            return _run_over(own, given, world_size, fallbacks)
    return _run_over(reachable_run(given), given, world_size, fallbacks)


def _run_over(
    stored: StoredRun | None, given: FlagValues, world_size: int, fallbacks: FlagValues
) -> RunConfig:
    def resolve(fallbacks: FlagValues) -> RunConfig:
        if stored is None:
            return resolve_run(with_fallbacks(given, fallbacks), world_size)
        return laid_over(given, stored, world_size, fallbacks)

    config = resolve(fallbacks)
    if stored and stored.resumed and not config.training.skip_train:
        _require_same_kind_of_data(config, stored)
    chat_splits = _chat_splits(config)
    if chat_splits:  # which bear on attention, on the weight of a token, and on what else may be asked for
        config = resolve({**fallbacks, "chat_splits": chat_splits})
    return _counted(config, stored.resumed if stored else None)


def _require_same_kind_of_data(config: RunConfig, stored: StoredRun) -> None:
    had_own_data = stored.arguments.get("has_own_data", False)
    if had_own_data != config.data.has_own_data:
        trained_on = "its script's own datasets" if had_own_data else "token files"
        raise UserError(
            f"the run in {stored.directory} trains on {trained_on}, and this script does not; resume it with its own "
            "script, or start a new run from its weights with --finetune"
        )


def _counted(config: RunConfig, resumed: Resumed | None) -> RunConfig:
    """With its epochs turned into steps, and its tokens counted on from the checkpoint's."""
    if config.training.train_epochs and not config.training.skip_train:
        if config.data.has_own_data:  # whose size the trainer learns once the ranks have joined
            return config
        config = config.with_fields(epoch_size=_epoch_size(config))
    config = counted_from(config, resumed)
    starting_point(config, resumed, notify=lambda notice: None)  # so that a wrong schedule is refused at once
    return config


def _chat_splits(config: RunConfig) -> tuple[str, ...]:
    if config.model.family != "gpt" or not any(config.data.blends):
        return ()
    from megatron.trainer.token_files.chat_layout import starts_with_a_conversation  # imports NumPy

    holds_chats = functools.cache(starts_with_a_conversation)
    splits = []
    for split, blend in zip(SPLITS, config.data.blends, strict=True):
        if blend is None:
            continue
        prefixes = blend.prefixes
        if split != "train" and config.training.evaluates_once:  # whatever the weights
            prefixes += blend.unused
        if any(map(holds_chats, prefixes)):
            splits.append(split)
    return tuple(splits)


def _epoch_size(config: RunConfig) -> int:
    """As many samples as the training datasets hold together."""
    blend = config.data.blends[0]
    if blend is None:
        raise UserError("--train-epochs counts passes over real data; give --data-path, or --train-iters")
    with heavy_imports():
        from megatron.trainer.data.opener import Opener
        from megatron.trainer.tokenizers.kinds import build_tokenizer
    opener = Opener(config.data, config.model, build_tokenizer(config.tokenizer), config.training.seed)
    parts, _ = opener.parts(0, blend)
    return sum(part.epoch_size for part in parts)


def _read_flags(argv: Sequence[str], family: str, parser: Parser | None = None) -> _ReadFlags:
    parser = parser or _trainers_parser(family)
    clauses, notices, refused = megatron_flags.translate(argv, parser.flags)
    problems = Problems(refused)
    values: FlagDict = {}
    for words in clauses:
        try:
            for name, value in vars(parser.parse_args(words)).items():
                values.pop(name, None)  # so that they stay in the order of their last flags
                values[name] = as_field(value)
        except UserError as error:
            text = str(error)
            problems.add(text if text.startswith("argument") else f"{' '.join(words)}: {text}")
    # What follows from a flag that could not be read is not worth a line.
    problems.known_bad = set(
        re.findall(r"--[\w-]+", " ".join(line.partition(": ")[0] for line in problems.found))
    )
    return _ReadFlags({**values, "family": family}, notices, problems)
