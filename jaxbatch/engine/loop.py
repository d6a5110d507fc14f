"""The step loop: schedule, launch, commit. It runs in a thread while any request is open."""

import math
import threading
from collections import ChainMap, Counter, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from itertools import chain

from jaxbatch.distributed.executor import Executor, Step
from jaxbatch.distributed.kv_transfer.connector import KVConnector
from jaxbatch.distributed.transport.link import LinkError
from jaxbatch.distributed.watchdog import Hang, watched, watching
from jaxbatch.distributed.workers.rejoining import Unreachable
from jaxbatch.engine.beam_search import BeamTranscript
from jaxbatch.engine.output.handle import OutputCollector
from jaxbatch.engine.shutdown import close_at_exit
from jaxbatch.engine.structured_output.masks import Masked, make_masks
from jaxbatch.engine.trace import Trace
from jaxbatch.engine.waves import Waves
from jaxbatch.errors import EngineError, InputError, RequestFailed
from jaxbatch.records import ChunkResult, Plan
from jaxbatch.scheduler.scheduler import Scheduler
from jaxbatch.spec_decode.speculator import Speculator

_POLL_SECONDS = 0.02


class EngineLoop:
    """Only the loop's thread touches the scheduler. Other threads post arrivals and aborts."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Executor,
        prefills: KVConnector | None = None,
        trace: Trace | None = None,
        speculator: Speculator | None = None,
        step_timeout: float = math.inf,
    ) -> None:
        self._step_timeout, self._waves = step_timeout, Waves()
        self.scheduler, self.runner = scheduler, runner
        self._prefills, self._trace, self._speculator = prefills, trace, speculator
        self._news = prefills.news if prefills else threading.Event()
        self.generated_tokens = 0
        self._collectors: dict[int, OutputCollector] = {}  # by request id
        self._in_flight: deque[Step] = deque()
        self._runner_lock = threading.Lock()
        # Guards the six below, and changes to the collectors. Reentrant, because the garbage
        # collector can close a stream, and so call `abort`, anywhere.
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._arrivals: dict[int, OutputCollector] = {}
        self._held: dict[int, OutputCollector] | None = (
            None  # arrivals, between `hold` and `release`
        )
        self._aborts: list[int] = []
        self._refusal: str | None = None
        self._failed = self._hung = False
        close_at_exit(self)

    def submit(self, collectors: list[OutputCollector]) -> None:
        with self._lock:
            self.check_open()
            arrivals = {collector.transcript.request.id: collector for collector in collectors}
            if self._held is not None:
                return self._held.update(arrivals)
            # In this order, a KeyboardInterrupt between any two lines leaves nothing stuck.
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="jaxbatch", daemon=True)
                thread.start()
                self._thread = thread
            self._arrivals |= arrivals

    def abort(self, *request_ids: int) -> list[OutputCollector]:
        """Returns those of the requests that were still open. They will end soon."""
        with self._lock:
            for request_id in request_ids:
                if self._held and (collector := self._held.pop(request_id, None)):
                    collector.abort()
                    collector.close()
            collectors = self._open_collectors()
            open_ids = [i for i in request_ids if i in collectors]
            self._aborts += open_ids
            return [collectors[i] for i in open_ids]

    def warmup(self) -> None:
        interrupted = threading.Event()

        def run() -> None:
            elsewhere = self._prefills.warmup() if self._prefills else ()
            drafter = self._speculator.warmup() if self._speculator else ()
            programs = chain(self.runner.warmup(), drafter, elsewhere)
            for _ in watched(programs, self._step_timeout, self._on_hang):
                if interrupted.is_set() or self._refusal:
                    return

        self.exclusively(run, interrupted.set)

    def exclusively(
        self, action: Callable[[], None], hurry: Callable[[], None] = lambda: None
    ) -> None:
        """Between steps, in a thread, which Ctrl-C cannot stop between donating an array and
        storing the next. Ctrl-C calls `hurry`, and waits."""

        def run() -> None:
            try:
                with self._runner_lock:
                    self.check_open()
                    action()
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)

        def wait_for_it() -> None:
            while not self._hung and wait([done], _POLL_SECONDS).not_done:
                pass

        self.check_open()
        done = Future[None]()
        threading.Thread(target=run, daemon=True).start()
        try:
            wait_for_it()
        finally:
            hurry()
            wait_for_it()
        return done.result() if done.done() else self.check_open()

    def hold(self) -> None:
        """Later requests wait for `release`."""
        with self._lock:
            self._held = self._held or {}

    def drain(self) -> None:
        """Holds later requests, and waits for the others to end."""
        with self._lock:
            self._held, thread = self._held or {}, self._thread
        self._join(thread)

    def release(self) -> None:
        with self._lock:
            held, self._held = self._held, None
            if held and not self._refusal:
                self.submit(list(held.values()))

    def forget_pages(self) -> None:
        """Drop the prefix cache, while no request runs."""
        self.scheduler.restart()

    def agree(self, state: str) -> None:
        """In a cluster: waits for every process to call this, and raises if their states differ."""
        self.check_open()

    def has_requests(self) -> bool:
        return bool(self._collectors or self._arrivals)

    def in_own_thread(self) -> bool:
        return self._thread is threading.current_thread()

    def close(self) -> None:
        """Abort all requests, wait for the device, and free its memory."""
        with self._lock:
            self._refusal = self._refusal or "the engine is closed"
            self.abort(*self._open_collectors())
            thread = self._thread
        self._join(thread)
        # After a failure, the thread may wait for good in a collective whose peer is gone.
        if self._runner_lock.acquire(timeout=1 if self._failed else -1):
            for part in (self._prefills, self.runner, self._speculator, self._trace):
                if part:
                    part.close()
            self._runner_lock.release()

    def abandon(self, error: BaseException) -> None:
        """The caller's own code has raised. `close` must not wait for the others' scripts."""

    def fail(self, failure: BaseException) -> None:
        """End every request, from any thread. The pools may be lost, so none can go on."""
        with self._lock:
            if not self._failed:
                self._refusal = f"the engine failed earlier: {failure!r}"
            self._failed, self._thread = True, None
            collectors = list(self._open_collectors().values())
        for collector in collectors:
            collector.close(failure)

    def stats(self) -> dict[str, int]:
        stats = Counter(dict.fromkeys(("link_raw_bytes", "link_wire_bytes", "rejoins"), 0))
        for part in (self.scheduler, self.runner, self._prefills, self._speculator):
            stats.update(part.stats() if part else {})
        own = {
            "generated_tokens": self.generated_tokens,
            "micro_batches": self.runner.micro_batches,
        }
        return own | stats

    def _join(self, thread: threading.Thread | None) -> None:
        while thread and thread is self._thread:  # after a failure it may never end
            thread.join(_POLL_SECONDS)

    def _on_hang(self, hang: Hang) -> None:
        self._refusal, self._hung = self._refusal or f"the engine failed: {hang}", True
        self.fail(hang)

    def _open_collectors(self) -> ChainMap[int, OutputCollector]:
        return ChainMap(self._collectors, self._arrivals, self._held or {})

    def check_open(self) -> None:
        if self._refusal:
            raise EngineError(self._refusal)

    def _run(self) -> None:
        try:
            while self._take_mail():
                with self._runner_lock, watching(self._step_timeout, self._on_hang):
                    busy = self._advance()
                for request_id in self.scheduler.take_ended():
                    if wave := self._waves.next(self._collectors[request_id].transcript):
                        self.scheduler.add(wave)
                        continue
                    with self._lock:
                        self._collectors.pop(request_id).close()
                if not busy and self.scheduler.groups:  # they wait for another host
                    self._news.wait(_POLL_SECONDS)
                    self._news.clear()
        except BaseException as failure:
            self.fail(failure)

    def _take_mail(self) -> bool:
        """Take in what other threads have posted. False, and the thread ends, if all is done."""
        with self._lock:
            if not self.in_own_thread():  # its start was interrupted, or the engine has failed
                return False
            if not self.has_requests():
                self._thread = None
                return False
            arrivals, self._arrivals = self._arrivals, {}
            self._collectors |= arrivals
            aborts, self._aborts = self._aborts, []
        for collector in arrivals.values():
            self.scheduler.add(self._waves.first(collector.transcript.request))
        for request_id in aborts:
            if aborted := self._collectors.get(request_id):
                aborted.abort()
                self._finish(request_id)
        return True

    def _advance(self) -> bool:
        """False if there was nothing to do."""
        try:
            if not self.runner.ready():
                return False
            while (busy := self._step()) and not self.scheduler.groups:
                pass  # no work outlives the last request
            return busy
        except LinkError:
            self._in_flight.clear()
            self.scheduler.restart()
        except Unreachable as error:
            self._reject(dict.fromkeys(self.scheduler.groups, error))
        return True

    def _step(self) -> bool:
        for handoff in self.scheduler.receive():
            assert handoff.result is not None
            self._record(handoff.group.request.id, 0, handoff.result)
        plans = self.scheduler.schedule(self.runner.micro_batches)
        if self._prefills:
            self._reject(self._prefills.exchange())
        if plans:
            self._in_flight.append(self.runner.launch(tuple(map(self._constrain, plans))))
        elif self._in_flight:
            self._commit(self._in_flight.popleft())
        else:
            return False
        while len(self._in_flight) >= self.runner.depth:
            self._commit(self._in_flight.popleft())
        return True

    def _constrain(self, plan: Plan) -> Plan:
        wanted: dict[int, Masked] = {}  # by the chunk's place in the plan
        for place, chunk in enumerate(plan.chunks):
            if chunk.request.needs_tokens_on_host and chunk.samples:
                transcript = self._collectors[chunk.request.id].transcript
                index = self._waves.sample(chunk.request.id, chunk.sample_index)
                sample = transcript.samples[index]
                if transcript.constraint and not sample.finish_reason:
                    wanted[place] = Masked(transcript.constraint, index, sample.tokens, chunk)
        if not wanted:
            return plan
        chunks = list(plan.chunks)
        for place, masks in zip(wanted, make_masks(list(wanted.values()))):
            if isinstance(masks, Exception):
                self._reject({chunks[place].request.id: masks})
            else:
                chunks[place] = chunks[place]._replace(allowed=masks)
        return replace(plan, chunks=tuple(chunks))

    def _commit(self, step: Step) -> None:
        results = step.read()
        if self._trace:
            self._trace.record(step)
        if self._speculator:
            self._speculator.observe(step.time, step.bucket, self.runner.stats()["compilations"])
        for chunk, result in results:
            self.scheduler.commit(chunk, result)
            if not chunk.request.searches_beams:
                self._record(chunk.request.id, chunk.sample_index, result)
            elif candidates := self.scheduler.candidates(chunk.request.id):
                self._branch(chunk.request.id, candidates)

    def _branch(self, request_id: int, candidates: list[ChunkResult]) -> None:
        collector = self._collectors[request_id]
        assert isinstance(collector.transcript, BeamTranscript)
        try:
            for index, result in enumerate(candidates):
                collector.record(index, result)
        except Exception as error:
            return self._reject({request_id: error})
        self.generated_tokens += len(candidates)
        if forks := collector.transcript.forks:
            return self.scheduler.branch(request_id, forks)
        self._finish(request_id)

    def _record(self, request_id: int, sequence: int, result: ChunkResult) -> None:
        collector, index = self._collectors[request_id], self._waves.sample(request_id, sequence)
        transcript = collector.transcript
        if (sample := transcript.samples[index]).finish_reason is not None:
            return  # planned before the sample was known to have ended
        if transcript.num_cached_tokens is None:
            transcript.num_cached_tokens = self.scheduler.groups[request_id].num_cached_tokens
        before = len(sample.tokens)
        try:
            ended = collector.record(index, result)
        except Exception as error:
            return self._reject({request_id: error})
        self.generated_tokens += len(sample.tokens) - before
        if ended:
            self.scheduler.finish(request_id, sequence)

    def _reject(self, failures: Mapping[int, Exception]) -> None:
        """Whatever goes wrong in the host's work for one request ends that request alone."""
        for request_id, failure in failures.items():
            if not isinstance(failure, InputError | EngineError):
                cause, failure = failure, RequestFailed(f"the request failed: {failure!r}")
                failure.__cause__ = cause
            self._collectors[request_id].reject(failure)
            self._finish(request_id)

    def _finish(self, request_id: int) -> None:
        group = self.scheduler.groups.get(request_id)
        for sequence in group.unfinished if group else ():
            self.scheduler.finish(request_id, sequence.index)
