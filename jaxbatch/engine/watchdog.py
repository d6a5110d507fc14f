"""Notices a thread that has waited too long, as it does for a device that hangs."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from jaxbatch.errors import EngineError

_POLL_SECONDS = 0.25
_lock = threading.RLock()  # guards the two below
_deadlines: dict[object, tuple[float, Callable[[], None]]] = {}
_thread: threading.Thread | None = None  # runs while there are deadlines


class Hang(EngineError):
    @classmethod
    def of(cls, seconds: float) -> "Hang":
        return cls(f"a step has not ended within step_timeout={seconds:g} s: a device may hang")


@contextmanager
def watching(seconds: float, on_hang: Callable[[Hang], None]) -> Iterator[None]:
    """If the block takes longer, another thread calls `on_hang`. The block is not interrupted."""
    global _thread
    key = object()
    try:
        with _lock:
            _deadlines[key] = time.monotonic() + seconds, lambda: on_hang(Hang.of(seconds))
            if _thread is None:
                _thread = threading.Thread(target=_watch, name="jaxbatch-watchdog", daemon=True)
                _thread.start()
        yield
    finally:
        _deadlines.pop(key, None)


def watched(
    steps: Iterable[None], seconds: float, on_hang: Callable[[Hang], None]
) -> Iterator[None]:
    """The same for each step of an iteration."""
    remaining = iter(steps)
    while True:
        with watching(seconds, on_hang):
            if next(remaining, True):
                return
        yield


def _watch() -> None:
    global _thread
    while True:
        time.sleep(_POLL_SECONDS)
        with _lock:
            if not _deadlines:
                _thread = None
                return
        _call_overdue()


def _call_overdue() -> None:
    for key, (deadline, call) in _deadlines.copy().items():
        if deadline < time.monotonic() and _deadlines.pop(key, None) is not None:
            threading.Thread(target=call, daemon=True).start()
