"""Lets more groups run than the pool holds: each gets a time slice, and is then swapped out."""

from collections import deque

from jaxbatch.records import Capacity
from jaxbatch.scheduler.kv_cache.cpu_offload import CpuOffload, SwapIn
from jaxbatch.scheduler.kv_cache.manager import KVCacheManager
from jaxbatch.scheduler.running import RunningGroups
from jaxbatch.scheduler.sequence import SequenceGroup

TIME_SLICE_TOKENS = 64  # the least that a sequence samples before it is swapped out
SWAP_IN_TOKENS = 512  # the most KV that comes in beside one step, so that the step can hide it


class Swapper:
    """A time slice begins with pages for all of it, and goes on past its end until another group
    needs them. A swapped-out group keeps its rows, so nothing but its pages has to move."""

    def __init__(
        self, capacity: Capacity, kv_cache: KVCacheManager, running: RunningGroups
    ) -> None:
        self.host = CpuOffload(kv_cache, capacity.num_host_pages)
        self.queue: deque[SequenceGroup] = deque()
        self.incoming: SwapIn | None = None
        self._kv_cache, self._running = kv_cache, running
        self._unpromised = capacity.num_host_pages  # if every group reached its full length
        self._promised: dict[int, int] = {}  # by request id
        self._pages_a_step = max(1, SWAP_IN_TOKENS // capacity.page_size)

    def admit(self, group: SequenceGroup) -> bool:
        """Start a group, or queue it if the host could hold every group at its full length."""
        most = self._kv_cache.pages_for(group, group.request.max_length)
        if self.queue or self.incoming or not self._begin(group):
            if most > self._unpromised:
                return False
            self._kv_cache.take_rows(group)
            self.queue.append(group)
        self._promised[group.request.id] = most
        self._unpromised -= most
        return True

    def advance(self) -> None:
        """Before each step: swap in ahead, and swap out to make room for the next in line."""
        allowance = self._pages_a_step
        while self.incoming or self.queue:
            if incoming := self.incoming:
                while not incoming.has_arrived and allowance:
                    self.host.swap_in_page(incoming)
                    allowance -= 1
                if not incoming.has_arrived or allowance < self._pages_a_step:
                    return  # it runs from the next step on, so no step waits for its own pages
                self.host.end(incoming)
                self._running.add(incoming.group)
                self.incoming = None
            elif self._begin(self.queue[0]):
                self.queue.popleft()
            elif not ((overdue := self._overdue()) and self.swap_out(overdue)):
                return

    def swap_out(self, group: SequenceGroup) -> bool:
        """False if the host has no room for it."""
        if not self.host.swap_out(group):
            for other in self._running.groups.values():  # their copies only save a transfer
                for sequence in other.sequences:
                    self.host.forget(sequence)
            if not self.host.swap_out(group):
                return False
        self._running.remove(group)
        self.queue.append(group)
        return True

    def remove(self, group: SequenceGroup) -> None:
        """A group has finished or is preempted, wherever it was."""
        self._unpromised += self._promised.pop(group.request.id)
        if self.incoming and self.incoming.group is group:
            self.host.end(self.incoming)
            self.incoming = None
        elif group in self.queue:
            self.queue.remove(group)

    def _begin(self, group: SequenceGroup) -> bool:
        group.slice_end = max(s.length for s in group.unfinished) + TIME_SLICE_TOKENS - 1
        if group.unfinished[0].host_pages:
            self.incoming = self.host.reserve(group, group.slice_end)
            return self.incoming is not None
        if started := self._kv_cache.start(group, length=group.slice_end):
            self._running.add(group)
        return started

    def _overdue(self) -> SequenceGroup | None:
        """The oldest running group that is past its time slice."""
        table = self._kv_cache.table
        past = (table.slice_end <= table.num_computed) & (table.num_computed < table.decode_limit)
        rows = table.oldest_first(past.nonzero()[0])
        return table.owners[rows[0]][0] if len(rows) else None
