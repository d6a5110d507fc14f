"""Workers that die, and links that are cut, fall silent or damage what they carry."""

import threading
import time
from functools import partial
from threading import Thread

import pytest

from jaxbatch import EngineError, SamplingParams
from jaxbatch.distributed.kv_transfer import PrefillSession
from jaxbatch.distributed.workers import remote
from jaxbatch.engine.core import EngineCore
from scripts.tools.relay import Relay
from tests.support.helpers import greedy, ids, run, tokens_of
from tests.support.processes import PATIENCE
from tests.support.servers import eventually
from tests.support.tiny_models import random_prompt
from tests.support.traffic import assert_same

pytestmark = [pytest.mark.shares_programs, pytest.mark.usefixtures("short_dials")]
ROLES = pytest.mark.parametrize("role", ["workers", "prefill_workers"])
# More than there are seats, so that prompts are still handed off in mid-generation.
PROMPTS = [random_prompt(30, seed) for seed in range(12)]
PARAMS = [
    SamplingParams(
        max_tokens=12 + seed,
        seed=seed,
        n=1 + seed % 2,
        logprobs=0,
        prompt_logprobs=0,
        frequency_penalty=0.5,
        ignore_eos=True,
    )
    for seed in range(12)
]


@pytest.fixture(scope="module")
def expected(make_deep):
    return run(make_deep(), PROMPTS, PARAMS)


@pytest.fixture(scope="module")
def worker(workers):
    return workers.start()


@pytest.fixture
def midway(monkeypatch):
    """Has the engine's own thread do something once it has generated 40 tokens."""

    def arrange(fault):
        record, done = EngineCore._publish, threading.Event()

        def faulty(loop, *args):
            if loop.outputs.generated_tokens >= 40 and not done.is_set():
                fault()
                done.set()
            record(loop, *args)

        monkeypatch.setattr(EngineCore, "_publish", faulty)

    return arrange


@ROLES
def test_a_worker_is_killed_and_restarted_in_mid_generation(
    make_deep, workers, expected, midway, role
):
    victim = workers.start()
    restart = threading.Timer(0.5, lambda: workers.in_thread(listen=victim.address))
    midway(lambda: victim.kill() or restart.start())
    with make_deep(**{role: [victim.address]}) as llm:
        assert_same(run(llm, PROMPTS, PARAMS), expected)
        stats = llm.stats()
    assert (stats["rejoins"], stats["pages_in_use"]) == (1, 0)
    assert (stats["recomputed_tokens"] > 0) == (role == "workers")


@ROLES
def test_a_warmup_after_a_loss_while_idle_waits_for_the_worker(make_deep, worker, expected, role):
    with Relay(worker.address) as relay, make_deep(**{role: [relay.address]}) as llm:
        run(llm, PROMPTS[:1], greedy(1))  # its pages are cached, and about to be lost
        relay.cut()
        time.sleep(0.5)
        llm.warmup()
        assert_same(run(llm, PROMPTS[:1], PARAMS[:1]), expected[:1])
        assert llm.stats()["rejoins"] == 1


def test_a_prompt_that_breaks_every_prefill_worker_fails(make_deep, workers, worker, monkeypatch):
    send = PrefillSession.send
    monkeypatch.setattr(PrefillSession, "send", lambda s, h: send(s, h) or s._remote.link.close(0))
    llm = make_deep(prefill_workers=[worker.address, workers.in_thread().address])
    with llm, pytest.raises(EngineError, match="4 times"):
        llm.submit(ids(random_prompt(500)), greedy(1)).result(120)


def test_the_middle_of_three_hosts_is_killed(make_deep, workers, worker, expected, midway):
    victim = workers.start()
    midway(lambda: victim.kill() or workers.in_thread(listen=victim.address))
    with make_deep(workers=[victim.address, worker.address]) as llm:
        assert_same(run(llm, PROMPTS, PARAMS), expected)
        assert llm.stats()["rejoins"] == 1


