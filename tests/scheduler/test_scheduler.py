from itertools import groupby
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbatch.records import ON_DEVICE, num_repeats
from jaxbatch.scheduler import swapping
from jaxbatch.scheduler.sequence import pages_needed
from tests.scheduler.simulation import Simulation
from tests.support.helpers import eager_repeats

arrivals = st.fixed_dictionaries(
    {
        # Few distinct prompts, so that prefixes are shared.
        "prompt": st.builds(
            lambda n, tail: [1] * n + tail,
            st.integers(1, 12),
            st.lists(st.integers(0, 6), max_size=3),
        ),
        "max_tokens": st.integers(1, 12),
        "n": st.integers(1, 3),
        "stops": st.booleans(),
        "on_host": st.booleans(),
        "score": st.booleans(),
        "beams": st.sampled_from([False, False, False, True]),
    }
)


TRAFFIC = {
    "script": st.lists(
        st.tuples(arrivals, st.integers(0, 6), st.none() | st.integers(0, 30)),
        min_size=1,
        max_size=12,
    ),
    "seats": st.integers(3, 8),
    "extra_pages": st.sampled_from([0, 0, 1, 3, 20]),
    "page_size": st.integers(1, 5),
    "cache": st.booleans(),
    "depth": st.integers(1, 4),
    "replicas": st.sampled_from([1, 1, 2, 3]),
    "snapshots": st.sampled_from([None, None, 1, 4]),
}


@settings(max_examples=3000, derandomize=True, deadline=None, database=None)
@given(
    **TRAFFIC,
    buckets=st.sampled_from([(1,), (1, 2, 3), (1, 2, 4, 8, 16)]),
    stages=st.sampled_from([1, 1, 2, 4]),
    host_pages=st.sampled_from([0, 0, 0, 2, 8, 20, 200]),
    linked=st.booleans(),
    hands_off=st.booleans(),
    widths=st.sampled_from([(), (), (1, 1, 1), (2, 2, 1), (3,)]),
    turn=st.sampled_from([1, 2, 5]),
)
def test_any_traffic_ends_with_the_right_tokens_and_no_page_lost(turn, **drawn):
    with patch.multiple(swapping, TIME_SLICE_TOKENS=turn, SWAP_IN_TOKENS=turn), eager_repeats():
        play(**drawn, step_seconds=0.01)


def test_so_does_any_traffic_whose_plans_repeat():
    repeated = []

    @settings(max_examples=1000, derandomize=True, deadline=None, database=None)
    @given(**TRAFFIC, buckets=st.sampled_from([(1, 2, 4), (1, 2, 4, 8, 16)]), plain=st.booleans())
    def check(script, plain, **drawn):
        kind = {"on_host": False, "beams": False} if plain else {}
        script = [(a | kind | {"max_tokens": 2 * a["max_tokens"]}, *rest) for a, *rest in script]
        repeated.append(any(map(num_repeats, play(script, **drawn, step_seconds=0.01).steps)))

    with eager_repeats():
        check()
    assert sum(repeated) > 300


def play(script, extra_pages, **sizes):
    def pages(prompt, max_tokens, n, **_):
        return pages_needed(len(prompt), [len(prompt) + max_tokens - 1] * n, sizes["page_size"])

    tightest = max(pages(**arrival) for arrival, _, _ in script)
    simulation = Simulation(pages=tightest + extra_pages, **sizes)
    for arrival, steps, victim in script:
        simulation.add(**arrival)
        for _ in range(steps):
            simulation.step()
        if victim is not None and victim < len(simulation.requests):
            simulation.abort(simulation.requests[victim])
        elif sizes.get("linked") and victim is not None and victim % 2:
            simulation.lose_everything()
    simulation.drain()
    return simulation


def crowd(count, max_tokens=60, **sizes):
    sizes = {"step_seconds": 1e-4} | sizes
    simulation = Simulation(seats=40, pages=400, page_size=16, buckets=(1, 32, 64), **sizes)
    for index in range(count):
        simulation.add([index], max_tokens)
    return simulation


def test_plans_repeat_more_as_outputs_grow_and_every_step_is_counted():
    (simulation := crowd(32)).drain()
    repeats = list(map(num_repeats, simulation.steps))
    assert repeats[:9] == [0] * 8 + [1]
    assert max(repeats) == 32 // 8
    assert len(repeats) + sum(repeats) == simulation.scheduler.stats()["steps"] == 60


