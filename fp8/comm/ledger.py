"""What one rank has sent, by link and operation, and which transfer it is waiting for."""

import bisect
import contextlib
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

Key = tuple[str, str]  # a link and an operation

# The host cannot get further ahead of a GPU than its queue of about a thousand launches.
_MOST_MARKS = 1024
_MOST_TIMINGS = 8192


class Work(Protocol):
    """A transfer that a backend has started."""

    def wait(self) -> object: ...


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


class Wait(NamedTuple):
    number: int  # tells one long wait from many short ones
    link: str
    operation: str
    is_reached: bool = True  # otherwise the stream may still be in a kernel before it


class _Timing(NamedTuple):
    key: Key
    start: torch.cuda.Event
    end: torch.cuda.Event
    weight: int  # how many waits it stands for


class Ledger:
    def __init__(self) -> None:
        self.entries: defaultdict[Key, Traffic] = defaultdict(Traffic)
        self.waits = 0
        self._blocking: Wait | None = None
        # The latest waits of a stream: each one's number and key, the event before it if it is timed, and one after.
        self._marks: deque[tuple[int, Key, torch.cuda.Event | None, torch.cuda.Event]] = deque()
        self._timings: list[_Timing] = []
        self._stream_waits: Counter[Key] = Counter()
        self._stream: torch.cuda.Stream | None = None
        self._recording = False

    def wait_on_host(self, works: Iterable[Work], key: Key) -> None:
        self.waits += 1
        self._blocking = Wait(self.waits, *key)
        began = time.perf_counter()
        for work in works:
            work.wait()
        self.entries[key].seconds += time.perf_counter() - began
        self._blocking = None

    def wait_on_stream(self, works: Iterable[Work], key: Key, time_every: int = 1) -> None:
        """NCCL makes the stream wait instead of the host, so events time that: one wait in `time_every`."""
        if self._recording:
            for work in works:
                work.wait()
            return
        self.waits += 1
        stream = self._current_stream()
        start = None if self._stream_waits[key] % time_every else _timestamp(stream)
        self._stream_waits[key] += 1
        for work in works:
            work.wait()
        if start is not None:
            self._timings.append(_Timing(key, start, _timestamp(stream), time_every))
            if len(self._timings) > _MOST_TIMINGS:  # as in a long evaluation; the oldest ended long ago
                self._read_timings(_MOST_TIMINGS // 2)
        if len(self._marks) < _MOST_MARKS:
            mark = torch.cuda.Event(enable_timing=False)
        else:
            _, _, _, mark = self._marks.popleft()
        mark.record(stream)
        self._marks.append((self.waits, key, start, mark))

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[Key, Traffic]]:
        """Sets aside the traffic of a CUDA graph, to `add` for each replay. Waits within one cannot be timed."""
        entries, self.entries, self._recording = self.entries, defaultdict(Traffic), True
        try:
            yield self.entries
        finally:
            self.entries, self._recording = entries, False

    def add(self, recorded: dict[Key, Traffic]) -> None:
        for key, traffic in recorded.items():
            self.entries[key].add(traffic)

    def awaited(self) -> Wait | None:
        """The wait that the stream stands at, or may stand at, or else the host's. Any thread may ask."""
        marks = self._marks.copy()
        passed = bisect.bisect_left(marks, True, key=lambda mark: not mark[-1].query())
        if passed == len(marks):
            return self._blocking
        number, key, start, _ = marks[passed]
        if start is None:
            return Wait(number, *key, is_reached=False)
        return Wait(number, *key) if start.query() else self._blocking

    def take(self) -> dict[Key, Traffic]:
        """Returns the traffic since the last call, by (link, operation). Waits for the GPU."""
        self._read_timings(len(self._timings))
        entries, self.entries = dict(self.entries), defaultdict(Traffic)
        return entries

    def _read_timings(self, count: int) -> None:
        for key, start, end, weight in self._timings[:count]:
            end.synchronize()
            self.entries[key].seconds += weight * start.elapsed_time(end) / 1000
        del self._timings[:count]

    def _current_stream(self) -> torch.cuda.Stream | None:
        # `torch.cuda.current_stream` makes some twenty Python calls, and each event would ask it again.
        if self._stream is not None or torch.cuda.is_initialized():
            handle = torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())
            if self._stream is None or self._stream.cuda_stream != handle:
                self._stream = torch.cuda.current_stream()
        return self._stream


def _timestamp(stream: torch.cuda.Stream | None) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event
