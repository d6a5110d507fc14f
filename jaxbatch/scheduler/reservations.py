"""The seats and pages that admitted groups hold."""

from jaxbatch.plan import Capacity
from jaxbatch.scheduler.groups import Group, Sequence, pages_needed
from jaxbatch.scheduler.pages import PagePool


class Reservations:
    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.pool = PagePool(capacity.num_pages)
        self.free_seats = list(range(capacity.num_seats))[::-1]
        self._page_size = capacity.page_size
        self._prefix_caching = prefix_caching
        self._copies: list[tuple[int, int]] = []

    def admit(self, group: Group, headroom: int) -> bool:
        """Reserve seats, and pages for all known tokens, if `headroom` pages then stay free."""
        sequences = group.unfinished
        if len(sequences) > len(self.free_seats):
            return False
        leader = sequences[0]
        hits = self._cached_prefix(group, leader)
        lengths = [sequence.length for sequence in sequences]
        needed = pages_needed(len(group.request.prompt), lengths, self._page_size) - len(hits)
        revived = sum(self.pool.holders[page] == 0 for page in hits)
        if needed + revived + headroom > self.pool.num_free:
            return False

        self.pool.share(hits)
        group.spare_pages = [self.pool.allocate() for _ in range(needed)][::-1]
        for sequence in sequences:
            sequence.seat = self.free_seats.pop()
        leader.pages = tuple(hits)
        leader.num_cached_pages = len(hits)
        leader.num_computed = len(hits) * self._page_size
        self.extend(group, leader)
        return True

    def extend(self, group: Group, sequence: Sequence) -> bool:
        """Give the sequence pages of its own for its uncomputed tokens. False if they run out."""
        first = sequence.num_computed // self._page_size
        if first < len(sequence.pages):
            shared = sequence.pages[first]
            if self.pool.holders[shared] == 1:
                self.pool.uncache(shared)
            elif (own := self._take_page(group)) is None:
                return False
            else:
                self._copies.append((shared, own))
                self.pool.release([shared])
                sequence.pages = (*sequence.pages[:first], own, *sequence.pages[first + 1 :])
        while len(sequence.pages) * self._page_size < sequence.length:
            if (page := self._take_page(group)) is None:
                return False
            sequence.pages += (page,)
        return True

    def fork(self, parent: Sequence, child: Sequence, num_tokens: int) -> None:
        """Start `child` on the parent's first tokens. Whoever writes to a shared page copies it."""
        child.pages = parent.pages[: num_tokens // self._page_size + 1]
        child.num_computed = num_tokens
        self.pool.share(child.pages)

    def cache_full_pages(self, sequence: Sequence) -> None:
        """Plans run in order, so a page may be offered as soon as its last token is planned."""
        if self._prefix_caching:
            full = min(sequence.num_computed, len(sequence.tokens)) // self._page_size
            for index in range(sequence.num_cached_pages, full):
                self.pool.cache(sequence.pages[index], sequence.digest(index, self._page_size))
            sequence.num_cached_pages = full

    def release(self, group: Group, sequence: Sequence) -> None:
        """Take back all that a sequence holds. No work of it may be in flight."""
        if sequence.seat is None:
            return
        self.cache_full_pages(sequence)
        self.pool.release(reversed(sequence.pages))  # so that a prefix is evicted from its end
        self.free_seats.append(sequence.seat)
        sequence.num_computed_before = max(sequence.num_computed_before, sequence.num_computed)
        sequence.seat, sequence.pages, sequence.has_sampled = None, (), False
        sequence.num_computed = sequence.num_cached_pages = 0
        if all(sibling.seat is None for sibling in group.sequences):
            self.pool.release(group.spare_pages)
            group.spare_pages = []

    def take_copies(self) -> tuple[tuple[int, int], ...]:
        """The page copies that must precede the next plan's chunks."""
        copies, self._copies = tuple(self._copies), []
        return copies

    def _take_page(self, group: Group) -> int | None:
        if group.spare_pages:
            return group.spare_pages.pop()
        return self.pool.allocate() if self.pool.num_free else None

    def _cached_prefix(self, group: Group, sequence: Sequence) -> list[int]:
        if not self._prefix_caching:
            return []
        # The last token is always computed, for its logits, and so is any that is still to score.
        reusable = group.num_scored if group.num_unscored else sequence.length - 1
        pages = range(reusable // self._page_size)
        return self.pool.lookup(sequence.digest(page, self._page_size) for page in pages)
