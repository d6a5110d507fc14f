"""Trades a group's pages for copies in host memory, and back."""

from dataclasses import dataclass

from jaxbatch.scheduler.kv_cache.host_pool import Fetch, HostPool
from jaxbatch.scheduler.kv_cache.manager import KVCacheManager
from jaxbatch.scheduler.kv_cache.page_pool import PagePool
from jaxbatch.scheduler.sequence import Sequence, SequenceGroup


@dataclass(slots=True)
class SwapIn:
    """A group on its way back."""

    group: SequenceGroup
    ordinary: Fetch
    window: Fetch

    @property
    def has_arrived(self) -> bool:
        return not (self.ordinary.missing or self.window.missing)


class CpuOffload:
    """The host has `num_pages` for each KV cache group. Without windows, the second is empty."""

    def __init__(self, kv_cache: KVCacheManager, num_pages: int) -> None:
        self._kv_cache, self._windows = kv_cache, (windows := kv_cache.windows)
        self.ordinary = HostPool(kv_cache.pool, num_pages, kv_cache.move)
        self.window = HostPool(PagePool(0), 0, kv_cache.move)
        if windows:
            self.window = HostPool(windows.pool, num_pages, windows.move)

    def swap_out(self, group: SequenceGroup) -> bool:
        """Trade a group's pages for host pages, if there is room. Its work may be in flight."""
        sequences = group.unfinished
        for sequence in sequences:
            self._kv_cache.cache_full_pages(sequence)
            self._kv_cache.narrow_window(group, sequence)
            self.forget(sequence)
            self._kv_cache.table.page_end[sequence.row] = 0  # its last page gets a digest below
        pages = dict.fromkeys(page for s in sequences for page in s.pages)
        window_pages = dict.fromkeys(page for s in sequences for page in s.window_pages.values())
        if not (self.ordinary.can_copy_out(pages) and self.window.can_copy_out(window_pages)):
            return False

        copies, window_copies = self.ordinary.copy_out(pages), self.window.copy_out(window_pages)
        for s in sequences:
            s.host_pages = tuple(copies[page] for page in s.pages)
            s.host_window_pages = {i: window_copies[page] for i, page in s.window_pages.items()}
            self._hold_copies(s)
            self._kv_cache.release_pages(group, s)
        self.ordinary.pool.release(copies.values())
        self.window.pool.release(window_copies.values())
        return True

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """The child takes over the parent's copies."""
        self._hold_copies(parent)
        self.forget(child)
        child.host_pages, child.host_window_pages = parent.host_pages, parent.host_window_pages

    def forget(self, sequence: Sequence) -> None:
        self.ordinary.pool.release(reversed(sequence.host_pages))
        self.window.pool.release(sequence.host_window_pages.values())
        sequence.host_pages, sequence.host_window_pages = (), {}

    def reserve(self, group: SequenceGroup, length: int) -> SwapIn | None:
        """Room for a swapped-out group to come back, and grow to `length` tokens a sequence."""
        sequences = group.unfinished
        copies = dict.fromkeys(page for s in sequences for page in s.host_pages)
        window = dict.fromkeys(page for s in sequences for page in s.host_window_pages.values())
        wanted, window_spare = self._kv_cache.pages_for(group, length), 0
        if self._windows:
            # The rest of a prompt has ordinary pages among the copies, but no window pages yet.
            unfilled = max(wanted - self._kv_cache.num_filled(group), 0)
            window_spare = self._windows.num_spare(group, len(window), unfilled)
        ours, theirs = (copies, max(0, wanted - len(copies))), (window, window_spare)
        if not (self.ordinary.can_reserve(*ours) and self.window.can_reserve(*theirs)):
            return None
        return SwapIn(group, self.ordinary.reserve(*ours), self.window.reserve(*theirs))

    def swap_in_page(self, swap: SwapIn) -> None:
        if swap.ordinary.missing:
            self.ordinary.fetch_page(swap.ordinary)
        else:
            self.window.fetch_page(swap.window)

    def end(self, swap: SwapIn) -> None:
        """Hand the pages to the group's unfinished sequences. If it has any, all have arrived."""
        group, sequences = swap.group, swap.group.unfinished
        for s in sequences:
            self._kv_cache.assign(s, [swap.ordinary.pages[copy] for copy in s.host_pages])
            self._kv_cache.pool.share(s.pages)
            if self._windows:
                pages = {i: swap.window.pages[copy] for i, copy in s.host_window_pages.items()}
                self._windows.assign(s, pages)
                self._windows.pool.share(pages.values())
        self.ordinary.end(swap.ordinary, group.spare_pages if sequences else None)
        self.window.end(swap.window, group.spare_window_pages if sequences else None)

    def _hold_copies(self, sequence: Sequence) -> None:
        self.ordinary.pool.share(sequence.host_pages)
        self.window.pool.share(sequence.host_window_pages.values())
