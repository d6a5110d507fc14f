"""A simulated pipeline for the scheduler alone, whose pages remember what was written."""

import random
from collections import Counter, deque
from types import SimpleNamespace

from jaxbatch import SamplingParams
from jaxbatch.records import (
    ON_DEVICE,
    Capacity,
    ChunkResult,
    Draft,
    Fork,
    Plan,
    Request,
    num_repeats,
)
from jaxbatch.scheduler.kv_transfer import KVTransfers
from jaxbatch.scheduler.scheduler import Scheduler
from jaxbatch.scheduler.sequence import Sequence
from jaxbatch.trees import follow, full_tree

STOP = 0


def next_token(context, sample_index):
    return hash((*context, sample_index)) % 7


def next_forks(outputs):
    """A stand-in for a step of beam search, in which some beams end and others fork."""
    rng = random.Random(str(outputs))
    kept = rng.sample(range(len(outputs)), rng.randint(1, len(outputs)))
    return [
        Fork(i if i in kept else rng.choice(kept), rng.randrange(7)) for i in range(len(outputs))
    ]


def grown(outputs, forks):
    return [[*outputs[parent], token] for parent, token in forks]


class Guesser:
    """Drafts trees in which the right token is at any rank or none, and pauses now and then."""

    def __init__(self, widths):
        self.predicts = widths == (1, 1, 1)
        self.tree, self.rng = full_tree(widths), random.Random(0)

    def size(self, num_sequences, micro_batches, crowded):
        return len(self.tree) * (self.rng.random() < 0.8)

    def draft(self, wanted, num_sequences):
        drafts = []
        for prefix, size in wanted:
            tree, contexts = self.tree[: size - (self.rng.random() < 0.2)], [tuple(prefix.tokens)]
            shifts = [self.rng.choice([0, 0, 1, 2]) for _ in range(size + 1)]
            for index, parent in enumerate(tree):
                wrong = tree[:index].count(parent) - shifts[parent]
                token = (next_token(contexts[parent], prefix.sample_index) + wrong) % 7
                contexts.append((*contexts[parent], token))
            drafts.append(Draft(tree, tuple(context[-1] for context in contexts[1:])))
        return drafts

    def learn(self, replica, seat, result):
        pass


