"""The patterns of `--freeze`: a run of a name's words, with * and ?, and with numbers in brackets."""

import functools
import re

from megatron.trainer.support.errors import UserError

_NUMBERS = re.compile(r"(0|[1-9]\d{0,3})(?:-(0|[1-9]\d{0,3}))?")
_WILDCARDS = {"*": ".*", "?": "."}


def matches(name: str, pattern: str) -> bool:
    """Only whole words do, so that layers.1 is not in layers.12."""
    return _compiled(pattern).search(f".{name}.") is not None


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    pieces = []
    for token in re.findall(r"\[[^\]]*\]|\*+|.", f".{pattern.strip('.')}."):
        if token.startswith("[") and token.endswith("]"):
            pieces.append(f"(?:{'|'.join(map(str, _numbers(token, pattern)))})")
        else:
            pieces.append(_WILDCARDS.get(token[0], re.escape(token)))
    return re.compile("".join(pieces))


def _numbers(bracket: str, pattern: str) -> list[int]:
    """Unlike a shell's, [0-15] has sixteen."""
    numbers: list[int] = []
    for item in bracket[1:-1].split(","):
        found = _NUMBERS.fullmatch(item)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else ()
        if not span:
            raise UserError(
                f"--freeze {pattern}: {bracket} is not numbers or ranges, as [0-15] and [0,2,8-11] are"
            )
        numbers += span
    return numbers
