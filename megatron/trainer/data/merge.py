"""`megatron-fp8 merge`: joins .bin/.idx pairs into one, without reading any of them whole."""

import glob
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from megatron.trainer.config.flags import Parser
from megatron.trainer.data.token_file import TokenFile
from megatron.trainer.data.token_writer import Encoded, writing
from megatron.trainer.support.errors import UserError
from megatron.trainer.support.notices import say

_ENTRIES_AT_ONCE = 1 << 20


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="megatron-fp8 merge", description="Joins datasets that one tokenizer made, in the order given."
    )
    parser.add_argument(
        "--input", required=True, nargs="+", metavar="PREFIX", help="prefixes, globs or folders of them"
    )
    parser.add_argument("--output-prefix", required=True, metavar="PREFIX", help="of the new .bin and .idx")
    args = parser.parse_args(argv)
    output = _prefix(args.output_prefix)
    if not os.path.basename(output) or os.path.isdir(output):
        raise UserError(
            f"--output-prefix {output} is a folder; add the files' name, as in {os.path.join(output, 'all')}"
        )
    prefixes = list(
        {os.path.realpath(f"{p}.idx"): p for word in args.input for p in _expanded(word)}.values()
    )
    if os.path.realpath(f"{output}.idx") in {os.path.realpath(f"{prefix}.idx") for prefix in prefixes}:
        raise UserError(f"--output-prefix {output} is one of the inputs; write to another name or folder")
    dtype = _common_dtype(prefixes)
    nothing = np.zeros(0, np.int64)
    try:
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        with writing([output], dtype) as (writer,):
            for file in map(_open, prefixes):
                for ids in file.all_ids():
                    writer.add(Encoded(ids, nothing, nothing))
                for first in range(0, len(file.document_indices) - 1, _ENTRIES_AT_ONCE):
                    edges = file.document_indices[first : first + _ENTRIES_AT_ONCE + 1]
                    writer.add(Encoded(nothing, file.sequence_lengths[edges[0] : edges[-1]], np.diff(edges)))
    except OSError as error:
        raise UserError(f"cannot write --output-prefix {output}: {error.strerror}") from None
    print(
        f"{output}: {writer.documents:,} documents and {writer.tokens:,} tokens, from {len(prefixes):,} datasets"
    )


def _common_dtype(prefixes: list[str]) -> np.dtype:
    """Also finds what is wrong with any input, before anything is written."""
    first = _open(prefixes[0])
    for file in map(_open, prefixes):
        if file.dtype != first.dtype:
            raise UserError(
                f"{file.name}.bin holds {file.dtype.name} ids and {first.name}.bin {first.dtype.name}, so they come "
                "from different tokenizers or tools; preprocess both with one tokenizer, or blend them with --data-path"
            )
        if warning := file.zeros_warning():
            say(warning, sys.stderr)
    return first.dtype


def _expanded(word: str) -> Iterator[str]:
    pattern = os.path.join(glob.escape(word), "*") if os.path.isdir(word) else _prefix(word)
    if os.path.exists(f"{_prefix(word)}.idx") or not (found := sorted(glob.glob(f"{pattern}.[bi][id][nx]"))):
        found = [word]
    return map(_prefix, found)


def _prefix(word: str) -> str:
    return word if os.path.exists(f"{word}.idx") else re.sub(r"\.(bin|idx)$", "", word)


def _open(prefix: str) -> TokenFile:
    return TokenFile(prefix, sys.maxsize, "--input")
