"""The groups that one replica has admitted, and which of their sequences can run."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxbatch.records import Capacity, Fork
from jaxbatch.scheduler.adapters import AdapterSlots
from jaxbatch.scheduler.kv_cache.manager import KVCacheManager
from jaxbatch.scheduler.request_table import RequestTable
from jaxbatch.scheduler.running import RunningGroups
from jaxbatch.scheduler.sequence import Sequence, SequenceGroup, Work
from jaxbatch.scheduler.swapping import Swapper


class Ready(NamedTuple):
    """What can enter the pipeline now, with its pages reserved."""

    decodes: np.ndarray  # rows
    prefills: list[Work]  # oldest first
    num_decoding: int  # those still in the pipeline included
    short_of_pages: bool  # a sequence went without
    num_late: int  # have left the pipeline, but the host has not read the tokens that they need


class Replica:
    """When pages run out, the youngest group is preempted. With host pages, the group that lacks
    them is swapped out instead or, failing that, is preempted itself.

    Nobody starves: the oldest group is never preempted while another holds pages, and every
    request fits the pool alone.
    """

    def __init__(
        self,
        capacity: Capacity,
        prefix_caching: bool,
        requeue: Callable[[SequenceGroup], None],
        index: int,
    ) -> None:
        self.table = RequestTable(capacity.max_num_seqs, index, capacity.samples_elsewhere)
        self.kv_cache = KVCacheManager(capacity, prefix_caching, self.table)
        self.running = RunningGroups(self.table)
        swaps = capacity.num_host_pages > 0
        self.swapper = Swapper(capacity, self.kv_cache, self.running) if swaps else None
        slots = capacity.max_loras
        self.adapters = AdapterSlots(slots, self.kv_cache) if slots else None
        # To be released when their work in flight has been committed.
        self.leaving: dict[Sequence, SequenceGroup] = {}
        self._requeue, self._num_stages = requeue, capacity.num_stages

    def admit(self, group: SequenceGroup) -> bool:
        if len(group.unfinished) > len(self.table.free_rows):
            return False
        if self.adapters and not self.adapters.has_room(group):
            return False
        if self.swapper:
            admitted = self.swapper.admit(group)
        # A page for each running group stays free, or its next one would evict the newcomer.
        elif admitted := self.kv_cache.start(group, headroom=len(self.running.groups)):
            self.running.add(group)
        if admitted and self.adapters:
            self.adapters.take(group)
        return admitted

    def ready(self, step: int, all_wait: bool) -> Ready:
        """`all_wait`: no sequence may be scheduled before the host has its last token."""
        if self.swapper:
            self.swapper.advance()
        table, prefills = self.table, self.running.prefills()
        ready = table.num_computed < table.decode_limit
        num_decoding = num_arrived = len(rows := ready.nonzero()[0])
        if self._num_stages > 1:
            ready &= table.last_step <= step - self._num_stages
            num_arrived = len(rows := ready.nonzero()[0])
        if all_wait:
            ready &= table.last_step <= table.last_committed
            rows = ready.nonzero()[0]
        elif table.waiting_rows:
            waiting = list(table.waiting_rows)
            ready[waiting] &= table.last_step[waiting] <= table.last_committed
            rows = ready.nonzero()[0]
        num_late = num_arrived - len(rows)
        at_page_end = (ready & (table.num_computed >= table.page_end)).nonzero()[0].tolist()
        if at_page_end:
            at_page_end = self.kv_cache.begin_pages(at_page_end)
        if not (at_page_end or prefills):
            return Ready(rows, prefills, num_decoding, False, num_late)

        num_running = len(self.running.groups)
        blocked = self._reserve(prefills + [table.owners[row] for row in at_page_end])
        if blocked or len(self.running.groups) < num_running:  # some are preempted or swapped out
            prefills = [(g, s) for g, s in prefills if g in self.running and g not in blocked]
            ready[[s.row for group in blocked for s in group.sequences if s.table]] = False
            rows = (ready & (table.decode_limit > 0)).nonzero()[0]
        # A group whose drafts have filled the window pool may preempt itself. It starts anew.
        short_of_pages = bool(blocked) and bool(self.running.groups or self.swapper)
        return Ready(rows, prefills, num_decoding, short_of_pages, num_late)

    def branch(self, group: SequenceGroup, forks: list[Fork]) -> None:
        """Each beam takes over its parent's tokens and pages. A parent must be its own child."""
        for sequence, fork in zip(group.sequences, forks):
            if (parent := group.sequences[fork.parent]) is not sequence:
                self.kv_cache.fork(parent, sequence, parent.num_computed)
                if self.swapper:
                    self.swapper.host.fork(parent, sequence)
                sequence.collected, sequence.digests = list(parent.tokens), list(parent.digests)
                sequence.num_cached_pages = parent.num_cached_pages
        for sequence, fork in zip(group.sequences, forks):
            sequence.tokens.append(fork.token)
            sequence.candidates = None
        self.running.resume(group)

    def remove(self, group: SequenceGroup) -> None:
        """A group has finished, or is preempted."""
        if group in self.running:
            self.running.remove(group)
        if self.swapper:
            self.swapper.remove(group)
        if self.adapters:
            self.adapters.release(group)

    def preempt(self, group: SequenceGroup) -> None:
        self.remove(group)
        self._requeue(group)
        for sequence in group.unfinished:
            self.release(group, sequence)

    def release(self, group: SequenceGroup, sequence: Sequence) -> None:
        """Take back what a sequence holds, now or when it has no more work in flight."""
        if sequence.is_in_flight:
            self.table.decode_limit[sequence.row] = 0
            self.table.is_finished[sequence.row] = sequence.finished
            self.leaving[sequence] = group
            return
        self.leaving.pop(sequence, None)
        self.kv_cache.release(group, sequence)
        if self.swapper:
            self.swapper.host.forget(sequence)

    def _reserve(self, needy: list[Work]) -> dict[SequenceGroup, None]:
        """Pages for these sequences' next tokens, the oldest first. Returns who went without."""
        blocked: dict[SequenceGroup, None] = {}
        running, age = self.running.groups, self.table.age.item
        for group, sequence in sorted(needy, key=lambda work: age(work[1].row)):
            while group.request.id in running and group not in blocked:
                if self.kv_cache.extend(group, sequence):
                    break
                if not self._make_room(group):
                    blocked[group] = None
        return blocked

    def _make_room(self, group: SequenceGroup) -> bool:
        """Frees some pages for a group. False if it has to go without."""
        if self.kv_cache.slide_windows(group):
            return True
        if self.leaving:  # pages are on their way back
            return False
        if self.swapper is None:
            self.preempt(next(reversed(self.running.groups.values())))
        elif not self.swapper.swap_out(group):  # its time slice is over, or it would have pages
            self.preempt(group)
        return group in self.running
