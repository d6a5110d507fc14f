"""Notices a thread that has waited too long, as it does for a device that hangs."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache

from jaxbatch.errors import EngineError

_POLL_SECONDS = 0.25
_deadlines: dict[object, tuple[float, Callable[[], None]]] = {}
_wanted = threading.Event()  # set whenever a deadline is added
_clock = 0.0  # counts the watch's own ticks, so it stands still while the job is suspended


class Hang(EngineError):
    """A step has outlasted `step_timeout`."""


def watching(seconds: float, on_hang: Callable[[Hang], None]) -> AbstractContextManager[None]:
    """If the block takes longer, another thread calls `on_hang`. The block is not interrupted."""
    return nullcontext() if seconds == math.inf else _watching(seconds, on_hang)


@contextmanager
def _watching(seconds: float, on_hang: Callable[[Hang], None]) -> Iterator[None]:
    _start()
    key = object()
    message = f"a step has not ended within step_timeout={seconds:g} s: a device may hang"
    try:
        _deadlines[key] = _clock + seconds, lambda: on_hang(Hang(message))
        _wanted.set()
        yield
    finally:
        _deadlines.pop(key, None)


def watched(
    steps: Iterable[None], seconds: float, on_hang: Callable[[Hang], None]
) -> Iterator[None]:
    """Iterates over `steps`, and applies `watching` to each of them."""
    remaining = iter(steps)
    while True:
        with watching(seconds, on_hang):
            if next(remaining, True):
                return
        yield


@cache
def _start() -> None:
    """The thread never ends: engines still work while Python exits, when none can be started."""
    with suppress(RuntimeError):
        threading.Thread(target=_watch, name="jaxbatch-watchdog", daemon=True).start()


def _watch() -> None:
    global _clock
    while _wanted.wait():
        _wanted.clear()
        while _deadlines:
            time.sleep(_POLL_SECONDS)
            _clock += _POLL_SECONDS
            _call_overdue()


def _call_overdue() -> None:
    for key, (deadline, call) in _deadlines.copy().items():
        if deadline < _clock and _deadlines.pop(key, None) is not None:
            try:
                threading.Thread(target=call, daemon=True).start()
            except RuntimeError:  # Python is exiting
                call()
