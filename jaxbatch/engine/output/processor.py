"""Hands each step's tokens to their requests' collectors."""

import threading
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from jaxbatch.engine.output.collector import OutputCollector
from jaxbatch.engine.output.sample import Sample
from jaxbatch.errors import EngineError, InputError, RequestFailed
from jaxbatch.records import NOT_FINITE, EngineOutput, sequence_id, split_sequence_id
from jaxbatch.scheduler.request_table import append_each

_TOKENS, _LOGPROBS = attrgetter("tokens"), attrgetter("logprobs")


class Verdicts(NamedTuple):
    """What the scheduler is to end."""

    stopped: list[int]  # sequence ids, whose text has reached a stop string
    failed: list[int]  # request ids


class _Samples(dict[int, Sample]):
    """By sequence id. They are looked up once, so that a step needs no Python for each token."""

    def __init__(self, find: Callable[[int], Sample]) -> None:
        self._find = find

    def __missing__(self, number: int) -> Sample:
        return self.setdefault(number, self._find(number))


class OutputProcessor:
    """One thread calls it. Stop strings and streams need Python for each token, so a second thread
    *watches* those requests. Its verdicts are awaited one step later, which makes the steps the
    same in every run."""

    def __init__(self) -> None:
        self.collectors: dict[int, OutputCollector] = {}  # by request id, until it has ended
        self._samples = _Samples(self._find)
        self._with_stop_strings: set[int] = set()  # sequence ids
        self._watched: dict[int, OutputCollector] = {}
        self._jobs: SimpleQueue[list[int] | None] | None = None  # while the second thread lives
        self._verdicts: SimpleQueue[Verdicts] | None = None  # while it owes one
        # Tokens count once they are known not to follow a stop string. Each thread has a counter.
        self._num_tokens = self._num_watched_tokens = 0

    @property
    def generated_tokens(self) -> int:
        return self._num_tokens + self._num_watched_tokens

    def add(self, collector: OutputCollector) -> None:
        self.collectors[collector.request.id] = collector
        collector.attach(self._watched)

    def process(self, gains: EngineOutput) -> Verdicts:
        verdicts, self._verdicts = (
            self._verdicts.get() if self._verdicts else Verdicts([], []),
            None,
        )
        find, ids = self._samples.__getitem__, gains.sequence_ids
        for request_id, rows in gains.prompt_logprobs:
            self.collectors[request_id].prompt_logprobs.append(rows)
        for owners, rows in gains.logprobs:  # first, since a reader goes by the tokens
            each = np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}")
            append_each(map(_LOGPROBS, map(find, owners)), each.ravel().tolist())
        append_each(map(_TOKENS, map(find, ids)), gains.tokens)
        self._num_tokens += len(ids)
        if self._with_stop_strings:
            self._num_tokens -= sum(map(self._with_stop_strings.__contains__, ids))
        for number in gains.finished:
            self._on_finish(number, verdicts)
        if self._watched and ids:
            self._watch_later(ids)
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
        collector.num_cached_tokens, first = num_cached_tokens, sequence_id(request_id, 0)
        for number in range(first, first + len(collector.samples)):
            self._samples.pop(number, None)
            self._with_stop_strings.discard(number)
        if collector.has_stop_strings:
            with collector.lock:
                self._num_tokens += self._check(collector, range(len(collector.samples)), None)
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
        self._jobs = self._verdicts = None

    def _find(self, number: int) -> Sample:
        request_id, index = split_sequence_id(number)
        if (collector := self.collectors[request_id]).has_stop_strings:
            self._with_stop_strings.add(number)
        return collector.samples[index]

    def _on_finish(self, number: int, verdicts: Verdicts) -> None:
        request_id, index = split_sequence_id(number)
        collector = self.collectors[request_id]
        if collector.constraint:
            collector.constraint.release(index)
        if collector.samples[index].tokens[-1] == NOT_FINITE:
            self._num_tokens -= not collector.has_stop_strings
            with collector.lock:  # it fails, unless a stop string came first
                count = self._check(collector, [index], verdicts)
                self._num_tokens += count * collector.has_stop_strings

    def _watch_later(self, ids: list[int]) -> None:
        if self._jobs is None:
            self._jobs, self._answers = SimpleQueue(), SimpleQueue[Verdicts]()
            queues = self._jobs, self._answers
            threading.Thread(
                target=self._watch, args=queues, name="jaxbatch-output", daemon=True
            ).start()
        self._jobs.put(ids)
        self._verdicts = self._answers

    def _watch(self, jobs: SimpleQueue[list[int] | None], answers: SimpleQueue[Verdicts]) -> None:
        while ids := jobs.get():
            verdicts, grown = Verdicts([], []), dict[OutputCollector, list[int]]()
            try:
                for request_id, index in map(split_sequence_id, dict.fromkeys(ids)):
                    if collector := self._watched.get(request_id):
                        grown.setdefault(collector, []).append(index)
                for collector, indices in grown.items():
                    with collector.lock:
                        if collector.has_stop_strings:
                            self._num_watched_tokens += self._check(collector, indices, verdicts)
                        collector.notify()
            finally:
                answers.put(verdicts)

    def _check(
        self, collector: OutputCollector, indices: range | list[int], verdicts: Verdicts | None
    ) -> int:
        """Advances these samples. Returns the tokens that their outputs have gained since the last
        call."""
        verdicts, request_id, count = verdicts or Verdicts([], []), collector.request.id, 0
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
