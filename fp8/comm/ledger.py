"""What one rank has sent, by link and operation."""

import bisect
import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

_MOST_EVENTS = 8192


@dataclass
class Traffic:
    """`bytes` is payload that left this rank. `seconds` is how long compute stood waiting for the link."""

    calls: int = 0
    bytes: int = 0
    bytes_between_hosts: int = 0
    seconds: float = 0.0

    def add(self, other: "Traffic") -> None:
        self.calls += other.calls
        self.bytes += other.bytes
        self.bytes_between_hosts += other.bytes_between_hosts
        self.seconds += other.seconds


@dataclass(frozen=True)
class Wait:
    number: int  # tells one long wait from many short ones
    link: str
    operation: str


class Ledger:
    def __init__(self) -> None:
        self._entries: defaultdict[tuple[str, str], Traffic] = defaultdict(Traffic)
        self._events: list[tuple[Wait, torch.cuda.Event, torch.cuda.Event]] = []
        self._blocking: Wait | None = None
        self._stream: tuple[torch.cuda.Stream, ...] = ()
        self._recording = False
        self.waits = 0

    def entry(self, link: str, operation: str) -> Traffic:
        return self._entries[link, operation]

    def waiting(self, link: str, operation: str, on_stream: bool) -> "Ledger":
        """A context that times a wait. NCCL makes the stream wait instead of the host, so `on_stream` times that."""
        self.waits += 1
        self._next, self._on_stream = Wait(self.waits, link, operation), on_stream
        return self

    # Written out, since `contextlib` would double the Python calls of each of a layer's many waits.
    def __enter__(self) -> None:
        if self._recording:
            return
        if not self._on_stream:
            self._blocking, self._began = self._next, time.perf_counter()
            return
        if torch.cuda.is_initialized():
            # `current_stream` makes some twenty Python calls, and each event would ask it again.
            handle = torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())
            if not self._stream or self._stream[0].cuda_stream != handle:
                self._stream = (torch.cuda.current_stream(),)
        self._start = torch.cuda.Event(enable_timing=True)
        self._start.record(*self._stream)

    def __exit__(self, error: Any, *details: Any) -> None:
        if self._recording or error is not None:
            return
        if not self._on_stream:
            self._blocking = None
            self._entries[self._next.link, self._next.operation].seconds += time.perf_counter() - self._began
            return
        end = torch.cuda.Event(enable_timing=True)
        end.record(*self._stream)
        self._events.append((self._next, self._start, end))
        if len(self._events) > _MOST_EVENTS:  # as in a long evaluation; the oldest ended long ago
            self._read_events(_MOST_EVENTS // 2)

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[tuple[str, str], Traffic]]:
        """Sets aside the traffic of a CUDA graph, to `add` for each replay. Waits within one cannot be timed."""
        entries, self._entries, self._recording = self._entries, defaultdict(Traffic), True
        try:
            yield self._entries
        finally:
            self._entries, self._recording = entries, False

    def add(self, recorded: dict[tuple[str, str], Traffic]) -> None:
        for key, traffic in recorded.items():
            self._entries[key].add(traffic)

    def awaited(self) -> Wait | None:
        """What compute stands waiting for just now, on the host or on the stream. Any thread may ask."""
        events = self._events
        done = bisect.bisect_left(events, True, key=lambda entry: not entry[2].query())
        for wait, start, end in events[done : done + 1]:
            if start.query() and not end.query():
                return wait
        return self._blocking

    def take(self) -> dict[tuple[str, str], Traffic]:
        """Returns the traffic since the last call, by (link, operation). Waits for the GPU."""
        self._read_events(len(self._events))
        entries, self._entries = dict(self._entries), defaultdict(Traffic)
        return entries

    def _read_events(self, count: int) -> None:
        for wait, start, end in self._events[:count]:
            end.synchronize()
            self.entry(wait.link, wait.operation).seconds += start.elapsed_time(end) / 1000
        self._events = self._events[count:]
