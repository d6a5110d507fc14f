"""A simulated pipeline for the scheduler alone, whose pages remember what was written."""

import random
from collections import Counter, deque
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import numpy as np

from jaxbatch import SamplingParams
from jaxbatch.records import (
    NUM_SAMPLING_COLUMNS,
    REJECTED,
    Capacity,
    Chunk,
    Draft,
    Fork,
    ModelRunnerOutput,
    Request,
    split_sequence_id,
)
from jaxbatch.scheduler.kv_transfer import KVTransfers
from jaxbatch.scheduler.scheduler import Scheduler
from jaxbatch.scheduler.sequence import Sequence
from jaxbatch.trees import full_tree

STOP = 0


def key_of(request, index):
    return request.sampling_columns(index)[0]


def next_token(context, key):
    return hash((*context, key)) % 7


def fingerprint(context):
    """Stands for a logprob."""
    return hash(tuple(context)) % 2**31


def next_forks(outputs):
    """A stand-in for a step of beam search, in which some beams end and others fork."""
    rng = random.Random(str(outputs))
    kept = rng.sample(range(len(outputs)), rng.randint(1, len(outputs)))
    return [
        Fork(i if i in kept else rng.choice(kept), rng.randrange(7)) for i in range(len(outputs))
    ]


def grown(outputs, forks):
    return [[*outputs[parent], token] for parent, token in forks]


def audit_holders(pool, held, host, copies, fetch):
    """`held` and `copies` list the pages and the host pages of each holder."""
    held, copies = Counter(chain(*held)), Counter(chain(*copies))
    if fetch:
        held.update([*fetch.pages.values(), *fetch.spare_pages])
        copies.update(fetch.pages.keys())
    assert pool.holders == [held[page] for page in range(len(pool.holders))]
    assert pool.num_held == len(held)
    if host:
        assert host.pool.holders == [copies[page] for page in range(len(host.pool.holders))]


class Guesser:
    """Drafts trees in which the right token is at any rank or none, and pauses now and then."""

    def __init__(self, widths):
        self.predicts = widths == (1, 1, 1)
        self.tree, self.rng = full_tree(widths), random.Random(0)

    def size(self, num_sequences, micro_batches, crowded):
        return len(self.tree) * (self.rng.random() < 0.8)

    def draft(self, wanted):
        drafts = []
        for sequence, size in wanted:
            tree = self.tree[: size - (self.rng.random() < 0.2)]
            contexts, key = [tuple(sequence.tokens)], key_of(sequence.request, sequence.index)
            shifts = [self.rng.choice([0, 0, 1, 2]) for _ in range(size + 1)]
            for index, parent in enumerate(tree):
                wrong = tree[:index].count(parent) - shifts[parent]
                contexts.append(
                    (*contexts[parent], (next_token(contexts[parent], key) + wrong) % 7)
                )
            drafts.append(Draft(tree, tuple(context[-1] for context in contexts[1:])))
        return drafts

    def learn(self, tree, path):
        pass


