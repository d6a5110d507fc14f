import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxbatch.distributed.transport import duplex, queues
from jaxbatch.distributed.transport.frames import Message
from jaxbatch.errors import LinkError

SILENCE = 0.4


def numbered(number, size=1):
    return Message("n", {"n": number}, [np.full(size, number, np.int32)])


def failures(link):
    found = queue.SimpleQueue()
    link.on_failure(found.put)
    return found


@pytest.mark.parametrize("compression", ["off", "on"])
def test_small_large_and_late_messages_keep_their_order_both_ways(pair, compression):
    links = pair()
    sizes = [1, 500_000, 0, 3000, 100_000, 7] * 4
    for link in links:
        link.compression = compression
        for n, size in enumerate(sizes):
            link.send(numbered(n, size) if n % 5 else lambda n=n, size=size: numbered(n, size))
    for link in links:
        for n, size in enumerate(sizes):
            message = link.receive(5)
            assert message.fields == {"n": n}
            np.testing.assert_array_equal(message.arrays[0], np.full(size, n))
    near, far = links
    assert (near.raw_bytes, near.wire_bytes) == (far.raw_bytes, far.wire_bytes)
    assert 0 < near.raw_bytes - 2 * 4 * sum(sizes) < 2 * 150 * len(sizes)
    share = near.wire_bytes / near.raw_bytes
    assert share == 1 if compression == "off" else share < 0.01


def test_a_message_may_hold_more_arrays_than_one_system_call_takes(pair):
    near, far = pair()
    near.send(Message("many", {}, list(np.arange(2000))))
    assert list(far.receive(5).arrays) == list(range(2000))


def test_send_does_not_wait_for_a_callable_and_the_link_fails_if_it_raises(pair):
    near, far = pair()
    near.peer, failed, ready = "stage 1", failures(near), threading.Event()
    near.send(lambda: ready.wait() / 0)
    with pytest.raises(TimeoutError):
        far.receive(0.01)
    ready.set()
    assert isinstance(failed.get(timeout=5).__cause__, ZeroDivisionError)
    with pytest.raises(LinkError, match=r"stage 1.*ZeroDivisionError"):
        near.send(numbered(0))
    with pytest.raises(LinkError):
        far.receive(5)
    assert failures(near).qsize() == 1
    assert failed.empty()


def test_a_message_over_the_limit_is_not_sent(pair, monkeypatch):
    monkeypatch.setattr(duplex, "LIMIT", 1000)
    near, far = pair()
    near.send(numbered(0, 1000))
    with pytest.raises(LinkError, match="over the limit of 1000"):
        near.receive(5)
    assert far.wire_bytes == 0


def test_close_flushes_and_only_the_peer_calls_it_a_failure(pair):
    before = set(threading.enumerate())
    near, far, _ = pair({"rate": 2e7})
    ours, theirs = failures(near), failures(far)
    for n in range(4):
        near.send(numbered(n, 100_000))
    near.close()
    near.close()
    assert far.peer in str(theirs.get(timeout=5))
    assert [far.receive(5).fields["n"] for _ in range(4)] == [0, 1, 2, 3]
    for call in (far.receive, near.receive, lambda: near.send(numbered(0))):
        with pytest.raises(LinkError):
            call()
    assert ours.empty() and failures(near).empty()
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("jaxbatch-link"):
            thread.join(5)
            assert not thread.is_alive()


def test_a_callable_and_a_callback_may_close_the_link(pair):
    near, far = pair()
    closed = threading.Event()
    far.on_failure(lambda _: far.close() or closed.set())
    near.send(lambda: near.close() or numbered(0))
    assert closed.wait(3)


def test_close_wakes_a_blocked_send_and_receive_and_gives_up_on_a_stuck_flush(pair):
    near, _ = pair()
    never = threading.Event()
    for _ in range(duplex.QUEUED + 1):
        near.send(never.wait)
    with ThreadPoolExecutor(2) as pool:
        blocked = pool.submit(near.send, numbered(0)), pool.submit(near.receive)
        time.sleep(0.02)
        assert not any(call.done() for call in blocked)
        near.close(timeout=0.01)
        assert all(isinstance(call.exception(5), LinkError) for call in blocked)
    never.set()


@pytest.mark.parametrize("size", [1000, 200_000])
def test_nothing_is_delivered_from_a_corrupt_frame_on(pair, size):
    near, far, relay = pair({})
    relay.corrupt(after=6 * size)
    go = threading.Event()
    near.send(lambda: go.wait() and numbered(0, size))
    near.send(numbered(1, size))
    near.send(numbered(2))
    go.set()
    assert far.receive(5).fields == {"n": 0}
    with pytest.raises(LinkError, match=f"{far.peer}.*checksum"):
        far.receive(5)


@pytest.mark.parametrize(("fault", "reason"), [("cut", "has ended"), ("silence", "silent")])
def test_both_ends_notice_a_fault_in_mid_frame_while_nobody_receives(pair, fault, reason):
    near, far, relay = pair({"rate": 1e6}, silence=SILENCE)
    found = failures(near), failures(far)
    near.send(numbered(0, 1_000_000))
    time.sleep(0.02)
    getattr(relay, fault)()
    assert all(reason in str(failed.get(timeout=5)) for failed in found)
    with pytest.raises(LinkError):
        far.receive(5)


def test_idle_slow_and_held_back_links_all_stay_alive(pair, monkeypatch):
    for module in (queues, duplex):
        monkeypatch.setattr(module, "WINDOW", 1 << 20)
    idle, held = pair(silence=SILENCE), pair(silence=SILENCE)
    *slow, _ = pair({"rate": 1e6, "delay": 0.01}, silence=SILENCE)
    found = [failures(link) for link in (*idle, *held, *slow)]
    for n in range(40):
        held[0].send(numbered(n, 50_000))
    slow[0].send(numbered(0, int(2 * SILENCE * 1e6 / 4)))
    slow[1].receive(5)
    assert all(failed.empty() for failed in found)
    assert idle[0].raw_bytes == 0
    assert 0.019 < slow[0].round_trip < SILENCE / 2
    assert held[1].raw_bytes < (1 << 20) + 210_000
    assert [held[1].receive(5).fields["n"] for _ in range(40)] == list(range(40))


def test_a_peer_that_ignores_the_window_is_dropped(pair, monkeypatch):
    monkeypatch.setattr(queues, "WINDOW", 1000)
    near, far = pair()
    near._outward.follow(1 << 40)
    near.send(numbered(0))
    near.send(numbered(1))
    assert "window" in str(failures(far).get(timeout=5))


def test_a_link_without_compression_needs_neither_zstandard_nor_jax():
    program = """
import importlib.util, sys
sys.modules["zstandard"] = sys.modules["jax"] = None
# The package without its __init__, which imports the engine.
sys.modules["jaxbatch"] = importlib.util.module_from_spec(importlib.util.find_spec("jaxbatch"))
from jaxbatch.distributed.transport.frames import Message
from jaxbatch.distributed.transport.link import Listener, connect
listener = Listener("127.0.0.1:0", None)
connect(f"127.0.0.1:{listener.port}", None, 5).send(Message("a", {}, [[0.5] * 1000]))
print(listener.accept(5).receive(5).arrays[0].sum())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "500.0\n"
