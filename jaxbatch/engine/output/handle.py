"""The caller's end of a request."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from jaxbatch.engine.output.collector import OutputCollector
from jaxbatch.engine.process_hooks import refuse_if_forked
from jaxbatch.outputs import CompletionOutput, RequestOutput


class RequestHandle:
    """A submitted request: wait for it with `result` or `await`, iterate it, or abort it.

    Iterating, with `for` or `async for`, yields what a sample has gained since its last item.
    """

    def __init__(self, collector: OutputCollector, abort: Callable[[int], object]) -> None:
        self._collector, self._abort = collector, abort

    def done(self) -> bool:
        """Whether the request has ended, and holds no page and no work on the device."""
        return self._collector.closed

    def result(self, timeout: float | None = None) -> RequestOutput:
        """Wait for the end. After `timeout` seconds, raise TimeoutError; the request goes on."""
        if not self._collector.wait(timeout):
            raise TimeoutError(f"the request did not end within {timeout} s")
        self._collector.raise_failure()
        return self._collector.output()

    def abort(self) -> None:
        """End the request soon. It keeps its tokens so far, with the finish reason "abort"."""
        self._abort(self._collector.request.id)

    def __iter__(self) -> Iterator[CompletionOutput]:
        changed, cursors = threading.Event(), self._cursors()
        with self._collector.listening(changed.set, each_token=True):
            while True:
                changed.clear()
                deltas, done = self._read(cursors)
                yield from deltas
                if done:
                    return
                changed.wait()

    async def __aiter__(self) -> AsyncIterator[CompletionOutput]:
        changed, cursors = asyncio.Event(), self._cursors()
        with self._collector.listening(_setter(changed), each_token=True):
            while True:
                changed.clear()
                deltas, done = self._read(cursors)
                for delta in deltas:
                    yield delta
                if done:
                    return
                await self._until(changed)

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        yield from self._end().__await__()
        return self.result()

    async def _end(self) -> None:
        """Waits, and builds no text."""
        with self._collector.listening(_setter(changed := asyncio.Event()), each_token=False):
            while not self.done():
                refuse_if_forked()
                await self._until(changed)
                changed.clear()
        self._collector.raise_failure()

    async def _until(self, changed: asyncio.Event) -> None:
        try:
            await changed.wait()
        except asyncio.CancelledError:
            self.abort()
            raise

    def _cursors(self) -> dict[int, int]:
        """The tokens read of each sample whose end has not been read."""
        return dict.fromkeys(range(len(self._collector.samples)), 0)

    def _read(self, cursors: dict[int, int]) -> tuple[list[CompletionOutput], bool]:
        if not self.done():
            refuse_if_forked()
        with (collector := self._collector).lock:
            collector.raise_failure()
            done, samples = self.done(), collector.samples
            deltas = [
                collector.completion(index, read)
                for index, read in cursors.items()
                if done or len(samples[index].tokens) > read
            ]
        for delta in deltas:
            cursors[delta.index] += len(delta.token_ids)
            if delta.finish_reason:
                del cursors[delta.index]
        return deltas, done


class _Wakeups:
    """Sets events of one event loop from other threads. Waking a loop takes a system call, so all
    of a step's streams share one."""

    def __init__(self) -> None:
        self._events, self._is_scheduled = deque[asyncio.Event](), False

    def set(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._events.append(event)
        if not self._is_scheduled:
            self._is_scheduled = True
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._is_scheduled = False
        while self._events:
            self._events.popleft().set()


_WAKEUPS = WeakKeyDictionary[asyncio.AbstractEventLoop, _Wakeups]()


def _setter(event: asyncio.Event) -> Callable[[], None]:
    loop = asyncio.get_running_loop()
    return partial(_WAKEUPS.setdefault(loop, _Wakeups()).set, loop, event)
