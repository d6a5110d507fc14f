"""The hosts of a pipeline over links, from when all have started until any link fails."""

import secrets
import threading
from collections import deque
from concurrent.futures import Future
from functools import partial
from typing import Any

from jaxbatch.distributed.pipeline.worker import MicroBatch, PipelineWorker
from jaxbatch.distributed.protocol import encode_step
from jaxbatch.distributed.transport.frames import Message
from jaxbatch.distributed.workers.remote import Remote
from jaxbatch.errors import LinkError
from jaxbatch.records import Step
from jaxbatch.runner.model_runner import ModelRunner


class PipelineSession:
    """The hosts of the pipeline, from when all have started until any link fails."""

    def __init__(self, runner: ModelRunner, step_timeout: float, remotes: list[Remote]) -> None:
        self.failure: BaseException | None = None
        self._remotes = remotes
        self._lock = threading.Lock()  # guards the failure and the futures
        self._results: deque[Future[Any]] = deque()
        self._warmups: list[deque[Future[Any]]] = [deque() for _ in range(len(remotes) + 1)]
        name = secrets.token_hex(8)
        for before, remote, after in [*zip([None, *remotes], remotes, [*remotes[1:], None])][::-1]:
            neighbours = {"before": before and before.address, "after": after and after.address}
            remote.send("start", session=name, **neighbours)
            remote.expect("started")
        self._worker = PipelineWorker(runner, remotes[0].link, self._fail, step_timeout)
        for index, remote in enumerate(remotes):
            threading.Thread(target=self._listen, args=(index, remote), daemon=True).start()

    def execute(self, step: Step) -> Future[Message]:
        future = self._expect(self._results)
        self._worker.put(MicroBatch(step, encode_step(step)))
        return future

    def warm_up(self) -> list[Future[int]]:
        """Gives a future for each worker's count of compilations, and a last one for this host."""
        futures = [self._expect(warmups) for warmups in self._warmups]
        self._worker.warm_up(partial(self._resolve, self._warmups[-1], 0))
        for remote in self._remotes:
            remote.send("warm")
        return futures

    def close(self) -> None:
        for remote in self._remotes:
            remote.link.close(0 if self.failure else 1)
        self._worker.stop()

    def _listen(self, index: int, remote: Remote) -> None:
        try:
            while True:
                if (message := remote.receive()).kind == "results":
                    self._resolve(self._results, message)
                else:
                    self._resolve(self._warmups[index], message.fields["compilations"])
        except Exception as failure:  # a worker's own error too: it may do better next time
            self._fail(failure if isinstance(failure, LinkError) else LinkError(failure))

    def _expect(self, futures: deque[Future[Any]]) -> Future[Any]:
        with self._lock:
            if self.failure:
                raise self.failure
            futures.append(future := Future[Any]())
            return future

    def _resolve(self, futures: deque[Future[Any]], value: Any) -> None:
        with self._lock:
            if not self.failure:
                futures.popleft().set_result(value)

    def _fail(self, failure: BaseException) -> None:
        with self._lock:
            self.failure = self.failure or failure
            for futures in (self._results, *self._warmups):
                while futures:
                    futures.popleft().set_exception(self.failure)
