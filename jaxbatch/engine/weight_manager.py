"""Changes what the devices hold, between requests: new weights, sleep and waking."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Protocol

from jaxbatch.config import EngineConfig
from jaxbatch.engine.cluster.follower import Follower
from jaxbatch.engine.loop import EngineLoop
from jaxbatch.engine.process_hooks import refuse_if_forked
from jaxbatch.errors import EngineError, InputError, LinkError
from jaxbatch.runner.weights.updates import NewWeights

Replace = Callable[[NewWeights], AbstractContextManager[Callable[[], None]]]
"""Makes new weights ready beside the old, and yields the call that switches to them."""

_TAGS = ("weights", "kv_cache")


class Sleeper(Protocol):
    """Holds memory on this process's devices. Either call may be repeated."""

    def sleep(self, weights_too: bool) -> None: ...

    def wake_up(self, weights_only: bool = False) -> None: ...


class WeightManager:
    """In a cluster every process makes the same calls, and they agree after each phase."""

    def __init__(
        self,
        config: EngineConfig,
        source: Any,
        loop: EngineLoop | Follower,
        sleepers: Sequence[Sleeper],
        replacers: Sequence[Replace],
    ) -> None:
        self._config, self._source, self._loop = config, source, loop
        self._sleepers, self._replacers = sleepers, replacers
        self._asleep = False
        self._lock = threading.Lock()

    def check_awake(self) -> None:
        refuse_if_forked()
        if self._asleep:
            self._loop.check_open()
            raise InputError("the engine is asleep: call wake_up first")

    def update_weights(self, given: Any) -> None:
        opening = partial(NewWeights.of, given, self._source, self._config)
        with self._holding():
            new = self._together("update_weights", opening, NewWeights.outline)
            try:
                self._when_idle(partial(self._replace, new))
            except LinkError as error:
                raise EngineError(f"the weights are unchanged: {error}") from error

    def sleep(self, level: Any) -> None:
        def check() -> None:
            if isinstance(level, bool) or level not in (1, 2):
                levels = "1, for the KV, or 2, for the weights too"
                raise InputError(f"level={level!r} must be {levels}")

        def free() -> None:
            self._loop.forget_pages()
            self._asleep = True
            for sleeper in self._sleepers:
                sleeper.sleep(weights_too=level == 2)

        with self._holding():
            self._together(f"sleep(level={level!r})", check)
            self._when_idle(free)

    def wake_up(self, tags: Any = None) -> None:
        """The KV is of no use without the weights, so waking it wakes all."""

        def check() -> bool:
            if not isinstance(tags or [], list | tuple) or any(t not in _TAGS for t in tags or ()):
                raise InputError(f"tags={tags!r:.80} must be a list of 'weights' and 'kv_cache'")
            return bool(tags) and "kv_cache" not in tags

        def allocate() -> None:
            for sleeper in self._sleepers:
                sleeper.wake_up(weights_only)

        def wake() -> None:
            self._together("waking", allocate)
            if not weights_only:
                self._asleep = False
                self._loop.release()

        refuse_if_forked()
        with self._lock:
            weights_only = self._together(f"wake_up({tags or ''})", check)
            if self._asleep:
                self._loop.exclusively(wake)

    def reset_prefix_cache(self) -> None:
        with self._holding():
            self._loop.agree("reset_prefix_cache")
            self._when_idle(self._loop.forget_pages)

    def _when_idle(self, action: Callable[[], None]) -> None:
        """Runs the action once the open requests of every process have ended."""

        def run() -> None:
            self._loop.agree("all requests have ended")
            action()

        self._loop.drain()
        self._loop.exclusively(run)

    @contextmanager
    def _holding(self) -> Iterator[None]:
        refuse_if_forked()
        with self._lock:
            try:
                self._loop.hold()
                yield
            finally:
                if not self._asleep:
                    self._loop.release()

    def _replace(self, new: NewWeights) -> None:
        linked = bool(self._config.workers or self._config.prefill_workers)
        self._together("reading weights", partial(new.inspect, linked), "checksum {}".format)
        self._loop.forget_pages()
        stack = ExitStack()
        try:
            commits = self._together(
                "loading weights", lambda: [stack.enter_context(r(new)) for r in self._replacers]
            )
            self._together("switching weights", partial(self._switch, commits))
        finally:
            # If the pools do not fit again, the engine is left asleep, and `wake_up` can try later.
            try:
                self._together("taking back the pools", stack.close)
            except Exception:
                self._asleep = True
                raise

    def _switch(self, commits: list[Callable[[], None]]) -> None:
        lost = []
        for commit in commits:
            try:
                commit()
            except LinkError as error:
                lost.append(str(error))
            except Exception as failure:  # some weights are new and some old
                self._loop.fail(failure)
                raise
        if lost:
            raise EngineError(
                "the weights are replaced, but not every worker has confirmed it "
                f"({'; '.join(lost)}): call update_weights again"
            )

    def _together[T](
        self, phase: str, action: Callable[[], T], outcome: Callable[[T], str] | None = None
    ) -> T:
        """Raises on every process if the action fails on any, or if their outcomes differ."""
        try:
            result = action()
        except Exception as error:
            with suppress(InputError, EngineError):
                self._loop.agree(f"{phase}, which failed: {error}")
            raise
        self._loop.agree(f"{phase}, with {outcome(result)}" if outcome else phase)
        return result
