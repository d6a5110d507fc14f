"""Packs each stage's plan into a flat array of static size, and reads it back on the device."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from jaxbatch.kernels.attention import BatchBounds, RaggedBatch
from jaxbatch.records import ON_DEVICE, Chunk, Plans
from jaxbatch.trees import masks


def bucket_sizes(largest: int, smallest: int = 1) -> tuple[int, ...]:
    """Powers of two, and from 24 on the sizes halfway between them."""
    powers = [1 << n for n in range(largest.bit_length())]
    sizes = {*powers, *(size * 3 // 2 for size in powers if size >= 16)}
    return (*sorted(size for size in sizes if smallest <= size < largest), largest)


def step_parts(bucket: int, overlap_from: int | None) -> tuple[int, ...]:
    """A bucket has a step program for each of these numbers of parts."""
    halves = overlap_from is not None and bucket >= overlap_from and bucket % 2 == 0
    return (1, 2) if halves else (1,)


def thinned(buckets: tuple[int, ...], overlap_from: int | None, most: int) -> tuple[int, ...]:
    """Few enough for `most` step programs. Halfway sizes go first, and of those the small ones,
    whose padding costs little beside reading the weights."""
    kept = list(buckets)
    for size in sorted(buckets[:-1], key=lambda size: (size.bit_count() == 1, size)):
        if sum(len(step_parts(bucket, overlap_from)) for bucket in kept) > most:
            kept.remove(size)
    return tuple(kept)


def bucket_for(count: int, buckets: tuple[int, ...]) -> int:
    return buckets[bisect_left(buckets, count)]


class MicroBatch(NamedTuple):
    """Views of a stage's packed array, NumPy's on the host and JAX's on the device."""

    # [tokens] Those that enter the first stage, for all help to embed them. ~seat: its last token.
    tokens: Any
    tree_mask: Any  # [tokens], or [0] if drafts never branch
    query_lens: Any  # [sequences]
    context_lens: Any  # [sequences]
    seats: Any  # [sequences], or [0] without slots
    committed_lens: Any  # the same: the context without its tentative tokens
    page_table: Any  # [sequences, pages], or [sequences, 0] with slots

    @classmethod
    def view(cls, packed: Any, bounds: BatchBounds) -> "MicroBatch":
        *fields, table = [packed[field] for field in _fields(bounds)]
        return cls._make([*fields, table.reshape(bounds.sequences, len(table) // bounds.sequences)])

    def split(self, num_parts: int) -> list[Any]:
        """Into `RaggedBatch`es of equal size, each as if the later ones were not there yet.

        Only prefill is split, so there are no drafts in the parts.
        """
        if num_parts == 1:
            mask = self.tree_mask if len(self.tree_mask) else None
            return [RaggedBatch(self.query_lens, self.context_lens, self.page_table, mask)]
        size, ends, parts = len(self.tokens) // num_parts, self.query_lens.cumsum(), []
        for first in range(0, len(self.tokens), size):
            part_ends = ends.clip(first, first + size)
            lens = part_ends - (ends - self.query_lens).clip(first, first + size)
            contexts = (self.context_lens - (ends - part_ends)) * (lens > 0)
            parts.append(RaggedBatch(lens, contexts, self.page_table))
        return parts


@cache
def _fields(bounds: BatchBounds) -> list[slice]:
    pages = 0 if bounds.seated else -(-bounds.max_context // bounds.page_size)
    tokens, sequences = bounds.tokens, bounds.sequences
    by_sequence = [sequences] * 2 + [sequences * bounds.seated] * 2
    sizes = [tokens, tokens * bounds.masked, *by_sequence, sequences * pages]
    return [slice(*pair) for pair in pairwise(accumulate(sizes, initial=0))]


def pack(stages: Sequence[Plans], bounds: BatchBounds) -> np.ndarray:  # [replicas, stages, ints]
    packed = np.zeros((len(stages[0]), len(stages), _fields(bounds)[-1].stop), np.int32)
    for lanes, plans in zip(packed, zip(*stages)):
        tokens = [~c.seat if t == ON_DEVICE else t for c in plans[0].chunks for t in c.tokens]
        lanes[:, : len(tokens)] = tokens
        for lane, plan in zip(lanes, plans):
            _fill(MicroBatch.view(lane, bounds), plan.chunks, bounds)
    return packed


def _fill(batch: MicroBatch, chunks: tuple[Chunk, ...], bounds: BatchBounds) -> None:
    count = len(chunks)
    batch.query_lens[:count] = [len(chunk.tokens) for chunk in chunks]
    batch.context_lens[:count] = [chunk.start + len(chunk.tokens) for chunk in chunks]
    if bounds.seated:
        batch.seats[:count] = [chunk.seat for chunk in chunks]
        batch.committed_lens[:count] = [c.start + len(c.tokens) - c.num_speculative for c in chunks]
    elif chunks:
        pages = [chunk.pages for chunk in chunks]
        width = max(sizes := list(map(len, pages)))
        used = np.arange(width) < np.array(sizes)[:, None]
        batch.page_table[:count, :width][used] = np.fromiter(chain(*pages), np.int32, sum(sizes))
    for chunk, end in zip(chunks, batch.query_lens.cumsum()) if bounds.masked else ():
        if chunk.tree:
            batch.tree_mask[end - chunk.num_rows : end] = masks(chunk.tree)[-chunk.num_rows :]