@ROLES
@pytest.mark.parametrize("fault", ["cut", "corrupt outward", "corrupt back"])
def test_a_cut_or_a_damaged_frame_changes_no_token(
    make_deep, worker, expected, midway, role, fault
):
    with Relay(worker.address) as relay, make_deep(**{role: [relay.address]}) as llm:
        midway(relay.cut if fault == "cut" else lambda: relay.corrupt(200, "outward" in fault))
        assert_same(run(llm, PROMPTS, PARAMS), expected)
        assert llm.stats()["rejoins"] == 1


@ROLES
def test_a_silent_link_fails_the_requests_by_name_and_the_engine_recovers(
    make_deep, worker, midway, monkeypatch, role
):
    monkeypatch.setattr(remote, "connect", partial(remote.connect, silence=3))
    options = {"worker_timeout": 0.5, "enable_prefix_caching": False}
    with Relay(worker.address) as relay, make_deep(**options | {role: [relay.address]}) as llm:
        before = tokens_of(run(llm, PROMPTS[:1], greedy(3)))
        relay.silence()
        start = time.monotonic()
        with pytest.raises(EngineError, match=f"worker_timeout=0.5 s.*{relay.address}"):
            llm.submit(ids(PROMPTS[0]), greedy(3)).result(15)
        print(time.monotonic() - start)
        assert llm.stats()["pages_in_use"] == 0
        relay.resume()
        while not llm.stats()["rejoins"]:
            assert time.monotonic() < start + 120
            time.sleep(0.05)
        assert tokens_of(run(llm, PROMPTS[:1], greedy(3))) == before


@ROLES
def test_a_warm_up_that_waits_for_a_missing_worker_can_be_ended(make_deep, workers, role, caplog):
    victim = workers.in_thread()
    llm = make_deep(**{role: [victim.address]}, worker_timeout=1000)
    victim.kill()
    handle = llm.submit(ids(PROMPTS[0]), greedy(3))
    eventually(lambda: "waiting up to 1000 s" in caplog.text)
    handle.abort()
    handle.result()
    threads = [Thread(target=call, daemon=True) for call in (llm.warmup, llm.close)]
    threads[0].start()
    eventually(llm._engine.loop._step_lock.locked)
    threads[1].start()
    eventually(lambda: not any(thread.is_alive() for thread in threads))


@ROLES
def test_requests_can_be_aborted_and_the_engine_closed_while_a_worker_is_missing(
    make_deep, workers, role
):
    victim = workers.in_thread()
    with make_deep(**{role: [victim.address]}, worker_timeout=1000) as llm:
        victim.kill()
        handles = [llm.submit(ids(prompt), greedy(3)) for prompt in PROMPTS[:2]]
        with pytest.raises(TimeoutError):
            handles[0].result(0.5)
        handles[0].abort()
        assert handles[0].result(60).outputs[0].finish_reason == "abort"
    assert handles[1].result(0).outputs[0].finish_reason == "abort"
    with pytest.raises(EngineError, match=f"no link to {victim.address}"):
        make_deep(**{role: [victim.address]}, worker_timeout=0)


@ROLES
def test_a_live_worker_whose_device_hangs_is_named_and_exits(make_deep, workers, tmp_path, role):
    hang = tmp_path / "hang"
    worker = workers.start(
        program="tests.distributed.workers.hanging", environment={"HANG": str(hang)}
    )
    with make_deep(**{role: [worker.address]}, worker_timeout=1, step_timeout=900) as llm:
        run(llm, PROMPTS[:1], greedy(2))
        hang.touch()
        with pytest.raises(EngineError, match=f"{worker.address}.*step_timeout=900"):
            llm.submit(ids(PROMPTS[1]), greedy(2)).result(PATIENCE)
    assert worker.popen.wait(PATIENCE) == 1
