"""The ledger on a GPU, where NCCL's waits return at once and the stream passes the events around them later."""

import pytest

from fp8.comm import Ledger


class Stream:
    """Its clock moves only in waits. It has passed its first `passed` records."""

    cuda_stream = 0

    def __init__(self):
        self.clock_ms = self.records = self.passed = self.events = 0
        self.is_idle = False

    def query(self):
        return self.is_idle


class Event:
    def __init__(self, stream):
        self.stream = stream
        stream.events += 1

    def record(self, stream):
        self.place, self.time_ms = self.stream.records, self.stream.clock_ms
        self.stream.records += 1

    def query(self):
        return self.place < self.stream.passed

    def synchronize(self):
        self.stream.passed = max(self.stream.passed, self.place + 1)

    def elapsed_time(self, end):
        return end.time_ms - self.time_ms


class Transfer:
    def __init__(self, stream, milliseconds):
        self.stream, self.milliseconds = stream, milliseconds

    def wait(self):
        self.stream.clock_ms += self.milliseconds


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    monkeypatch.setattr("torch.cuda.Event", lambda enable_timing: Event(stream))
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr("torch.cuda.current_stream", lambda: stream)
    monkeypatch.setattr("torch._C._cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr("torch._C._cuda_getCurrentRawStream", lambda gpu: stream.cuda_stream, raising=False)
    return stream


def test_a_stuck_stream_is_placed_as_exactly_as_its_events_allow(stream):
    ledger = Ledger()
    ledger.wait_on_stream([], ("pp", "recv"))
    for _ in range(5):  # the first and the fourth are timed
        ledger.wait_on_stream([], ("tp", "all_gather"), time_every=3)
    places = []
    for passed in range(stream.records + 1):
        stream.passed = passed
        places.append(ledger.awaited())
    assert places == [
        None,  # in a kernel, with no transfer before it
        (1, "pp", "recv"),
        None,
        (2, "tp", "all_gather"),
        (4, "tp", None),
        (5, "tp", "all_gather"),
        (6, "tp", None),
    ]
    stream.is_idle = True
    assert ledger.awaited() is None


def test_a_sample_of_the_waits_stands_for_all(stream):
    ledger, layer_ms, layers = Ledger(), (1, 0, 5, 0, 2, 9), 29 * 100
    for milliseconds in layer_ms * layers:
        ledger.wait_on_stream([Transfer(stream, milliseconds)], ("tp", "all_gather"), time_every=29)
    waits = len(layer_ms) * layers
    assert stream.events == 2 * waits // 29
    for milliseconds in (3, 400):
        ledger.wait_on_stream([Transfer(stream, milliseconds)], ("pp", "recv"))
    seconds = {link: traffic.seconds for (link, _), traffic in ledger.take().items()}
    assert seconds == pytest.approx({"tp": sum(layer_ms) * layers / 1000, "pp": 0.403})
