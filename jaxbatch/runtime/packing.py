"""Packs a plan into one flat array of static size, and reads it back on the device."""

from bisect import bisect_left
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from jaxbatch.kernels.attention import BatchBounds
from jaxbatch.plan import Chunk


def bucket_sizes(largest: int) -> tuple[int, ...]:
    """Powers of two, and from 24 on the sizes halfway between them."""
    powers = [1 << n for n in range(largest.bit_length())]
    sizes = {*powers, *(size * 3 // 2 for size in powers if size >= 16)}
    return (*sorted(size for size in sizes if size < largest), largest)


def bucket_for(count: int, buckets: tuple[int, ...]) -> int:
    return buckets[bisect_left(buckets, count)]


class MicroBatch(NamedTuple):
    """Views of the packed array, NumPy's on the host and JAX's on the device."""

    tokens: Any  # [tokens] ids, or ON_DEVICE
    seats: Any  # [sequences]
    query_lens: Any  # [sequences]
    context_lens: Any  # [sequences]
    page_table: Any  # [sequences, pages]

    @classmethod
    def view(cls, packed: Any, bounds: BatchBounds) -> "MicroBatch":
        ends = list(accumulate(_field_sizes(bounds)))
        *fields, table = (packed[start:end] for start, end in zip([0, *ends], ends))
        return cls._make([*fields, table.reshape(bounds.sequences, -1)])


def _field_sizes(bounds: BatchBounds) -> list[int]:
    pages = -(-bounds.max_context // bounds.page_size)
    return [bounds.tokens, *[bounds.sequences] * 3, bounds.sequences * pages]


def pack(chunks: tuple[Chunk, ...], bounds: BatchBounds) -> np.ndarray:
    packed = np.zeros(sum(_field_sizes(bounds)), np.int32)
    batch, rows = MicroBatch.view(packed, bounds), len(chunks)
    tokens = list(chain.from_iterable(chunk.tokens for chunk in chunks))
    batch.tokens[: len(tokens)] = tokens
    batch.seats[:rows] = [chunk.seat for chunk in chunks]
    batch.query_lens[:rows] = [len(chunk.tokens) for chunk in chunks]
    batch.context_lens[:rows] = [chunk.start + len(chunk.tokens) for chunk in chunks]
    for row, chunk in enumerate(chunks):
        batch.page_table[row, : len(chunk.pages)] = chunk.pages
    return packed
