import struct
import zlib

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxbatch.distributed.transport.frames import HEADER_SIZE, Header, Message
from jaxbatch.errors import LinkError
from tests.support.wire_format import decode_frame, encode_frame

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)

texts = st.lists(st.integers(0, 0x7F) | st.integers(0xD700, 0x10FFFF), max_size=6).map(
    lambda points: "".join(map(chr, points))
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
ARRAYS = [np.linspace(1, 2, 600).astype(ml_dtypes.bfloat16), np.zeros(300, int), np.float32(3)]
MESSAGE = Message("step", {"id": 7}, ARRAYS)


def forge(text, arrays=0):
    """A frame with good checksums, whatever it says."""
    checked = struct.pack("<II", len(text), arrays) + text
    body = struct.pack("<I", zlib.crc32(checked)) + checked
    return Header(len(body), len(body)).pack() + body


@seeded
@given(texts, st.dictionaries(texts, values, max_size=3))
@example("\ud83d\ude00\0", {"a": [float("nan"), float("-inf"), -0.0, 7**200]})
def test_any_fields_come_back(kind, fields):
    found = decode_frame(encode_frame(Message(kind, fields)))
    assert found.kind == kind
    assert repr(found.fields) == repr(fields)


@pytest.mark.parametrize("compress", [False, True])
def test_arrays_come_back_in_order(compress):
    found = decode_frame(encode_frame(MESSAGE, compress)).arrays
    assert [(a.dtype, a.shape, a.tobytes()) for a in found] == [
        (a.dtype, a.shape, a.tobytes()) for a in ARRAYS
    ]


@pytest.mark.parametrize("compress", [False, True])
def test_damage_to_any_byte_and_a_cut_at_any_byte_are_noticed(compress):
    frame = encode_frame(MESSAGE, compress)
    for at, byte in enumerate(frame):
        for bad in (frame[:at], frame[:at] + bytes([byte ^ 1 << at % 8]) + frame[at + 1 :]):
            with pytest.raises(LinkError):
                decode_frame(bad)


@seeded
@given(st.binary(max_size=80), st.integers(0, 2**32 - 1))
@example(b"[" * 100_000, 0)
@example(b'["a",{"b":' + b"1" * 10_000 + b"}]", 0)
@example(b"[1,2]", 0)
@example(b"null", 0)
@example(b'["a",{}]', 1)
def test_nonsense_is_a_link_error_even_with_good_checksums(text, arrays):
    for frame in (text, forge(text, arrays)):
        with pytest.raises(LinkError):
            decode_frame(frame)


def test_both_ends_hold_to_the_limit_on_the_decoded_size():
    size = len(encode_frame(MESSAGE)) - HEADER_SIZE
    frame = encode_frame(MESSAGE, compress=True, limit=size)
    assert decode_frame(frame, limit=size).kind == "step"
    with pytest.raises(LinkError, match="over the limit"):
        encode_frame(MESSAGE, compress=True, limit=size - 1)
    with pytest.raises(LinkError, match="over the limit"):
        Header.parse(frame[:HEADER_SIZE], limit=size - 1)


def test_a_frame_that_expands_past_its_declared_size_is_rejected():
    body = encode_frame(Message("a", {}, [np.zeros(1 << 16, int)]), compress=True)[HEADER_SIZE:]
    with pytest.raises(LinkError, match="expands past"):
        decode_frame(Header(len(body), 4096).pack() + body)
