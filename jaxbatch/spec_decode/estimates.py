"""Measured times and rates. What is not measured again grows hopeful, and so is tried again."""

import statistics
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence

_SAMPLES = 5  # of each size; their median counts
_STALE = 64  # steps after which a new sample replaces the old ones
_HALF_LIFE = 2000  # steps in which a time that is not measured halves, once
_PRIOR = 0.5  # the trials that a prior counts for
_MOST_TRIALS = 48  # so that a rate follows a change of text
_MEMORY = 0.99  # the share of the trials that a rate keeps at each step


class Times:
    """How long something takes, by its size in tokens."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._latest: dict[int, tuple[float, int]] = {}  # the median, and when it was taken
        self._now = 0

    def __bool__(self) -> bool:
        return bool(self._latest)

    def age(self) -> None:
        self._now += 1

    def record(self, size: int, seconds: float) -> None:
        if size not in self._latest or self._now - self._latest[size][1] > _STALE:
            self._samples[size] = deque(maxlen=_SAMPLES)
        self._samples[size].append(seconds)
        self._latest[size] = statistics.median_low(self._samples[size]), self._now

    def measured(self, size: int) -> float | None:
        return self._latest[size][0] * self._hope(size) if size in self._latest else None

    def estimates(self, sizes: Sequence[int]) -> list[float]:
        """What is not measured takes the least that is plausible: as long as a smaller size, and as
        long for each token as a larger. But at most twice the largest size is taken to be free."""
        known = sorted(self._latest)
        times = [self._latest[size][0] for size in known]
        for index in reversed(range(len(known) - 1)):  # a stall must not bar a size for good
            times[index] = min(times[index], times[index + 1] * 1.25)
        for index in range(1, len(known)):
            times[index] = min(times[index], times[index - 1] * known[index] / known[index - 1])
        times = [seconds * self._hope(size) for seconds, size in zip(times, known)]

        def estimate(size: int) -> float:
            if (index := bisect_left(known, size)) == len(known):
                return times[-1] * max(1, size / known[-1] / 2)
            if known[index] == size:
                return times[index]
            return max(times[index - 1] if index else 0, times[index] * size / known[index])

        return list(map(estimate, sizes))

    def _hope(self, size: int) -> float:
        return max(0.5 ** ((self._now - self._latest[size][1]) / _HALF_LIFE), 0.5)


class Rates:
    """How often drafts of several kinds are accepted."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._hits, self._trials = [0.0] * len(priors), [0.0] * len(priors)

    def age(self) -> None:
        self._hits = [hits * _MEMORY for hits in self._hits]
        self._trials = [trials * _MEMORY for trials in self._trials]

    def record(self, kind: int, accepted: bool) -> None:
        kept = min(1, _MOST_TRIALS / (self._trials[kind] + 1))
        self._hits[kind] = (self._hits[kind] + accepted) * kept
        self._trials[kind] = (self._trials[kind] + 1) * kept

    def __iter__(self) -> Iterator[float]:
        return map(self.__getitem__, range(len(self._priors)))

    def __getitem__(self, kind: int) -> float:
        return (self._hits[kind] + _PRIOR * self._priors[kind]) / (self._trials[kind] + _PRIOR)