@pytest.mark.parametrize(
    ("count", "sizes"),
    [
        (31, {}),
        (32, {"step_seconds": 0.1}),
        (32, {"linked": True}),
        (32, {"hands_off": True}),
        (32, {"host_pages": 8}),
        (32, {"widths": (1,)}),
        (32, {"stages": 2}),
    ],
)
def test_plans_do_not_repeat_for_few_sequences_a_slow_device_or_an_unfit_layout(count, sizes):
    (simulation := crowd(count, 16, **sizes)).drain()
    assert not any(map(num_repeats, simulation.steps))


@pytest.mark.parametrize("late", [{"prompt": range(99)}, {"prompt": [1], "on_host": True}])
def test_repeats_hold_up_neither_a_long_prompt_nor_a_sequence_that_needs_the_host(late):
    simulation = crowd(32)
    for _ in range(12):
        simulation.step()
    simulation.add(**late, max_tokens=3)
    simulation.drain()
    own = [i for i, p in enumerate(simulation.plans) if any(c.request.id == 32 for c in p.chunks)]
    repeats = list(map(num_repeats, simulation.steps))
    assert own[0] == 12 and len(own) >= 3
    assert repeats[11] and repeats[own[-1] + 2] and not any(repeats[12 : own[-1]])


def test_the_next_step_is_planned_before_the_token_is_known_unless_it_is_needed():
    simulation = Simulation(depth=3)
    simulation.add([1, 2], 5)
    simulation.add([3, 4], 5, on_host=True)
    simulation.step()
    simulation.step()
    assert [(c.request.id, c.tokens) for c in simulation.plans[1].chunks] == [(0, (ON_DEVICE,))]
    simulation.drain()


def test_samples_share_the_prompt_and_copy_only_its_last_page():
    simulation = Simulation(buckets=(1, 2, 4, 16))
    simulation.add(range(10), 2, n=3)
    simulation.drain()
    first, second = simulation.plans[:2]
    assert [len(chunk.tokens) for chunk in first.chunks] == [10]
    assert len(second.moves) == 2
    assert len({chunk.pages[:2] for chunk in second.chunks}) == 1
    assert len({chunk.pages[2] for chunk in second.chunks}) == 3


def test_a_stream_of_small_requests_does_not_starve_a_large_one():
    simulation = Simulation(pages=8)
    simulation.add([1], 6)
    simulation.add(range(29), 4)
    for _ in range(20):
        simulation.add([2], 6)
        simulation.step()
    assert simulation.ended[:2] == [0, 1]
    simulation.drain()


def test_the_youngest_is_preempted():
    simulation = Simulation(pages=4, cache=False)
    simulation.add([1, 2, 3], 12)
    simulation.add([4, 5, 6], 12)
    simulation.drain()
    restarts = [c.request.id for plan in simulation.plans for c in plan.chunks if c.start == 0]
    assert restarts == [0, 1, 1]
    assert simulation.scheduler.stats()["preemptions"] == 1
    assert simulation.scheduler.stats()["recomputed_tokens"] == 8


def test_prompts_in_one_step_share_their_prefix():
    simulation = Simulation(buckets=(1, 32))
    simulation.add([*range(8), 1], 1)
    simulation.add([*range(8), 2], 1)
    simulation.drain()
    assert [len(chunk.tokens) for chunk in simulation.plans[0].chunks] == [9, 1]


def test_the_chunks_of_a_long_prompt_follow_each_other_through_the_stages():
    simulation = Simulation(pages=20, stages=4)
    simulation.add(range(64), 1)
    simulation.drain()
    assert [plan.num_tokens for plan in simulation.plans] == [8] * 8 + [0] * 3


def test_micro_batches_are_evened_out_as_requests_end():
    simulation = Simulation(seats=16, pages=400, buckets=(1, 2, 4, 8, 16), stages=4)
    for index in range(16):  # the first two micro-batches end early
        simulation.add([index], 5 if index < 8 else 40)
    simulation.drain()
    sizes = [plan.num_tokens for plan in simulation.plans]
    assert sizes[:16] == [4] * 16
    assert sizes[30:130] == [2] * 100


