"""A TCP relay on loopback that stands in for a slow or faulty network, without root.

Usage: relay.py HOST:PORT [--port N] [--rate BYTES_PER_SECOND] [--delay SECONDS]

    with Relay(f"127.0.0.1:{listener.port}", rate=1e6, delay=0.005) as relay:
        link = connect(relay.address, secret, timeout=5)
"""

import argparse
import queue
import socket
import threading
import time
from contextlib import suppress

SLICE = 0.001  # seconds of the wire that are passed on at a time
BUFFER = 0.02  # seconds of the wire that may queue here; the rest waits in the sockets


class Relay:
    """`rate` (bytes/s, each way of each connection) and `delay` (one way) may be changed."""

    def __init__(
        self, target: str, rate: float | None = None, delay: float = 0.0, port: int = 0
    ) -> None:
        host, _, target_port = target.rpartition(":")
        self.rate, self.delay = rate, delay
        self._target = host.strip("[]"), int(target_port)
        self._server = socket.create_server(("127.0.0.1", port))
        self.port = self._server.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._sockets: set[socket.socket] = set()
        self._corrupt: dict[bool, int] = {}  # by direction, bytes until the one to damage
        self._flowing = threading.Event()
        self._flowing.set()
        _start(self._accept)

    def silence(self) -> None:
        """Pass nothing on, not even the end of a connection, until `resume`."""
        self._flowing.clear()

    def resume(self) -> None:
        self._flowing.set()

    def cut(self) -> None:
        """End the open connections. New ones are still taken."""
        for connection in list(self._sockets):
            _shutdown(connection)

    def corrupt(self, after: int = 0, to_target: bool = True) -> None:
        """Invert one byte, once `after` more have passed in that direction."""
        self._corrupt[to_target] = after

    def close(self) -> None:
        _shutdown(self._server)
        self._server.close()
        self.cut()
        self.resume()

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                _start(self._serve, self._server.accept()[0])

    def _serve(self, caller: socket.socket) -> None:
        with suppress(OSError), caller, socket.create_connection(self._target) as target:
            for connection in (caller, target):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= {caller, target}
            threads = []
            for source, sink in ((caller, target), (target, caller)):
                pieces: queue.Queue[tuple[float, bytes]] = queue.Queue(1024)
                threads.append(_start(self._take, source, pieces, sink is target))
                threads.append(_start(self._give, sink, pieces))
            for thread in threads:
                thread.join()
            self._sockets -= {caller, target}

    def _take(self, source: socket.socket, pieces: queue.Queue, to_target: bool) -> None:
        """Give each piece the time at which a real wire would deliver it."""
        free_at = 0.0
        with suppress(OSError):
            while data := source.recv(1 << 18):
                data = self._damage(data, to_target)
                free_at = max(free_at, time.monotonic())
                while data:
                    rate = self.rate
                    size = max(int(rate * SLICE), 64) if rate else len(data)
                    piece, data = data[:size], data[size:]
                    free_at += len(piece) / rate if rate else 0.0
                    pieces.put((free_at + self.delay, piece))
                    _sleep_until(free_at - BUFFER)
        pieces.put((time.monotonic() + self.delay, b""))

    def _give(self, sink: socket.socket, pieces: queue.Queue) -> None:
        while True:
            due, piece = pieces.get()
            _sleep_until(due)
            self._flowing.wait()
            if not piece:
                return _shutdown(sink, socket.SHUT_WR)
            with suppress(OSError):  # the other direction passes the end on
                sink.sendall(piece)

    def _damage(self, data: bytes, to_target: bool) -> bytes:
        if (at := self._corrupt.pop(to_target, None)) is None:
            return data
        if at >= len(data):
            self._corrupt[to_target] = at - len(data)
            return data
        return data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :]


def _start(work, *arguments) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="relay", daemon=True)
    thread.start()
    return thread


def _sleep_until(moment: float) -> None:
    if (seconds := moment - time.monotonic()) > 0:
        time.sleep(seconds)


def _shutdown(connection: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    with suppress(OSError):
        connection.shutdown(how)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--rate", type=float)
    parser.add_argument("--delay", type=float, default=0.0)
    with Relay(**vars(parser.parse_args())) as relay, suppress(KeyboardInterrupt):
        print(relay.address, flush=True)
        threading.Event().wait()
