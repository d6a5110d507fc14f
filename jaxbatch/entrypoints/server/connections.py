"""Limits on connections, and on the time that a client may take to send or to read."""

import asyncio
import resource
import time
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from jaxbatch.entrypoints.server.messages import Refusal, to_json

_LEAST_RATE = 16 << 10  # bytes a second: a request gets that much more time for its size
_MAX_HEAD_BYTES = 64 << 10
_OTHER_FILES = 512  # that the process needs beside its connections


class Connection(HttpToolsProtocol):
    def __init__(self, *args: Any, timeout: float, most: int, **options: Any) -> None:
        super().__init__(*args, **options)
        self._timeout, self._most = timeout, most
        self._since = time.monotonic()  # when it last began to send a request, or to be idle
        self._sending, self._in_head = True, True
        self._num_bytes = 0  # of the request
        self._unread, self._last_read = 0, self._since  # of the response

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self._most:
            # Whoever has gone longest without a whole request makes room: at worst, the newcomer.
            waiting = (c for c in connections_of(self.connections) if c._waits_for_client())
            oldest = min(waiting, key=lambda connection: connection._since)
            oldest._refuse(503, f"the server has its {self._most} connections: try again later")

    def data_received(self, data: bytes) -> None:
        if not self._sending:
            self._since, self._num_bytes = time.monotonic(), 0
            self._sending = self._in_head = True
        self._num_bytes += len(data)
        super().data_received(data)
        if self._in_head and self._num_bytes > _MAX_HEAD_BYTES:
            self._refuse(431, f"the headers are longer than {_MAX_HEAD_BYTES} bytes")

    def on_headers_complete(self) -> None:
        self._in_head, self._sending = False, True
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._sending = False
        super().on_message_complete()
        if self.cycle and self.cycle.response_complete and not self.timeout_keep_alive_task:
            # It was refused before its body came, whose arrival has stopped uvicorn's idle timer.
            timer = self.timeout_keep_alive, self.timeout_keep_alive_handler
            self.timeout_keep_alive_task = self.loop.call_later(*timer)

    def check_time(self, now: float) -> None:
        """To be called about once a second."""
        unread = self.transport.get_write_buffer_size()
        if not unread or unread < self._unread:
            self._last_read = now
        self._unread = unread
        allowed = self._timeout + self._num_bytes / _LEAST_RATE
        if now - self._last_read > self._timeout:
            self.transport.abort()
        elif self._waits_for_client() and self._sending and now - self._since > allowed:
            self._refuse(408, f"the request took more than {self._timeout:g} s to arrive")

    def refuse_if_half_sent(self) -> None:
        if self._sending and self._waits_for_client():
            self._refuse(503, "the server is shutting down")

    def _waits_for_client(self) -> bool:
        """Whether it is idle, or has only a part of a request."""
        if self.transport.is_closing() or self.pipeline:
            return False
        return self.cycle is None or self.cycle.response_complete or self.cycle.more_body

    def _refuse(self, status: int, message: str) -> None:
        """Closes the connection. A request that has begun and is unanswered gets the error."""
        answered = self.cycle and not self._in_head and self.cycle.response_started
        if self._sending and self._num_bytes and not answered:
            body = to_json(Refusal(status, message).body)
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()


def connections_of(protocols: Iterable[Any]) -> list[Connection]:
    return [protocol for protocol in protocols if isinstance(protocol, Connection)]


def make_room_for(wanted: int) -> int:
    """Raises the limit on open files as far as it goes. Returns how many connections then fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        soft = hard
    unlimited = soft == resource.RLIM_INFINITY
    return wanted if unlimited else min(wanted, max(soft - _OTHER_FILES, soft // 2))
