"""Measures the wire and the codec, and says whether compression pays."""

import math
import statistics
import time
from collections import deque
from dataclasses import dataclass
from functools import cache
from typing import Literal

import ml_dtypes
import numpy as np

from jaxbatch.distributed.transport import codec

type Compression = Literal["auto", "on", "off"]

FASTEST = 1e10  # bytes/s; what a wire too fast to time is said to carry
MIN_TIMED = 2048  # bytes; a smaller frame says nothing about the rate
SAMPLE_BYTES, SAMPLE_SECONDS = 1 << 16, 0.03  # either completes a sample
DRIFT = 1e-4  # how fast two hosts' clocks may part
JITTER = 1e-4  # seconds that a frame may lose in the two kernels
HOLD = 2.0  # seconds


@dataclass
class _Transfer:
    size: int
    start: float
    end: float


class Meter:
    """The rate of the wire, seen from its receiving end.

    The sender cannot time a frame that fits in its socket buffer. Nor is the time from a frame's
    first byte to its last enough: a shaper holds a small frame back and lets it through whole.
    So a frame's time runs from when it would have arrived if it were empty, or from the end of
    the frame before it, to its last byte.
    """

    def __init__(self) -> None:
        self.rate: float | None = None  # bytes/s
        # The least time from the peer's clock to ours: the wire's delay plus the clocks' offset.
        self.lag = math.inf
        self._lag_time = 0.0
        self._last: _Transfer | None = None  # not yet counted
        self._free_at = -math.inf
        self._bytes, self._seconds = 0, 0.0
        self._samples: deque[float] = deque(maxlen=9)

    def began(self, sent: float, arrived: float) -> None:
        """A header has come. `sent` is by the peer's clock."""
        self.lag = min(self.lag + DRIFT * abs(arrived - self._lag_time), arrived - sent)
        self._lag_time = arrived
        if last := self._last:
            if arrived - last.end < 1e-5:
                # The kernel merges unread packets and keeps the time of the later one.
                last.start = max(last.start, sent + self.lag + JITTER)
            else:
                self._count()

    def ended(self, size: int, sent: float, arrived: float) -> None:
        """The frame's last byte has come."""
        if size >= MIN_TIMED:
            self._count()
            self._last = _Transfer(size, max(self._free_at, sent + self.lag + JITTER), arrived)
            self._free_at = arrived

    def _count(self) -> None:
        if last := self._last:
            self._last = None
            self._bytes += last.size
            self._seconds += max(last.end - last.start, last.size / FASTEST)
        if self._bytes >= SAMPLE_BYTES or self._seconds >= SAMPLE_SECONDS:
            self._samples.append(self._bytes / self._seconds)
            self._bytes, self._seconds = 0, 0.0
            self.rate = statistics.median_high(self._samples)


class Chooser:
    """Once the wire has been slow, `auto` compresses for `HOLD` seconds more.

    A shaper passes traffic at full speed while it stays under the limit. So compression itself
    can make the wire look fast, and would otherwise turn itself off at once.
    """

    def __init__(self) -> None:
        self._until = -math.inf

    def compress(self, compression: Compression, rate: float | None) -> bool:
        if compression != "auto":
            return compression == "on"
        now = time.monotonic()
        if rate is not None and rate < break_even_rate():
            self._until = now + HOLD
        return now <= self._until


@cache
def break_even_rate() -> float:
    """The wire rate at which this core takes as long to encode bytes as the wire is spared."""
    sample = np.random.default_rng(0).standard_normal(1 << 17).astype(ml_dtypes.bfloat16)
    seconds = math.inf
    for _ in range(5):
        start = time.perf_counter()
        parts = codec.encode_parts(sample, compress=True)
        seconds = min(seconds, time.perf_counter() - start)
    return (sample.nbytes - sum(map(len, parts))) / seconds
