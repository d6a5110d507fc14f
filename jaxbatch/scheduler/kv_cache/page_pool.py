"""Who holds each page, and which full pages can be found again by their tokens."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """Reference counts, and the prefix cache.

    A page is held, or free. A free page may still be cached under the digest of all tokens up to
    its end; those are handed out last, the least recently used first.
    """

    def __init__(self, num_pages: int) -> None:
        self.holders = [0] * num_pages
        self._blank = list(range(num_pages))[::-1]
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self.digests: dict[int, bytes] = {}  # by page

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def num_held(self) -> int:
        return len(self.holders) - self.num_free

    def can_hold(self, cached: Iterable[int], num_new: int) -> bool:
        """Whether `num_new` pages can be allocated after these have been shared."""
        return num_new + [self.holders[page] for page in cached].count(0) <= self.num_free

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            self.uncache(page := self._evictable.popitem(last=False)[0])
        self.holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        """Add a holder to pages that are held or cached."""
        for page in pages:
            self._evictable.pop(page, None)
            self.holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] -= 1
            if self.holders[page] > 0:
                continue
            if page in self.digests:
                self._evictable[page] = None
            else:
                self._blank.append(page)

    def cache(self, page: int, digest: bytes) -> None:
        if digest not in self._page_of and page not in self.digests:
            self._page_of[digest] = page
            self.digests[page] = digest

    def find(self, digest: bytes) -> int | None:
        return self._page_of.get(digest)

    def uncache(self, page: int) -> None:
        """Call it before a held page is overwritten."""
        if (digest := self.digests.pop(page, None)) is not None:
            del self._page_of[digest]

    def lookup(self, digests: Iterable[bytes]) -> list[int]:
        """The cached pages of the longest prefix."""
        pages = []
        for digest in digests:
            if digest not in self._page_of:
                break
            pages.append(self._page_of[digest])
        return pages
