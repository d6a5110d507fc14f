"""Opens links: framed TCP between peers that share a secret. The traffic is not encrypted."""

import ipaddress
import logging
import re
import socket
import threading
import time
from contextlib import suppress

from jaxbatch.distributed.transport import handshake
from jaxbatch.distributed.transport.duplex import SILENCE, Link
from jaxbatch.distributed.transport.queues import Closed, Queue
from jaxbatch.errors import InputError, LinkError, RefusedError

MAX_WAITING = 64  # connections in the handshake, and links not yet accepted; the oldest gives way
RETRY = 0.05  # seconds

logger = logging.getLogger(__name__)


def parse_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([\w:.%-]+)\]|([\w.-]*)):([0-9]{1,5})", address)
    if match and int(match[3]) < 65536:
        with suppress(UnicodeError):  # an empty or overlong label
            (host := match[1] or match[2]).encode("idna")
            return host, int(match[3])
    raise InputError(f"{address!r} is not an address: write HOST:PORT, or [HOST]:PORT for IPv6")


def is_loopback(host: str) -> bool:
    """Names are not looked up: of them, only "localhost" counts."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def connect(
    address: str, secret: bytes | None, timeout: float, *, silence: float = SILENCE
) -> Link:
    """Tries until `timeout`, since the peer may still be starting.

    The link fails after `silence` seconds without a byte.
    """
    host, port = parse_address(address)
    deadline = time.monotonic() + timeout
    while True:
        try:
            patience = min(max(deadline - time.monotonic(), RETRY), silence)
            connection = socket.create_connection((host or "localhost", port), patience)
            try:
                if connection.getsockname() == connection.getpeername():
                    raise ConnectionRefusedError("nothing listens there")  # TCP called itself
                round_trip = handshake.call(connection, secret, time.monotonic() + patience)
                return Link(connection, address, round_trip, silence)
            except BaseException:
                connection.close()
                raise
        except RefusedError as error:
            raise RefusedError(f"no link to {address}: {error}") from None
        except OSError as error:
            if time.monotonic() + RETRY >= deadline:
                raise LinkError(f"no link to {address} in {timeout:g} s: {error}") from error
        time.sleep(RETRY)


class Listener:
    """Shakes hands in the background, a thread for each caller, so that none holds up another."""

    def __init__(self, address: str, secret: bytes | None, *, silence: float = SILENCE) -> None:
        host, port = parse_address(address)
        if not (secret or is_loopback(host)):
            raise InputError(
                f"listening on {address!r} needs a secret: set one, or listen on 127.0.0.1"
            )
        try:
            self._socket = _bind(host, port)
        except OSError as error:
            raise LinkError(f"cannot listen on {address}: {error}") from error
        self.port: int = self._socket.getsockname()[1]
        self._secret, self._silence = secret, silence
        self._links = Queue[Link]()
        self._lock = threading.Lock()  # guards the two below
        self._callers: list[socket.socket] = []
        self._closed = False
        self._thread = threading.Thread(target=self._listen, name="jaxbatch-listen", daemon=True)
        self._thread.start()

    def accept(self, timeout: float | None = None) -> Link:
        try:
            return self._links.get(timeout)
        except Closed:
            raise LinkError(f"the listener on port {self.port} is closed") from None
        except TimeoutError:
            raise TimeoutError(f"no peer came to port {self.port} in {timeout} s") from None

    def close(self) -> None:
        """Links that have been accepted stay open."""
        with self._lock:
            self._closed = True
            for connection in [self._socket, *self._callers]:
                _wake(connection)
        self._thread.join()
        self._links.close()
        with suppress(Closed):
            while True:
                self._links.get().close(timeout=0)

    def _listen(self) -> None:
        with self._socket:
            self._socket.settimeout(1.0)  # not every system wakes `accept` on a shutdown
            while not self._closed:
                try:
                    self._admit(*self._socket.accept())
                except TimeoutError:
                    pass
                except OSError as error:  # out of descriptors, say
                    if not self._closed:
                        logger.warning("port %d could not take a caller: %s", self.port, error)
                        time.sleep(RETRY)

    def _admit(self, connection: socket.socket, address: tuple[str, int]) -> None:
        host, port = address[0].removeprefix("::ffff:"), address[1]
        peer = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        with self._lock:
            self._callers.append(connection)
            if len(self._callers) > MAX_WAITING:
                _wake(self._callers.pop(0))
        threading.Thread(target=self._greet, args=(connection, peer), daemon=True).start()

    def _greet(self, connection: socket.socket, peer: str) -> None:
        try:
            try:
                deadline = time.monotonic() + self._silence
                round_trip = handshake.answer(connection, self._secret, deadline)
            finally:
                with self._lock, suppress(ValueError):
                    self._callers.remove(connection)
            link = Link(connection, peer, round_trip, self._silence)
        except OSError as error:
            logger.warning("dropped %s: %s", peer, error)
            connection.close()
            return
        try:
            self._links.put(link)
        except Closed:
            link.close(timeout=0)
        if len(self._links) > MAX_WAITING:
            with suppress(Closed, TimeoutError):
                self._links.get(0).close(timeout=0)


def _bind(host: str, port: int) -> socket.socket:
    """`create_server` sets SO_REUSEADDR."""
    if not host and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


def _wake(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
