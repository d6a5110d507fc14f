"""Gives decodes their drafts, and keeps the KV of those that are accepted."""

from collections.abc import Iterator
from typing import Protocol

from jaxbatch.records import Capacity, Chunk, ChunkResult, Draft, Prefix
from jaxbatch.scheduler.replica import Replica, Work
from jaxbatch.scheduler.sequence import Group, Sequence
from jaxbatch.trees import path_of


class Speculator(Protocol):
    @property
    def predicts(self) -> bool:
        """Whether drafts are made by the chunk before, which needs pages for them."""

    def size(self, num_sequences: int, micro_batches: int, crowded: bool) -> int:
        """The most drafts that each sequence of a micro-batch should get now.

        `crowded`: prefill is filling the steps."""

    def draft(self, wanted: list[tuple[Prefix, int]], num_sequences: int) -> list[Draft]:
        """At most so many drafts for each. `num_sequences`: the decodes of the fullest plan."""

    def learn(self, replica: int, seat: int, result: ChunkResult) -> None:
        """What a sequence's chunk has yielded."""


class Drafts:
    """Drafts take only pages that are free, and leave half of a step to prefill."""

    def __init__(self, capacity: Capacity, speculator: Speculator) -> None:
        self.size = capacity.max_drafts  # above 0, decodes wait until the host has their tokens
        self.num_drafted = self.num_accepted = 0
        self._capacity, self._speculator = capacity, speculator
        self._last_backlog = 0

    def attach(
        self, decodes: list[list[Work]], replicas: list[Replica], micro_batches: int, backlog: int
    ) -> int:
        """Sets the `draft` of each replica's decodes. Returns the most tokens that any then has."""
        # A backlog that does not move is waiting for pages.
        before, self._last_backlog = self._last_backlog, backlog
        crowded = min(before, backlog) > 0 and before != backlog
        if not (fullest := max(map(len, decodes))):
            return 0
        self.size = size = self._speculator.size(fullest, micro_batches, crowded)
        free = self._capacity.buckets[-1] - fullest
        room = min(free - min(backlog, free // 2), self._capacity.max_plan_drafts)
        if size == 0 or room <= 0:
            return fullest
        granted = [g for pair in zip(replicas, decodes) for g in _reserve(*pair, size, room)]
        wanted = [(_prefix(group, sequence), count) for group, sequence, count in granted]
        drafts = self._speculator.draft(wanted, fullest) if wanted else []
        totals = list(map(len, decodes))
        for (group, sequence, _), draft in zip(granted, drafts):
            sequence.draft = draft if draft.tokens else None
            self.num_drafted += len(draft.tokens)
            totals[group.replica] += len(draft.tokens)
            replicas[group.replica].kv_cache.trim(group, sequence, len(draft.tokens))
        return max(totals)

    def ahead(self, replica: Replica, group: Group, sequence: Sequence) -> int:
        """For a chunk that samples: see `Chunk.ahead`. All but the last draft are computed."""
        if not (self.size and self._speculator.predicts) or group.request.searches_beams:
            return 0
        own = len(sequence.draft.tokens) if sequence.draft else 0
        wanted = min(own + self.size - 1, group.max_length - 1 - sequence.length)
        return 1 + replica.kv_cache.extend_by(group, sequence, wanted) - own

    def settle(
        self, replica: Replica, group: Group, sequence: Sequence, chunk: Chunk, result: ChunkResult
    ) -> None:
        """A chunk has sampled tokens, which the sequence now has."""
        self._speculator.learn(group.replica, chunk.seat, result)
        if chunk.tree:
            tokens = result.tokens
            sequence.draft, sequence.accepted = None, tuple(tokens)
            self.num_accepted += len(tokens) - 1
            replica.kv_cache.keep(sequence, path_of(chunk.tree, chunk.drafts, tokens)[1:])
            replica.kv_cache.trim(group, sequence, 0)


def _reserve(
    replica: Replica, decodes: list[Work], size: int, room: int
) -> Iterator[tuple[Group, Sequence, int]]:
    """Shares out the `room`, and reserves pages for each share."""
    able = [
        (group, sequence)
        for group, sequence in decodes
        if sequence.has_sampled and not sequence.num_pending and not group.request.searches_beams
    ]
    for index, (group, sequence) in enumerate(able):
        # Only up to its full length is a request sure to fit the pool, and its page table.
        left, share = group.max_length - 1 - sequence.length, -(-room // (len(able) - index))
        if count := replica.kv_cache.extend_by(group, sequence, min(size, left, share)):
            room -= count
            yield group, sequence, count


def _prefix(group: Group, sequence: Sequence) -> Prefix:
    assert sequence.seat is not None
    where = group.request, sequence.index, group.replica, sequence.seat
    return Prefix(*where, sequence.tokens, sequence.pages, sequence.digest)
