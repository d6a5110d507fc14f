"""The caller's end of a request."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from jaxbatch.engine.forks import refuse_if_forked
from jaxbatch.engine.output.collector import Transcript
from jaxbatch.errors import EngineError, InputError, RequestFailed
from jaxbatch.outputs import CompletionOutput, RequestOutput
from jaxbatch.records import ChunkResult


class OutputCollector:
    """A transcript that the engine's thread writes and any thread reads."""

    def __init__(self, transcript: Transcript) -> None:
        self.transcript = transcript
        self.lock = threading.RLock()  # the garbage collector can end an iteration anywhere
        self.listeners: list[Callable[[], None]] = []  # called at each change, under the lock
        self.closed = False
        self.failure: BaseException | None = None

    def record(self, index: int, result: ChunkResult) -> bool:
        with self.lock:
            ended = self.transcript.record(index, result)
            self._notify()
        return ended

    def abort(self) -> None:
        """End the unfinished samples."""
        with self.lock:
            for sample in self.transcript.samples:
                if sample.finish_reason is None:
                    sample.finish("abort")

    def reject(self, failure: BaseException) -> None:
        """As `abort`, but the caller gets an error."""
        with self.lock:
            self.failure = self.failure or failure
            self.abort()

    def close(self, failure: BaseException | None = None) -> None:
        with self.lock:
            if not self.closed:
                self.failure = self.failure or failure
                self.transcript.release()
                self.closed = True
                self._notify()

    def wait(self, timeout: float | None = None) -> bool:
        """Until it is closed. It keeps no event, since a million requests may be waiting."""
        if not self.closed:
            refuse_if_forked()
            ended = threading.Event()
            with self.listening(lambda: ended.set() if self.closed else None):
                return self.closed or ended.wait(timeout)
        return True

    def raise_failure(self) -> None:
        if isinstance(self.failure, InputError):
            raise InputError(*self.failure.args)
        if isinstance(self.failure, EngineError):
            kind = RequestFailed if isinstance(self.failure, RequestFailed) else EngineError
            raise kind(*self.failure.args) from self.failure
        if self.failure is not None:
            raise EngineError(f"the engine failed: {self.failure!r}") from self.failure

    @contextmanager
    def listening(self, listener: Callable[[], None]) -> Iterator[None]:
        with self.lock:
            self.listeners.append(listener)
        try:
            yield
        finally:
            with self.lock:
                self.listeners.remove(listener)

    def _notify(self) -> None:
        for listener in tuple(self.listeners):
            listener()


# Opens the collectors of a collective call, given the id that process 0 gave its first request.
OpenCollectors = Callable[[int | None], list[OutputCollector]]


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
        return self._collector.transcript.output()

    def abort(self) -> None:
        """End the request soon. It keeps its tokens so far, with the finish reason "abort"."""
        self._abort(self._collector.transcript.request.id)

    def __iter__(self) -> Iterator[CompletionOutput]:
        changed, cursors = threading.Event(), self._cursors()
        with self._collector.listening(changed.set):
            while True:
                changed.clear()
                deltas, done = self._read(cursors)
                yield from deltas
                if done:
                    return
                changed.wait()

    async def __aiter__(self) -> AsyncIterator[CompletionOutput]:
        changed, cursors, loop = asyncio.Event(), self._cursors(), asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(changed.set)

        with self._collector.listening(wake):
            while True:
                changed.clear()
                deltas, done = self._read(cursors)
                for delta in deltas:
                    yield delta
                if done:
                    return
                try:
                    await changed.wait()
                except asyncio.CancelledError:
                    self.abort()
                    raise

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        async def wait() -> RequestOutput:
            async for _ in self:
                pass
            return self.result()

        return wait().__await__()

    def _cursors(self) -> dict[int, int]:
        """The tokens read of each sample whose end has not been read."""
        return dict.fromkeys(range(len(self._collector.transcript.samples)), 0)

    def _read(self, cursors: dict[int, int]) -> tuple[list[CompletionOutput], bool]:
        if not self.done():
            refuse_if_forked()
        with self._collector.lock:
            self._collector.raise_failure()
            transcript, done = self._collector.transcript, self.done()
            samples = transcript.samples
            deltas = [
                transcript.completion(index, read)
                for index, read in cursors.items()
                if samples[index].finish_reason or len(samples[index].tokens) > read
            ]
        for delta in deltas:
            cursors[delta.index] += len(delta.token_ids)
            if delta.finish_reason:
                del cursors[delta.index]
        return deltas, done
