"""Imports torch and Megatron Core in half the usual time."""

import contextlib
import gc
from collections.abc import Iterator

from megatron.trainer.support.quiet import quiet_megatron


@contextlib.contextmanager
def heavy_imports() -> Iterator[None]:
    """They make very many objects that live as long as the process, so the garbage collector is kept off them.

    It would otherwise scan them again and again: while importing, at exit, and now and then in the middle of a
    step, where one rank's pause holds up all the others.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with quiet_megatron():
            yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
