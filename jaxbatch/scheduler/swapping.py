"""Lets more groups run than the pool holds: they take turns, and wait in host memory."""

from collections import deque

from jaxbatch.records import Capacity
from jaxbatch.scheduler.kv_cache.cpu_offload import CpuOffload, SwapIn
from jaxbatch.scheduler.kv_cache.manager import KVCacheManager
from jaxbatch.scheduler.sequence import Group

TIME_SLICE_TOKENS = 64  # the least that a sequence samples in a turn
SWAP_IN_TOKENS = 512  # the most KV that comes in beside one step, so that the step can hide it


class Swapper:
    """A turn begins with pages for all of it, and goes on past its end until they are wanted.

    Groups keep their seats between turns, so nothing but their pages has to move.
    """

    def __init__(
        self, capacity: Capacity, kv_cache: KVCacheManager, running: dict[int, Group]
    ) -> None:
        self.host = CpuOffload(kv_cache, capacity.num_host_pages)
        self.queue: deque[Group] = deque()
        self.fetch: SwapIn | None = None
        self._kv_cache, self._running = kv_cache, running
        self._num_host_pages = capacity.num_host_pages
        self._fetch_pages = max(1, SWAP_IN_TOKENS // capacity.page_size)

    def admit(self, group: Group) -> bool:
        """Start a group, or queue it if the host could hold every group at its full length."""
        if not (self.queue or self.fetch) and self._begin(group):
            return True
        groups = [group, *self._running.values(), *self.queue]
        groups += [self.fetch.group] if self.fetch else []
        most = sum(self._kv_cache.pages_for(other, other.max_length) for other in groups)
        if most <= self._num_host_pages:
            self.queue.append(group)
        return most <= self._num_host_pages

    def advance(self) -> None:
        """Before each step: fetch ahead, and end turns to make room for the next in line."""
        allowance = self._fetch_pages
        while True:
            if fetch := self.fetch:
                while fetch.missing and allowance:
                    self.host.fetch_page(fetch)
                    allowance -= 1
                if fetch.missing or allowance < self._fetch_pages:
                    return  # it runs from the next step on, so no step waits for its own pages
                self.host.end(fetch)
                self._running[fetch.group.request.id], self.fetch = fetch.group, None
            elif not self.queue:
                return
            elif self._begin(self.queue[0]):
                self.queue.popleft()
            else:
                overdue = next(filter(_is_overdue, self._running.values()), None)
                if overdue is None or not self.park(overdue):
                    return

    def park(self, group: Group) -> bool:
        """End a running group's turn. False if the host has no room for it."""
        if not self.host.park(group):
            for other in self._running.values():  # their copies only save a transfer
                for sequence in other.sequences:
                    self.host.forget(sequence)
            if not self.host.park(group):
                return False
        self.queue.append(self._running.pop(group.request.id))
        return True

    def remove(self, group: Group) -> None:
        """A group has finished, wherever it was."""
        if self.fetch and self.fetch.group is group:
            self.host.end(self.fetch)
            self.fetch = None
        elif group in self.queue:
            self.queue.remove(group)

    def _begin(self, group: Group) -> bool:
        group.turn_end = max(s.length for s in group.unfinished) + TIME_SLICE_TOKENS - 1
        if group.unfinished[0].host_pages:
            self.fetch = self.host.reserve(group, group.turn_end)
            return self.fetch is not None
        if started := self._kv_cache.start(group, length=group.turn_end):
            self._running[group.request.id] = group
        return started


def _is_overdue(group: Group) -> bool:
    return any(group.turn_end < s.length < group.max_length for s in group.unfinished)
