"""Keeps the runtimes of a mesh's processes in step: each runs what process 0 runs, in its order."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from jaxbatch.engine.cluster.processes import Cluster
from jaxbatch.engine.wire import PlanStream
from jaxbatch.plan import Plans
from jaxbatch.runtime.launch import Launch
from jaxbatch.runtime.runtime import Runtime


class Broadcast:
    """On process 0."""

    def __init__(self, runtime: Runtime, cluster: Cluster) -> None:
        self.depth, self.micro_batches = runtime.depth, runtime.micro_batches
        self._runtime, self._cluster, self._plans = runtime, cluster, PlanStream()

    def launch(self, plans: Plans) -> Launch:
        pages: list[Any] = []
        self._cluster.tell("step", self._plans.write(plans, pages), arrays=pages)
        return self._runtime.launch(plans)

    def warmup(self) -> Iterator[None]:
        """A program at a time, so that all stop at the same one if this is interrupted."""
        self._cluster.tell("warm", True)
        for _ in self._runtime.warmup():
            yield
            self._cluster.tell("warm", False)

    def ready(self) -> bool:
        return True

    def stats(self) -> dict[str, int]:
        return self._runtime.stats()

    def close(self) -> None:
        self._runtime.close()


class Mirror:
    """On the others."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._plans = runtime, PlanStream()
        self._in_flight: deque[Launch] = deque()
        self._warming: Iterator[None] = iter(())

    def step(self, plans: Any, pages: list[Any]) -> None:
        self.wait(self._runtime.depth - 1)
        self._in_flight.append(self._runtime.launch(self._plans.read(plans, pages)))

    def warm(self, first: bool) -> None:
        self._warming = self._runtime.warmup() if first else self._warming
        next(self._warming, None)

    def wait(self, most: int = 0) -> None:
        """Until so many steps are in flight. Raises if one has failed."""
        while len(self._in_flight) > most:
            self._in_flight.popleft().wait()

    def close(self) -> None:
        self._runtime.close()
