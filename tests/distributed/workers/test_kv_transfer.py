"""Prefill on one host and decode on another, with real worker processes on loopback."""

import pytest

from jaxbatch import SamplingParams
from jaxbatch.distributed.kv_transfer import KVSender, PrefillSession
from tests.support.helpers import greedy, ids, run, tokens_of
from tests.support.tiny_models import random_prompt
from tests.support.traffic import PARAMS, PROMPTS, assert_same


def test_a_hand_off_gives_the_tokens_of_one_host(make_deep, deep_alone, plain):
    with make_deep(prefill_workers=[plain], enable_prefix_caching=False) as llm:
        llm.warmup()
        warm = llm.stats()["compilations"]
        assert_same(run(llm, PROMPTS, PARAMS), deep_alone)
        stats = llm.stats()
    assert stats["handed_off_tokens"] == sum(len(prompt) for prompt in PROMPTS if prompt[1:])
    assert stats["scheduled_tokens"] <= 24 * sum(params.n for params in PARAMS)  # decodes alone
    assert (stats["compilations"], stats["pages_in_use"]) == (warm, 0)


def test_the_two_sides_may_have_different_meshes(make_deep, deep_alone, plain, meshed):
    options = {"num_pages": 24, "num_host_pages": 100}
    with make_deep(2, 2, 2, prefill_workers=[meshed, plain], **options) as llm:
        assert_same(run(llm, PROMPTS * 2, PARAMS * 2), deep_alone * 2)
        assert llm.stats()["handed_off_tokens"] > 100
        assert llm.stats()["pages_in_use"] == 0


def test_each_wave_of_many_samples_has_its_prompt_computed_there(make_deep, plain):
    params = SamplingParams(n=11, max_tokens=3, seed=0, logprobs=0)
    with make_deep(prefill_workers=[plain], enable_prefix_caching=False) as llm:
        assert_same(run(llm, PROMPTS[1:2], params), run(make_deep(), PROMPTS[1:2], params))
        assert llm.stats()["handed_off_tokens"] == 2 * len(PROMPTS[1])


def test_into_a_pipeline_over_links(make_deep, deep_alone, plain, meshed):
    with make_deep(workers=[plain], prefill_workers=[meshed]) as llm:
        assert_same(run(llm, PROMPTS, PARAMS), deep_alone)
        assert llm.stats()["handed_off_tokens"] > 50


def test_only_the_real_tokens_that_the_decoder_lacks_cross_the_link(make_deep, plain):
    def sent(prompt):
        before = llm.stats()["link_raw_bytes"]
        assert tokens_of(run(llm, [prompt], greedy(3))) == tokens_of(
            run(alone, [prompt], greedy(3))
        )
        return (llm.stats()["link_raw_bytes"] - before) / (5 * 2 * 2 * 16 * 4)  # a token's KV

    alone, prompt = make_deep(), random_prompt(41)
    with make_deep(prefill_workers=[plain], page_size=16) as llm:
        # Three of the five layers have a window, and send only the last two pages.
        assert 0 < sent(prompt) - (2 * 41 + 3 * 25) / 5 < 3
        assert 25 < sent(prompt[:32] + random_prompt(25)) < 28


@pytest.mark.shares_programs
def test_pages_stream_while_later_chunks_compute(make_deep, monkeypatch, workers):
    events, launch, send = [], KVSender.execute, KVSender.send
    monkeypatch.setattr(KVSender, "execute", lambda *a: events.append("C") or launch(*a))
    monkeypatch.setattr(KVSender, "send", lambda *a: events.append("s") or send(*a))
    with make_deep(prefill_workers=[workers.in_thread().address]) as llm:
        run(llm, [random_prompt(24)], greedy(1))
    # Two pages for each chunk, a window page with each of the last three, and the first token.
    assert "".join(events) == "Css" + "Csss" + "Cssss" + "s"


@pytest.mark.shares_programs
def test_room_is_reserved_first_and_an_abort_in_transit_returns_it(make_deep, plain, monkeypatch):
    held, send = [], PrefillSession.send

    def abort_after_sending(session, handoff):
        held.append(llm.stats()["pages_in_use"])
        send(session, handoff)
        if len(held) == 1:
            llm._engine.loop.abort(handoff.group.request.id)

    monkeypatch.setattr(PrefillSession, "send", abort_after_sending)
    with make_deep(prefill_workers=[plain]) as llm:
        handle = llm.submit(ids(random_prompt(400)), greedy(5))
        assert handle.result().outputs[0].finish_reason == "abort"
        assert (held, llm.stats()["pages_in_use"]) == ([100], 0)
        again = [random_prompt(400)[:50]]
        assert tokens_of(run(llm, again, greedy(5))) == tokens_of(
            run(make_deep(), again, greedy(5))
        )
