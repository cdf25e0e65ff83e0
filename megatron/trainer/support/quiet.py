"""Keeps Megatron Core's remarks about its own fallbacks off the user's screen."""

import contextlib
import logging
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def quiet_megatron() -> Iterator[None]:
    """For importing it and building models. It warns, on every rank, of kernels that this trainer replaces."""
    logger = logging.getLogger("megatron.core")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
