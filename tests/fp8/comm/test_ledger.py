"""The ledger on a GPU, where NCCL's waits return at once and the stream passes the events around them later."""

import pytest

from fp8.comm import Ledger


class Stream:
    """Its clock moves only in waits. It has passed its first `passed` records."""

    def __init__(self):
        self.clock_ms = self.records = self.passed = self.events = 0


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
    return stream


def test_the_stuck_transfer_is_named_whether_it_is_timed_or_not(stream):
    ledger, ends = Ledger(), []
    keys = [("tp", "all_gather"), ("tp", "reduce_scatter"), ("tp", "all_gather"), ("pp", "recv")] * 700
    for key in keys:
        ledger.wait_on_stream([], key, time_every=29)
        ends.append(stream.records)
    for stuck in range(len(keys) - 1000, len(keys)):
        stream.passed = ends[stuck] - 1
        assert ledger.awaited()[:3] == (stuck + 1, *keys[stuck])
    stream.passed = stream.records
    assert ledger.awaited() is None


def test_a_stream_that_hangs_in_a_kernel_is_not_said_to_have_reached_the_next_transfer(stream):
    ledger = Ledger()
    ledger.wait_on_stream([], ("tp", "all_gather"), time_every=29)  # the first is timed
    after_the_first = stream.records
    ledger.wait_on_stream([], ("tp", "all_gather"), time_every=29)
    assert ledger.awaited() is None
    stream.passed = 1
    assert ledger.awaited().is_reached
    stream.passed = after_the_first
    assert not ledger.awaited().is_reached


def test_a_sample_of_the_waits_stands_for_all_at_about_one_event_each(stream):
    ledger, layer_ms, layers = Ledger(), (1, 0, 5, 0, 2, 9), 29 * 100
    for milliseconds in layer_ms * layers:
        ledger.wait_on_stream([Transfer(stream, milliseconds)], ("tp", "all_gather"), time_every=29)
    waits = len(layer_ms) * layers
    assert stream.records <= 1.1 * waits and stream.events <= 0.2 * waits
    for milliseconds in (3, 400):
        ledger.wait_on_stream([Transfer(stream, milliseconds)], ("pp", "recv"))
    seconds = {link: traffic.seconds for (link, _), traffic in ledger.take().items()}
    assert seconds == pytest.approx({"tp": sum(layer_ms) * layers / 1000, "pp": 0.403})
