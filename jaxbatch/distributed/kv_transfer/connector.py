"""The decoding side of a hand-off: sends prompts to the prefill workers, and takes their pages."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager
from functools import partial

from jaxbatch.config import EngineConfig
from jaxbatch.distributed.kv_transfer.session import PrefillSession
from jaxbatch.distributed.workers import weight_transfer
from jaxbatch.distributed.workers.config import Roster, configure, prefill_terms
from jaxbatch.distributed.workers.rejoining import MOST_LOSSES, Rejoining, Unreachable
from jaxbatch.distributed.workers.remote import Dialer, Remote
from jaxbatch.errors import EngineError
from jaxbatch.runner.setup import Setup
from jaxbatch.runner.weights.updates import NewWeights
from jaxbatch.scheduler.kv_transfer import KVTransfers


class KVConnector:
    """Making it has the workers load. `start` waits for them."""

    def __init__(
        self, config: EngineConfig, setup: Setup, dialer: Dialer, remotes: list[Remote]
    ) -> None:
        self.news = threading.Event()
        self._config, self._dialer, self._remotes = config, dialer, remotes
        self._terms = prefill_terms(config, setup, remotes)
        self._num_pages = min(configure(remote, self._terms) for remote in remotes)
        self.handoffs = KVTransfers(config.page_size, self._num_pages)
        self._hosts: list[Rejoining[PrefillSession]] = []

    def start(self) -> None:
        def start(remotes: list[Remote]) -> PrefillSession:
            return PrefillSession(remotes[0], self.news.set)

        for remote in self._remotes:
            terms, timeout = {remote.address: self._terms}, self._config.worker_timeout
            roster = Roster(self._dialer, terms, self._num_pages, timeout)
            self._hosts.append(Rejoining(roster, start, [remote]))

    def replacers(self) -> list[Callable[[NewWeights], AbstractContextManager[Callable[[], None]]]]:
        """For each worker, a `weight_manager.Replace`."""
        return [partial(weight_transfer.replacing, host) for host in self._hosts]

    def exchange(self) -> dict[int, Unreachable]:
        """Tell the workers what has changed. Returns the requests that no worker is left for."""
        for host in self._hosts:
            host.take_loss()
            if (session := host.session) is None:
                continue
            for ticket, handoff in list(session.open.items()):
                if self.handoffs.open.get(handoff.group.request.id) is not handoff:
                    session.forget(ticket)
                    if handoff.result:
                        host.made_progress()
        if not (unsent := [h for h in self.handoffs.open.values() if h.host is None]):
            return {}
        sessions: list[PrefillSession] = []
        missing = []
        for host in self._hosts:
            try:
                sessions += filter(None, [host.wait()])
            except Unreachable as error:
                missing.append(error)
        if len(missing) == len(self._hosts):
            failure = Unreachable("; ".join(map(str, missing)))
            return {handoff.group.request.id: failure for handoff in unsent}
        failures = {}
        for handoff in unsent:
            if len(handoff.losses) >= MOST_LOSSES:
                reason = f"{handoff.losses[-1]}, {MOST_LOSSES} times during this prompt"
                failures[handoff.group.request.id] = Unreachable(reason)
            elif sessions:
                min(sessions, key=lambda session: session.backlog).send(handoff)
        return failures

    def warmup(self) -> Iterator[None]:
        """Has the workers begin at once, unless all are missing. Iterating waits for them."""
        next(waiting := self._warm_up())
        return waiting

    def stats(self) -> dict[str, int]:
        return self._dialer.stats() | {
            "compilations": sum(session.compilations for session in self._sessions()),
            "rejoins": sum(host.rejoins for host in self._hosts),
        }

    def close(self) -> None:
        for host in self._hosts:
            host.close()

    def _warm_up(self) -> Iterator[None]:
        for host in self._hosts:
            host.take_loss()
        while not (self._sessions() or any(host.wait() for host in self._hosts)):
            time.sleep(0.1)
            yield
        begun = [(session, session.warm_up()) for session in self._sessions()]
        yield
        for session, future in begun:
            while wait([future], timeout=0.1).not_done:
                if session.failure:
                    raise EngineError(f"cannot warm up: {session.failure}")
                yield

    def _sessions(self) -> list[PrefillSession]:
        return [session for host in self._hosts if (session := host.session)]
