"""Gives decodes their drafts, and keeps the KV of those that are accepted."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from jaxbatch.records import Capacity, Draft
from jaxbatch.scheduler.kv_cache.manager import KVCacheManager
from jaxbatch.scheduler.sequence import Sequence, SequenceGroup
from jaxbatch.trees import Tree


class Speculator(Protocol):
    @property
    def predicts(self) -> bool:
        """Whether drafts are made by the chunk before, which needs pages for them."""

    def size(self, num_sequences: int, micro_batches: int, crowded: bool) -> int:
        """The most drafts that each sequence of a micro-batch should get now.

        `crowded`: prefill is filling the steps."""

    def draft(self, wanted: list[tuple[Sequence, int]]) -> list[Draft]:
        """At most so many drafts for each. Its pages have room for them."""

    def learn(self, tree: Tree, path: list[int]) -> None:
        """The nodes of a tree that were accepted, from the root on."""


class Drafts:
    """Drafts take only pages that are free, and leave half of a step to prefill."""

    def __init__(self, capacity: Capacity, speculator: Speculator) -> None:
        self.size = capacity.max_drafts  # above 0, decodes wait until the host has their tokens
        self.num_drafted = self.num_accepted = 0
        self._capacity, self._speculator = capacity, speculator
        self._last_backlog = 0

    @property
    def needs_predictions(self) -> bool:
        return self.size > 0 and self._speculator.predicts

    def attach(
        self, decodes: list[tuple[KVCacheManager, np.ndarray]], micro_batches: int, backlog: int
    ) -> int:
        """Sets the `draft` of each replica's rows. Returns the most tokens that any then has."""
        # A backlog that does not move is waiting for pages.
        before, self._last_backlog = self._last_backlog, backlog
        crowded = min(before, backlog) > 0 and before != backlog
        totals = [len(rows) for _, rows in decodes]
        if not (fullest := max(totals)):
            return 0
        self.size = size = self._speculator.size(fullest, micro_batches, crowded)
        free = self._capacity.buckets[-1] - fullest
        room = min(free - min(backlog, free // 2), self._capacity.max_step_drafts)
        if size == 0 or room <= 0:
            return fullest
        granted = [share for pair in decodes for share in _reserve(*pair, size, room)]
        wanted = [(sequence, count) for _, sequence, count in granted]
        drafts = self._speculator.draft(wanted) if wanted else []
        for (group, sequence, _), draft in zip(granted, drafts):
            kv_cache = decodes[group.replica][0]
            if draft.tokens:
                sequence.draft = draft
                kv_cache.table.waiting_rows.add(sequence.row)
            self.num_drafted += len(draft.tokens)
            totals[group.replica] += len(draft.tokens)
            kv_cache.trim(group, sequence, len(draft.tokens))
        return max(totals)

    def reserve_predictions(
        self, kv_cache: KVCacheManager, group: SequenceGroup, sequence: Sequence
    ) -> int:
        """For a chunk that samples: see `Chunk.num_predicted`. All but the last are computed."""
        if group.request.searches_beams:
            return 0
        own = len(sequence.draft.tokens) if sequence.draft else 0
        wanted = min(own + self.size - 1, group.request.max_length - 1 - sequence.length)
        return 1 + kv_cache.extend_by(group, sequence, wanted) - own

    def settle(
        self, kv_cache: KVCacheManager, group: SequenceGroup, sequence: Sequence, path: list[int]
    ) -> None:
        """The sequence has gained a token for each node of the `path` through its draft."""
        assert sequence.draft is not None
        self._speculator.learn(sequence.draft.tree, path)
        self.num_accepted += len(path) - 1
        sequence.draft = None
        if not group.request.needs_tokens_on_host:
            kv_cache.table.waiting_rows.remove(sequence.row)
        kv_cache.keep(sequence, path[1:])
        kv_cache.trim(group, sequence, 0)


def _reserve(
    kv_cache: KVCacheManager, rows: np.ndarray, size: int, room: int
) -> Iterator[tuple[SequenceGroup, Sequence, int]]:
    """Shares out the `room`, and reserves pages for each share."""
    table = kv_cache.table
    known = (table.owners[row] for row in rows[~table.is_pending(rows)].tolist())
    able = [(group, sequence) for group, sequence in known if not group.request.searches_beams]
    for index, (group, sequence) in enumerate(able):
        # Only up to its full length is a request sure to fit the pool, and its block table.
        left = group.request.max_length - 1 - len(sequence.tokens)
        share = -(-room // (len(able) - index))
        if count := kv_cache.extend_by(group, sequence, min(size, left, share)):
            room -= count
            yield group, sequence, count
