"""The engine's end of a link to a worker, and what the two say before any work.

    engine                             worker
    hello {engine}                ->
                                  <-   hello {stages, shards, commit}
    configure {layers, options}   ->
                                  <-   accepted {num_pages, weights}, and loads
    start {...}                   ->
                                  <-   started

The worker may answer with `error` at any time.
"""

import secrets
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from jaxbatch.config import EngineConfig
from jaxbatch.distributed.transport.frames import Message
from jaxbatch.distributed.transport.link import Link, connect
from jaxbatch.errors import EngineError, InputError, RefusedError, reported

VERSION = 4  # of the messages between an engine and its workers


class Remote:
    def __init__(self, link: Link, address: str, engine: str) -> None:
        self.link, self.address = link, address
        link.peer = f"worker {address}"
        self.send("hello", engine=engine, version=VERSION)
        mesh = self.expect("hello")
        self.num_stages, self.num_shards = mesh["stages"], mesh["shards"]
        self.commit: str | None = mesh["commit"]  # of its model on the hub

    def send(self, kind: str, /, **fields: Any) -> None:
        self.link.send(Message(kind, fields))

    def receive(self) -> Message:
        if (message := self.link.receive()).kind == "error":
            reason = f"worker {self.address}: {message.fields['reason']}"
            raise reported(message.fields["by_input"], reason)
        return message

    def expect(self, kind: str) -> dict[str, Any]:
        if (message := self.receive()).kind != kind:
            raise EngineError(f"worker {self.address} sent {message.kind!r} in place of {kind!r}")
        return message.fields


class Dialer:
    """Opens an engine's links, and counts their bytes."""

    def __init__(self, config: EngineConfig, secret: bytes | None) -> None:
        self._config, self._secret = config, secret
        self._engine = secrets.token_hex(8)  # a worker drops an engine's old link for its new one
        self._links: dict[str, Link] = {}  # the latest, by address
        self._earlier = Counter[str]()

    def dial(self, addresses: Iterable[str], timeout: float) -> list[Remote]:
        remotes = []
        with ExitStack() as on_failure:
            for address in addresses:
                remotes.append(self._dial(address, time.monotonic() + timeout))
                on_failure.callback(remotes[-1].link.close, 0)
            on_failure.pop_all()
        earlier = [self._links[r.address] for r in remotes if r.address in self._links]
        self._earlier += _bytes_of(earlier)
        self._links = self._links | {remote.address: remote.link for remote in remotes}
        return remotes

    def _dial(self, address: str, deadline: float) -> Remote:
        """Waits for a worker that has not started yet, or is not yet done with another engine."""
        while True:
            try:
                link = connect(address, self._secret, max(deadline - time.monotonic(), 1))
            except RefusedError as error:
                remedy = "give both the same link_secret or JAXBATCH_LINK_SECRET, and version"
                raise InputError(f"{error}: {remedy}") from None
            link.compression = self._config.compression
            try:
                return Remote(link, address, self._engine)
            except BaseException as error:
                link.close(0)
                if not isinstance(error, EngineError) or time.monotonic() > deadline:
                    raise

    def stats(self) -> dict[str, int]:
        return dict(self._earlier + _bytes_of(list(self._links.values())))


def _bytes_of(links: list[Link]) -> Counter[str]:
    return Counter(
        link_raw_bytes=sum(link.raw_bytes for link in links),
        link_wire_bytes=sum(link.wire_bytes for link in links),
    )
