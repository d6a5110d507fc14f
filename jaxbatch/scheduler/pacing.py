"""Chooses how many tokens enter the pipeline in each step."""

import math
from bisect import bisect_left, bisect_right
from collections import deque

from jaxbatch.records import Capacity

MAX_ROUNDS = 12  # through the pipeline, over which a backlog of prefill is spread
DECODES_PER_IDLE_STEP = 32  # free rows stay empty for at most one step for each so many decodes
STEP_OVERHEAD = 128  # about what a step costs beside its tokens, in tokens


class Pacer:
    """All stages and replicas run one bucket, that of the largest micro-batch among them. So each
    change of size pads the others, and prefill is let in as a steady stream beside the decodes."""

    def __init__(self, capacity: Capacity) -> None:
        self._buckets, self._replicas = capacity.buckets, capacity.num_replicas
        self._recent: deque[int] = deque()
        self._peak = 0  # of the backlog, since it was last cleared
        self._idle_steps = self._idle_tokens = 0  # that `gathers` has cost since the last admission

    def reset(self) -> None:
        """The pipeline is empty."""
        self._recent.clear()
        self._peak = 0

    def record(self, num_tokens: int) -> None:
        """The largest micro-batch of a step."""
        self._recent.append(num_tokens)

    def gathers(self, decodes: int, backlog: int, free_rows: int) -> bool:
        """Whether the prompts that could have the free rows should wait for more rows to be free.

        One short prompt would raise a full batch to the next bucket, and leave most of that as
        padding. Waiting pays while another such prompt would fit, and while the tokens that the
        empty rows have not sampled are fewer than that padding."""
        bucket = self._at_least(decodes + backlog)
        padding = bucket - decodes - backlog if bucket > self._at_least(decodes) else 0
        self._idle_steps += 1
        self._idle_tokens += free_rows
        pays = backlog / free_rows <= padding and self._idle_tokens <= padding
        return pays and self._idle_steps <= decodes // DECODES_PER_IDLE_STEP

    def end_gathering(self) -> None:
        self._idle_steps = self._idle_tokens = 0

    def budget(self, decodes: int, backlog: int, stages: int) -> int:
        """For a micro-batch's share of decodes, and all the prefill that its replica could do."""
        largest = self._buckets[-1]
        while len(self._recent) > max(1, stages - 1):
            self._recent.popleft()
        if stages == self._replicas == 1:
            # Most of the prefill ends on a bucket, and its rest rides with the next decodes.
            bucket = self._at_most(decodes + backlog)
            return bucket if decodes and bucket > decodes + backlog / 2 else largest
        if not decodes and stages == 1:
            return largest
        if not decodes and not any(self._recent):
            # Smaller chunks fill and drain the pipeline sooner, but take more steps.
            best = math.sqrt(STEP_OVERHEAD * backlog / (stages - 1))
            return self._at_least(min(backlog / stages, best))
        held = self._at_least(max(self._recent, default=0))
        if decodes:  # the size is held while the backlog can fill it for a whole round
            held = min(held, self._at_most(decodes + math.ceil(backlog / stages)))
        self._peak = backlog and max(self._peak, backlog)
        pace = min(backlog, self._peak / (MAX_ROUNDS * stages))
        return max(held, self._at_least(decodes + pace))

    def _at_least(self, count: float) -> int:
        return self._buckets[min(bisect_left(self._buckets, count), len(self._buckets) - 1)]

    def _at_most(self, count: int) -> int:
        return self._buckets[max(bisect_right(self._buckets, count) - 1, 0)]
