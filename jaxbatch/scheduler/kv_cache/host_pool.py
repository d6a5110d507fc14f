"""Copies of one pool's pages in host memory, and the moves that make them and fetch them back."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import count

from jaxbatch.records import MoveKind
from jaxbatch.scheduler.kv_cache.page_pool import PagePool


@dataclass(slots=True)
class Fetch:
    """Pages on their way back. This holds them on both sides until all have arrived."""

    pages: dict[int, int]  # by host page
    spare_pages: list[int]
    missing: list[int]  # host pages


class HostPool:
    """Both sides cache a page under one digest, which it loses when it is overwritten. So a page
    crosses only if the other side lacks it: a full page goes out once."""

    def __init__(
        self, device: PagePool, num_pages: int, move: Callable[[MoveKind, int, int], None]
    ) -> None:
        self.pool = PagePool(num_pages)
        self._device, self._move, self._serials = device, move, count()

    def can_copy_out(self, pages: Collection[int]) -> bool:
        copies = self._copies(pages)
        return self.pool.can_hold(copies.values(), len(pages) - len(copies))

    def copy_out(self, pages: Collection[int]) -> dict[int, int]:
        """Each page's copy, which the caller must release."""
        copies = self._copies(pages)
        self.pool.share(copies.values())
        for page in pages:
            if page not in copies:
                copies[page] = self.pool.allocate()
                self.pool.cache(copies[page], self._digest(page))
                self._move("swap_out", page, copies[page])
        return copies

    def can_reserve(self, copies: Collection[int], num_spare: int) -> bool:
        pages = self._originals(copies)
        return self._device.can_hold(pages.values(), len(copies) - len(pages) + num_spare)

    def reserve(self, copies: Collection[int], num_spare: int) -> Fetch:
        pages = self._originals(copies)
        missing = [copy for copy in copies if copy not in pages]
        self.pool.share(copies)
        self._device.share(pages.values())
        pages |= {copy: self._device.allocate() for copy in missing}
        return Fetch(pages, [self._device.allocate() for _ in range(num_spare)], missing)

    def fetch_page(self, fetch: Fetch) -> None:
        copy = fetch.missing.pop()
        self._move("swap_in", copy, fetch.pages[copy])
        self._device.cache(fetch.pages[copy], self.pool.digests[copy])

    def end(self, fetch: Fetch, spare_pages: list[int] | None) -> None:
        """The spare pages join this list, or else are released with the others."""
        if spare_pages is None:
            self._device.release(fetch.spare_pages)
        else:
            spare_pages += fetch.spare_pages
        self._device.release(fetch.pages.values())
        self.pool.release(fetch.pages)

    def _copies(self, pages: Collection[int]) -> dict[int, int]:
        found = ((page, self.pool.find(self._digest(page))) for page in pages)
        return {page: copy for page, copy in found if copy is not None}

    def _originals(self, copies: Collection[int]) -> dict[int, int]:
        found = ((copy, self._device.find(self.pool.digests[copy])) for copy in copies)
        return {copy: page for copy, page in found if page is not None}

    def _digest(self, page: int) -> bytes:
        """A page that is not in the prefix cache gets a serial number for a digest."""
        self._device.cache(page, next(self._serials).to_bytes(8))
        return self._device.digests[page]
