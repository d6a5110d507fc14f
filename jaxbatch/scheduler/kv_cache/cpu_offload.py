"""Copies of pages in host memory, and the moves that make them and fetch them back."""

from dataclasses import dataclass
from itertools import count

from jaxbatch.records import PageMove
from jaxbatch.scheduler.kv_cache.manager import KVCacheManager
from jaxbatch.scheduler.kv_cache.page_pool import PagePool
from jaxbatch.scheduler.sequence import Sequence, SequenceGroup


@dataclass(slots=True)
class SwapIn:
    """A group on its way back. This holds its pages on both sides until all have arrived."""

    group: SequenceGroup
    pages: dict[int, int]  # by host page
    spare_pages: list[int]
    missing: list[int]  # host pages


class CpuOffload:
    """Both pools cache a page under one digest, which it loses when it is overwritten. So a page
    crosses only if the other side lacks it: a full page goes out once."""

    def __init__(self, kv_cache: KVCacheManager, num_pages: int) -> None:
        self.pool = PagePool(num_pages)
        self._kv_cache, self._device = kv_cache, kv_cache.pool
        self._serials = count()

    def swap_out(self, group: SequenceGroup) -> bool:
        """Trade a group's pages for host pages, if there is room. Its work may be in flight."""
        sequences = group.unfinished
        for sequence in sequences:
            self._kv_cache.cache_full_pages(sequence)
            self.forget(sequence)
            self._kv_cache.table.page_end[sequence.row] = 0  # its last page gets a digest below
        digests = {page: self._digest(page) for s in sequences for page in s.pages}
        copies = {
            p: c for p, digest in digests.items() if (c := self.pool.find(digest)) is not None
        }
        if not self.pool.can_hold(copies.values(), len(digests) - len(copies)):
            return False

        self.pool.share(copies.values())
        for page, digest in digests.items():
            if page not in copies:
                copies[page] = self.pool.allocate()
                self.pool.cache(copies[page], digest)
                self._kv_cache.moves.append(PageMove("swap_out", page, copies[page]))
        for sequence in sequences:
            sequence.host_pages = tuple(copies[page] for page in sequence.pages)
            self.pool.share(sequence.host_pages)
            self._kv_cache.release_pages(group, sequence)
        self.pool.release(copies.values())
        return True

    def forget(self, sequence: Sequence) -> None:
        self.pool.release(reversed(sequence.host_pages))
        sequence.host_pages = ()

    def reserve(self, group: SequenceGroup, length: int) -> SwapIn | None:
        """Room for a swapped-out group to come back, and grow to `length` tokens a sequence."""
        copies = dict.fromkeys(page for s in group.unfinished for page in s.host_pages)
        found = {copy: self._device.find(self.pool.digests[copy]) for copy in copies}
        pages = {copy: page for copy, page in found.items() if page is not None}
        missing = [copy for copy in copies if copy not in pages]
        spare = max(0, self._kv_cache.pages_for(group, length) - len(copies))
        if not self._device.can_hold(pages.values(), len(missing) + spare):
            return None
        self.pool.share(copies)
        self._device.share(pages.values())
        pages |= {copy: self._device.allocate() for copy in missing}
        return SwapIn(group, pages, [self._device.allocate() for _ in range(spare)], missing)

    def swap_in_page(self, swap: SwapIn) -> None:
        copy = swap.missing.pop()
        self._kv_cache.moves.append(PageMove("swap_in", copy, swap.pages[copy]))
        self._device.cache(swap.pages[copy], self.pool.digests[copy])

    def end(self, swap: SwapIn) -> None:
        """Hand the pages to the group's unfinished sequences. If it has any, all have arrived."""
        for sequence in swap.group.unfinished:
            self._kv_cache.assign(sequence, [swap.pages[copy] for copy in sequence.host_pages])
            self._device.share(sequence.pages)
        if swap.group.unfinished:
            swap.group.spare_pages += swap.spare_pages
        else:
            self._device.release(swap.spare_pages)
        self._device.release(swap.pages.values())
        self.pool.release(swap.pages)

    def _digest(self, page: int) -> bytes:
        """A page that is not in the prefix cache gets a serial number for a digest."""
        self._device.cache(page, next(self._serials).to_bytes(8))
        return self._device.digests[page]
