"""A connected socket, in as few system calls as can be: after each, a thread waits for the GIL."""

import socket
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

import numpy as np

from jaxbatch.distributed.transport.codec import Bytes
from jaxbatch.errors import LinkError

_TIME = struct.Struct("@ll")  # a timeval or a timespec
_SO_TIMESTAMPNS = 35  # Linux; the socket module has no name for it
_MAX_PARTS = 512  # in one system call


class Wire:
    """One thread reads, and one at a time writes."""

    def __init__(self, connection: socket.socket, silence: float) -> None:
        self._socket, self._silence = connection, silence
        self._closing = threading.Lock()
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tick = _TIME.pack(*divmod(int(silence / 20 * 1e6) + 1, 10**6))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, tick)
        if sys.platform == "linux":  # a busy process reads late, so ask the kernel for the time
            with suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)

    def read(self, size: int) -> tuple[memoryview, float]:
        """`size` bytes, and when the last of them arrived, by `time.monotonic`."""
        data = rest = np.empty(size, np.uint8).data  # takes memory only as it is filled
        heard = time.monotonic()
        stamps: list[tuple[int, int, bytes]] = []
        while rest:
            try:
                count, stamps, _, _ = self._socket.recvmsg_into([rest], 64, socket.MSG_WAITALL)
            except BlockingIOError:
                if time.monotonic() - heard > self._silence:
                    raise LinkError(f"the peer was silent for {self._silence:g} s") from None
                continue
            if not count:
                raise LinkError("the peer closed it, or died")
            rest, heard = rest[count:], time.monotonic()
        for _, _, stamp in stamps:
            seconds, nanoseconds = _TIME.unpack(stamp)
            heard = min(heard, _monotonic(seconds * 10**9 + nanoseconds))
        return data, heard

    def write(self, parts: Iterable[Bytes]) -> None:
        left = deque(part for part in parts if len(part))
        while left:
            count = self._socket.sendmsg(islice(left, _MAX_PARTS))
            while left and count >= len(left[0]):
                count -= len(left.popleft())
            if count:
                left[0] = memoryview(left[0])[count:]

    def shutdown(self, how: int = socket.SHUT_RDWR) -> None:
        """Wakes the reader and the writer. What has arrived can still be read."""
        with self._closing, suppress(OSError):
            self._socket.shutdown(how)

    def close(self) -> None:
        with self._closing:
            self._socket.close()


def _monotonic(wall_ns: int) -> float:
    """A moment of the wall clock, by `time.monotonic`."""
    # In this order, a pause between the two readings makes it late. `Meter.lag` is a minimum, so
    # one early time would spoil it.
    age = time.time_ns() - wall_ns
    return time.monotonic() - age / 1e9
