"""Messages that many ranks may have at the same moment."""

import contextlib
import fcntl
import itertools
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path


def say_once(text: str) -> None:
    """Prints to standard error, unless another worker of the same torchrun has printed the same."""
    with contextlib.ExitStack() as stack:
        # torchrun gives each worker ATTEMPT/LOCAL_RANK/error.json, in a folder of its own on this host.
        if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            with contextlib.suppress(OSError):
                said = stack.enter_context(open(Path(error_file).parent.parent / "said", "a+"))
                # Held until the text is out: torchrun ends all workers as soon as one leaves.
                fcntl.flock(said, fcntl.LOCK_EX)
                said.seek(0)
                line = json.dumps(text) + "\n"
                if line in said.readlines():
                    return
                said.write(line)
        sys.stderr.write(text + "\n")
        sys.stderr.flush()


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-7, 12`."""
    ordered, spans = sorted(ranks), []
    for _, members in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in members)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(spans)}"