class Replica:
    """Every stage sees the plans in one order, so one stage's pages stand for them all."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.memory = {}  # (page, row): the context whose last token's KV is there
        self.host = {}  # by host page: its rows
        self.last_token = {}  # by seat: the token, and the step that samples it
        self.slots = {}  # the tokens that each has seen, and how many of them are firm
        self.counted = {}  # by seat: the tokens that its tables hold
        self.copied_out = Counter()  # by the context of a full page

    def rows(self, page):
        return [self.memory.get((page, row)) for row in range(self.capacity.page_size)]

    def run(self, plan, step):
        """The plan's first step, and then each repeat as a plan of its own."""
        sampled = self.execute(plan, step)
        assert not plan.repeats or all(chunk.num_rows == 1 for chunk in plan.chunks)
        for number in range(1, num_repeats((plan,)) + 1):
            going = [pair for pair, n in zip(sampled, plan.repeats, strict=True) if n >= number]
            decode = {"tokens": (ON_DEVICE,), "history": None, "scored": (), "num_speculative": 0}
            chunks = [
                c._replace(start=c.start + len(c.tokens) + number - 1, **decode) for c, _ in going
            ]
            for (_, tokens), (_, more) in zip(going, self.execute(Plan(chunks), step + number)):
                tokens += more
        return sampled

    def execute(self, plan, step):
        size = self.capacity.page_size
        assert plan.num_tokens <= self.capacity.buckets[-1]
        assert len({chunk.seat for chunk in plan.chunks}) == len(plan.chunks)
        for way, source, target, data in plan.moves:
            if way in ("slot", "import_slot"):
                assert max(source, target) < self.capacity.num_slots
                self.slots[target] = data[0].state if data else self.slots[source]
                continue
            if way == "row":
                self.memory[divmod(target, size)] = self.memory[divmod(source, size)]
                continue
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
            known = len(places) - len(chunk.tree)
            context = self.memory[places[chunk.start - 1]] if chunk.start else ()
            assert all(self.memory[places[i]] == context[: i + 1] for i in range(chunk.start))
            if self.capacity.has_slots and chunk.start:
                seen, firm = self.slots[chunk.seat]
                assert seen[: chunk.start] == context and firm <= chunk.start
            assert len(places) + chunk.ahead - 1 <= len(chunk.pages) * size
            assert max(chunk.ahead, chunk.num_speculative) <= self.capacity.max_speculative
            assert written.isdisjoint(places[chunk.start :])
            written.update(places[chunk.start :])
            for place, token in zip(places[chunk.start : known], chunk.tokens):
                if token == ON_DEVICE:
                    token, sampled_at = self.last_token[chunk.seat]
                    assert sampled_at < step
                    assert not chunk.request.needs_tokens_on_host
                    assert not self.capacity.samples_elsewhere
                self.memory[place] = context = (*context, token)
            assert all(chunk.start <= position < len(context) for position in chunk.scored)
            if chunk.history is not None:
                assert chunk.request.prompt + chunk.history == context
            elif chunk.samples and not chunk.request.searches_beams:  # the seat's penalties
                unseen = chunk.accepted or self.last_token[chunk.seat][:1]
                assert self.counted[chunk.seat] + unseen == context
            contexts = [context]
            for place, parent, token in zip(places[known:], chunk.tree, chunk.drafts):
                contexts.append((*contexts[parent], token))
                self.memory[place] = contexts[-1]
            self.slots[chunk.seat] = contexts[-1], len(places) - chunk.num_speculative
            rows = [next_token(own, chunk.sample_index) for own in contexts]
            path = follow(chunk.tree, chunk.drafts, rows.__getitem__) if chunk.samples else []
            tokens = [rows[node] for node in path]
            if chunk.samples:
                last = None if chunk.tree else tokens[0]
                self.last_token[chunk.seat] = last, step + self.capacity.num_stages - 1
                self.counted[chunk.seat] = context
                tokens = [context] if chunk.request.searches_beams else tokens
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
        widths=(),
        snapshots=None,
        step_seconds=1.0,
    ):
        slots = False, snapshots is not None, snapshots or 0, step_seconds
        widths = widths if snapshots is None else (1,) * len(widths)
        sizes = 1 if linked else stages, replicas, host_pages, linked, len(full_tree(widths))
        self.capacity = Capacity(seats, pages, page_size, 1000, buckets, *sizes, *slots)
        handoffs = KVTransfers(page_size, 8) if hands_off else None
        self.scheduler = Scheduler(
            self.capacity, cache, handoffs, Guesser(widths) if widths else None
        )
        self.depth, self.micro_batches, stages = depth, stages, self.capacity.num_stages
        self.replicas = [Replica(self.capacity) for _ in range(replicas)]
        self.cached = {}  # by digest: the rows of the page first cached under it
        self.pipeline = deque([[]] * stages, stages)
        self.in_flight, self.time = deque(), 0
        self.steps, self.requests, self.ended = [], [], []
        self.outputs, self.finished, self.aborted, self.scored = {}, set(), set(), {}

    @property
    def plans(self):
        """The first replica's."""
        return [plans[0] for plans in self.steps]

    def add(self, prompt, max_tokens, n=1, stops=False, on_host=False, score=False, beams=False):
        params = SamplingParams(n=n, prompt_logprobs=0 if score and not beams else None)
        stop_ids = frozenset([STOP] if stops else [])
        request = Request(
            len(self.requests),
            tuple(prompt),
            params,
            0,
            max_tokens,
            stop_ids,
            on_host or beams,
            1.0 if beams else None,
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
                if self.capacity.has_slots:
                    handoff.slot = (SimpleNamespace(state=(prompt, len(prompt) - 1), nbytes=1),)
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

    def branch(self, request, candidates):
        keys = [(request.id, index) for index in range(request.params.n)]
        outputs = [self.outputs[key] for key in keys]
        assert [c.tokens for c in candidates] == [[(*request.prompt, *own)] for own in outputs]
        self.outputs |= zip(keys, grown(outputs, forks := next_forks(outputs)))
        if len(outputs[0]) + 1 < request.max_tokens:
            return self.scheduler.branch(request.id, forks)
        for key in keys:
            self.finish(key)

    def step(self):
        self.prefill_elsewhere()
        if plans := self.scheduler.schedule(self.micro_batches):
            done = (r.run(plan, self.time) for r, plan in zip(self.replicas, plans))
            self.pipeline.appendleft([result for results in done for result in results])
            self.in_flight.append(self.pipeline[-1])
            self.steps.append(plans)
            self.time += 1 + num_repeats(plans)
        self.audit()
        away = self.scheduler.handoffs and self.scheduler.handoffs.open
        assert self.in_flight or away or not self.scheduler.groups, "stuck"
        if len(self.in_flight) >= (self.depth if plans else 1):
            for chunk, tokens in self.in_flight.popleft():
                self.scheduler.commit(chunk, ChunkResult(tokens, [], []))
                if not chunk.request.searches_beams:
                    self.record(chunk.request, chunk.sample_index, tokens, chunk.scored)
                elif candidates := self.scheduler.candidates(chunk.request.id):
                    self.branch(chunk.request, candidates)
        self.ended += self.scheduler.take_ended()
        self.audit()

    def audit(self):
        for index, (replica, device) in enumerate(zip(self.scheduler.replicas, self.replicas)):
            pool, turns = replica.kv_cache.pool, replica.turns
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
            assert sorted(seats + replica.kv_cache.free_seats) == [
                *range(self.capacity.max_num_seqs)
            ]
            size, moves = self.capacity.page_size, replica.kv_cache.moves
            moving = {
                m.target // size if m.way == "row" else m.target
                for m in moves
                if "slot" not in m.way
            }
            for page, digest in pool.digests.items():  # a cached page holds what its name says
                if len(digest) == 32 and page not in moving:
                    rows = device.rows(page)
                    if digest not in self.cached:
                        assert all(row == rows[-1][: len(row)] for row in rows)
                        whole = Sequence(0, list(rows[-1]))
                        assert whole.digest(whole.length // size - 1, size) == digest
                    assert self.cached.setdefault(digest, rows) == rows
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
            if request.searches_beams:  # `branch` has checked each step
                assert len(output) == request.max_tokens or request_id in self.aborted
                continue
            while len(expected) < request.max_tokens and not request.stop_token_ids & {*expected}:
                expected.append(next_token([*request.prompt, *expected], index))
            if request_id in self.aborted:
                assert output == expected[: len(output)]
                continue
            assert output == expected
            if request.params.prompt_logprobs is not None:
                assert self.scored[request_id] == list(range(len(request.prompt) - 1))
