"""The seats and pages that admitted groups hold."""

from jaxbatch.records import Capacity, PageMove
from jaxbatch.scheduler.kv_cache.page_pool import PagePool
from jaxbatch.scheduler.kv_cache.snapshots import Snapshots
from jaxbatch.scheduler.sequence import Group, Sequence, pages_needed


class KVCacheManager:
    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.pool = PagePool(capacity.num_pages)
        self.free_seats = list(range(capacity.max_num_seqs))[::-1]
        self.moves: list[PageMove] = []  # those that must precede the next plan's chunks
        self.prefix_hit_tokens = 0
        self._page_size = capacity.page_size
        self._prefix_caching = prefix_caching
        self._has_slots, self._snapshots = capacity.has_slots, Snapshots(capacity)

    def seat(self, group: Group) -> None:
        for sequence in group.unfinished:
            sequence.seat = self.free_seats.pop() if sequence.seat is None else sequence.seat

    def start(self, group: Group, headroom: int = 0, length: int = 0) -> bool:
        """Reserve pages for all known tokens, and at least for `length` tokens a sequence, if
        `headroom` pages then stay free."""
        leader = group.unfinished[0]
        hits = self.cached_prefix(group)
        needed = self.pages_for(group, length) - len(hits)
        if not self.pool.can_hold(hits, needed + headroom):
            return False

        self.pool.share(hits)
        group.spare_pages = [self.pool.allocate() for _ in range(needed)][::-1]
        leader.pages = tuple(hits)
        leader.num_cached_pages = len(hits)
        leader.num_computed = len(hits) * self._page_size
        self.prefix_hit_tokens += leader.num_computed
        if group.num_cached_tokens is None:
            group.num_cached_tokens = min(leader.num_computed, len(group.request.prompt))
        self.extend(group, leader)
        self.seat(group)
        if self._has_slots and self._prefix_caching:
            self._resume(group, leader)
        return True

    def stop(self, group: Group, sequence: Sequence) -> int:
        """The furthest that the next chunk may go. A slot can be copied only between chunks."""
        if not self._has_slots:
            return sequence.length
        forks = [len(group.request.prompt)] * any(not s.pages for s in group.unfinished)
        return min(
            end for end in (sequence.length, *sequence.stops, *forks) if end > sequence.num_computed
        )

    def after(self, group: Group, sequence: Sequence) -> None:
        """Once a chunk is planned: the copies that are due, for the next plan's moves."""
        if sequence.num_computed in sequence.stops:
            digest = sequence.digest(sequence.num_computed // self._page_size - 1, self._page_size)
            if digest not in self._snapshots:
                self.copy_slot(sequence.seat, self._snapshots.use(digest))
        # The others start one token before the prompt's end, which is therefore tentative.
        if group.request.params.n > 1 and sequence.num_computed >= len(group.request.prompt):
            for sibling in group.unfinished:
                if not sibling.pages:
                    self.fork(sequence, sibling, len(group.request.prompt) - 1)

    def copy_slot(self, source: int | None, target: int | None) -> None:
        assert source is not None and target is not None
        if self._has_slots:
            self.moves.append(PageMove("slot", source, target))

    def pages_for(self, group: Group, length: int) -> int:
        lengths = [min(max(s.length, length), group.max_length - 1) for s in group.unfinished]
        return pages_needed(len(group.request.prompt), lengths, self._page_size)

    def extend(self, group: Group, sequence: Sequence) -> bool:
        """Give the sequence pages of its own for its uncomputed tokens. False if they run out."""
        for index in range(sequence.num_computed // self._page_size, len(sequence.pages)):
            shared = sequence.pages[index]
            if self.pool.holders[shared] == 1:
                self.pool.uncache(shared)
            elif (own := self._take_page(group)) is None:
                return False
            else:
                self.moves.append(PageMove("within", shared, own))
                self.pool.release([shared])
                sequence.pages = (*sequence.pages[:index], own, *sequence.pages[index + 1 :])
        while len(sequence.pages) * self._page_size < sequence.length:
            if (page := self._take_page(group)) is None:
                return False
            sequence.pages += (page,)
        return True

    def extend_by(self, group: Group, sequence: Sequence, num_drafts: int) -> int:
        """Free pages for drafts behind the known tokens. Returns how many of them have room."""
        while (room := len(sequence.pages) * self._page_size - sequence.length) < num_drafts:
            if (page := self._take_page(group)) is None:
                break
            sequence.pages += (page,)
        return min(room, num_drafts)

    def trim(self, group: Group, sequence: Sequence, num_drafts: int) -> None:
        """Take back the pages behind the known tokens and so many drafts."""
        count = -(-min(sequence.length + num_drafts, group.max_length - 1) // self._page_size)
        sequence.pages, rest = sequence.pages[:count], sequence.pages[count:]
        if sequence.length <= group.turn_end:  # the pages of a turn stay reserved
            for page in rest:
                self.pool.uncache(page)
            group.spare_pages += rest
        else:
            self.pool.release(rest)

    def keep(self, sequence: Sequence, nodes: list[int]) -> None:
        """Count accepted drafts as computed, and close the gaps between them."""
        size, root = self._page_size, sequence.num_computed - 1
        for depth, node in enumerate(nodes, 1):
            if node != depth:
                if not sequence.pages:  # they have gone to host memory: the rest is recomputed
                    return
                source, target = (
                    sequence.pages[at // size] * size + at % size
                    for at in (root + node, root + depth)
                )
                self.pool.uncache(target // size)
                self.moves.append(PageMove("row", source, target))
            sequence.num_computed += 1

    def fork(self, parent: Sequence, child: Sequence, num_tokens: int) -> None:
        """Start `child` on the parent's first tokens. Whoever writes to a shared page copies it."""
        child.pages = parent.pages[: num_tokens // self._page_size + 1]
        child.num_computed = num_tokens
        self.pool.share(child.pages)
        self.copy_slot(parent.seat, child.seat)

    def cache_full_pages(self, sequence: Sequence) -> None:
        """Plans run in order, so a page may be offered as soon as its last token is planned."""
        if self._prefix_caching and sequence.pages:
            full = min(sequence.num_computed, len(sequence.tokens)) // self._page_size
            for index in range(sequence.num_cached_pages, full):
                self.pool.cache(sequence.pages[index], sequence.digest(index, self._page_size))
            sequence.num_cached_pages = full

    def release_pages(self, group: Group, sequence: Sequence) -> None:
        self.cache_full_pages(sequence)
        self.pool.release(reversed(sequence.pages))  # so that a prefix is evicted from its end
        sequence.pages = ()
        if not any(sibling.pages for sibling in group.sequences):
            self.pool.release(group.spare_pages)
            group.spare_pages = []

    def release(self, group: Group, sequence: Sequence) -> None:
        """Take back all that a sequence holds. No work of it may be in flight."""
        if sequence.seat is None:
            return
        self.release_pages(group, sequence)
        self.free_seats.append(sequence.seat)
        sequence.num_computed_before = max(sequence.num_computed_before, sequence.num_computed)
        sequence.seat, sequence.has_sampled = None, False
        sequence.accepted, sequence.stops, sequence.candidates = (), (), None
        sequence.num_computed = sequence.num_cached_pages = 0

    def take_moves(self) -> tuple[PageMove, ...]:
        moves, self.moves = tuple(self.moves), []
        return moves

    def cached_prefix(self, group: Group) -> list[int]:
        pages, leader = self._cached_pages(group), group.unfinished[0]
        while self._has_slots and pages:
            if leader.digest(len(pages) - 1, self._page_size) in self._snapshots:
                break
            pages.pop()
        return pages

    def _resume(self, group: Group, leader: Sequence) -> None:
        """From the snapshot at the end of its hits. It will leave one where it parts from other
        prompts, and one at its own last full page."""
        size = self._page_size
        if leader.num_computed:
            digest = leader.digest(leader.num_computed // size - 1, size)
            self.copy_slot(self._snapshots.use(digest), leader.seat)
        pages = len(self._cached_pages(group)), (len(group.request.prompt) - 1) // size
        leader.stops = tuple(count * size for count in pages)

    def _cached_pages(self, group: Group) -> list[int]:
        if not self._prefix_caching:
            return []
        # The last token is always computed, for its logits, and so is any that is still to score.
        leader = group.unfinished[0]
        reusable = group.num_scored if group.num_unscored else len(leader.tokens) - 1
        if self._has_slots and len(group.unfinished) > 1:  # a slot cannot go back to fork
            reusable = min(reusable, len(group.request.prompt) - 1)
        pages = range(reusable // self._page_size)
        return self.pool.lookup(leader.digest(page, self._page_size) for page in pages)

    def _take_page(self, group: Group) -> int | None:
        if group.spare_pages:
            return group.spare_pages.pop()
        return self.pool.allocate() if self.pool.num_free else None
