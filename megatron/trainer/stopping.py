"""Reasons to stop early, as one rank sees them. The ranks then agree, so that all save the same step."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from megatron.trainer.config.run import RunConfig

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class StopRequests:
    def __init__(self, config: RunConfig, started: float) -> None:
        """`started` is the `time.monotonic()` at which the process began."""
        minutes = config.training.exit_duration_in_mins
        self._deadline = None if minutes is None else started + 60 * minutes
        self._catch = config.checkpoint.save is not None or config.training.exit_signal_handler
        self._signal: signal.Signals | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Turns the signals into requests, if there is anything to save before stopping."""
        catch = self._catch and threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._remember) for number in _SIGNALS if catch}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def reason(self) -> str | None:
        if self._signal is not None:
            return self._signal.name
        if self._deadline is not None and time.monotonic() >= self._deadline:
            return "--exit-duration-in-mins"
        return None

    def _remember(self, number: int, frame: FrameType | None) -> None:
        self._signal = signal.Signals(number)
