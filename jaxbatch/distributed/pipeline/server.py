"""A worker that runs a range of layers, between the host before it and the one after."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from jaxbatch.distributed.pipeline.worker import MicroBatch, PipelineWorker
from jaxbatch.distributed.transport.frames import Message
from jaxbatch.distributed.transport.link import Link, connect
from jaxbatch.runner.model_runner import ModelRunner

_CONNECT_SECONDS = 10.0


class PipelineServer:
    """The engine starts its workers from the last to the first, so each can call the next."""

    def __init__(
        self,
        runner: ModelRunner,
        engine: Link,
        start: dict[str, Any],
        fail: Callable[[BaseException], None],
        step_timeout: float,
    ) -> None:
        self._step_timeout = step_timeout
        self.session: str = start["session"]
        self._runner, self._engine, self._start, self._fail = runner, engine, start, fail
        self._links = ExitStack()

    def serve(self, secret: bytes | None) -> None:
        """Until the link to the engine ends."""
        onward = self._engine
        if after := self._start["after"]:
            onward = connect(after, secret, _CONNECT_SECONDS)
            self._links.callback(onward.close, 0)
            onward.peer, onward.compression = f"worker {after}", self._engine.compression
            onward.on_failure(self._fail)
            onward.send(Message("neighbour", {"session": self.session}))
        self._worker = PipelineWorker(self._runner, onward, self._fail, self._step_timeout)
        try:
            self._engine.send(Message("started", {}))
            self._take(self._engine)
        finally:
            self._links.close()
            self._worker.stop()

    def add_neighbour(self, link: Link) -> None:
        """The link from the worker before."""
        link.peer = f"worker {self._start['before']}"
        self._links.callback(link.close, 0)
        try:
            self._take(link)
        except Exception as failure:
            self._fail(failure)

    def _take(self, link: Link) -> None:
        while True:
            if (message := link.receive()).kind == "warm":
                self._worker.warm_up(self._report_warmed)
            else:
                self._worker.put(MicroBatch.of(message))

    def _report_warmed(self) -> None:
        self._engine.send(Message("warmed", {"compilations": len(self._runner.programs.compiled)}))