def test_a_request_prefers_the_replica_that_holds_its_prefix():
    simulation = Simulation(replicas=2)
    prompts = [[first] * 8 + [0] for first in (1, 2)]
    for order in (prompts, prompts[::-1], prompts[1:] * 2):
        for prompt in order:
            simulation.add(prompt, 2)
        simulation.drain()
    places = {
        (chunk.request.prompt[0], replica)
        for plans in simulation.steps
        for replica, plan in enumerate(plans)
        for chunk in plan.chunks
    }
    assert places == {(1, 0), (2, 1)}
    assert simulation.scheduler.stats()["prefix_hit_tokens"] == 4 * 8


def test_a_prefix_that_all_share_does_not_leave_a_replica_idle():
    simulation = Simulation(seats=32, pages=200, buckets=(1, 2, 4, 8, 16, 32), replicas=2)
    for index in range(24):
        simulation.add([1] * 8 + [index], 20)
    simulation.drain()
    assert [12, 12] in ([len(plan.chunks) for plan in plans] for plans in simulation.steps)


def test_turns_are_long_fetched_ahead_and_copy_a_full_page_out_once():
    simulation = Simulation(seats=8, pages=40, page_size=16, host_pages=160, cache=False)
    for index in range(8):
        simulation.add([index] * 21, 300)
    simulation.drain()
    assert simulation.scheduler.stats()["recomputed_tokens"] == 0
    assert set(simulation.replicas[0].copied_out.values()) == {1}
    for request in range(8):
        runs = (any(c.request.id == request for c in plan.chunks) for plan in simulation.plans)
        lengths = [len(list(steps)) for running, steps in groupby(runs) if running]
        assert len(lengths) > 2
        assert (
            min(length for length in lengths[:-1] if length > 3) >= swapping.TIME_SLICE_TOKENS - 1
        )
    fetches = [(plan, {m.target for m in plan.moves if m.way == "in"}) for plan in simulation.plans]
    assert not any(pages & {*chunk.pages} for plan, pages in fetches for chunk in plan.chunks)
    beside_compute = [bool(plan.chunks) for plan, pages in fetches if pages]
    assert sum(beside_compute) > 0.5 * len(beside_compute)


def test_drafts_share_a_step_with_prefill_and_plain_decodes_and_give_their_pages_back():
    simulation = Simulation(pages=64, page_size=1, buckets=(1, 2, 4, 8, 16, 32), widths=(2, 2))
    simulation.add([1], 20)
    simulation.add([2], 20, n=2, beams=True)
    for _ in range(6):
        simulation.step()
        sequence = simulation.scheduler.groups[0].sequences[0]
        assert sequence.draft or len(sequence.pages) <= sequence.length
    simulation.add(range(30), 1)
    simulation.drain()
    kinds = [{(c.is_prefill, bool(c.tree)) for c in plan.chunks} for plan in simulation.plans]
    assert {(True, False), (False, True), (False, False)} in kinds
    assert any(move.way == "row" for plan in simulation.plans for move in plan.moves)


def test_sequences_that_wait_for_their_tokens_end_up_in_one_step():
    simulation = Simulation()
    simulation.add(range(8), 9, on_host=True)
    simulation.add(range(1, 9), 9, on_host=True)
    simulation.drain()
    assert [len(plan.chunks) for plan in simulation.plans[2:]] == [2] * 7 + [1] * 2


def test_beams_step_together_and_share_their_pages():
    simulation = Simulation(pages=64, page_size=2)
    simulation.add([1, 2, 3], 24, n=4, beams=True)
    simulation.drain()
    assert [len(plan.chunks) for plan in simulation.plans[2:]] == [4] * 23
    held = {page for chunk in simulation.plans[-1].chunks for page in chunk.pages}
    assert len(held) < pages_needed(3, [26] * 4, 2) / 2


def test_with_slots_a_prefix_is_reused_only_up_to_a_snapshot():
    simulation, hits = Simulation(pages=64, buckets=(1, 32), snapshots=4), []
    shared = [1] * 9
    for tail in ([2] * 9, [2] * 9, [3] * 9, [4] * 9):
        simulation.add(shared + tail, 2)
        simulation.drain()
        hits.append(simulation.scheduler.stats()["prefix_hit_tokens"] - sum(hits))
    assert hits == [0, 16, 0, 8]  # the third finds the shared pages, and leaves their snapshot