class Device:
    """Knows only what scheduler outputs tell it. Every stage sees them in one order, so one
    stage's pages stand for them all."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.table = {}  # by row and column
        self.memory = {}  # (page, offset): the context whose last token's KV is there
        self.host = {}  # by host page: its entries
        self.windows = None if not capacity.window else Device(replace(capacity, window=0))
        self.last_token = {}  # by row: the token, and the step that samples it
        self.states = {}  # the tokens that each has seen, and how many of them are committed
        self.counted = {}  # by row: the tokens that its penalty tables hold
        self.copied_out = Counter()  # by the context of a full page

    def entries(self, page):
        return [self.memory.get((page, offset)) for offset in range(self.capacity.page_size)]

    def pages(self, chunk):
        count = -(-(chunk.start + len(chunk.tokens)) // self.capacity.page_size)
        return [self.table[chunk.row, NUM_SAMPLING_COLUMNS + index] for index in range(count)]

    def move(self, kind, source, target, data, in_window=False):
        size = self.capacity.page_size
        if in_window:
            return self.windows.move(kind, source, target, data)
        if kind in ("copy_state", "import_state"):
            assert max(source, target) < self.capacity.num_states
            self.states[target] = data[0].state if data else self.states[source]
        elif kind == "copy_token":
            self.memory[divmod(target, size)] = self.memory[divmod(source, size)]
        elif kind == "swap_out":
            assert target < self.capacity.num_host_pages
            self.host[target] = own = self.entries(source)
            if None not in own and len(own[-1]) == len(own[0]) + size - 1:
                self.copied_out[own[-1]] += own[-1][: len(own[0])] == own[0]
        else:
            own = self.host[source] if kind == "swap_in" else self.entries(source)
            own = data[0].entries if data else own
            self.memory |= {(target, offset): own[offset] for offset in range(size)}

    def chunks(self, output):
        """With its decodes as chunks, whose token is None if the device is to take its own."""
        columns = zip(*(column.tolist() for column in output.decodes))
        return [
            Chunk(None, row, length - 1, [None if token == ~row else token])
            for row, length, token in columns
        ] + output.chunks

    def run(self, output):
        chunks = self.chunks(output)
        assert output.num_tokens <= self.capacity.buckets[-1]
        assert output.num_sampled <= self.capacity.max_sampled
        assert len({chunk.row for chunk in chunks}) == len(chunks)
        assert chunks or not len(output.updates)
        for move in output.moves:
            self.move(*move)
        self.table |= {(row, column): value for row, column, value in output.updates.tolist()}
        written, sampled, scored = set(), [], []
        for chunk in chunks:
            contexts = self.compute(chunk, output.step, written)
            sampled += self.sample(chunk, contexts, output.step) if chunk.samples else ()
            scored += [[position, 0] for position in chunk.scored]
        sampled = np.array(sampled, np.int32).reshape(-1, 2)
        return ModelRunnerOutput(sampled[:, 0], sampled[:, ::-1], np.array(scored, np.int32))

    def compute(self, chunk, step, written):
        """The context after its last known token, and after each draft."""
        size, pages, end = (
            self.capacity.page_size,
            self.pages(chunk),
            chunk.start + len(chunk.tokens),
        )
        places = [(pages[i // size], i % size) for i in range(end)]
        known = end - len(chunk.tree)
        context = self.memory[places[chunk.start - 1]] if chunk.start else ()
        assert all(self.memory[places[i]] == context[: i + 1] for i in range(chunk.start))
        if self.capacity.is_recurrent and chunk.start:
            seen, committed = self.states[chunk.row]
            assert seen[: chunk.start] == context and committed <= chunk.start
        assert max(chunk.num_predicted, chunk.num_speculative) <= self.capacity.max_speculative
        assert written.isdisjoint(places[chunk.start :])
        written.update(places[chunk.start :])
        for place, token in zip(places[chunk.start : known], chunk.tokens):
            if token is None:
                token, sampled_at = self.last_token[chunk.row]
                assert sampled_at < step and not self.capacity.samples_elsewhere
            self.memory[place] = context = (*context, token)
        assert all(chunk.start <= position < len(context) for position in chunk.scored)
        contexts = [context]
        for place, parent, token in zip(places[known:], chunk.tree, chunk.drafts):
            contexts.append((*contexts[parent], token))
            self.memory[place] = contexts[-1]
        for position in range(end, end + chunk.num_predicted - 1):  # the MTP layer has pages
            assert (chunk.row, NUM_SAMPLING_COLUMNS + position // size) in self.table
        if self.windows:
            self.compute_window(chunk, [self.memory[place] for place in places], written)
        self.states[chunk.row] = contexts[-1], end - chunk.num_speculative
        return contexts

    def compute_window(self, chunk, entries, written):
        """A sliding-window layer must find what the others have, in the second block table. Its
        new entries, and those of an MTP layer, overwrite whatever the table points to."""
        size, memory = self.capacity.page_size, self.windows.memory
        entries = entries + [None] * (chunk.num_predicted - 1)
        for position in range(max(chunk.start + 1 - self.capacity.window, 0), len(entries)):
            place = self.table[chunk.row, ~(position // size)], position % size
            assert place[0] < self.capacity.num_window_pages
            if position >= chunk.start:  # a step's writes come before any of its reads
                assert written.isdisjoint({("written", place), ("read", place)})
                memory[place] = entries[position]
            assert memory[place] == entries[position]
            written.add(("written" if position >= chunk.start else "read", place))

    def sample(self, chunk, contexts, step):
        key, has_penalties = self.table[chunk.row, 0], self.table[chunk.row, 3]
        tokens = [next_token(context, key) for context in contexts]
        for node, (parent, draft) in enumerate(zip(chunk.tree, chunk.drafts), 1):
            tokens[node] = tokens[node] if draft == tokens[parent] else REJECTED
        accepted = [token for token in tokens if token != REJECTED]
        if chunk.penalties:
            self.counted[chunk.row] = (*chunk.penalties.prompt, *chunk.penalties.output)
        if has_penalties:
            assert self.counted[chunk.row] == contexts[0]
            self.counted[chunk.row] += tuple(accepted)
        self.last_token[chunk.row] = accepted[-1], step + self.capacity.num_stages - 1
        return zip(tokens, map(fingerprint, contexts))


class Simulation:
    def __init__(
        self,
        rows=4,
        pages=16,
        page_size=4,
        buckets=(1, 2, 4, 8),
        cache=True,
        depth=2,
        stages=1,
        replicas=1,
        host_pages=0,
        linked=False,
        remote_prefill=False,
        widths=(),
        snapshots=None,
        window=0,
        window_pages=0,
    ):
        hybrid = False, snapshots is not None, snapshots or 0
        widths = widths if snapshots is None else (1,) * len(widths)
        sizes = 1 if linked else stages, replicas, host_pages, linked, len(full_tree(widths))
        sizes = *sizes, *hybrid, window, window_pages
        self.capacity = Capacity(rows, pages, page_size, 1000, buckets, *sizes)
        transfers = KVTransfers(page_size, 8) if remote_prefill else None
        guesser = Guesser(widths) if widths else None
        self.scheduler = Scheduler(self.capacity, cache, transfers, guesser)
        self.depth, self.micro_batches, stages = depth, stages, self.capacity.num_stages
        self.devices = [Device(self.capacity) for _ in range(replicas)]
        self.cached = {}  # by digest: the entries of the page first cached under it
        self.pipeline = deque([None] * stages, stages)
        self.in_flight = deque()
        self.steps = []  # by step and replica: the output, and its chunks with ids and pages
        self.requests, self.ended = [], []
        self.outputs, self.aborted, self.scored, self.logprobs = {}, set(), {}, {}
        self.watched, self.num_sampled = set(), 0

    @property
    def batches(self):
        """The first replica's."""
        return [step[0] for step in self.steps]

    def add(
        self, prompt, max_tokens, n=1, stops=0, on_host=False, score=False, beams=False, wave=None
    ):
        params = SamplingParams(
            n=n,
            prompt_logprobs=0 if score and not beams else None,
            logprobs=0 if score or beams else None,
            presence_penalty=len(prompt) % 2 * (not beams),
            allowed_token_ids=[0] if on_host else None,
        )
        stop_ids = frozenset(range(STOP, 10 * stops * (not beams), 10))  # only STOP ever comes
        waves = wave if wave and wave < n and not beams else None
        fields = tuple(prompt), params, 0, max_tokens, stop_ids, 1.0 if beams else None, "", waves
        self.requests.append(request := Request(len(self.requests), *fields))
        self.outputs |= {(request.id, index): [] for index in range(n)}
        self.scored[request.id] = []
        self.watched |= {request.id} if max_tokens % 3 == 0 else set()
        self.scheduler.add(request)

    def abort(self, request):
        self.aborted.add(request.id)
        self.scheduler.abort(request.id)
        self.audit()

    def lose_everything(self):
        self.devices = [Device(self.capacity) for _ in self.devices]
        self.pipeline.extend([None] * self.capacity.num_stages)
        self.in_flight.clear()
        self.scheduler.restart()

    def prefill_elsewhere(self):
        """A page of the oldest transfer arrives, or its result."""
        transfers, size = self.scheduler.transfers, self.capacity.page_size
        for transfer in list(transfers.open.values())[:1] if transfers else ():
            request = transfer.group.request
            prompt, start = request.prompt, (transfer.next_page + len(transfer.pages)) * size
            if start < len(prompt):
                ends = range(start + 1, start + size + 1)
                entries = [prompt[:n] if n <= len(prompt) else None for n in ends]
                data = (SimpleNamespace(entries=entries, nbytes=1),)
                if start // size >= self.capacity.window_start(len(prompt) - 1):
                    transfer.window_pages[start // size] = data
                transfer.pages.append(data)
                continue
            if self.capacity.is_recurrent:
                transfer.state = (SimpleNamespace(state=(prompt, len(prompt) - 1), nbytes=1),)
            scores = np.array([[position, 0] for position in range(len(prompt) - 1)]).reshape(-1, 2)
            transfer.result = ModelRunnerOutput(
                np.array([next_token(prompt, key_of(request, 0))]),
                np.array([[fingerprint(prompt), 0]]),
                None if request.params.prompt_logprobs is None else scores,
            )
        self.scheduler.receive()
        self.record()

    def record(self):
        gains = self.scheduler.take_gains()
        for ids, rows in gains.logprobs:
            for number, row in zip(ids, rows, strict=True):
                self.logprobs.setdefault(number, []).append(row[0])
        for number, tokens in gains.tokens:
            output = self.outputs[key := split_sequence_id(number)]
            for token in tokens:
                if (request := self.requests[key[0]]).params.logprobs is not None:
                    assert self.logprobs[number].pop(0) == fingerprint([*request.prompt, *output])
                output.append(token)
        self.num_sampled += gains.num_sampled
        for request_id, rows in gains.prompt_logprobs:
            self.scored[request_id] += rows[:, 0].tolist()

    def branch(self, group):
        request = group.request
        keys = [(request.id, index) for index in range(request.params.n)]
        outputs = [self.outputs[key] for key in keys]
        expected = [fingerprint([*request.prompt, *own]) for own in outputs]
        assert [s.candidates[0, 0] for s in group.sequences] == expected
        self.outputs |= zip(keys, grown(outputs, forks := next_forks(outputs)))
        if len(outputs[0]) + 1 < request.max_tokens:
            return self.scheduler.branch(group, forks)
        self.scheduler.abort(request.id)

    def step(self):
        self.prefill_elsewhere()
        if step := self.scheduler.schedule(self.micro_batches):
            results = [device.run(output) for device, output in zip(self.devices, step)]
            self.steps.append(list(map(self.describe, step, self.devices, self.scheduler.replicas)))
            self.pipeline.appendleft((step, results, self.steps[-1]))
            self.in_flight.append(self.pipeline[-1])
        self.audit()
        away = self.scheduler.transfers and self.scheduler.transfers.open
        assert self.in_flight or away or not self.scheduler.groups, "stuck"
        if len(self.in_flight) >= (self.depth if step else 1) and (
            done := self.in_flight.popleft()
        ):
            self.scheduler.commit(*done[:2], self.watched)
            self.record()
            for group in list(self.scheduler.groups.values()):
                if all(s.candidates is not None and not s.finished for s in group.sequences):
                    self.branch(group)
        self.audit()

    def describe(self, output, device, replica):
        def with_owner(chunk):
            sequence = replica.table.owners[chunk.row][1]
            assert chunk.sequence_id in (None, sequence.id)
            assert None not in chunk.tokens or not sequence.request.needs_tokens_on_host
            own = {"request": sequence.request, "sequence": sequence, "pages": device.pages(chunk)}
            return SimpleNamespace(**chunk._asdict() | own)

        chunks = list(map(with_owner, device.chunks(output)))
        return SimpleNamespace(chunks=chunks, moves=output.moves, num_tokens=output.num_tokens)

    def audit(self):
        self.ended += [group.request.id for group in self.scheduler.take_ended()]
        for index, (replica, device) in enumerate(zip(self.scheduler.replicas, self.devices)):
            kv_cache, swapper = replica.kv_cache, replica.swapper
            incoming = swapper and swapper.incoming
            groups = [group for group in self.scheduler.groups.values() if group.replica == index]
            sequences = [sequence for group in groups for sequence in group.sequences]
            held = [s.pages for s in sequences] + [group.spare_pages for group in groups]
            copies = [s.host_pages for s in sequences]
            host = swapper and swapper.host.ordinary
            audit_holders(kv_cache.pool, held, host, copies, incoming and incoming.ordinary)
            self.audit_cache(kv_cache, device)
            if windows := kv_cache.windows:
                held = [s.window_pages.values() for s in sequences]
                held += [group.spare_window_pages for group in groups]
                copies = [s.host_window_pages.values() for s in sequences]
                host = swapper and swapper.host.window
                audit_holders(windows.pool, held, host, copies, incoming and incoming.window)
                self.audit_cache(windows, device.windows)
                most = self.capacity.window_span + self.capacity.max_drafts * 2
                assert all(len(s.window_pages) <= most for s in sequences)
            rows = [s.row for s in sequences if s.table] + replica.table.free_rows
            assert sorted(rows) == [*range(self.capacity.max_num_seqs)]
        for _, _, batches in filter(None, [*self.in_flight, *list(self.pipeline)[:-1]]):
            for chunk in (chunk for batch in batches for chunk in batch.chunks):
                sequence = chunk.sequence  # whoever has work in flight still has its row and pages
                assert sequence.table and sequence.row == chunk.row
                assert len(sequence.pages or sequence.host_pages) >= len(chunk.pages)

    def audit_cache(self, manager, device):
        """A cached page holds what its name says."""
        size = self.capacity.page_size
        moving = {
            m.target // size if m.kind == "copy_token" else m.target
            for m in manager.moves
            if "state" not in m.kind
        }
        for page, digest in manager.pool.digests.items():
            if len(digest) == 32 and page not in moving:
                own = device.entries(page)
                if digest not in self.cached:
                    assert all(entry == own[-1][: len(entry)] for entry in own)
                    whole = Sequence(None, 0, list(own[-1]))
                    assert whole.digest(whole.length // size - 1, size) == digest
                assert self.cached.setdefault(digest, own) == own

    def drain(self):
        for _ in range(5000):
            if not self.scheduler.groups:
                break
            self.step()
        self.audit()
        self.record()
        sampled = (
            own for (i, _), own in self.outputs.items() if not self.requests[i].searches_beams
        )
        assert sum(map(len, sampled)) == self.num_sampled and not any(self.logprobs.values())
        assert sorted(self.ended) == list(range(len(self.requests)))
        stats = self.scheduler.stats()
        assert stats["pages_in_use"] == stats["host_pages_in_use"] == 0
        for (request_id, index), output in self.outputs.items():
            request, expected = self.requests[request_id], []
            if request.searches_beams:  # `branch` has checked each step
                assert len(output) == request.max_tokens or request_id in self.aborted
                continue
            while len(expected) < request.max_tokens and not request.stop_token_ids & {*expected}:
                expected.append(next_token([*request.prompt, *expected], key_of(request, index)))
            if request_id in self.aborted:
                assert output == expected[: len(output)]
                continue
            assert output == expected
            if request.params.prompt_logprobs is not None:
                assert self.scored[request_id] == list(range(len(request.prompt) - 1))
