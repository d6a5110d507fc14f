"""The decoding side of a KV transfer: sends prompts to prefill workers, and takes their pages."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager
from functools import partial

from jaxbatch.config import EngineConfig
from jaxbatch.distributed.kv_transfer.session import PrefillSession
from jaxbatch.distributed.workers import weight_transfer
from jaxbatch.distributed.workers.config import WorkerGroup, configure, worker_config
from jaxbatch.distributed.workers.rejoining import MOST_LOSSES, Rejoining, Unreachable
from jaxbatch.distributed.workers.remote import Dialer, Remote
from jaxbatch.errors import EngineError
from jaxbatch.runner.setup import Setup
from jaxbatch.runner.weights.updates import NewWeights
from jaxbatch.scheduler.kv_transfer import KVTransfers


class KVConnector:
    """The workers begin to load when this is made, and `start` waits until they have."""

    def __init__(
        self, config: EngineConfig, setup: Setup, dialer: Dialer, remotes: list[Remote]
    ) -> None:
        self.news = threading.Event()
        self._config, self._dialer, self._remotes = config, dialer, remotes
        self._asked = worker_config(config, setup, remotes)
        self._num_pages = min(configure(remote, self._asked) for remote in remotes)
        self.transfers = KVTransfers(config.page_size, self._num_pages)
        self._hosts: list[Rejoining[PrefillSession]] = []

    def start(self) -> None:
        open_session = partial(PrefillSession, self.news.set)
        for remote in self._remotes:
            asked, timeout = {remote.address: self._asked}, self._config.worker_timeout
            group = WorkerGroup(self._dialer, asked, self._num_pages, timeout)
            self._hosts.append(Rejoining(group, open_session, [remote]))

    def replacers(self) -> list[Callable[[NewWeights], AbstractContextManager[Callable[[], None]]]]:
        """For each worker, what replaces its weights."""
        return [partial(weight_transfer.replacing, host) for host in self._hosts]

    def exchange(self) -> dict[int, Unreachable]:
        """Tell the workers what has changed. Returns the requests that no worker is left for."""
        for host in self._hosts:
            host.take_loss()
            if (session := host.session) is None:
                continue
            for ticket, transfer in list(session.open.items()):
                if self.transfers.open.get(transfer.group.request.id) is not transfer:
                    session.forget(ticket)
                    if transfer.result:
                        host.made_progress()
        if not (unsent := [t for t in self.transfers.open.values() if t.host is None]):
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
            return {transfer.group.request.id: failure for transfer in unsent}
        failures = {}
        for transfer in unsent:
            if len(transfer.losses) >= MOST_LOSSES:
                reason = f"{transfer.losses[-1]}, {MOST_LOSSES} times during this prompt"
                failures[transfer.group.request.id] = Unreachable(reason)
            elif sessions:
                min(sessions, key=lambda session: session.backlog).send(transfer)
        return failures

    def warmup(self) -> Iterator[None]:
        """Starts the workers' warm-up now, unless all are missing. Iterating waits for its end."""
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
