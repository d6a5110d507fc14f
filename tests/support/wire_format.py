"""Whole records and frames as bytes. A link sends and reads their parts without joining them."""

from jaxbatch.distributed.transport import codec, frames
from jaxbatch.distributed.transport.codec import LIMIT
from jaxbatch.distributed.transport.frames import HEADER_SIZE, Header
from jaxbatch.errors import LinkError


def encode_array(array, compress=True):
    return b"".join(codec.encode_parts(array, compress))


def decode_array(record, limit=LIMIT):
    array, rest = codec.decode_first(memoryview(record), limit)
    if rest:
        raise LinkError(f"{len(rest)} bytes follow an array")
    return array


def encode_frame(message, compress=False, limit=LIMIT):
    body = frames.encode_body(message, compress, limit)
    return b"".join([Header(body.size, body.raw_size).pack(), *body.parts])


def decode_frame(frame, limit=LIMIT):
    data = memoryview(frame)
    return frames.decode_body(Header.parse(data[:HEADER_SIZE], limit), data[HEADER_SIZE:])
