"""Gives the engine a call's prompts a few at a time, so that a large call lets others pass."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from jaxbatch.engine.output.handle import RequestHandle
from jaxbatch.entrypoints.openai.call import Call


class Submission:
    """It may be made in any thread. After that, the event loop alone uses it."""

    def __init__(self, call: Call) -> None:
        self.call, self._loop = call, call.engine.loop
        self._collectors = call.engine.open(call.requests)
        self._unstarted = {collector.request.id: collector for collector in self._collectors}
        self.handles = [RequestHandle(collector, self._abort) for collector in self._collectors]
        # Enough to fill every row, and as many again that wait for one.
        capacity = call.engine.checker.capacity
        num_sequences = 2 * capacity.max_num_seqs * capacity.num_replicas
        self._window = asyncio.Semaphore(max(num_sequences // call.requests[0].params.n, 2))

    @asynccontextmanager
    async def running(self, prompt: int) -> AsyncIterator[RequestHandle]:
        """Starts the prompt in its turn, unless it has been aborted."""
        async with self._window:
            collector = self._collectors[prompt]
            if (number := collector.request.id) in self._unstarted:
                self._loop.submit([collector])
                del self._unstarted[number]
            yield self.handles[prompt]

    def _abort(self, request_id: int) -> None:
        if collector := self._unstarted.pop(request_id, None):
            collector.close()
        else:
            self._loop.abort(request_id)
