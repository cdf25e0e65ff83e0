"""Reads which datasets a run blends: from a flag's words, or from a file of them."""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron.trainer.config.flags import expand_home
from megatron.trainer.support.errors import UserError

SPLITS = ("train", "valid", "test")
MOST_DATASETS = 32_767  # Megatron Core numbers them in 16 bits
_LARGEST_FILE = 64 << 20
_TITLE = re.compile(r"((weights?|paths?|prefix(es)?|datasets?|data|files?)[\s,;_-]*){2,}", re.IGNORECASE)
_ROW = re.compile(r"""["']?([-+.\deE]+)["']?[\s,;]+["']?(.+?)["']?[,;]*""")


@dataclass(frozen=True)
class Blend:
    """The datasets that one flag names. Without weights, each is drawn in proportion to its size."""

    flag: str
    prefixes: tuple[str, ...]
    weights: tuple[float, ...] | None
    unused: tuple[str, ...] = ()  # those with a weight of 0


def parse_blend(name: str, words: Sequence[str], lines: Sequence[int] = ()) -> Blend | None:
    """`lines` says where in a file each word stands."""
    words = words if lines else [part for word in words for part in _unquoted(word)]
    numbers = [as_number(word) for word in words]
    is_weighted = len(words) > 1 and any(n is not None for n in numbers) and not all(map(_is_dataset, words))
    if len(words) > MOST_DATASETS * (1 + is_weighted):
        raise UserError(f"{name} lists over {MOST_DATASETS:,} datasets; join some with megatron-fp8 merge")
    if not is_weighted:
        return Blend(name, tuple(words), None) if words else None
    for index in range(0, len(words), 2):
        where, weight = f"{name}, line {lines[index]}," if lines else name, numbers[index]
        follows = index + 1 < len(words) and (numbers[index + 1] is None or _is_dataset(words[index + 1]))
        if weight is None or not follows:
            raise UserError(
                f"{where} has weights for only some datasets: {words[index]!r} stands alone. "
                "Give WEIGHT PREFIX pairs (0.7 books 0.3 web) or prefixes alone"
            )
        if weight < 0 or not any(numbers[::2]):
            raise UserError(
                f"{where} has the weight {weight:g}; none may be negative, and one must be above 0"
            )
    pairs = list(zip(words[1::2], numbers[::2], strict=True))
    used = [(prefix, weight) for prefix, weight in pairs if weight]
    unused = tuple(prefix for prefix, weight in pairs if not weight)
    return Blend(name, tuple(prefix for prefix, _ in used), tuple(weight for _, weight in used), unused)


def read_blend(path: str) -> Blend:
    """The words of --data-path, on any lines. A line of its own may hold a path with spaces."""
    name, words, lines = f"--data-args-path {path}", list[str](), list[int]()
    for number, line in enumerate(_text(name, path).splitlines(), 1):
        line = re.sub(r"(^|\s)#.*|\\\s*$", "", line).strip()
        if not line.strip(",;") or (not words and _TITLE.fullmatch(line) and not _is_dataset(line)):
            continue
        if (row := _ROW.fullmatch(line)) and (
            _is_dataset(prefix := expand_home(row[2])) or len(line.split()) == 1
        ):
            found = [row[1], prefix]
        else:
            found = [line] if _is_dataset(line) else [expand_home(word.strip("\"'")) for word in line.split()]
        words += found
        lines += [number] * len(found)
    if (blend := parse_blend(name, words, lines)) is None:
        raise UserError(f"{name} lists no dataset; write a WEIGHT PREFIX pair on each line")
    return blend


def read_split_blends(path: str) -> tuple[Blend | None, ...]:
    name = f"--per-split-data-args-path {path}"
    form = 'write {"train": "0.7 books 0.3 web", "valid": ["held-out"], "test": null}'
    try:
        content = {key.lower(): value for key, value in json.loads(_text(name, path)).items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"{name} is not a JSON object ({error}); {form}") from None
    for key, value in content.items():
        if key not in SPLITS or not isinstance(value, str | list | None):
            raise UserError(
                f"{name} has {key!r}, which is not a list of datasets for {', '.join(SPLITS)}; {form}"
            )
    values = (content.get(split) or [] for split in SPLITS)
    lists = (
        value.split() if isinstance(value, str) and not _is_dataset(value) else value for value in values
    )
    words = ([expand_home(str(word)) for word in ([one] if isinstance(one, str) else one)] for one in lists)
    return tuple(parse_blend(f"{name} ({split})", some) for split, some in zip(SPLITS, words, strict=True))


def _text(name: str, path: str) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}") from None
    except UnicodeError:
        text = "\0"
    if len(text) > _LARGEST_FILE or "\0" in text:
        raise UserError(f"{name} is not a list of datasets in UTF-8 text of up to 64 MB; save it as that")
    return text


def _unquoted(word: str) -> list[str]:
    """A script may have quoted a whole "WEIGHT PREFIX ..." variable, but a path may also hold spaces."""
    parts = [expand_home(part) for part in word.split()]
    if not parts or _is_dataset(word):
        return [word]
    return parts if as_number(parts[0]) is not None or all(map(_is_dataset, parts)) else [word]


def _is_dataset(word: str) -> bool:
    return os.path.exists(f"{word}.idx") or (word.endswith((".bin", ".idx")) and os.path.exists(word))


def as_number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None
