"""Plans steps: each lets sequences' computed tokens catch up with their known tokens."""

from bisect import bisect_right
from collections import OrderedDict
from dataclasses import dataclass
from itertools import chain

from jaxbatch.plan import ON_DEVICE, Capacity, Chunk, Plan, Request
from jaxbatch.scheduler.groups import Group, Sequence
from jaxbatch.scheduler.reservations import Reservations

Work = tuple[Group, Sequence]


@dataclass(slots=True)
class SchedulerCounters:
    preemptions: int = 0
    recomputed_tokens: int = 0
    prefix_hit_tokens: int = 0


class Scheduler:
    """First come, first served; when pages run out, the youngest group is preempted.

    Nobody starves: the oldest group is never preempted while another holds pages, and every
    request fits the pool alone. `schedule` may be called again before earlier plans are committed.
    """

    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.counters = SchedulerCounters()
        self.reservations = Reservations(capacity, prefix_caching)
        self.groups: dict[int, Group] = {}  # by request id, until it holds nothing
        self.waiting: OrderedDict[int, Group] = OrderedDict()  # oldest first
        self.running: dict[int, Group] = {}  # oldest first, and all older than the waiting
        self._buckets = capacity.buckets
        self._leaving: set[Sequence] = set()  # to be released when their work in flight is done
        self._ended: list[int] = []

    def add(self, request: Request) -> None:
        self.groups[request.id] = self.waiting[request.id] = Group.of(request)

    def schedule(self) -> Plan | None:
        """The next micro-batch, or None if nothing can run until a plan is committed."""
        ready, short_of_pages = self._reserve_next_step()
        decodes = [work for work in ready if work[1].length - work[1].num_computed == 1]
        prefills = [work for work in ready if work[1].length - work[1].num_computed > 1]
        budget = self._buckets[-1]
        chunks = [self._plan_chunk(*work, 1) for work in decodes[:budget]]
        used = len(chunks)

        # Prefills come after all decodes, and nobody is admitted once the budget is spent.
        candidates = chain(prefills, () if short_of_pages else iter(self._admit, None))
        while used < budget and (work := next(candidates, None)):
            count = min(work[1].length - work[1].num_computed, budget - used)
            if decodes and not (self.waiting and self.reservations.free_seats):
                budget = self._bucket_to_fill(used, count)
                count = min(count, budget - used)
            chunks.append(self._plan_chunk(*work, count))
            used += count
        if not chunks:
            return None
        for chunk in chunks:
            if chunk.request.params.n > 1 and chunk.history is not None:
                group = self.groups[chunk.request.id]
                self._fork(group, group.sequences[chunk.sample_index])
        return Plan(tuple(chunks), self.reservations.take_copies())

    def commit(self, chunk: Chunk, token: int | None) -> None:
        """Record that a chunk has run, and the token that it sampled."""
        group = self.groups[chunk.request.id]
        sequence = group.sequences[chunk.sample_index]
        sequence.chunks_in_flight -= 1
        if token is not None:
            sequence.num_pending -= 1
            sequence.tokens.append(token)
        if sequence in self._leaving:
            self._release(group, sequence)

    def finish(self, request_id: int, sample_index: int) -> None:
        """End a sequence, wherever it is. Its chunks in flight must still be committed."""
        group = self.groups[request_id]
        sequence = group.sequences[sample_index]
        sequence.finished = True
        if not group.unfinished:
            self.waiting.pop(request_id, None)
            self.running.pop(request_id, None)
        self._release(group, sequence)

    def take_ended(self) -> list[int]:
        """The requests that have finished, hold nothing and have no work in flight."""
        ended, self._ended = self._ended, []
        return ended

    def _reserve_next_step(self) -> tuple[list[Work], bool]:
        """The sequences that can run and have their pages, and whether any went without."""
        ready: list[Work] = []
        short_of_pages = False
        for group in list(self.running.values()):
            work = [(group, s) for s in group.sequences if _is_ready(group.request, s)]
            if all(self._extend(*item) for item in work):
                ready += work
            else:
                short_of_pages = True
        return ready, short_of_pages

    def _extend(self, group: Group, sequence: Sequence) -> bool:
        while group.request.id in self.running:
            if self.reservations.extend(group, sequence):
                return True
            if self._leaving:  # pages are on their way back
                break
            self._preempt_youngest()
        return False

    def _preempt_youngest(self) -> None:
        request_id, group = self.running.popitem()
        self.waiting[request_id] = group
        self.waiting.move_to_end(request_id, last=False)
        self.counters.preemptions += 1
        for sequence in group.unfinished:
            self._release(group, sequence)

    def _admit(self) -> Work | None:
        """Admit the oldest waiting group if it fits. Nobody overtakes it."""
        group = next(iter(self.waiting.values()), None)
        if group is None or any(sequence in self._leaving for sequence in group.sequences):
            return None
        # A page for each running group stays free, or its next one would evict the newcomer.
        if not self.reservations.admit(group, headroom=len(self.running)):
            return None
        self.running[group.request.id] = self.waiting.pop(group.request.id)
        leader = group.unfinished[0]
        self.counters.prefix_hit_tokens += leader.num_computed
        return group, leader

    def _bucket_to_fill(self, used: int, count: int) -> int:
        """End a step's last prefill on a bucket: its rest rides with the next step's decodes."""
        bucket = self._buckets[bisect_right(self._buckets, used + count) - 1]
        return bucket if bucket > used else used + count

    def _plan_chunk(self, group: Group, sequence: Sequence, count: int) -> Chunk:
        assert sequence.seat is not None
        start, end = sequence.num_computed, sequence.num_computed + count
        samples = end == sequence.length
        tokens = (ON_DEVICE,) if sequence.num_pending else tuple(sequence.tokens[start:end])
        history = None
        if samples and not sequence.has_sampled:
            history = tuple(sequence.tokens[len(group.request.prompt) :])
            sequence.has_sampled = True
        # A group that was preempted while scoring passes again over what it has scored.
        num_scored = max(0, min(end - group.num_scored, group.num_unscored))
        scored = range(group.num_scored, group.num_scored + num_scored)
        group.num_scored += num_scored

        if start < sequence.num_computed_before:
            self.counters.recomputed_tokens += min(end, sequence.num_computed_before) - start
        sequence.num_computed = end
        sequence.num_pending += samples
        sequence.chunks_in_flight += 1
        self.reservations.cache_full_pages(sequence)
        return Chunk(
            group.request,
            sequence.index,
            sequence.seat,
            start,
            tokens,
            sequence.pages,
            samples,
            history,
            scored,
        )

    def _fork(self, group: Group, leader: Sequence) -> None:
        """Start the other sequences, from the next plan on, once the leader has caught up."""
        for sequence in group.unfinished:
            if not sequence.pages:
                self.reservations.fork(leader, sequence, len(group.request.prompt) - 1)

    def _release(self, group: Group, sequence: Sequence) -> None:
        if sequence.chunks_in_flight:
            self._leaving.add(sequence)
            return
        self._leaving.discard(sequence)
        self.reservations.release(group, sequence)
        if all(s.finished and s.seat is None for s in group.sequences):
            del self.groups[group.request.id]
            self._ended.append(group.request.id)


def _is_ready(request: Request, sequence: Sequence) -> bool:
    if sequence.finished or not sequence.pages:
        return False
    if sequence.num_pending and request.needs_tokens_on_host:
        return False
    return sequence.length < len(request.prompt) + request.max_tokens
