"""Reads the trainer's command line."""

import math
import re
from collections.abc import Sequence
from typing import Any

from megatron.trainer.arguments import megatron_flags
from megatron.trainer.arguments.saved_flags import with_checkpoint_flags
from megatron.trainer.config.flags import Parser, add_flags
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.support.errors import Problems, UserError
from megatron.trainer.support.imports import heavy_imports


def make_parser(program: str) -> Parser:
    parser = Parser(
        prog=program,
        usage="%(prog)s [FLAGS]",
        description="Flags have Megatron-LM's spellings and meanings, and the last value of a flag wins.",
    )
    for kind in RunConfig.parts().values():
        add_flags(parser, kind)
    return parser


def parse_flags(
    argv: Sequence[str], family: str, parser: Parser | None = None
) -> tuple[dict[str, Any], list[str]]:
    """The fields that `argv` gives, and notices about flags that needed translating."""
    values, notices, problems = _read_flags(argv, family, parser)
    problems.raise_all()
    return values, notices


def parse_run(argv: Sequence[str], family: str, world_size: int) -> RunConfig:
    """Refuses all that is wrong in one message."""
    values, notices, problems = _read_flags(argv, family)
    config, overruled = None, None
    with problems.collecting():
        if values.get("use_checkpoint_args"):
            values, overruled = with_checkpoint_flags(values)
        if values.get("train_epochs") and not values.get("skip_train") and not problems.found:
            values["train_iters"] = _steps_of_epochs(
                RunConfig.from_values(values | {"train_iters": 0}, world_size)
            )
        config = RunConfig.from_values(
            ({"train_iters": 0} if values.get("train_epochs") else {}) | values, world_size
        )
    problems.raise_all(hint=overruled)
    assert config is not None
    return config.with_fields(*notices, *filter(None, [overruled]))


def _steps_of_epochs(config: RunConfig) -> int:
    """An epoch is as many samples as the training datasets hold together."""
    training, blend = config.training, config.data.blends[0]
    if blend is None:
        raise UserError("--train-epochs counts passes over real data; give --data-path, or --train-iters")
    with heavy_imports():
        from megatron.trainer.data.opener import Opener
        from megatron.trainer.data.tokenizers import build_tokenizer
    parts, _ = Opener(config.data, config.model, build_tokenizer(config.tokenizer), training.seed).parts(
        0, blend
    )
    samples = round((training.train_epochs or 0) * sum(part.epoch_size for part in parts), 6)
    return training.steps_in(math.ceil(samples) - 1) + 1


def _read_flags(
    argv: Sequence[str], family: str, parser: Parser | None = None
) -> tuple[dict[str, Any], list[str], Problems]:
    parser = parser or make_parser(f"pretrain_{family}.py")
    clauses, notices, refused = megatron_flags.translate(argv, set(parser._option_string_actions))
    problems = Problems(refused)
    values: dict[str, Any] = {}
    for words in clauses:
        try:
            values |= vars(parser.parse_args(words))
        except UserError as error:
            text = str(error)
            problems.found.append(text if text.startswith("argument") else f"{' '.join(words)}: {text}")
    # What follows from a flag that could not be read is not worth a line.
    problems.known_bad = set(
        re.findall(r"--[\w-]+", " ".join(line.partition(": ")[0] for line in problems.found))
    )
    return {**values, "family": family}, notices, problems
