"""The pages of sliding-window layers, which a sequence gives up as its window moves on."""

from collections.abc import Iterable

from jaxbatch.records import Capacity, MoveKind, PageData, PageMove
from jaxbatch.scheduler.kv_cache.page_pool import PagePool
from jaxbatch.scheduler.request_table import RequestTable
from jaxbatch.scheduler.sequence import Sequence, SequenceGroup


class WindowManager:
    """The second KV cache group, with a pool and a block table of its own.

    A sequence holds `Capacity.window_span` pages at most, and more only for the chunk or the drafts
    of a step. Its full pages are cached under the same digests as its ordinary pages, and stay in
    the cache after the window has left them, until they are evicted.
    """

    def __init__(self, capacity: Capacity, table: RequestTable) -> None:
        self.pool, self._table = PagePool(capacity.num_window_pages), table
        self.moves: list[PageMove] = []
        self._capacity, self._size = capacity, capacity.page_size

    def move(self, kind: MoveKind, source: int, target: int, data: PageData = ()) -> None:
        self.moves.append(PageMove(kind, source, target, data, in_window=True))

    def usable_prefix(self, sequence: Sequence, num_pages: int) -> int:
        """The longest prefix, of at most so many pages, whose last window is in the cache."""
        index = num_pages
        while index > self._capacity.window_start(num_pages * self._size):
            index -= 1
            if self.pool.find(sequence.digest(index, self._size)) is None:
                num_pages = index
        return num_pages

    def num_spare(self, group: SequenceGroup, num_held: int, num_new: int) -> int:
        """How many pages to reserve for a group that will fill `num_new` ordinary pages. A window
        for each sequence is enough, since from then on each new page replaces an old one."""
        windows = len(group.unfinished) * self._capacity.window_span
        return min(num_new, windows, self._capacity.num_window_pages - num_held)

    def has_room(self, group: SequenceGroup, num_hits: int, num_new: int, headroom: int) -> bool:
        """Whether the group can `start`, and leave `headroom` pages free."""
        hits = self._hits(group.unfinished[0], num_hits)
        spare = self.num_spare(group, len(hits), num_new)
        if headroom:  # among other groups, a long prompt also waits until whole chunks fit
            headroom += min(num_new - spare, self._capacity.chunk_pages)
        return self.pool.can_hold(hits.values(), spare + headroom)

    def start(self, group: SequenceGroup, num_hits: int, num_new: int) -> None:
        """Give the leader the last window of its `num_hits` cached pages, and reserve the rest."""
        hits = self._hits(leader := group.unfinished[0], num_hits)
        self.pool.share(hits.values())
        self.assign(leader, hits)
        spare = self.num_spare(group, len(hits), num_new)
        group.spare_window_pages = [self.pool.allocate() for _ in range(spare)]

    def assign(self, sequence: Sequence, pages: dict[int, int]) -> None:
        """Replace a sequence's block table. The caller counts the pages' holders."""
        for index, page in pages.items() - sequence.window_pages.items():
            self._table.write_window_page(sequence.row, index, page)
        sequence.window_pages = pages

    def slide(self, sequence: Sequence, position: int) -> None:
        """Give up the pages that no token from `position` on can see. Steps run in order, so those
        in flight have read them before a later step writes to them."""
        first, pages = self._capacity.window_start(position), sequence.window_pages
        self.pool.release([pages.pop(index) for index in sorted(pages) if index < first])

    def extend(self, group: SequenceGroup, sequence: Sequence) -> bool:
        """Move the window on, and give the next token a page of its own. False if there is none."""
        self.slide(sequence, position := sequence.num_computed)
        pages, current = sequence.window_pages, position // self._size
        for index in [index for index in pages if index >= current]:
            if self.pool.holders[shared := pages[index]] == 1:
                self.pool.uncache(shared)
            elif self._take_page(group, sequence, index):
                self.move("copy", shared, pages[index])
                self.pool.release([shared])
            else:
                return False
        return self.cover(group, sequence, position + 1) > position

    def cover(self, group: SequenceGroup, sequence: Sequence, end: int) -> int:
        """Free pages for the uncomputed tokens before `end`. Returns how far they reach."""
        for index in range(sequence.num_computed // self._size, -(-end // self._size)):
            if index not in sequence.window_pages and not self._take_page(group, sequence, index):
                return index * self._size
        return end

    def skip_to(self, group: SequenceGroup, sequence: Sequence, position: int) -> bool:
        """Hold just the window of a later token, for another host to fill. False if it cannot."""
        pages, first = sequence.window_pages, self._capacity.window_start(position)
        missing = [i for i in range(first, position // self._size + 1) if i not in pages]
        freed = sum(self.pool.holders[page] == 1 for i, page in pages.items() if i < first)
        if len(missing) > len(group.spare_window_pages) + self.pool.num_free + freed:
            return False
        self.slide(sequence, position)
        for index in missing:
            self._take_page(group, sequence, index)
        return True

    def trim(self, group: SequenceGroup, sequence: Sequence, count: int, keep: bool) -> None:
        """Take back the pages from index `count` on. `keep`: they stay reserved for the group."""
        pages = sequence.window_pages
        rest = [pages.pop(index) for index in list(pages) if index >= count]
        if keep:
            for page in rest:
                self.pool.uncache(page)
            group.spare_window_pages += rest
        else:
            self.pool.release(rest)

    def copy_token(self, sequence: Sequence, *positions: int) -> None:
        """From one position to another."""
        size, pages = self._size, sequence.window_pages
        source, target = (pages[at // size] * size + at % size for at in positions)
        self.pool.uncache(target // size)
        self.move("copy_token", source, target)

    def fork(self, parent: Sequence, child: Sequence, num_tokens: int) -> None:
        """The parent must still hold the window of the child's next token."""
        first, last = self._capacity.window_start(num_tokens), num_tokens // self._size
        shared = {i: page for i, page in parent.window_pages.items() if first <= i <= last}
        self.pool.share(shared.values())
        self.pool.release(child.window_pages.values())
        self.assign(child, shared)

    def cache(self, sequence: Sequence, indices: Iterable[int]) -> None:
        """Offer those of these full pages that the sequence still holds."""
        for index in indices:
            if (page := sequence.window_pages.get(index)) is not None:
                self.pool.cache(page, sequence.digest(index, self._size))

    def release(self, group: SequenceGroup, sequence: Sequence) -> None:
        """Call it once the sequence has given up its ordinary pages."""
        self.pool.release(reversed(sequence.window_pages.values()))
        sequence.window_pages = {}
        if not any(sibling.pages for sibling in group.sequences):
            self.pool.release(group.spare_window_pages)
            group.spare_window_pages = []

    def _hits(self, sequence: Sequence, num_pages: int) -> dict[int, int]:
        indices = range(self._capacity.window_start(num_pages * self._size), num_pages)
        pages = self.pool.lookup(sequence.digest(index, self._size) for index in indices)
        return dict(zip(indices, pages, strict=True))

    def _take_page(self, group: SequenceGroup, sequence: Sequence, index: int) -> bool:
        if not (group.spare_window_pages or self.pool.num_free):
            return False
        page = group.spare_window_pages.pop() if group.spare_window_pages else self.pool.allocate()
        sequence.window_pages[index] = page
        self._table.write_window_page(sequence.row, index, page)
        return True
