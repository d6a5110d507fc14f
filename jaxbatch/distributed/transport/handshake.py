"""Each peer proves that it holds the secret, before any frame is parsed.

The caller sends a hello and the listener answers with its own. Then the caller sends its proof,
and the listener answers with its own, or with zeros to refuse. A stranger so learns nothing from a
listener that depends on the secret. Both functions return the round trip in seconds.
"""

import hashlib
import hmac
import secrets
import socket
import struct
import time

from jaxbatch.errors import LinkError, RefusedError

VERSION = 1

_MAGIC = b"jaxbatch"
_HELLO = struct.Struct("<8sI32s")  # magic, version, nonce; the same in every version
_PROOF_SIZE = 32
_WRONG_SECRET = "the two ends do not have the same secret"


def call(connection: socket.socket, secret: bytes | None, deadline: float) -> float:
    ours = _hello()
    connection.sendall(ours)
    theirs = _read(connection, _HELLO.size, deadline)
    _check(theirs)
    start = time.monotonic()
    connection.sendall(_proof(secret, b"caller", ours + theirs))
    proof = _read(connection, _PROOF_SIZE, deadline)
    if not hmac.compare_digest(proof, _proof(secret, b"listener", ours + theirs)):
        raise RefusedError(_WRONG_SECRET)
    return time.monotonic() - start


def answer(connection: socket.socket, secret: bytes | None, deadline: float) -> float:
    theirs = _read(connection, _HELLO.size, deadline)
    ours, start = _hello(), time.monotonic()
    connection.sendall(ours)  # before the check, so that the caller can name our version
    _check(theirs)
    proof = _read(connection, _PROOF_SIZE, deadline)
    round_trip = time.monotonic() - start
    if not hmac.compare_digest(proof, _proof(secret, b"caller", theirs + ours)):
        connection.sendall(bytes(_PROOF_SIZE))
        raise RefusedError(_WRONG_SECRET)
    connection.sendall(_proof(secret, b"listener", theirs + ours))
    return round_trip


def _hello() -> bytes:
    return _HELLO.pack(_MAGIC, VERSION, secrets.token_bytes(32))


def _check(hello: bytes) -> None:
    magic, version, _ = _HELLO.unpack(hello)
    if magic != _MAGIC:
        raise RefusedError("the peer does not speak jaxbatch's protocol")
    if version != VERSION:
        raise RefusedError(f"the peer has protocol version {version}, and this end {VERSION}")


def _proof(secret: bytes | None, role: bytes, hellos: bytes) -> bytes:
    return hmac.digest(hashlib.sha256(secret or b"").digest(), role + hellos, "sha256")


def _read(connection: socket.socket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        connection.settimeout(max(deadline - time.monotonic(), 1e-3))
        if not (more := connection.recv(size - len(data))):
            raise LinkError("the connection ended during the handshake")
        data += more
    return data
