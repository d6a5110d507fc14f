"""The sizes to which micro-batches are padded. Each has a program of its own."""

from bisect import bisect_left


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
