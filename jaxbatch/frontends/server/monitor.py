"""The requests that the engine has open: how many may be, and whether they get on."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from jaxbatch.engine.handle import RequestHandle
from jaxbatch.errors import EngineError, InputError
from jaxbatch.frontends.server.messages import Refusal
from jaxbatch.llm import LLM


class Monitor:
    """Used by the event loop alone. A request counts until the engine has ended it, even if its
    client is gone: clients give up on a stuck engine, which must not make it look idle."""

    def __init__(self, llm: LLM, max_open: int, stall_timeout: float) -> None:
        self._llm, self._max_open, self._stall_timeout = llm, max_open, stall_timeout
        self._handles: list[RequestHandle] = []
        self._num_translating, self._stopped = 0, False
        self._progress, self._progress_time = (0, 0), time.monotonic()

    @property
    def num_open(self) -> int:
        self._handles = [handle for handle in self._handles if not handle.done()]
        return len(self._handles)

    @contextmanager
    def translating(self) -> Iterator[None]:
        """A body counts as one request until its prompts are known."""
        self._require_room(1)
        self._num_translating += 1
        try:
            yield
        finally:
            self._num_translating -= 1

    def admit(self, handles: list[RequestHandle]) -> None:
        if self._stopped:
            raise EngineError("the server is shutting down")
        self._llm._engine.loop.check_open()
        if (count := len(handles)) > self._max_open:
            raise InputError(
                f"the request has {count} prompts, but the server takes {self._max_open} at a "
                "time: send fewer, or raise --max-open-requests"
            )
        self._require_room(count)
        self._handles += handles

    def observe(self) -> None:
        """To be called several times a second."""
        stats = self._llm.stats()
        progress = stats["steps"], stats["compilations"]
        if not self.num_open or progress != self._progress:
            self._progress, self._progress_time = progress, time.monotonic()

    def check_health(self) -> None:
        self._llm._engine.loop.check_open()
        self.observe()
        if (seconds := time.monotonic() - self._progress_time) > self._stall_timeout:
            raise EngineError(
                f"the engine is stuck: no step for {seconds:.0f} s, "
                f"with {self.num_open} requests open"
            )

    def abort_all(self) -> None:
        self._stopped = True
        for handle in self._handles:
            handle.abort()

    def wait(self, seconds: float) -> bool:
        """Whether all requests have ended by then. It blocks."""
        deadline = time.monotonic() + seconds
        for handle in self._handles:
            with suppress(TimeoutError, EngineError, InputError):
                handle.result(max(deadline - time.monotonic(), 0))
        return not self.num_open

    def _require_room(self, count: int) -> None:
        room = self._max_open - self._num_translating - count
        if len(self._handles) > room and self.num_open > room:
            message = f"the queue of {self._max_open} requests is full: try again later"
            raise Refusal(429, message, "queue_full", {"Retry-After": "1"})
