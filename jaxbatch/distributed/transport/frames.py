"""Messages, and the frames that carry them.

A frame is a `Header` and a body: `_BODY`, the kind and fields as JSON, and a record for each array.
A header without a body is a heartbeat.
"""

import json
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch.distributed.transport import codec
from jaxbatch.distributed.transport.codec import LIMIT, Bytes
from jaxbatch.errors import LinkError

# Python's objects take many times the room of their bytes, so these have limits of their own.
MAX_JSON = 1 << 26
MAX_ARRAYS = 1 << 16

_HEADER = struct.Struct("<QQQddff")  # then its CRC-32
_BODY = struct.Struct("<III")  # CRC-32 of the next two and the JSON, bytes of JSON, arrays
HEADER_SIZE = _HEADER.size + 4


class Message(NamedTuple):
    kind: str
    fields: dict[str, Any]  # JSON: a tuple arrives as a list, and a key as a string
    arrays: Sequence[Any] = ()  # whatever `np.asarray` takes; they arrive as NumPy arrays


class Header(NamedTuple):
    """The sizes of the body, and all that one end of a link tells the other about the link."""

    size: int
    raw_size: int  # without compression
    taken: int = 0  # how much of the window the sender has given back, since the start
    clock: float = 0.0  # the sender's, as the frame left
    lag: float = 0.0  # `Meter.lag` at the sender
    rate: float = 0.0  # `Meter.rate` at the sender; 0 if unknown
    silence: float = 0.0  # how long the sender waits for a sign of life

    def pack(self) -> bytes:
        packed = _HEADER.pack(*self)
        return packed + struct.pack("<I", zlib.crc32(packed))

    @classmethod
    def parse(cls, data: Bytes, limit: int = LIMIT) -> "Header":
        if len(data) != HEADER_SIZE:
            raise LinkError("a frame is truncated")
        if zlib.crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise LinkError("a frame's header fails its checksum")
        header = cls(*_HEADER.unpack_from(data))
        _check_limit("bytes", max(header.size, header.raw_size), limit)
        if header.size > header.raw_size:
            raise LinkError("a frame is longer than its declared size")
        return header


class Body(NamedTuple):
    parts: Sequence[Bytes] = ()
    size: int = 0
    raw_size: int = 0


def encode_body(message: Message, compress: bool, limit: int) -> Body:
    # Not escaped, because JSON would read two lone surrogates back as one character.
    text = json.dumps([message.kind, message.fields], ensure_ascii=False, separators=(",", ":"))
    data = text.encode(errors="surrogatepass")
    data = data.ljust(codec.aligned(_BODY.size + len(data)) - _BODY.size)
    arrays = [np.asarray(array) for array in message.arrays]
    raw_size = _BODY.size + len(data) + sum(map(codec.raw_size, arrays))
    _check_limit("bytes", raw_size, limit)
    _check_limit("bytes of JSON", len(data), MAX_JSON)
    _check_limit("arrays", len(arrays), MAX_ARRAYS)
    checked = _BODY.pack(0, len(data), len(arrays))[4:] + data
    parts: list[Bytes] = [struct.pack("<I", zlib.crc32(checked)) + checked]
    for array in arrays:
        parts += codec.encode_parts(array, compress)
    return Body(parts, sum(map(len, parts)), raw_size)


def decode_body(header: Header, body: memoryview) -> Message:
    if len(body) != header.size or len(body) < _BODY.size:
        raise LinkError(f"a frame has {len(body)} bytes, and declares {header.size}")
    checksum, json_size, count = _BODY.unpack_from(body)
    end = _BODY.size + json_size
    if end > len(body) or zlib.crc32(body[4:end]) != checksum:
        raise LinkError("a frame fails its checksum")
    _check_limit("bytes of JSON", json_size, MAX_JSON)
    _check_limit("arrays", count, MAX_ARRAYS)
    try:
        kind, fields = json.loads(str(body[_BODY.size : end], "utf-8", "surrogatepass"))
    except (ValueError, TypeError, RecursionError) as error:
        raise LinkError(f"a frame's JSON is malformed: {error}") from error
    if not (isinstance(kind, str) and isinstance(fields, dict)):
        raise LinkError("a frame's JSON is not a kind and fields")
    arrays, rest, room = [], body[end:], header.raw_size - end
    for _ in range(count):
        array, rest = codec.decode_first(rest, room)
        room -= codec.raw_size(array)
        arrays.append(array)
    if rest or room:
        raise LinkError("a frame does not have its declared size")
    return Message(kind, fields, tuple(arrays))


def _check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise LinkError(f"a message has {count} {what}, over the limit of {limit}")
