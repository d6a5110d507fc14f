"""Keeps a session with workers: when it is lost, another is opened in the background."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from jaxbatch.distributed.workers.remote import Remote, WorkerGroup
from jaxbatch.errors import EngineError

MOST_LOSSES = 4  # after so many without a token between them, the request is blamed
_DIAL_SECONDS = 3.0
_PAUSE_SECONDS = 1.0
_ABSENCE_SECONDS = 1.0  # if `wait` was not called for this long, the timeout starts anew

logger = logging.getLogger(__name__)


class Unreachable(EngineError):
    """The requests that wait for a worker fail. Later ones will find it if it returns."""


class Session(Protocol):
    @property
    def failure(self) -> BaseException | None: ...

    def close(self) -> None: ...


class Rejoining[S: Session]:
    def __init__(
        self, group: WorkerGroup, start: Callable[[list[Remote]], S], remotes: list[Remote]
    ) -> None:
        self.session: S | None = start(remotes)
        self.group, self.rejoins = group, 0
        self._start, self._timeout = start, group.timeout
        self._problem: BaseException | None = None
        self._loss: BaseException | None = None  # of the last session
        self._loading: list[Remote] = []  # reconnected and loading, which is not timed
        self._losses, self._waited, self._asked = 0, 0.0, 0.0
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def take_loss(self) -> BaseException | None:
        """Returns the session's failure, once, and begins to open another in the background."""
        if self.session is None or (failure := self.session.failure) is None:
            return None
        logger.warning("%s; waiting up to %g s for it", failure, self._timeout)
        self.session.close()
        self.session, self._problem, self._loss = None, failure, failure
        self._losses, self._waited = self._losses + 1, 0.0
        self._reopen_later()
        return failure

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Ends the session, so that the block has the workers to itself, and then opens another."""
        self.close(patience=None)
        self.session = None
        self._closed.clear()
        try:
            yield
        finally:
            self._losses, self._waited = 0, 0.0
            if not self._open():
                self._reopen_later()

    def made_progress(self) -> None:
        self._losses = 0

    def wait(self) -> S | None:
        """The session, or None. Poll this: the time between calls counts towards the timeout."""
        if self._losses >= MOST_LOSSES:
            self._losses = 0
            raise Unreachable(f"{self._problem}, {MOST_LOSSES} times in a row")
        if session := self.session:
            return session
        passed, self._asked = time.monotonic() - self._asked, time.monotonic()
        if passed > _ABSENCE_SECONDS:
            self._waited = 0.0
        elif not self._loading:
            self._waited += passed
        if self._waited > self._timeout:
            reasons = dict.fromkeys(str(each) for each in (self._loss, self._problem) if each)
            raise Unreachable(
                f"a worker did not return within worker_timeout={self._timeout:g} s: "
                f"{'; then '.join(reasons)}"
            )
        return None

    def close(self, patience: float | None = 2 * _DIAL_SECONDS) -> None:
        self._closed.set()
        for remote in self._loading:
            remote.link.close(0)
        if self._thread:
            self._thread.join(patience)
        if self.session:
            self.session.close()

    def _reopen_later(self) -> None:
        def reopen() -> None:
            while not self._closed.is_set() and not self._open(rejoining=True):
                self._closed.wait(_PAUSE_SECONDS)

        self._thread = threading.Thread(target=reopen, name="jaxbatch-rejoin", daemon=True)
        self._thread.start()

    def _open(self, rejoining: bool = False) -> bool:
        try:
            self._loading = self.group.dialer.dial(self.group.asked, _DIAL_SECONDS)
            back = time.monotonic()
            if self._closed.is_set():
                raise EngineError("the engine is closed")
            self.group.configure(self._loading)
            self.session = self._start(self._loading)
            self.rejoins += rejoining
            return True
        except Exception as problem:  # a wrong model or secret can be put right too
            self._problem = problem
            if self._loading:  # it was not back after all
                self._waited += time.monotonic() - back
            for remote in self._loading:
                remote.link.close(0)
            return False
        finally:
            self._loading = []
