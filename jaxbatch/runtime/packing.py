"""Packs each stage's plan into a flat array of static size, and reads it back on the device."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from jaxbatch.kernels.attention import BatchBounds, RaggedBatch
from jaxbatch.plan import ON_DEVICE, Plans
from jaxbatch.trees import masks


def bucket_sizes(largest: int) -> tuple[int, ...]:
    """Powers of two, and from 24 on the sizes halfway between them."""
    powers = [1 << n for n in range(largest.bit_length())]
    sizes = {*powers, *(size * 3 // 2 for size in powers if size >= 16)}
    return (*sorted(size for size in sizes if size < largest), largest)


def bucket_for(count: int, buckets: tuple[int, ...]) -> int:
    return buckets[bisect_left(buckets, count)]


class MicroBatch(NamedTuple):
    """Views of a stage's packed array, NumPy's on the host and JAX's on the device."""

    # [tokens] Those that enter the first stage, for all help to embed them. ~seat: its last token.
    tokens: Any
    tree_mask: Any  # [tokens], or [0] if drafts never branch
    query_lens: Any  # [sequences]
    context_lens: Any  # [sequences]
    page_table: Any  # [sequences, pages]

    @classmethod
    def view(cls, packed: Any, bounds: BatchBounds) -> "MicroBatch":
        ends = list(accumulate(_field_sizes(bounds)))
        *fields, table = (packed[start:end] for start, end in zip([0, *ends], ends))
        return cls._make([*fields, table.reshape(bounds.sequences, -1)])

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


def _field_sizes(bounds: BatchBounds) -> list[int]:
    pages = -(-bounds.max_context // bounds.page_size)
    tokens, sequences = bounds.tokens, bounds.sequences
    return [tokens, tokens * bounds.masked, sequences, sequences, sequences * pages]


def pack(stages: Sequence[Plans], bounds: BatchBounds) -> np.ndarray:  # [replicas, stages, ints]
    packed = np.zeros((len(stages[0]), len(stages), sum(_field_sizes(bounds))), np.int32)
    for lanes, plans in zip(packed, zip(*stages)):
        tokens = [~c.seat if t == ON_DEVICE else t for c in plans[0].chunks for t in c.tokens]
        lanes[:, : len(tokens)] = tokens
        for lane, plan in zip(lanes, plans):
            batch, chunks = MicroBatch.view(lane, bounds), plan.chunks
            batch.query_lens[: len(chunks)] = [len(chunk.tokens) for chunk in chunks]
            batch.context_lens[: len(chunks)] = [c.start + len(c.tokens) for c in chunks]
            for row, chunk in enumerate(chunks):
                batch.page_table[row, : len(chunk.pages)] = chunk.pages
            for chunk, end in zip(chunks, batch.query_lens.cumsum()) if bounds.masked else ():
                if chunk.tree:
                    batch.tree_mask[end - chunk.num_rows : end] = masks(chunk.tree)[
                        -chunk.num_rows :
                    ]
    return packed
