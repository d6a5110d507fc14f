"""A pipeline over links, seen from the engine's host, which runs the first layers.

Activations go from each host straight to the next. The last samples, and returns only tokens.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

from jaxbatch.config import EngineConfig
from jaxbatch.distributed.executor import RoundTrip
from jaxbatch.distributed.pipeline.balance import Depth, split_layers
from jaxbatch.distributed.pipeline.session import PipelineSession
from jaxbatch.distributed.pipeline.worker import Report
from jaxbatch.distributed.protocol import decode_results
from jaxbatch.distributed.workers import weight_transfer
from jaxbatch.distributed.workers.config import WorkerGroup, configure, worker_config
from jaxbatch.distributed.workers.rejoining import Rejoining
from jaxbatch.distributed.workers.remote import Dialer, Remote
from jaxbatch.errors import EngineError, LinkError
from jaxbatch.records import ModelRunnerOutput, Step
from jaxbatch.runner.buckets import bucket_for
from jaxbatch.runner.memory import Footprint
from jaxbatch.runner.model_runner import ModelRunner
from jaxbatch.runner.setup import Setup
from jaxbatch.runner.weights.updates import NewWeights


def split_over_workers(
    config: EngineConfig, dialer: Dialer, remotes: list[Remote], drafter: Footprint
) -> tuple[Setup, WorkerGroup]:
    """Gives each host its layers, and returns this host's setup. The workers begin to load."""
    own = config.pipeline_parallel_size, config.tensor_parallel_size
    meshes = [own, *((remote.num_stages, remote.num_shards) for remote in remotes)]

    @cache
    def ranges(model: Any) -> list[range]:
        layers, head = model.weight_counts()  # only the rows that sample reach the head
        return split_layers(layers, head // 2, meshes, config.layers_per_host)

    setup = Setup.of(config, lambda model: ranges(model)[0], drafter)
    asked = {
        remote.address: worker_config(config, setup, [remote], layers)
        for remote, layers in zip(remotes, ranges(setup.model)[1:])
    }
    num_pages = min(setup.capacity.num_pages, *(configure(r, asked[r.address]) for r in remotes))
    group = WorkerGroup(dialer, asked, num_pages, config.worker_timeout)
    return setup.with_num_pages(num_pages), group


class PipelineExecutor:
    def __init__(
        self, runner: ModelRunner, group: WorkerGroup, remotes: list[Remote], config: EngineConfig
    ) -> None:
        self._runner, self._dialer = runner, group.dialer
        self._fixed_depth = config.num_micro_batches
        self._depth = Depth(runner.capacity.num_stages + sum(r.num_stages for r in remotes))
        self._compilations = [0] * len(remotes)
        self._between_workers = Counter[str]()  # bytes, in this session
        self._earlier = Counter[str]()
        self._loss: BaseException | None = None  # that the loop has yet to hear of
        open_session = partial(PipelineSession, runner, config.step_timeout)
        self._hosts = Rejoining(group, open_session, remotes)

    @property
    def depth(self) -> int:
        return self._fixed_depth or self._depth.value

    micro_batches = depth

    def ready(self) -> bool:
        self._notice_loss()
        if failure := self._loss:
            self._loss = None
            raise failure
        return self._hosts.wait() is not None

    def execute(self, step: Step) -> RoundTrip:
        assert self._hosts.session is not None
        future, tokens = self._hosts.session.execute(step), max(o.num_tokens for o in step)

        def read() -> list[ModelRunnerOutput]:
            _, fields, arrays = future.result()
            if tokens:
                self._observe([Report(*report) for report in fields["reports"]])
            results = decode_results(fields["results"], arrays)
            if results[0].tokens is not None:
                self._hosts.made_progress()
            return results

        bucket = bucket_for(tokens, self._runner.capacity.buckets)
        return RoundTrip(time.perf_counter(), (step,), bucket, read)

    def warmup(self) -> Iterator[None]:
        self._notice_loss()
        while (session := self._hosts.wait()) is None:
            time.sleep(0.1)
            yield
        try:
            futures = session.warm_up()
            while wait(futures, timeout=0.1).not_done:
                yield
            self._compilations = [future.result() for future in futures][:-1]
        except LinkError as error:
            raise EngineError(f"cannot warm up: {error}") from error

    def replacing(self, new: NewWeights) -> AbstractContextManager[Callable[[], None]]:
        """Replaces the workers' weights: see `weight_manager.Replace`."""
        self._end_counts()
        return weight_transfer.replacing(self._hosts, new)

    def stats(self) -> dict[str, int]:
        stats = Counter(self._runner.stats())
        for more in (self._dialer.stats(), self._earlier, self._between_workers):
            stats.update(more)
        stats.update(compilations=sum(self._compilations), rejoins=self._hosts.rejoins)
        return stats

    def close(self) -> None:
        self._hosts.close()
        self._runner.close()

    def _notice_loss(self) -> None:
        if failure := self._hosts.take_loss():
            self._loss = self._loss or failure
            self._end_counts()

    def _end_counts(self) -> None:
        self._earlier, self._between_workers = self._earlier + self._between_workers, Counter()

    def _observe(self, reports: list[Report]) -> None:
        self._depth.observe(reports)
        self._compilations = [report.compilations for report in reports[1:]]
        self._between_workers = Counter(
            link_raw_bytes=sum(report.raw_bytes for report in reports[1:-1]),
            link_wire_bytes=sum(report.wire_bytes for report in reports[1:-1]),
        )
