"""What one rank has sent, by link and operation."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch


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


class Ledger:
    def __init__(self) -> None:
        self._entries: defaultdict[tuple[str, str], Traffic] = defaultdict(Traffic)
        self._events: list[tuple[Traffic, torch.cuda.Event, torch.cuda.Event]] = []

    def entry(self, link: str, operation: str) -> Traffic:
        return self._entries[link, operation]

    @contextlib.contextmanager
    def waiting(self, link: str, operation: str, on_stream: bool) -> Iterator[None]:
        """Times a wait. NCCL makes the stream wait instead of the host, so `on_stream` times that."""
        if on_stream:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            yield
            end.record()
            self._events.append((self.entry(link, operation), start, end))
        else:
            began = time.perf_counter()
            yield
            self.entry(link, operation).seconds += time.perf_counter() - began

    def take(self) -> dict[tuple[str, str], Traffic]:
        """Returns the traffic since the last call, by (link, operation). Waits for the GPU."""
        for traffic, start, end in self._events:
            end.synchronize()
            traffic.seconds += start.elapsed_time(end) / 1000
        entries, self._entries, self._events = dict(self._entries), defaultdict(Traffic), []
        return entries
