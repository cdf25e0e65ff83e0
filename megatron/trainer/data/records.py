"""Cuts an open text file into records, holding no more than one in memory."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from megatron.trainer.data.streams import UNDECODABLE
from megatron.trainer.errors import UserError

BYTE_ORDER_MARK = "\ufeff"
# Not strict: a raw tab inside a string has only one meaning.
_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(rf"[\s{BYTE_ORDER_MARK}]*")


@dataclass(frozen=True)
class Broken:
    """Stands for a record that cannot be read, when the records after it still can."""

    cause: str


class TextRecords:
    """Each way of reading yields (the line that a record starts on, the record)."""

    def __init__(self, path: str, text: TextIO, limit: int) -> None:
        self._path = path
        self._text = text
        self._limit = limit
        self.line = 0

    def json_lines(self) -> Iterator[tuple[int, Any]]:
        for line in self._lines(self._is_too_much_json, "a JSON Lines file has one record on each line"):
            try:
                if isinstance(line, Broken):
                    yield self.line, line
                elif line.strip():
                    yield self.line, _DECODER.decode(line.rstrip())
            except (ValueError, RecursionError) as error:
                yield self.line, Broken(f"{_invalid_json(error)}; each line must be one whole JSON object")

    def plain_text(self, unit: str) -> Iterator[tuple[int, Any]]:
        """`unit` is "line", "paragraph" (up to a blank line) or "file". A broken line takes its whole unit along."""
        lines: list[str] = []
        first, size, is_broken = 0, 0, False
        for line in self._lines(lambda text: len(text) > self._limit + 1, "break it into lines"):
            blank = isinstance(line, str) and not line.strip()
            if is_broken:
                pass
            elif isinstance(line, Broken):
                lines, is_broken = [], True
                yield self.line, line
            elif not blank or (lines and unit == "file"):
                first = first if lines else self.line
                lines.append(line)
                size += len(line)
                if size > self._limit + 1:
                    lines, is_broken = [], True
                    yield first, self._too_long("choose a smaller --text-unit")
            if unit == "line" or (blank and unit == "paragraph"):
                if lines:
                    yield first, "".join(lines).rstrip("\n")
                lines, size, is_broken = [], 0, False
        if lines:
            yield first, "".join(lines).rstrip("\n")

    def json_values(self) -> Iterator[tuple[int, Any]]:
        """The elements of JSON arrays, or objects spread over several lines."""
        self._buffer, self._at, self.line = "", 0, 1
        while start := self._peek():
            if start != "[":
                yield self._value()
                continue
            self._at += 1
            while self._peek() not in ("]", ""):
                yield self._value()
                if self._peek() == ",":
                    self._at += 1
                elif self._peek() not in ("]", ""):
                    raise self._error(self.line, "invalid JSON; a comma or ] must follow each record")
            if not self._peek():
                raise self._error(self.line, "the JSON array is never closed; the file may be cut short")
            self._at += 1

    def _lines(self, is_too_long: Callable[[str], bool], advice: str) -> Iterator[str | Broken]:
        while line := self._text.readline(self._limit):
            self.line += 1
            while (
                not line.endswith("\n")
                and not is_too_long(line)
                and (more := self._text.readline(self._limit))
            ):
                line += more
            if len(line) > self._limit and is_too_long(line):
                yield self._too_long(advice)
                while line and not line.endswith("\n"):
                    line = self._text.readline(1 << 20)
            else:
                yield _undecodable(line) or line.lstrip(BYTE_ORDER_MARK)  # files joined with cat have several

    def _is_too_much_json(self, text: str) -> bool:
        """The limit is on the decoded text. An escaped character takes up to 12, and other keys may double that."""
        decoded = max(len(text) - 4.5 * text.count("\\u") - text.count("\\"), len(text) / 12)
        return decoded > 2 * self._limit

    def _peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> tuple[int, Any]:
        first = self.line
        advice = "a file that is one object around its records must be saved as JSON Lines or an array"
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                line = first + self._buffer.count("\n", self._at, error.pos)
                if cut_off and self._is_too_much_json(self._buffer[self._at :]):
                    raise self._error(first, self._too_long(advice).cause) from None
                if not (cut_off and self._read_more()):
                    raise self._error(line, f"invalid JSON ({error.msg.removesuffix(' at')})") from None
            except (ValueError, RecursionError) as error:
                raise self._error(first, _invalid_json(error)) from None
        broken = _undecodable(self._buffer[self._at : end])
        self._advance(end)
        return first, broken or value

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        # Doubling keeps the repeated attempts at one long record linear in its size.
        rest = self._buffer[self._at :]
        more = self._text.read(max(1 << 16, min(len(rest), self._limit)))
        self._buffer, self._at = rest + more, 0
        return bool(more)

    def _too_long(self, advice: str) -> Broken:
        return Broken(f"the record is over {self._limit >> 20} MB; {advice}, or raise --max-record-mb")

    def _error(self, line: int, cause: str) -> UserError:
        return UserError(f"{self._path}, line {line}: {cause}")


def _undecodable(text: str) -> Broken | None:
    if UNDECODABLE in text:
        return Broken("the bytes are not valid in the file's encoding; name it, as in --encoding cp1252")
    if "\0" in text:
        return Broken("it holds zero bytes, so the file is damaged or is not text")
    return None


def _invalid_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"invalid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "the JSON is nested too deeply" if isinstance(error, RecursionError) else f"invalid JSON ({error})"
