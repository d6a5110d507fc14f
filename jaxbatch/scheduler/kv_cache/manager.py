"""Reserves the rows and pages that admitted groups hold."""

from jaxbatch.records import Capacity, MoveKind, PageMove
from jaxbatch.scheduler.kv_cache.page_pool import PagePool
from jaxbatch.scheduler.kv_cache.snapshots import Snapshots
from jaxbatch.scheduler.kv_cache.windows import WindowManager
from jaxbatch.scheduler.request_table import RequestTable
from jaxbatch.scheduler.routed_experts import RoutedExpertsLog
from jaxbatch.scheduler.sequence import Sequence, SequenceGroup, pages_needed


class KVCacheManager:
    def __init__(self, capacity: Capacity, prefix_caching: bool, table: RequestTable) -> None:
        self.pool, self.table = PagePool(capacity.num_pages), table
        self.windows = WindowManager(capacity, table) if capacity.window else None
        self.moves: list[PageMove] = []  # those that must precede the next forward pass
        self.prefix_hit_tokens = 0
        # Rises when the weights change. A sequence finds only the pages, host pages and snapshots
        # of the epoch in which it started, and offers no more once that has passed.
        self.epoch = 0
        self._capacity, self._page_size = capacity, capacity.page_size
        self._prefix_caching = prefix_caching
        self._is_recurrent, self._snapshots = capacity.is_recurrent, Snapshots(capacity)

    def move(self, kind: MoveKind, source: int, target: int) -> None:
        self.moves.append(PageMove(kind, source, target))

    def take_rows(self, group: SequenceGroup) -> None:
        for sequence in group.unfinished:
            if sequence.table is None:
                self.table.add(group, sequence)

    def start(self, group: SequenceGroup, headroom: int = 0, length: int = 0) -> bool:
        """Reserve pages for all known tokens, and at least for `length` tokens a sequence, if
        `headroom` pages then stay free."""
        leader, hits = group.unfinished[0], self.cached_prefix(group)
        needed = self.pages_for(group, length) - len(hits)
        if not self.pool.can_hold(hits, needed + headroom):
            return False
        if self.windows and not self.windows.has_room(group, len(hits), needed, headroom):
            return False

        self.take_rows(group)
        if self.windows:
            self.windows.start(group, len(hits), needed)
        self.pool.share(hits)
        group.spare_pages = [self.pool.allocate() for _ in range(needed)][::-1]
        self.assign(leader, hits)
        for sequence in group.unfinished if self._capacity.routed_layers else ():
            sequence.routed = sequence.routed or RoutedExpertsLog(self._capacity)
            digests = [self.pool.digests[page] for page in sequence.pages]
            sequence.routed.start(digests, sequence.num_routed)
        leader.num_cached_pages = len(hits)
        leader.num_computed = num_hit = len(hits) * self._page_size
        self.prefix_hit_tokens += num_hit
        if group.num_cached_tokens is None:
            group.num_cached_tokens = min(num_hit, len(group.request.prompt))
        self.extend(group, leader)
        if self._is_recurrent and self._prefix_caching:
            self._resume(group, leader)
        return True

    def assign(self, sequence: Sequence, pages: list[int]) -> None:
        """Replace a sequence's block table. The caller counts the pages' holders."""
        first = 0
        for old, new in zip(sequence.pages, pages):
            if old != new:
                break
            first += 1
        sequence.pages = pages
        for index in range(first, len(pages)):
            self.table.write_page(sequence.row, index, pages[index])

    def reserve_chunk(self, group: SequenceGroup, sequence: Sequence, most: int) -> int:
        """The end of the next chunk, of at `most` so many tokens. A recurrent state is copied
        between chunks, and a chunk is only as long as the free window pages allow."""
        start = sequence.num_computed
        end = min(len(sequence.tokens), start + most)
        if self._is_recurrent:
            forks = [len(group.request.prompt)] * any(not s.pages for s in group.unfinished)
            end = min(own for own in (end, *sequence.snapshot_at, *forks) if own > start)
        return self.windows.cover(group, sequence, end) if self.windows else end

    def after_prefill(self, group: SequenceGroup, sequence: Sequence) -> None:
        """Once a chunk is scheduled: the copies that are due, for the next step's moves."""
        if (num_computed := sequence.num_computed) in sequence.snapshot_at:
            digest = sequence.digest(num_computed // self._page_size - 1, self._page_size)
            if digest not in self._snapshots:
                self.copy_state(sequence.row, self._snapshots.use(digest))
        # The others start one token before the prompt's end, which is therefore speculative.
        if len(group.sequences) > 1 and num_computed >= len(group.request.prompt):
            for sibling in group.unfinished:
                if not sibling.pages:
                    self.fork(sequence, sibling, len(group.request.prompt) - 1)
        if self.windows:  # a prefill worker has yet to send the last token's window
            self.windows.slide(sequence, num_computed - 1)

    def copy_state(self, source: int, target: int) -> None:
        if self._is_recurrent:
            self.move("copy_state", source, target)

    def pages_for(self, group: SequenceGroup, length: int) -> int:
        most = group.request.max_length - 1
        lengths = [min(max(s.length, length), most) for s in group.unfinished]
        return pages_needed(len(group.request.prompt), lengths, self._page_size)

    def num_filled(self, group: SequenceGroup) -> int:
        """At most so many of its `pages_for` will not be written to again."""
        full = [sequence.num_computed // self._page_size for sequence in group.unfinished]
        shared = (len(group.request.prompt) - 1) // self._page_size
        return min(max(full), shared) + sum(max(count - shared, 0) for count in full)

    def extend(self, group: SequenceGroup, sequence: Sequence) -> bool:
        """Give the sequence pages of its own for its uncomputed tokens. False if they run out."""
        num_computed, pages = self.table.num_computed.item(sequence.row), sequence.pages
        for index in range(current := num_computed // self._page_size, len(pages)):
            if self.pool.holders[shared := pages[index]] == 1:
                self.pool.uncache(shared)
            elif (own := self._take_page(group)) is None:
                return False
            else:
                self.move("copy", shared, own)
                self.pool.release([shared])
                pages[index] = own
                self.table.write_page(sequence.row, index, own)
        length = max(len(sequence.collected), num_computed + 1)
        if self._append_pages(group, sequence, length) < length:
            return False
        if self.windows and not self.windows.extend(group, sequence):
            return False
        self.table.page_end[sequence.row] = (current + 1) * self._page_size
        return True

    def begin_pages(self, rows: list[int]) -> list[int]:
        """A short way to `extend` for the usual case: a decode has filled its last page, and the
        pool has enough for everyone. Returns the rows that are not of that kind."""
        table, size, others = self.table, self._page_size, []
        # With a page for every row, and a copy of a shared one, nobody takes an older group's.
        if self.windows or self.pool.num_free < 2 * len(table.owners):
            return rows
        for row in rows:
            group, sequence = table.owners[row]
            if group.spare_pages or table.num_computed.item(row) < len(sequence.pages) * size:
                others.append(row)
                continue
            table.write_page(row, len(sequence.pages), page := self.pool.allocate())
            sequence.pages.append(page)
            table.page_end[row] = len(sequence.pages) * size
        return others

    def extend_by(self, group: SequenceGroup, sequence: Sequence, num_drafts: int) -> int:
        """Free pages for drafts behind the known tokens. Returns how many of them have room."""
        end = self._append_pages(group, sequence, (length := sequence.length) + num_drafts)
        return (self.windows.cover(group, sequence, end) if self.windows else end) - length

    def trim(self, group: SequenceGroup, sequence: Sequence, num_drafts: int) -> None:
        """Take back the pages behind the known tokens and so many drafts."""
        length = min(sequence.length + num_drafts, group.request.max_length - 1)
        rest = sequence.pages[(count := -(-length // self._page_size)) :]
        del sequence.pages[count:]
        if in_slice := sequence.length <= group.slice_end:  # its pages stay reserved
            for page in rest:
                self.pool.uncache(page)
            group.spare_pages += rest
        else:
            self.pool.release(rest)
        if self.windows:
            self.windows.trim(group, sequence, count, keep=in_slice)

    def slide_windows(self, group: SequenceGroup) -> bool:
        """Accepted drafts leave pages behind a window until the next `extend`. True if any went."""
        if not self.windows:
            return False
        num_free = self.windows.pool.num_free
        for sequence in group.unfinished:
            self.windows.slide(sequence, sequence.num_computed)
        return self.windows.pool.num_free > num_free

    def narrow_window(self, group: SequenceGroup, sequence: Sequence) -> None:
        """Between steps: give up every window page that the sequence can do without."""
        if self.windows:
            self.windows.slide(sequence, position := sequence.num_computed)
            if not sequence.is_in_flight:
                self.windows.trim(group, sequence, -(-position // self._page_size), keep=False)

    def keep(self, sequence: Sequence, nodes: list[int]) -> None:
        """Count accepted drafts as computed, and close the gaps between them."""
        size, root = self._page_size, sequence.num_computed - 1
        for depth, node in enumerate(nodes, 1):
            if node != depth:
                if not sequence.pages:  # they have been swapped out: the rest is recomputed
                    return
                source, target = (
                    sequence.pages[at // size] * size + at % size
                    for at in (root + node, root + depth)
                )
                self.pool.uncache(target // size)
                self.move("copy_token", source, target)
                if self.windows:
                    self.windows.copy_token(sequence, root + node, root + depth)
            sequence.num_computed = root + depth + 1

    def fork(self, parent: Sequence, child: Sequence, num_tokens: int) -> None:
        """Put `child` on the parent's first tokens. Whoever writes to a shared page copies it."""
        shared = parent.pages[: num_tokens // self._page_size + 1]
        self.pool.share(shared)
        self.pool.release(reversed(child.pages))
        self.assign(child, shared)
        if self.windows:
            self.windows.fork(parent, child, num_tokens)
        if child.routed and parent.routed:
            child.routed.fork(parent.routed, num_tokens)
        child.num_computed = num_tokens
        self.table.page_end[parent.row] = 0
        self.copy_state(parent.row, child.row)

    def cache_full_pages(self, sequence: Sequence) -> None:
        """Steps run in order, so a prompt's page may be offered as soon as its last token is
        scheduled. The pages of an output are offered when the sequence gives them up."""
        if self._prefix_caching and sequence.pages and sequence.epoch == self.epoch:
            full = min(sequence.num_computed, len(sequence.tokens)) // self._page_size
            if indices := range(sequence.num_cached_pages, full):
                sequence.digest(indices[-1], self._page_size)  # and all before it, in one pass
            for index in indices:
                digest = sequence.digests[index]
                if sequence.routed:
                    digest = sequence.routed.attach(digest, index)
                self.pool.cache(sequence.pages[index], digest)
            if self.windows:
                self.windows.cache(sequence, indices)
            sequence.num_cached_pages = full

    def release_pages(self, group: SequenceGroup, sequence: Sequence) -> None:
        self.cache_full_pages(sequence)
        self.pool.release(reversed(sequence.pages))  # so that a prefix is evicted from its end
        sequence.pages = []
        if group.spare_pages and not any(sibling.pages for sibling in group.sequences):
            self.pool.release(group.spare_pages)
            group.spare_pages = []
        if self.windows:
            self.windows.release(group, sequence)

    def release(self, group: SequenceGroup, sequence: Sequence) -> None:
        """Take back all that a sequence holds. No work of it may be in flight."""
        if sequence.table is None:
            return
        self.release_pages(group, sequence)
        sequence.num_computed_before = max(sequence.num_computed_before, sequence.num_computed)
        self.table.remove(sequence)
        sequence.has_sampled, sequence.snapshot_at, sequence.candidates = False, (), None
        sequence.num_cached_pages = 0

    def take_moves(self) -> list[PageMove]:
        moves, self.moves = self.moves, []
        if self.windows:
            moves += self.windows.moves
            self.windows.moves = []
        return moves

    def cached_prefix(self, group: SequenceGroup) -> list[int]:
        """For a group without pages. A prefix is of use only if its last window and its
        recurrent state are cached too."""
        for sequence in group.sequences:
            if sequence.epoch != self.epoch:
                sequence.epoch, sequence.digests = self.epoch, []
        pages, leader = self._cached_pages(group), group.unfinished[0]
        while pages:
            if self.windows:
                del pages[self.windows.usable_prefix(leader, len(pages)) :]
            if not (self._is_recurrent and pages):
                break
            if leader.digest(len(pages) - 1, self._page_size) in self._snapshots:
                break
            pages.pop()
        return pages

    def _resume(self, group: SequenceGroup, leader: Sequence) -> None:
        """Load the snapshot at the end of the leader's hits. It will save one where it parts from
        other prompts, and one at its own last full page."""
        size = self._page_size
        if leader.num_computed:
            digest = leader.digest(leader.num_computed // size - 1, size)
            self.copy_state(self._snapshots.use(digest), leader.row)
        pages = len(self._cached_pages(group)), (len(group.request.prompt) - 1) // size
        leader.snapshot_at = tuple(count * size for count in pages)

    def _cached_pages(self, group: SequenceGroup) -> list[int]:
        if not self._prefix_caching:
            return []
        # The last token is always computed, for its logits, and so is any that is still to score.
        leader = group.unfinished[0]
        reusable = group.num_scored if group.num_unscored else len(leader.tokens) - 1
        # Neither a recurrent state nor a window can go back to where the others fork.
        if (self._is_recurrent or self.windows) and len(group.unfinished) > 1:
            reusable = min(reusable, len(group.request.prompt) - 1)
        if not (pages := range(reusable // self._page_size)):
            return []
        return self.pool.lookup(leader.digest(page, self._page_size) for page in pages)

    def _append_pages(self, group: SequenceGroup, sequence: Sequence, end: int) -> int:
        """Free pages for the tokens before `end`. Returns how far they reach."""
        pages = sequence.pages
        while (reach := len(pages) * self._page_size) < end:
            if (page := self._take_page(group)) is None:
                return reach
            self.table.write_page(sequence.row, len(pages), page)
            pages.append(page)
        return end

    def _take_page(self, group: SequenceGroup) -> int | None:
        if group.spare_pages:
            return group.spare_pages.pop()
        return self.pool.allocate() if self.pool.num_free else None
