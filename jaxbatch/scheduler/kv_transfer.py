"""The groups whose prompts another host computes, into pages that are reserved here."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from jaxbatch.records import ChunkResult, PageData, PageMove
from jaxbatch.scheduler.kv_cache.manager import KVCacheManager
from jaxbatch.scheduler.sequence import Group

# No more pages enter the pools before one step once this is reached. They delay the step, and
# travel with its plans in one message.
IMPORT_BYTES = 128 << 20


@dataclass(eq=False, slots=True)
class KVTransfer:
    """Whoever talks to the other host appends to `pages`, in order, and then sets the rest."""

    group: Group
    next_page: int  # all before it are in the pool
    pages: deque[PageData] = field(default_factory=deque)
    slot: PageData = ()  # if the model has slots
    result: ChunkResult | None = None  # of the whole prompt
    host: Any = None
    losses: list[str] = field(default_factory=list)  # why each earlier host did not finish it


class KVTransfers:
    def __init__(self, page_size: int, max_pages: int) -> None:
        """`max_pages`: what the other hosts have room for. A longer prompt is computed here."""
        self.open: dict[int, KVTransfer] = {}  # by request id, oldest first
        self.num_tokens = 0
        self._page_size, self._max_tokens = page_size, max_pages * page_size

    def offer(self, group: Group) -> bool:
        """Take a group that has its pages, unless it has begun here or has little left to do."""
        leader, length = group.sequences[0], len(group.request.prompt)
        if group.request.needs_tokens_on_host:
            return False  # its first token is not one that another host can sample
        begun = group.num_scored or leader.chunks_in_flight or leader.num_computed_before
        least = self._page_size if leader.num_computed else 1
        if begun or leader.num_computed % self._page_size or leader.length > length:
            return False
        if leader.finished or leader.num_uncomputed <= least or length > self._max_tokens:
            return False
        group.away = True
        self.open[group.request.id] = KVTransfer(group, leader.num_computed // self._page_size)
        return True

    def cancel(self, group: Group) -> None:
        group.away = False
        self.open.pop(group.request.id, None)

    def receive(self, kv_cache: list[KVCacheManager]) -> list[KVTransfer]:
        """Move what has arrived into the replicas' pools. Returns the hand-offs that are whole."""
        allowance, whole = IMPORT_BYTES, []
        for handoff in list(self.open.values()):
            group, leader = handoff.group, handoff.group.sequences[0]
            own = kv_cache[group.replica]
            while handoff.pages and allowance > 0:
                data = handoff.pages.popleft()
                own.moves.append(PageMove("import", 0, leader.pages[handoff.next_page], data))
                handoff.next_page += 1
                allowance -= sum(array.nbytes for array in data)
            if handoff.result and handoff.next_page == len(leader.pages) and allowance > 0:
                self.num_tokens += leader.num_uncomputed
                leader.num_computed = leader.length
                leader.tokens += handoff.result.tokens
                group.num_scored = group.num_reported = len(handoff.result.prompt_scores)
                own.cache_full_pages(leader)
                if handoff.slot and leader.seat is not None:
                    own.moves.append(PageMove("import_slot", 0, leader.seat, handoff.slot))
                    allowance -= sum(array.nbytes for array in handoff.slot)
                leader.stops = ()
                own.after(group, leader)
                self.cancel(group)
                whole.append(handoff)
        return whole
