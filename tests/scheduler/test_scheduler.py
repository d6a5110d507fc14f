import sys
from itertools import groupby
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbatch.scheduler import request_table, swapping
from jaxbatch.scheduler.sequence import pages_needed
from tests.scheduler.simulation import Simulation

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
        "stops": st.sampled_from([0, 1, 1, 70]),
        "wave": st.sampled_from([None, None, 1, 2]),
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
    "rows": st.integers(3, 8),
    "extra_pages": st.sampled_from([0, 0, 1, 3, 20]),
    "page_size": st.integers(1, 5),
    "cache": st.booleans(),
    "depth": st.integers(1, 4),
    "replicas": st.sampled_from([1, 1, 2, 3]),
    "snapshots": st.sampled_from([None, None, 1, 4]),
}


@pytest.mark.parametrize("windows", [[0], [1, 2, 3, 4, 6, 9]], ids=["full", "windows"])
def test_any_traffic_ends_with_the_right_tokens_and_no_page_lost(long_run, windows):
    @settings(max_examples=10_000 if long_run else 200, derandomize=True, deadline=None)
    @given(
        **TRAFFIC,
        buckets=st.sampled_from([(1,), (1, 2, 3), (1, 2, 4, 8, 16)]),
        stages=st.sampled_from([1, 1, 2, 4]),
        host_pages=st.sampled_from([0, 0, 0, 2, 8, 20, 200]),
        linked=st.booleans(),
        remote_prefill=st.booleans(),
        widths=st.sampled_from([(), (), (1, 1, 1), (2, 2, 1), (3,)]),
        window=st.sampled_from(windows),
        extra_window_pages=st.sampled_from([0, 0, 1, 3, 20]),
        time_slice=st.sampled_from([1, 2, 5]),
    )
    def check(time_slice, **drawn):
        short = patch.multiple(swapping, TIME_SLICE_TOKENS=time_slice, SWAP_IN_TOKENS=time_slice)
        with short, patch.multiple(request_table, _RECENT=time_slice, _STOP_BINS=5):
            play(**drawn)

    check()


