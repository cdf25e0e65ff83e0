"""Finds input files and opens them as text, whatever their compression and encoding."""

import bz2
import codecs
import functools
import glob
import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, TextIO

import zstandard

from megatron.trainer.errors import UserError
from megatron.trainer.notices import say

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)

# Decoders work a buffer ahead of the line being read. Marking bad bytes with a character that valid text
# never holds lets the reader name the line they are on.
UNDECODABLE = "\udcff"
codecs.register_error("megatron-fp8-mark", lambda error: (UNDECODABLE, error.end))


def find_files(patterns: Sequence[str]) -> list[str]:
    """The files in the order given, with the matches of each glob sorted. None is listed twice."""
    files = []
    for pattern in patterns:
        if os.path.isdir(pattern):
            raise UserError(f"--input {pattern} is a folder; name its files, as in '{pattern}/*.jsonl'")
        if os.path.exists(pattern):
            files.append(pattern)
            continue
        matches = glob.glob(os.path.expanduser(pattern), recursive=True)
        if not (matches := sorted(match for match in matches if not os.path.isdir(match))):
            raise UserError(
                f"--input {pattern} matches no file; give a file, or a glob such as 'data/*.jsonl'"
            )
        files += matches
    if missing := [file for file in files if not os.path.exists(file)]:
        raise UserError(f"--input {missing[0]} is a link to a file that does not exist; mend or remove it")
    first_names: dict[str, str] = {}
    for file in files:
        first_names.setdefault(os.path.realpath(file), file)
    if repeats := len(files) - len(first_names):
        say(f"notice: {repeats} of --input's files were named again, and are read only once", sys.stderr)
    return list(first_names.values())


def decompress(file: io.BufferedReader) -> Any:
    """The file's content. Its first bytes give the compression, since downloads are often misnamed."""
    head = file.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":  # pzstd's leading frame
        return io.BufferedReader(_Chunks(_zstd_chunks(file)))
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):  # a block, or an empty stream
        return io.BufferedReader(_Chunks(_all_streams(file, bz2.BZ2Decompressor, padding=b"")))
    if head.startswith(b"\xfd7zXZ\0"):
        xz = functools.partial(lzma.LZMADecompressor, lzma.FORMAT_XZ)
        return io.BufferedReader(_Chunks(_all_streams(file, xz, padding=b"\0")))
    return file


def look_ahead(stream: BinaryIO, size: int) -> tuple[bytes, io.BufferedReader]:
    """The first bytes of a stream that may be a pipe, and a stream that still starts with them."""
    head = stream.read(size)

    def chunks() -> Iterator[bytes]:
        yield head
        while chunk := stream.read1(1 << 16):  # type: ignore[attr-defined]
            yield chunk

    return head, io.BufferedReader(_Chunks(chunks()), 1 << 16)


def detect_encoding(head: bytes, otherwise: str) -> str:
    """A byte-order mark decides; failing that, the zero bytes that UTF-16 and UTF-32 put around ASCII."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8"
    zeros = [head[start:4096:4].count(0) / max(1, len(head[start:4096:4])) for start in range(4)]
    if zeros[3] == 1 and zeros[2] > 0.5 > zeros[0]:
        return "utf-32-le"
    if zeros[0] == 1 and zeros[1] > 0.5 > zeros[3]:
        return "utf-32-be"
    even, odd = zeros[0] + zeros[2], zeros[1] + zeros[3]
    if max(even, odd) > max(0.1, 10 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return otherwise


def as_text(stream: io.BufferedReader, encoding: str) -> TextIO:
    """Text with every kind of line end read as a newline, and bad bytes as `UNDECODABLE`."""
    return io.TextIOWrapper(stream, encoding, errors="megatron-fp8-mark")


def _all_streams(file: BinaryIO, new_decompressor: Callable[[], Any], padding: bytes) -> Iterator[bytes]:
    # BZ2File and LZMAFile take a later stream that is damaged for trailing garbage, and drop all the rest.
    stream = None
    while data := file.read(1 << 16):
        while data := data if stream else data.lstrip(padding):
            stream = stream or new_decompressor()
            yield stream.decompress(data, 1 << 20)
            while not (stream.eof or stream.needs_input):
                yield stream.decompress(b"", 1 << 20)
            data, stream = (stream.unused_data, None) if stream.eof else (b"", stream)
    if stream is not None:
        raise EOFError("the file ends inside a stream")


def _zstd_chunks(file: BinaryIO) -> Iterator[bytes]:
    # zstandard's own reader takes a truncated frame for the end of the file.
    decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
    frame = None
    while data := file.read(1024):  # small, because a few bytes can stand for 128 KiB
        while data:
            frame = frame or decompressor.decompressobj()
            yield frame.decompress(data)
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError("the file ends inside a zstd frame")


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
