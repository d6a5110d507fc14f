"""Keeps the runners of a mesh's processes in step: each runs what process 0 runs, in its order."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from jaxbatch.distributed.cluster import Cluster
from jaxbatch.distributed.protocol import decode_step, encode_step
from jaxbatch.records import Step
from jaxbatch.runner.model_runner import ModelRunner
from jaxbatch.runner.pending import PendingOutput


class SpmdExecutor:
    """The executor of process 0. It sends each step to the others, and then runs it itself."""

    def __init__(self, runner: ModelRunner, cluster: Cluster) -> None:
        self.depth, self.micro_batches = runner.depth, runner.micro_batches
        self.ready, self.stats, self.close = runner.ready, runner.stats, runner.close
        self._runner, self._cluster = runner, cluster

    def execute(self, step: Step) -> PendingOutput:
        values, arrays = encode_step(step)
        self._cluster.tell("step", values, arrays=arrays)
        return self._runner.execute(step)

    def warmup(self) -> Iterator[None]:
        """A program at a time, so that all stop at the same one if this is interrupted."""
        self._cluster.tell("warm", True)
        for _ in self._runner.warmup():
            yield
            self._cluster.tell("warm", False)


class SpmdWorker:
    """On each other process, runs the steps and the warm-up that process 0 sends."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._in_flight: deque[PendingOutput] = deque()
        self._warming: Iterator[None] = iter(())

    def step(self, values: list[Any], arrays: list[Any]) -> None:
        self.wait(self._runner.depth - 1)
        self._in_flight.append(self._runner.execute(decode_step(values, arrays)))

    def warm(self, first: bool) -> None:
        self._warming = self._runner.warmup() if first else self._warming
        next(self._warming, None)

    def wait(self, most: int = 0) -> None:
        """Waits until at most so many steps are in flight. Raises if one has failed."""
        while len(self._in_flight) > most:
            self._in_flight.popleft().wait()
