"""The groups that one replica has admitted, and the chunks that they are ready for."""

from collections.abc import Callable
from typing import NamedTuple

from jaxbatch.records import Capacity, Fork
from jaxbatch.scheduler.kv_cache.manager import KVCacheManager
from jaxbatch.scheduler.sequence import Group, Sequence
from jaxbatch.scheduler.swapping import Swapper

Work = tuple[Group, Sequence]


class Ready(NamedTuple):
    """What can enter the pipeline now, oldest first, with its pages reserved."""

    decodes: list[Work]
    prefills: list[Work]
    num_decoding: int  # those still in the pipeline included
    short_of_pages: bool  # a sequence went without
    num_late: int  # have left the pipeline, but the host has not read the tokens that they need


class Replica:
    """When pages run out, the youngest group is preempted. With host pages, the group that lacks
    them goes to host memory instead or, failing that, is preempted itself.

    Nobody starves: the oldest group is never preempted while another holds pages, and every
    request fits the pool alone.
    """

    def __init__(
        self, capacity: Capacity, prefix_caching: bool, requeue: Callable[[Group], None]
    ) -> None:
        self.kv_cache = KVCacheManager(capacity, prefix_caching)
        self.running: dict[int, Group] = {}  # by request id, oldest first
        self.turns = (
            Swapper(capacity, self.kv_cache, self.running) if capacity.num_host_pages else None
        )
        self.leaving: set[Sequence] = set()  # to be released when their work in flight is done
        self._requeue, self._samples_elsewhere = requeue, capacity.samples_elsewhere

    def admit(self, group: Group) -> bool:
        if len(group.unfinished) > len(self.kv_cache.free_seats):
            return False
        if self.turns:
            admitted = self.turns.admit(group)
        # A page for each running group stays free, or its next one would evict the newcomer.
        elif admitted := self.kv_cache.start(group, headroom=len(self.running)):
            self.running[group.request.id] = group
        if admitted:
            self.kv_cache.seat(group)
        return admitted

    def ready(self, step: int, drafting: bool) -> Ready:
        if self.turns:
            self.turns.advance()
        decodes: list[Work] = []
        prefills: list[Work] = []
        in_pipeline, num_late, short_of_pages = 0, 0, False
        all_wait = drafting or self._samples_elsewhere
        for group in list(self.running.values()):
            work, has_pages = [], True
            for s in () if group.away else group.sequences:
                if s.finished or not s.pages or s.length >= group.max_length:
                    continue
                if s.ready_at > step or s.candidates:
                    in_pipeline += 1
                elif s.num_pending and (all_wait or s.draft or group.request.needs_tokens_on_host):
                    num_late += 1
                else:
                    work.append((group, s))
            for item in work:
                has_pages = has_pages and self._extend(*item)
            short_of_pages |= not has_pages
            for item in work if has_pages else ():
                (decodes if item[1].num_uncomputed == 1 else prefills).append(item)
        num_decoding = len(decodes) + in_pipeline + num_late
        return Ready(decodes, prefills, num_decoding, short_of_pages, num_late)

    def branch(self, group: Group, forks: list[Fork]) -> None:
        """Beams give up their pages for their parents'. A parent must be an heir of its own."""
        for sequence, fork in zip(group.sequences, forks):
            if (parent := group.sequences[fork.parent]) is not sequence:
                self.kv_cache.pool.share(parent.pages)
                self.kv_cache.pool.release(reversed(sequence.pages))
                if self.turns:
                    self.turns.host.pool.share(parent.host_pages)
                    self.turns.host.forget(sequence)
                self.kv_cache.copy_slot(parent.seat, sequence.seat)
                sequence.become(parent)
        for sequence, fork in zip(group.sequences, forks):
            sequence.tokens.append(fork.token)
            sequence.candidates = None

    def remove(self, group: Group) -> None:
        """A group has finished."""
        if self.running.pop(group.request.id, None) is None and self.turns:
            self.turns.remove(group)

    def release(self, group: Group, sequence: Sequence) -> None:
        """Take back what a sequence holds, now or when it has no more work in flight."""
        if sequence.chunks_in_flight:
            self.leaving.add(sequence)
            return
        self.leaving.discard(sequence)
        self.kv_cache.release(group, sequence)
        if self.turns:
            self.turns.host.forget(sequence)

    def _extend(self, group: Group, sequence: Sequence) -> bool:
        while group.request.id in self.running:
            if self.kv_cache.extend(group, sequence):
                return True
            if self.leaving:  # pages are on their way back
                break
            if self.turns is None:
                self._preempt(next(reversed(self.running.values())))
            elif not self.turns.park(group):  # it has had its turn, or it would have pages
                self._preempt(group)
        return False

    def _preempt(self, group: Group) -> None:
        self._requeue(self.running.pop(group.request.id))
        for sequence in group.unfinished:
            self.release(group, sequence)
