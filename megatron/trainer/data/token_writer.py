"""Writes .bin/.idx pairs. Megatron Core's builder holds the whole index in memory and writes in place."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from megatron.trainer.data.atomic import replacing
from megatron.trainer.data.token_file import DTYPES, MMAP_HEADER, MMAP_MAGIC


class Encoded(NamedTuple):
    """Some documents: their ids end to end, the ids in each sequence, and the sequences in each document."""

    ids: np.ndarray
    sequence_lengths: np.ndarray
    document_lengths: np.ndarray


def storage_dtype(vocab_size: int) -> np.dtype:
    """Megatron's rule, so that its tools can merge our files with theirs."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class TokenWriter:
    def __init__(self, prefix: str, dtype: np.dtype, stack: contextlib.ExitStack) -> None:
        self.prefix = prefix
        self.dtype = dtype
        self.tokens = self.sequences = self.documents = 0
        self._index = stack.enter_context(replacing(Path(f"{prefix}.idx")))
        self._ids = stack.enter_context(replacing(Path(f"{prefix}.bin")))
        # The index's header needs the counts, so its arrays wait in files with no name.
        self._lengths, self._boundaries = (
            stack.enter_context(tempfile.TemporaryFile(dir=Path(prefix).parent))  # noqa: SIM115
            for _ in range(2)
        )
        self._boundaries.write(bytes(8))

    def add(self, encoded: Encoded) -> None:
        self._ids.write(encoded.ids.astype(self.dtype, copy=False).data)
        self._lengths.write(encoded.sequence_lengths.astype("<i4").data)
        self._boundaries.write((self.sequences + np.cumsum(encoded.document_lengths, dtype="<i8")).data)
        self.tokens += len(encoded.ids)
        self.sequences += len(encoded.sequence_lengths)
        self.documents += len(encoded.document_lengths)

    def finish(self) -> None:
        code = next(code for code, name in DTYPES.items() if np.dtype(name) == self.dtype)
        self._index.write(MMAP_MAGIC + MMAP_HEADER.pack(1, code, self.sequences, self.documents + 1))
        self._index.writelines(_blocks(self._lengths))
        position = 0
        for block in _blocks(self._lengths):
            sizes = np.frombuffer(block, "<i4").astype("<i8") * self.dtype.itemsize
            self._index.write((position + np.cumsum(sizes) - sizes).data)
            position += int(sizes.sum())
        self._index.writelines(_blocks(self._boundaries))
        for file in (self._ids, self._index):
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def writing(prefixes: Sequence[str], dtype: np.dtype) -> Iterator[list[TokenWriter]]:
    """Writers whose files take their names only once all are complete. A failure leaves older files as they were."""
    with contextlib.ExitStack() as stack:
        writers = [TokenWriter(prefix, dtype, stack) for prefix in prefixes]
        yield writers
        for writer in writers:
            writer.finish()
        # Each .bin is renamed before its .idx, so a crash in between must not find an older .idx there.
        for prefix in prefixes:
            Path(f"{prefix}.idx").unlink(missing_ok=True)


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    while block := file.read(1 << 18):
        yield block
