"""The scheduler alone, against a simulated device whose pages remember what was written."""

from collections import Counter, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbatch import SamplingParams
from jaxbatch.plan import ON_DEVICE, Capacity, Request
from jaxbatch.scheduler.groups import pages_needed
from jaxbatch.scheduler.scheduler import Scheduler

STOP = 0


def next_token(context, sample_index):
    return hash((*context, sample_index)) % 7


class Simulation:
    def __init__(self, seats=4, pages=16, page_size=4, buckets=(1, 2, 4, 8), cache=True, depth=2):
        self.capacity = Capacity(seats, pages, page_size, 1000, buckets)
        self.scheduler = Scheduler(self.capacity, cache)
        self.depth = depth
        self.memory = {}  # (page, row): the context whose last token's KV is there
        self.cached = {}  # by digest: the rows of the page first cached under it
        self.last_token = {}  # by seat
        self.in_flight = deque()
        self.plans, self.requests, self.ended = [], [], []
        self.outputs, self.finished, self.aborted, self.scored = {}, set(), set(), {}

    def add(self, prompt, max_tokens, n=1, stops=False, on_host=False, score=False):
        params = SamplingParams(n=n, prompt_logprobs=0 if score else None)
        stop_ids = frozenset([STOP] if stops else [])
        request = Request(
            len(self.requests), tuple(prompt), params, 0, max_tokens, stop_ids, on_host
        )
        self.requests.append(request)
        self.outputs |= {(request.id, index): [] for index in range(n)}
        self.scored[request.id] = []
        self.scheduler.add(request)

    def abort(self, request):
        self.aborted.add(request.id)
        for index in range(request.params.n):
            self.finish((request.id, index))
        self.ended += self.scheduler.take_ended()
        self.audit()

    def finish(self, key):
        if key not in self.finished:
            self.finished.add(key)
            self.scheduler.finish(*key)

    def step(self):
        if plan := self.scheduler.schedule():
            self.plans.append(plan)
            self.in_flight.append((plan, self.execute(plan)))
        self.audit()
        assert self.in_flight or not self.scheduler.groups, "stuck"
        if len(self.in_flight) >= (self.depth if plan else 1):
            plan, tokens = self.in_flight.popleft()
            for chunk, token in zip(plan.chunks, tokens):
                self.scheduler.commit(chunk, token)
                key, request = (chunk.request.id, chunk.sample_index), chunk.request
                if token is not None and key not in self.finished:
                    self.outputs[key].append(token)
                    if (
                        token in request.stop_token_ids
                        or len(self.outputs[key]) == request.max_tokens
                    ):
                        self.finish(key)
        self.ended += self.scheduler.take_ended()
        self.audit()

    def execute(self, plan):
        size = self.capacity.page_size
        assert 0 < sum(len(chunk.tokens) for chunk in plan.chunks) <= self.capacity.buckets[-1]
        assert len({chunk.seat for chunk in plan.chunks}) == len(plan.chunks)
        for source, target in plan.page_copies:
            self.memory |= {(target, row): self.memory.get((source, row)) for row in range(size)}
        sampled, written = [], set()
        for chunk in plan.chunks:
            places = [
                (chunk.pages[i // size], i % size) for i in range(chunk.start + len(chunk.tokens))
            ]
            context = self.memory[places[chunk.start - 1]] if chunk.start else ()
            assert all(self.memory[places[i]] == context[: i + 1] for i in range(chunk.start))
            assert written.isdisjoint(places[chunk.start :])
            written.update(places[chunk.start :])
            for place, token in zip(places[chunk.start :], chunk.tokens):
                assert token != ON_DEVICE or not chunk.request.needs_tokens_on_host
                context += (self.last_token[chunk.seat] if token == ON_DEVICE else token,)
                self.memory[place] = context
            assert all(chunk.start <= position < len(context) for position in chunk.scored)
            self.scored[chunk.request.id] += chunk.scored
            if chunk.history is not None:
                assert chunk.request.prompt + chunk.history == context
            if chunk.samples:
                self.last_token[chunk.seat] = next_token(context, chunk.sample_index)
            sampled.append(self.last_token[chunk.seat] if chunk.samples else None)
        return sampled

    def audit(self):
        reservations, groups = self.scheduler.reservations, self.scheduler.groups.values()
        sequences = [sequence for group in groups for sequence in group.sequences]
        held = Counter(page for sequence in sequences for page in sequence.pages)
        held.update(page for group in groups for page in group.spare_pages)
        assert reservations.pool.holders == [held[p] for p in range(self.capacity.num_pages)]
        assert reservations.pool.num_held == len(held)
        seats = [s.seat for s in sequences if s.seat is not None] + reservations.free_seats
        assert sorted(seats) == list(range(self.capacity.num_seats))
        for digest, page in reservations.pool._page_of.items():  # a cached page never changes
            rows = [self.memory[page, row] for row in range(self.capacity.page_size)]
            assert self.cached.setdefault(digest, rows) == rows
        for plan, _ in self.in_flight:  # whoever has work in flight still has its seat and pages
            for chunk in plan.chunks:
                sequence = self.scheduler.groups[chunk.request.id].sequences[chunk.sample_index]
                assert sequence.seat == chunk.seat
                assert len(sequence.pages) >= len(chunk.pages)

    def drain(self):
        for _ in range(5000):
            if not self.scheduler.groups:
                break
            self.step()
        assert sorted(self.ended) == list(range(len(self.requests)))
        assert self.scheduler.reservations.pool.num_held == 0
        for (request_id, index), output in self.outputs.items():
            request, expected = self.requests[request_id], []
            while len(expected) < request.max_tokens and not request.stop_token_ids & {*expected}:
                expected.append(next_token([*request.prompt, *expected], index))
            if request_id in self.aborted:
                assert output == expected[: len(output)]
                continue
            assert output == expected
            if request.params.prompt_logprobs is not None:
                assert self.scored[request_id] == list(range(len(request.prompt) - 1))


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
    }
)


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(
    script=st.lists(
        st.tuples(arrivals, st.integers(0, 6), st.none() | st.integers(0, 30)),
        min_size=1,
        max_size=12,
    ),
    seats=st.integers(3, 8),
    extra_pages=st.sampled_from([0, 0, 1, 3, 20]),
    page_size=st.integers(1, 5),
    buckets=st.sampled_from([(1,), (1, 2, 3), (1, 2, 4, 8, 16)]),
    cache=st.booleans(),
    depth=st.integers(1, 4),
)
def test_any_traffic_ends_with_the_right_tokens_and_no_page_lost(script, extra_pages, **sizes):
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
    simulation.drain()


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
    assert len(second.page_copies) == 2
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
    assert simulation.scheduler.counters.preemptions == 1
    assert simulation.scheduler.counters.recomputed_tokens == 8


def test_prompts_in_one_step_share_their_prefix():
    simulation = Simulation(buckets=(1, 32))
    simulation.add([*range(8), 1], 1)
    simulation.add([*range(8), 2], 1)
    simulation.drain()
    assert [len(chunk.tokens) for chunk in simulation.plans[0].chunks] == [9, 1]
