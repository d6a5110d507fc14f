"""One prefill worker, from when it has started until its link fails."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import Any

from jaxbatch.distributed.protocol import decode_results, encode_request
from jaxbatch.distributed.workers.remote import Remote
from jaxbatch.errors import LinkError
from jaxbatch.scheduler.kv_transfer import KVTransfer


class PrefillSession:
    """One prefill worker, from when it has started until its link fails."""

    def __init__(self, news: Callable[[], None], remotes: list[Remote]) -> None:
        (remote,) = remotes
        self.failure: BaseException | None = None
        self.open: dict[int, KVTransfer] = {}  # by ticket: a request can be sent more than once
        self._remote, self._news, self._tickets = remote, news, count()
        self._warmups: deque[Future[None]] = deque()
        remote.send("start")
        self.compilations: int = remote.expect("started")["compilations"]
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    @property
    def backlog(self) -> int:
        return sum(len(transfer.group.request.prompt) for transfer in self.open.values())

    def send(self, transfer: KVTransfer) -> None:
        """Pages that have come already, from this worker or another, are not sent again."""
        self.open[ticket := next(self._tickets)] = transfer
        transfer.host, first_page = self, transfer.next_page + len(transfer.pages)
        request = encode_request(transfer.group.request) | {"id": ticket}
        self._send("prefill", request=request, first_page=first_page)

    def forget(self, ticket: int) -> None:
        if self.open.pop(ticket).result is None:
            self._send("abort", ticket=ticket)

    def warm_up(self) -> Future[None]:
        self._warmups.append(future := Future[None]())
        self._send("warm")
        return future

    def close(self) -> None:
        self._remote.link.close(0 if self.failure else 1)
        self._thread.join()
        for transfer in self.open.values():
            if transfer.result is None:
                transfer.host = None
                transfer.losses.append(str(self.failure))

    def _send(self, kind: str, **fields: Any) -> None:
        with suppress(LinkError):  # the thread will meet it too
            self._remote.send(kind, **fields)

    def _listen(self) -> None:
        try:
            while True:
                kind, fields, arrays = self._remote.receive()
                self.compilations = fields.get("compilations", self.compilations)
                if kind == "warmed":
                    self._warmups.popleft().set_result(None)
                elif (transfer := self.open.get(fields["ticket"])) and kind == "page":
                    transfer.pages.append(tuple(arrays))
                elif transfer and kind == "state":
                    transfer.state = tuple(arrays)
                elif transfer:
                    (transfer.result,) = decode_results(fields["results"], arrays)
                self._news()
        except Exception as failure:
            self.failure = failure
            self._news()
