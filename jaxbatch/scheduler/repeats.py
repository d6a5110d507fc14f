"""Lets a plan stand for several steps, where planning each would keep the devices waiting."""

from dataclasses import replace
from statistics import median_high

from jaxbatch.records import Capacity, Plan
from jaxbatch.scheduler.kv_cache.manager import KVCacheManager
from jaxbatch.scheduler.replica import Ready, Work

# Of the mean output so far. A sequence that ends leaves its seat idle for a plan or two, which
# must be little beside its life.
TOKENS_PER_REPEAT = 8


def repeats_wanted(capacity: Capacity, ready: list[Ready]) -> int:
    most = capacity.max_repeats(count := sum(len(r.decodes) for r in ready))
    if not most or any(r.short_of_pages or r.num_decoding > len(r.decodes) for r in ready):
        return 0
    output = sum([s.length - len(g.request.prompt) for r in ready for g, s in r.decodes])
    return min(most, output // (count * TOKENS_PER_REPEAT))


def can_repeat(planned: list[Work]) -> bool:
    """Nobody may be held up who needs the host for the next step: for prefill, a mask or a fork."""
    return all(
        sequence.num_pending
        and not group.request.needs_tokens_on_host
        and (len(group.sequences) == 1 or all(s.has_sampled for s in group.unfinished))
        for group, sequence in planned
    )


def repeated(plan: Plan, planned: list[Work], kv_cache: KVCacheManager, most: int) -> Plan:
    """Each sequence goes as far as its length and the free pages allow."""
    if not planned:
        return plan
    left = [group.max_length - sequence.length for group, sequence in planned]
    most = min(most, median_high(left))  # those that end stay in the steps, as padding
    chunks, repeats = [], []
    for chunk, (group, sequence), wanted in zip(plan.chunks, planned, left):
        # The last token is sampled but not computed, and so needs no room.
        count = kv_cache.extend_by(group, sequence, min(wanted, most) - 1) + 1
        sequence.num_pending += count
        sequence.num_computed += count
        same = sequence.pages is chunk.pages
        chunks.append(chunk if same else chunk._replace(pages=sequence.pages))
        repeats.append(count)
    return replace(plan, chunks=tuple(chunks), repeats=tuple(repeats))