def play(script, extra_pages, window, extra_window_pages, **sizes):
    def pages(prompt, max_tokens, n, **_):
        return pages_needed(len(prompt), [len(prompt) + max_tokens - 1] * n, sizes["page_size"])

    tightest = max(pages(**arrival) for arrival, _, _ in script)
    if window:
        span = 1 + -(-(window - 1) // sizes["page_size"])
        least = max(min(pages(**arrival), arrival["n"] * span) for arrival, _, _ in script)
        sizes |= {"window": window, "window_pages": least + extra_window_pages}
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


def python_lines(rows, prompt_length, **sizes):
    """In ten steady steps of the scheduler, between which no sequence needs a page."""
    pages = {"pages": 4 * rows, "page_size": 128, "buckets": (1, 512)}
    simulation = Simulation(rows, **pages, **sizes)
    for index in range(rows):
        simulation.add([index] * prompt_length, 100)
    while len(simulation.scheduler.groups[rows - 1].sequences[0].tokens) < prompt_length + 5:
        simulation.step()
    scheduler, lines, count = simulation.scheduler, [], simulation.micro_batches

    def trace(frame, event, _):
        if "/jaxbatch/" in frame.f_code.co_filename:
            lines.append(event)
            return trace

    scheduler.schedule, scheduler.commit = (
        traced(method, trace) for method in (scheduler.schedule, scheduler.commit)
    )
    for _ in range(10 * count):
        simulation.step()
    return len(lines)


def traced(function, trace):
    def call(*arguments):
        sys.settrace(trace)
        try:
            return function(*arguments)
        finally:
            sys.settrace(None)

    return call


@pytest.mark.parametrize(
    "sizes", [{}, {"stages": 2}, {"host_pages": 400}, {"linked": True, "stages": 2}], ids=str
)
def test_a_steady_step_runs_the_same_python_for_any_batch_and_context(sizes):
    few = python_lines(4, 2, **sizes)
    assert python_lines(64, 2, **sizes) == python_lines(4, 200, **sizes) == few > 0


def test_the_next_step_is_scheduled_before_the_token_is_known_unless_it_is_needed():
    simulation = Simulation(depth=3)
    simulation.add([1, 2], 5)
    simulation.add([3, 4], 5, on_host=True)
    simulation.step()
    simulation.step()
    assert [(c.request.id, c.tokens) for c in simulation.batches[1].chunks] == [(0, [None])]
    simulation.drain()


def test_samples_share_the_prompt_and_copy_only_its_last_page():
    simulation = Simulation(buckets=(1, 2, 4, 16))
    simulation.add(range(10), 2, n=3)
    simulation.drain()
    first, second = simulation.batches[:2]
    assert [len(chunk.tokens) for chunk in first.chunks] == [10]
    assert len(second.moves) == 2
    assert len({tuple(chunk.pages[:2]) for chunk in second.chunks}) == 1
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
    restarts = [c.request.id for batch in simulation.batches for c in batch.chunks if c.start == 0]
    assert restarts == [0, 1, 1]
    assert simulation.scheduler.stats()["preemptions"] == 1
    assert simulation.scheduler.stats()["recomputed_tokens"] == 8


def test_prompts_in_one_step_share_their_prefix():
    simulation = Simulation(buckets=(1, 32))
    simulation.add([*range(8), 1], 1)
    simulation.add([*range(8), 2], 1)
    simulation.drain()
    assert [len(chunk.tokens) for chunk in simulation.batches[0].chunks] == [9, 1]


def test_the_chunks_of_a_long_prompt_follow_each_other_through_the_stages():
    simulation = Simulation(pages=20, stages=4)
    simulation.add(range(64), 1)
    simulation.drain()
    assert [batch.num_tokens for batch in simulation.batches] == [8] * 8 + [0] * 3


def test_micro_batches_are_evened_out_as_requests_end():
    simulation = Simulation(rows=16, pages=400, buckets=(1, 2, 4, 8, 16), stages=4)
    for index in range(16):  # the first two micro-batches end early
        simulation.add([index], 5 if index < 8 else 40)
    simulation.drain()
    sizes = [batch.num_tokens for batch in simulation.batches]
    assert sizes[:16] == [4] * 16
    assert sizes[30:130] == [2] * 100


@pytest.mark.parametrize(
    ("ending", "waiting", "prompt_length", "admitted"),
    [
        pytest.param(8, 20, 16, [0, 0, 0, 4, 0, 0, 0, 4], id="until they fill the bucket"),
        pytest.param(8, 20, 30, [0, 2, 0, 2, 0, 2, 0, 2], id="fewer if they are longer"),
        pytest.param(8, 20, 60, [1, 1, 1, 1, 1, 1, 1, 1], id="unless one fills it"),
        pytest.param(1, 20, 16, [0, 0, 0, 1, 0, 0, 0, 0], id="for a few steps at most"),
        pytest.param(8, 1, 16, [1, 0, 0, 0, 0, 0, 0, 0], id="only if there is a queue"),
    ],
)
def test_short_prompts_wait_to_join_a_full_batch_together(ending, waiting, prompt_length, admitted):
    simulation = Simulation(128, 400, 128, buckets=(1, 128, 192), cache=False, depth=1)
    for index in range(128):  # one of them ends in each of the first steps
        simulation.add([index], index + 1 if index < ending else 12)
    simulation.step()
    for _ in range(waiting):
        simulation.add([1] * prompt_length, 12)
    for _ in admitted:
        simulation.step()
    assert [sum(c.start == 0 for c in batch.chunks) for batch in simulation.batches[1:]] == admitted
    simulation.drain()


def test_a_request_prefers_the_replica_that_holds_its_prefix():
    simulation = Simulation(replicas=2)
    prompts = [[first] * 8 + [0] for first in (1, 2)]
    for order in (prompts, prompts[::-1], prompts[1:] * 2):
        for prompt in order:
            simulation.add(prompt, 2)
        simulation.drain()
    places = {
        (chunk.request.prompt[0], replica)
        for step in simulation.steps
        for replica, batch in enumerate(step)
        for chunk in batch.chunks
    }
    assert places == {(1, 0), (2, 1)}
    assert simulation.scheduler.stats()["prefix_hit_tokens"] == 4 * 8


def test_a_prefix_that_all_share_does_not_leave_a_replica_idle():
    simulation = Simulation(rows=32, pages=200, buckets=(1, 2, 4, 8, 16, 32), replicas=2)
    for index in range(24):
        simulation.add([1] * 8 + [index], 20)
    simulation.drain()
    assert [12, 12] in ([len(batch.chunks) for batch in step] for step in simulation.steps)


def test_time_slices_are_long_swap_in_ahead_and_copy_a_full_page_out_once():
    simulation = Simulation(rows=8, pages=40, page_size=16, host_pages=160, cache=False)
    for index in range(8):
        simulation.add([index] * 21, 300)
    simulation.drain()
    assert simulation.scheduler.stats()["recomputed_tokens"] == 0
    assert set(simulation.devices[0].copied_out.values()) == {1}
    for request in range(8):
        runs = (any(c.request.id == request for c in batch.chunks) for batch in simulation.batches)
        lengths = [len(list(steps)) for running, steps in groupby(runs) if running]
        assert len(lengths) > 2
        assert (
            min(length for length in lengths[:-1] if length > 3) >= swapping.TIME_SLICE_TOKENS - 1
        )
    fetches = [
        (batch, {m.target for m in batch.moves if m.kind == "swap_in"})
        for batch in simulation.batches
    ]
    assert not any(pages & {*chunk.pages} for batch, pages in fetches for chunk in batch.chunks)
    beside_compute = [bool(batch.chunks) for batch, pages in fetches if pages]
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
    kinds = [{(c.is_prefill, bool(c.tree)) for c in batch.chunks} for batch in simulation.batches]
    assert {(True, False), (False, True), (False, False)} in kinds
    assert any(move.kind == "copy_token" for batch in simulation.batches for move in batch.moves)


def test_sequences_that_wait_for_their_tokens_end_up_in_one_step():
    simulation = Simulation()
    simulation.add(range(8), 9, on_host=True)
    simulation.add(range(1, 9), 9, on_host=True)
    simulation.drain()
    assert [len(batch.chunks) for batch in simulation.batches[2:]] == [2] * 7 + [1] * 2


def test_beams_step_together_and_share_their_pages():
    simulation = Simulation(pages=64, page_size=2)
    simulation.add([1, 2, 3], 24, n=4, beams=True)
    simulation.drain()
    assert [len(batch.chunks) for batch in simulation.batches[2:]] == [4] * 23
    held = {page for chunk in simulation.batches[-1].chunks for page in chunk.pages}
    assert len(held) < pages_needed(3, [26] * 4, 2) / 2


def test_with_recurrent_state_a_prefix_is_reused_only_up_to_a_snapshot():
    simulation, hits = Simulation(pages=64, buckets=(1, 32), snapshots=4), []
    shared = [1] * 9
    for tail in ([2] * 9, [2] * 9, [3] * 9, [4] * 9):
        simulation.add(shared + tail, 2)
        simulation.drain()
        hits.append(simulation.scheduler.stats()["prefix_hit_tokens"] - sum(hits))
    assert hits == [0, 16, 0, 8]  # the third finds the shared pages, and leaves their snapshot
