"""Reasons to stop early, as one rank sees them. The ranks then agree, so that all save the same step."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.support.notices import say_once

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)  # the last is a closed terminal
# Set by our launcher, which waits for a save however long it takes.
PATIENT_LAUNCHER = "MEGATRON_FP8_LAUNCHER"


class StopRequests:
    def __init__(self, config: RunConfig, started: float) -> None:
        """`started` is the `time.monotonic()` at which the process began."""
        minutes = config.training.exit_duration_in_mins
        self._deadline = None if minutes is None else started + 60 * minutes
        self._saves = config.checkpoint.save is not None
        self._catch = self._saves or config.training.exit_signal_handler
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._signal: signal.Signals | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Turns the signals into requests, if there is anything to save before stopping."""
        catch = self._catch and threading.current_thread() is threading.main_thread()
        nohup = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
        previous = {number: signal.signal(number, self._remember) for number in set(SIGNALS) - nohup if catch}
        try:
            yield
        finally:
            for number, handler in previous.items():
                # A launcher passes on a signal that this rank may have had already, and has now obeyed.
                signal.signal(number, signal.SIG_IGN if self._signal and self._launcher else handler)

    def interruption(self) -> str | None:
        """A request from outside, which is worth obeying even before the first step."""
        if self._signal is not None:
            return self._signal.name
        # torchrun's workers outlive it, and would hold their GPUs and --save with nobody to stop them.
        if self._launcher not in (None, os.getppid()):
            return "the launcher's death"
        return None

    def reason(self) -> str | None:
        """To be asked after a step."""
        if self._signal == signal.SIGTERM and self._saves and self._is_under_plain_torchrun():
            say_once(
                "note: torchrun by default kills its workers 30 s after a SIGTERM, which leaves the previous "
                "checkpoint if this save takes longer; `python -m megatron.trainer.launch` takes the same "
                "arguments, and waits"
            )
        is_late = self._deadline is not None and time.monotonic() >= self._deadline
        return self.interruption() or ("--exit-duration-in-mins" if is_late else None)

    def _is_under_plain_torchrun(self) -> bool:
        return self._launcher is not None and PATIENT_LAUNCHER not in os.environ

    def _remember(self, number: int, frame: FrameType | None) -> None:
        self._signal = signal.Signals(number)
