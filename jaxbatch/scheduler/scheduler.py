"""Plans steps: each lets sequences' computed tokens catch up with their known tokens."""

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from jaxbatch.records import (
    ON_DEVICE,
    Capacity,
    Chunk,
    ChunkResult,
    Fork,
    Plan,
    Plans,
    Request,
    num_repeats,
)
from jaxbatch.scheduler.drafts import Drafts, Speculator
from jaxbatch.scheduler.kv_transfer import KVTransfer, KVTransfers
from jaxbatch.scheduler.pacing import Pacer
from jaxbatch.scheduler.repeats import can_repeat, repeated, repeats_wanted
from jaxbatch.scheduler.replica import Ready, Replica, Work
from jaxbatch.scheduler.sequence import Group, Sequence

# A cached prefix draws a request unless its replica has this many sequences more than another.
AFFINITY_SLACK = 8


@dataclass(slots=True)
class Sketch:
    """A plan in the making."""

    room: int  # in tokens
    chunks: list[Chunk] = field(default_factory=list)
    planned: list[Work] = field(default_factory=list)  # whose they are


class Scheduler:
    """One queue, first come first served, in front of the replicas.

    `schedule` may be called again before earlier plans are committed.
    """

    def __init__(
        self,
        capacity: Capacity,
        prefix_caching: bool,
        handoffs: KVTransfers | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self.handoffs = handoffs
        self._drafts = Drafts(capacity, speculator) if speculator else None
        self.groups: dict[int, Group] = {}  # by request id, until it holds nothing
        self.waiting: OrderedDict[int, Group] = OrderedDict()  # oldest first
        self._new_replica = partial(Replica, capacity, prefix_caching, self._requeue)
        self.replicas = [self._new_replica() for _ in range(capacity.num_replicas)]
        self._pacer = Pacer(capacity)
        self._capacity = capacity
        self._chunks_in_flight = self._earlier_hits = 0
        self._step = self._preemptions = self._recomputed_tokens = 0
        self._drained_at = 0  # the step by which every plan has left the pipeline
        self._ended: list[int] = []

    def add(self, request: Request) -> None:
        self.groups[request.id] = self.waiting[request.id] = Group.of(request)

    def schedule(self, micro_batches: int) -> Plans | None:
        """The next step's plans, which are empty if it only moves earlier ones along.

        None if nothing can run until a plan is committed. The sequences are dealt into so many
        `micro_batches`.
        """
        if not self._chunks_in_flight:
            self._pacer.reset()
        drafting = self._drafts is not None and self._drafts.size > 0
        ready = [replica.ready(self._step, drafting) for replica in self.replicas]
        if self._worth_waiting(ready):
            return None
        num_decoding, backlog = max(r.num_decoding for r in ready), self._backlog(ready)
        share = size = -(-num_decoding // micro_batches)
        # The oldest move over to the next micro-batch: the youngest will be the last to end.
        fits = share <= (largest := self._capacity.buckets[-1])
        decodes = [r.decodes[-share:] if fits else r.decodes for r in ready]
        if self._drafts:
            in_use = min(micro_batches, num_decoding)
            size = max(size, self._drafts.attach(decodes, self.replicas, in_use, backlog))
        repeats = 0 if self.handoffs else repeats_wanted(self._capacity, ready)
        # Where the host is what a step waits for, padding costs less than another plan.
        budget = largest if repeats else self._pacer.budget(size, backlog, micro_batches)
        sketches = [Sketch(budget) for _ in ready]
        for sketch, own, r in zip(sketches, decodes, ready):
            for group, sequence in own + r.prefills:
                self._plan_chunk(sketch, group, sequence)
        self._admit(sketches, [i for i, r in enumerate(ready) if not r.short_of_pages])

        plans = tuple(map(self._seal, sketches, self.replicas))
        if any(plan.chunks or plan.moves for plan in plans):
            self._drained_at = self._step + self._capacity.num_stages
        if self._step >= self._drained_at:
            return None
        self._step += 1
        self._pacer.record(budget - min(sketch.room for sketch in sketches))
        return self._repeated(plans, sketches, repeats) if repeats else plans

    def commit(self, chunk: Chunk, result: ChunkResult) -> None:
        """Record that a chunk has run, and what it sampled."""
        group = self.groups[chunk.request.id]
        sequence = group.sequences[chunk.sample_index]
        sequence.chunks_in_flight -= 1
        self._chunks_in_flight -= 1
        group.num_reported += len(chunk.scored)
        sequence.num_pending -= 1 if chunk.tree else len(result.tokens)
        replica = self.replicas[group.replica]
        if chunk.samples and chunk.request.searches_beams:
            sequence.candidates = result
        elif chunk.samples:
            sequence.tokens += result.tokens
            if self._drafts:
                self._drafts.settle(replica, group, sequence, chunk, result)
        if sequence in replica.leaving:
            self._release(group, sequence)

    def candidates(self, request_id: int) -> list[ChunkResult]:
        """The result of each beam of a search, once all have one. They then wait for `branch`."""
        group = self.groups.get(request_id)
        found = [s.candidates for s in group.unfinished if s.candidates] if group else []
        return found if group and len(found) == len(group.sequences) else []

    def branch(self, request_id: int, forks: list[Fork]) -> None:
        group = self.groups[request_id]
        self.replicas[group.replica].branch(group, forks)

    def finish(self, request_id: int, sample_index: int) -> None:
        """End a sequence, wherever it is. Its chunks in flight must still be committed."""
        group = self.groups[request_id]
        sequence = group.sequences[sample_index]
        sequence.finished = True
        if self.handoffs:
            self.handoffs.cancel(group)
        if not group.unfinished and self.waiting.pop(request_id, None) is None:
            self.replicas[group.replica].remove(group)
        self._release(group, sequence)

    def receive(self) -> list[KVTransfer]:
        """Take in what other hosts have computed. Returns the hand-offs that this completes."""
        kv_cache = [replica.kv_cache for replica in self.replicas]
        return self.handoffs.receive(kv_cache) if self.handoffs else []

    def restart(self) -> None:
        """All pages and all plans in flight are lost. Every group is computed again."""
        groups, self.groups, self.waiting = self.groups, {}, OrderedDict()
        for request_id, group in groups.items():
            if self.handoffs:
                self.handoffs.cancel(group)
            if group.unfinished:
                self.groups[request_id] = self.waiting[request_id] = group.afresh()
            else:
                self._ended.append(request_id)
        self._earlier_hits = self.stats()["prefix_hit_tokens"]
        self.replicas = [self._new_replica() for _ in self.replicas]
        self._chunks_in_flight = self._drained_at = 0

    def take_ended(self) -> list[int]:
        """The requests that have finished, hold nothing and have no work in flight."""
        ended, self._ended = self._ended, []
        return ended

    def stats(self) -> dict[str, int]:
        pools = [replica.kv_cache for replica in self.replicas]
        hosts = [replica.turns.host for replica in self.replicas if replica.turns]
        return {
            "steps": self._step,
            "pages_in_use": sum(kv_cache.pool.num_held for kv_cache in pools),
            "host_pages_in_use": sum(host.pool.num_held for host in hosts),
            "preemptions": self._preemptions,
            "recomputed_tokens": self._recomputed_tokens,
            "prefix_hit_tokens": self._earlier_hits + sum(own.prefix_hit_tokens for own in pools),
            "handed_off_tokens": self.handoffs.num_tokens if self.handoffs else 0,
            "draft_tokens": self._drafts.num_drafted if self._drafts else 0,
            "accepted_tokens": self._drafts.num_accepted if self._drafts else 0,
            "num_pages": self._capacity.num_pages * len(pools),
        }

    def _worth_waiting(self, ready: list[Ready]) -> bool:
        """If the only decodes that could run are of the kind that waits for its tokens, they wait
        for the late ones too. Or they would take turns for good, in steps of half the size."""
        if self._capacity.samples_elsewhere or not any(r.num_late for r in ready):
            return False
        return not any(sequence.num_pending for r in ready for _, sequence in r.decodes)

    def _backlog(self, ready: list[Ready]) -> int:
        """About how many tokens a replica has to prefill, in groups that have or can get seats."""
        own = [sum(sequence.num_uncomputed for _, sequence in r.prefills) for r in ready]
        seats = sum(
            len(replica.kv_cache.free_seats)
            for replica, r in zip(self.replicas, ready)
            if not r.short_of_pages
        )
        new = sum(len(group.request.prompt) for group in islice(self.waiting.values(), seats))
        return max(*own, -(-(sum(own) + new) // len(ready)))

    def _admit(self, sketches: list[Sketch], candidates: list[int]) -> None:
        """Admit the oldest waiting groups while there is room in the step. Nobody overtakes."""
        while self.waiting and any(sketches[index].room for index in candidates):
            group = next(iter(self.waiting.values()))
            if any(sequence.chunks_in_flight for sequence in group.sequences):
                return
            for index in self._by_preference(group, candidates):
                if self.replicas[index].admit(group):
                    break
            else:
                return
            del self.waiting[group.request.id]
            group.replica = index
            if (leader := group.unfinished[0]).pages:  # unless it waits for its turn
                self._plan_chunk(sketches[index], group, leader)

    def _by_preference(self, group: Group, candidates: list[int]) -> list[int]:
        """The replicas that hold the longest prefix first, then those with the most free seats."""
        if len(candidates) == 1:
            return candidates
        free = {i: len(self.replicas[i].kv_cache.free_seats) for i in candidates}
        least = max(free.values()) - AFFINITY_SLACK

        def merit(i: int) -> tuple[int, int]:
            hits = self.replicas[i].kv_cache.cached_prefix(group) if free[i] > least else []
            return len(hits), free[i]

        return sorted(candidates, key=merit, reverse=True)

    def _requeue(self, group: Group) -> None:
        self.waiting[group.request.id] = group
        self.waiting.move_to_end(group.request.id, last=False)
        self._preemptions += 1
        if self.handoffs:
            self.handoffs.cancel(group)

    def _plan_chunk(self, sketch: Sketch, group: Group, sequence: Sequence) -> None:
        if (self.handoffs and self.handoffs.offer(group)) or not sketch.room:
            return
        assert sequence.seat is not None
        start, replica = sequence.num_computed, self.replicas[group.replica]
        end = min(replica.kv_cache.stop(group, sequence), start + sketch.room)
        samples = end == sequence.length
        ahead = self._drafts.ahead(replica, group, sequence) if samples and self._drafts else 0
        tokens = (ON_DEVICE,) if sequence.num_pending else tuple(sequence.tokens[start:end])
        tree, drafts = sequence.draft or ((), ())
        history, accepted = None, sequence.accepted if samples else ()
        if samples and not sequence.has_sampled:
            history = tuple(sequence.tokens[len(group.request.prompt) :])
            sequence.has_sampled = True
        # A group that was preempted while scoring passes again over what it has scored.
        num_scored = max(0, min(end - group.num_scored, group.num_unscored))
        scored = range(group.num_scored, group.num_scored + num_scored)
        group.num_scored += num_scored

        if start < sequence.num_computed_before:
            self._recomputed_tokens += min(end, sequence.num_computed_before) - start
        sequence.num_computed = end
        sequence.chunks_in_flight += 1
        self._chunks_in_flight += 1
        if samples:
            sequence.num_pending, sequence.accepted = sequence.num_pending + 1, ()
            sequence.ready_at = self._step + self._capacity.num_stages
        replica.kv_cache.cache_full_pages(sequence)
        sketch.room -= end - start + len(drafts)
        sketch.planned.append((group, sequence))
        sketch.chunks.append(
            Chunk(
                group.request,
                sequence.index,
                sequence.seat,
                start,
                tokens + drafts,
                sequence.pages,
                samples,
                history,
                scored,
                tree,
                accepted,
                len(drafts) + (end == len(group.request.prompt)),
                0 if samples else sequence.tokens[end],
                ahead,
            )
        )

    def _seal(self, sketch: Sketch, replica: Replica) -> Plan:
        plan = Plan(tuple(sketch.chunks), replica.kv_cache.take_moves())
        for chunk in plan.chunks:
            if chunk.history is not None or not chunk.samples:
                group = self.groups[chunk.request.id]
                replica.kv_cache.after(group, group.sequences[chunk.sample_index])
        return plan

    def _repeated(self, plans: Plans, sketches: list[Sketch], most: int) -> Plans:
        """A step that is full may have left somebody out, who should be in the next."""
        if not all(sketch.room and can_repeat(sketch.planned) for sketch in sketches):
            return plans
        plans = tuple(
            repeated(plan, sketch.planned, replica.kv_cache, most)
            for plan, sketch, replica in zip(plans, sketches, self.replicas)
        )
        self._step += num_repeats(plans)
        return plans

    def _release(self, group: Group, sequence: Sequence) -> None:
        self.replicas[group.replica].release(group, sequence)
        if all(s.finished and s.seat is None for s in group.sequences):
            del self.groups[group.request.id]
            self._ended.append(group.request.id)
