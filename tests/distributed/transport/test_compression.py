import ml_dtypes
import numpy as np
import pytest

from jaxbatch.distributed.transport import compression
from jaxbatch.distributed.transport.compression import Chooser, Meter
from jaxbatch.distributed.transport.frames import Message

OFFSET = 1234.5  # of the receiver's clock, with the wire's delay


def measure(frames):
    """The rate after `frames` of (size, sent, arrived), each of which arrives all at once."""
    meter = Meter()
    for size, sent, arrived in [(0, -1, -1), *frames, (0, 9, 9)]:
        meter.began(sent, arrived + OFFSET)
        meter.ended(size, sent, arrived + OFFSET)
    return meter.rate


def test_the_rate_counts_neither_idle_time_nor_time_in_a_queue():
    spaced = [(40_000, i / 10, i / 10 + 0.04) for i in range(10)]
    queued = [(40_000, 0, (i + 1) * 0.04) for i in range(10)]
    assert measure(spaced) == pytest.approx(1e6, rel=0.02)
    assert measure(queued) == pytest.approx(1e6, rel=0.02)


def test_a_hiccup_or_a_late_reader_does_not_make_a_fast_wire_slow():
    hiccup = [(100_000, i / 10, i / 10 + (0.05 if i == 9 else 1e-5)) for i in range(10)]
    merged = [
        (size, i / 10 + later, i / 10 + 0.005)
        for i in range(10)
        for size, later in ((100_000, 0), (100, 0.005))
    ]
    assert measure(hiccup) > 1e9
    assert measure(merged) > 1e9


def test_auto_keeps_compressing_when_a_slow_wire_has_only_just_looked_fast():
    chooser = Chooser()
    choices = [chooser.compress("auto", rate) for rate in (None, 1e10, 1e5, 1e10)]
    assert choices == [False, False, True, True]
    assert not chooser.compress("off", 1e5)


def settles(sender, receiver, compressed):
    """Whether three messages in a row soon go as `compressed` says."""
    array = np.random.default_rng(0).standard_normal((32, 576)).astype(ml_dtypes.bfloat16)
    history = []
    while history[-3:] != [compressed] * 3 and len(history) < 300:
        saved = sender.raw_bytes - sender.wire_bytes
        sender.send(Message("x", {}, [array]))
        receiver.send(Message("seen", {"size": receiver.receive(5).arrays[0].size}))
        sender.receive(5)
        if sender.rate:
            history.append(sender.raw_bytes - sender.wire_bytes > saved)
    return len(history) < 300


def test_auto_sends_raw_on_an_unlimited_link(pair, monkeypatch):
    monkeypatch.setattr(compression, "HOLD", 0)
    monkeypatch.setattr(compression, "break_even_rate", lambda: 1e7)  # busy cores slow loopback
    near, far = pair()
    near.compression = "auto"
    assert near.rate is None
    assert settles(near, far, compressed=False)


def test_auto_follows_the_rate_with_messages_smaller_than_the_socket_buffer(pair, monkeypatch):
    monkeypatch.setattr(compression, "HOLD", 0)
    monkeypatch.setattr(compression, "break_even_rate", lambda: 1e7)  # a busy relay is slow
    near, far, relay = pair({"rate": 2e6})
    near.compression = "auto"
    assert settles(near, far, compressed=True)
    assert 2e5 < near.rate < 3e6
    relay.rate = None
    assert settles(near, far, compressed=False)
    relay.rate = 2e6
    assert settles(near, far, compressed=True)
