"""A simulated pipeline for the scheduler alone, whose pages remember what was written."""

from collections import Counter, deque
from types import SimpleNamespace

from jaxbatch import SamplingParams
from jaxbatch.plan import ON_DEVICE, Capacity, ChunkResult, Request
from jaxbatch.scheduler.handoffs import Handoffs
from jaxbatch.scheduler.scheduler import Scheduler

STOP = 0


def next_token(context, sample_index):
    return hash((*context, sample_index)) % 7


class Replica:
    """Every stage sees the plans in one order, so one stage's pages stand for them all."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.memory = {}  # (page, row): the context whose last token's KV is there
        self.host = {}  # by host page: its rows
        self.last_token = {}  # by seat: the token, and the step that samples it
        self.copied_out = Counter()  # by the context of a full page

    def rows(self, page):
        return [self.memory.get((page, row)) for row in range(self.capacity.page_size)]

    def execute(self, plan, step):
        size = self.capacity.page_size
        assert plan.num_tokens <= self.capacity.buckets[-1]
        assert len({chunk.seat for chunk in plan.chunks}) == len(plan.chunks)
        for way, source, target, data in plan.moves:
            rows = self.host[source] if way == "in" else data[0].rows if data else self.rows(source)
            if way == "out":
                assert target < self.capacity.num_host_pages
                self.host[target] = rows
                if None not in rows and len(rows[-1]) == len(rows[0]) + size - 1:
                    self.copied_out[rows[-1]] += rows[-1][: len(rows[0])] == rows[0]
            else:
                self.memory |= {(target, row): rows[row] for row in range(size)}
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
                if token == ON_DEVICE:
                    token, sampled_at = self.last_token[chunk.seat]
                    assert sampled_at < step
                    assert not chunk.request.needs_tokens_on_host
                    assert not self.capacity.samples_elsewhere
                self.memory[place] = context = (*context, token)
            assert all(chunk.start <= position < len(context) for position in chunk.scored)
            if chunk.history is not None:
                assert chunk.request.prompt + chunk.history == context
            tokens = [next_token(context, chunk.sample_index)] if chunk.samples else []
            if chunk.samples:
                self.last_token[chunk.seat] = tokens[0], step + self.capacity.num_stages - 1
            sampled.append((chunk, tokens))
        return sampled


class Simulation:
    def __init__(
        self,
        seats=4,
        pages=16,
        page_size=4,
        buckets=(1, 2, 4, 8),
        cache=True,
        depth=2,
        stages=1,
        replicas=1,
        host_pages=0,
        linked=False,
        hands_off=False,
    ):
        sizes = 1 if linked else stages, replicas, host_pages, linked
        self.capacity = Capacity(seats, pages, page_size, 1000, buckets, *sizes)
        self.scheduler = Scheduler(
            self.capacity, cache, Handoffs(page_size, 8) if hands_off else None
        )
        self.depth, self.micro_batches, stages = depth, stages, self.capacity.num_stages
        self.replicas = [Replica(self.capacity) for _ in range(replicas)]
        self.cached = {}  # by digest: the rows of the page first cached under it
        self.pipeline = deque([[]] * stages, stages)
        self.in_flight = deque()
        self.steps, self.requests, self.ended = [], [], []
        self.outputs, self.finished, self.aborted, self.scored = {}, set(), set(), {}

    @property
    def plans(self):
        """The first replica's."""
        return [plans[0] for plans in self.steps]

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

    def lose_everything(self):
        self.replicas = [Replica(self.capacity) for _ in self.replicas]
        self.pipeline.extend([[]] * self.capacity.num_stages)
        self.in_flight.clear()
        self.scheduler.restart()
        self.ended += self.scheduler.take_ended()

    def prefill_elsewhere(self):
        """A page of the oldest hand-off arrives, or its result."""
        handoffs, size = self.scheduler.handoffs, self.capacity.page_size
        for handoff in list(handoffs.open.values())[:1] if handoffs else ():
            request = handoff.group.request
            prompt, start = request.prompt, (handoff.next_page + len(handoff.pages)) * size
            if start < len(prompt):
                rows = range(start + 1, start + size + 1)
                page = [prompt[:n] if n <= len(prompt) else None for n in rows]
                handoff.pages.append((SimpleNamespace(rows=page, nbytes=1),))
            else:
                scores = [] if request.params.prompt_logprobs is None else range(len(prompt) - 1)
                handoff.result = ChunkResult([next_token(prompt, 0)], [], scores)
        for handoff in self.scheduler.receive():
            self.record(
                handoff.group.request, 0, handoff.result.tokens, handoff.result.prompt_scores
            )

    def record(self, request, index, tokens, scored):
        self.scored[request.id] += scored
        for token in tokens:
            if (key := (request.id, index)) in self.finished:
                break
            self.outputs[key].append(token)
            if token in request.stop_token_ids or len(self.outputs[key]) == request.max_tokens:
                self.finish(key)

    def step(self):
        self.prefill_elsewhere()
        if plans := self.scheduler.schedule(self.micro_batches):
            done = (r.execute(plan, len(self.steps)) for r, plan in zip(self.replicas, plans))
            self.pipeline.appendleft([result for results in done for result in results])
            self.in_flight.append(self.pipeline[-1])
            self.steps.append(plans)
        self.audit()
        away = self.scheduler.handoffs and self.scheduler.handoffs.open
        assert self.in_flight or away or not self.scheduler.groups, "stuck"
        if len(self.in_flight) >= (self.depth if plans else 1):
            for chunk, tokens in self.in_flight.popleft():
                self.scheduler.commit(chunk, ChunkResult(tokens, [], []))
                self.record(chunk.request, chunk.sample_index, tokens, chunk.scored)
        self.ended += self.scheduler.take_ended()
        self.audit()

    def audit(self):
        for index, (replica, device) in enumerate(zip(self.scheduler.replicas, self.replicas)):
            pool, turns = replica.reservations.pool, replica.turns
            groups = [group for group in self.scheduler.groups.values() if group.replica == index]
            sequences = [sequence for group in groups for sequence in group.sequences]
            held = Counter(page for sequence in sequences for page in sequence.pages)
            held.update(page for group in groups for page in group.spare_pages)
            copies = Counter(page for sequence in sequences for page in sequence.host_pages)
            if turns and turns.fetch:
                held.update([*turns.fetch.pages.values(), *turns.fetch.spare_pages])
                copies.update(turns.fetch.pages.keys())
            assert pool.holders == [held[page] for page in range(self.capacity.num_pages)]
            assert pool.num_held == len(held)
            if turns:
                assert turns.host.pool.holders == [
                    copies[p] for p in range(len(turns.host.pool.holders))
                ]
            seats = [s.seat for s in sequences if s.seat is not None]
            assert sorted(seats + replica.reservations.free_seats) == [
                *range(self.capacity.num_seats)
            ]
            for page, digest in pool.digests.items():  # a cached page never changes
                if len(digest) == 32:
                    assert self.cached.setdefault(digest, device.rows(page)) == device.rows(page)
        for results in [*self.in_flight, *list(self.pipeline)[:-1]]:
            for chunk, _ in results:  # whoever has work in flight still has its seat and pages
                sequence = self.scheduler.groups[chunk.request.id].sequences[chunk.sample_index]
                assert sequence.seat == chunk.seat
                assert len(sequence.pages or sequence.host_pages) >= len(chunk.pages)

    def drain(self):
        for _ in range(5000):
            if not self.scheduler.groups:
                break
            self.step()
        assert sorted(self.ended) == list(range(len(self.requests)))
        stats = self.scheduler.stats()
        assert stats["pages_in_use"] == stats["host_pages_in_use"] == 0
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
