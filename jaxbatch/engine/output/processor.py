"""Hands the scheduler's tokens to their requests' collectors."""

import threading
from collections import deque
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from jaxbatch.engine.output.collector import OutputCollector
from jaxbatch.errors import EngineError, InputError, RequestFailed
from jaxbatch.records import NOT_FINITE, EngineOutput, sequence_id, split_sequence_id

Grown = dict[OutputCollector, list[int]]  # the indices of the samples that have new tokens


class Verdicts(NamedTuple):
    """What the scheduler is to end."""

    stopped: list[int]  # sequence ids, whose text has reached a stop string
    failed: list[int]  # request ids


class _LogprobLists(dict[int, list[bytes]]):
    """By sequence id. Each is looked up once, so that a step needs no Python for each token."""

    def __init__(self, collectors: dict[int, OutputCollector]) -> None:
        self._collectors = collectors

    def __missing__(self, number: int) -> list[bytes]:
        request_id, index = split_sequence_id(number)
        if collector := self._collectors.get(request_id):
            return self.setdefault(number, collector.samples[index].logprobs)
        return []


class OutputProcessor:
    """One thread calls it. Stop strings and streams need Python for each token, so a second thread
    *watches* those requests. Its verdicts are awaited one step later, which makes the steps the
    same in every run. Gains of requests that it does not know are another process's."""

    def __init__(self) -> None:
        self.collectors: dict[int, OutputCollector] = {}  # by request id, until it has ended
        self.weight_version = 0
        self._watched: dict[int, OutputCollector] = {}
        self._logprobs = _LogprobLists(self.collectors)
        self._jobs: SimpleQueue[Grown | None] | None = None  # while the second thread lives
        self._await: Callable[[], Verdicts] | None = None  # while it owes any
        # Tokens count once they are known not to follow a stop string. Each thread has a counter.
        self._num_tokens = self._num_watched_tokens = 0

    @property
    def generated_tokens(self) -> int:
        return self._num_tokens + self._num_watched_tokens

    @property
    def wanted_at_once(self) -> Container[int]:
        """The requests whose tokens should not wait for their end."""
        return self._watched

    def add(self, collector: OutputCollector) -> None:
        self.collectors[collector.request.id] = collector
        collector.attach(self._watched)
        if self.weight_version:
            collector.use_weights(self.weight_version)

    def next_weights(self) -> None:
        """It must have been given every token of the old weights."""
        self.weight_version += 1
        for collector in self.collectors.values():
            collector.use_weights(self.weight_version)

    def process(self, gains: EngineOutput) -> Verdicts:
        verdicts, self._await = self._await() if self._await else Verdicts([], []), None
        for request_id, rows in gains.prompt_logprobs:
            if collector := self.collectors.get(request_id):
                collector.prompt_logprobs.append(rows)
        for ids, rows in gains.logprobs:  # first, since a reader goes by the tokens
            each = np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}").ravel()
            deque(map(list.append, map(self._logprobs.__getitem__, ids), each.tolist()), maxlen=0)
        for number, experts in gains.routed_experts:
            request_id, index = split_sequence_id(number)
            if collector := self.collectors.get(request_id):
                collector.samples[index].routed_experts.append(experts)
        count = gains.num_sampled
        grown: Grown = {}
        for number, tokens in gains.tokens:
            request_id, index = split_sequence_id(number)
            if collector := self.collectors.get(request_id):
                collector.samples[index].tokens += tokens
                if request_id in self._watched:
                    grown.setdefault(collector, []).append(index)
                if collector.has_stop_strings:
                    count -= len(tokens)
                elif tokens[-1] == NOT_FINITE:
                    count -= 1
        for number in gains.finished:
            count += self._on_finish(*split_sequence_id(number), verdicts)
        self._num_tokens += count
        if grown:
            self._watch_later(grown)
        return verdicts

    def reject(self, collector: OutputCollector, failure: Exception) -> None:
        """Whatever goes wrong in the host's work for one request ends that request alone."""
        if not isinstance(failure, InputError | EngineError):
            cause, failure = failure, RequestFailed(f"the request failed: {failure!r}")
            failure.__cause__ = cause
        collector.failure = collector.failure or failure

    def has_stopped(self, number: int) -> bool:
        """Whether a sample has reached a stop string, although the verdict may not have come."""
        request_id, index = split_sequence_id(number)
        with (collector := self.collectors[request_id]).lock, suppress(Exception):
            collector.samples[index].advance()
        return collector.samples[index].finish_reason is not None

    def end(self, request_id: int, num_cached_tokens: int) -> None:
        collector = self.collectors[request_id]
        collector.num_cached_tokens, indices = num_cached_tokens, range(len(collector.samples))
        for index in indices if self._logprobs else ():
            self._logprobs.pop(sequence_id(request_id, index), None)
        if collector.has_stop_strings:
            with collector.lock:
                self._num_tokens += self._check(collector, indices, Verdicts([], []))
        del self.collectors[request_id]
        self.close(collector)
        if not self.collectors:
            self.stop_watching()

    def close(self, collector: OutputCollector) -> None:
        """Any thread may call this, for a request that has not been added."""
        collector.close()

    def stop_watching(self) -> None:
        if jobs := self._jobs:
            jobs.put(None)
        self._jobs = self._await = None

    def _on_finish(self, request_id: int, index: int, verdicts: Verdicts) -> int:
        """Returns the tokens that it has counted."""
        if not (collector := self.collectors.get(request_id)):
            return 0
        if collector.constraint:
            collector.constraint.release(index)
        if collector.samples[index].tokens[-1] != NOT_FINITE:
            return 0
        with collector.lock:  # it fails, unless a stop string came first
            return self._check(collector, [index], verdicts) * collector.has_stop_strings

    def _watch_later(self, grown: Grown) -> None:
        if (jobs := self._jobs) is None:
            queues = jobs, self._answers = SimpleQueue[Grown | None](), SimpleQueue[Verdicts]()
            threading.Thread(target=self._watch, args=queues, daemon=True).start()
        jobs.put(grown)
        self._jobs, self._await = jobs, self._answers.get

    def _watch(self, jobs: SimpleQueue[Grown | None], answers: SimpleQueue[Verdicts]) -> None:
        while grown := jobs.get():
            verdicts = Verdicts([], [])
            try:
                for collector, indices in grown.items():
                    with collector.lock:
                        if collector.has_stop_strings:
                            self._num_watched_tokens += self._check(collector, indices, verdicts)
                        collector.notify()
            finally:
                answers.put(verdicts)

    def _check(self, collector: OutputCollector, indices: Iterable[int], verdicts: Verdicts) -> int:
        """Advances these samples. Returns the tokens that they have gained since the last call."""
        request_id, count = collector.request.id, 0
        for index in indices:
            sample = collector.samples[index]
            try:
                sample.advance()
            except Exception as error:
                self.reject(collector, error)
                verdicts.failed.append(request_id)
            if sample.finish_reason:
                verdicts.stopped.append(sequence_id(request_id, index))
            count, sample.num_counted = count + sample.length - sample.num_counted, sample.length
        return count
