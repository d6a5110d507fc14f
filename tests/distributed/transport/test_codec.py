import math
import struct
import tracemalloc
import zlib

import ml_dtypes
import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbatch.distributed.transport import codec
from jaxbatch.errors import InputError, LinkError
from tests.support.wire_format import decode_array, encode_array

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

EXTENDED = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn", "int4"]
TYPES = [np.dtype(code) for code in [*"?bBhHiIlLqQefdFD", ">f4", ">i2"]]
TYPES += [np.dtype(getattr(ml_dtypes, name)) for name in EXTENDED]


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def forge(payload, shape, name=b"|u1", coding=0, version=1):
    """A record with a good checksum, whatever it says."""
    head = struct.pack("<IBBBBQ", 0, version, coding, len(name), len(shape), len(payload))
    head += name + struct.pack(f"<{len(shape)}Q", *shape)
    rest = (head + bytes(-len(head) % 16) + payload + bytes(-len(payload) % 16))[4:]
    return struct.pack("<I", zlib.crc32(rest)) + rest


@seeded
@given(
    dtype=st.sampled_from(TYPES),
    shape=st.lists(st.sampled_from([41, 64, 3, 1, 0]), max_size=3),
    values=st.lists(st.integers(0, 255), min_size=1, max_size=12),
    view=st.sampled_from(
        [np.asarray, np.transpose, np.flip, lambda a: np.stack([a, a], -1)[..., 0]]
    ),
    compress=st.booleans(),
)
def test_any_array_comes_back_to_the_bit(dtype, shape, values, view, compress):
    data = np.random.default_rng(0).choice(np.uint8(values), math.prod(shape) * dtype.itemsize)
    array = np.asarray(view(data.view(dtype).reshape(shape)))
    record = encode_array(array, compress)
    assert_same(decode_array(record), array)
    assert len(record) <= len(encode_array(array, False)) == codec.raw_size(array)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
def test_planes_keep_every_nan_infinity_zero_and_subnormal(dtype):
    words = np.random.default_rng(0).integers(0, 1 << 16, (1 << 17, np.dtype(dtype).itemsize // 2))
    words[:, -1] = np.arange(1 << 17).clip(max=(1 << 16) - 1)  # every top word, then a run
    array = words.astype(np.uint16).view(dtype)
    record = encode_array(array)
    assert record[5] == codec.Coding.PLANES
    assert_same(decode_array(record), array)
    record = encode_array(matrix := array.reshape(16, -1).T)
    assert record[5] == codec.Coding.COLUMNS
    assert_same(decode_array(record), matrix)


def test_floats_shrink_to_near_their_entropy_and_block_tables_to_almost_nothing():
    normal = np.random.default_rng(0).standard_normal((32, 576))
    # The exponent of a normal variable holds 2.55 bits.
    assert len(encode_array(normal.astype(ml_dtypes.bfloat16))) < normal.size * (8 + 2.7) / 8
    assert len(encode_array(normal.astype(np.float32))) < normal.size * (24 + 2.7) / 8
    table = np.zeros((32, 512), np.int32)
    table[:, :4] = np.arange(128).reshape(32, 4)
    assert len(encode_array(table)) < table.nbytes / 50


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_noise_goes_raw(dtype):
    noise = np.frombuffer(np.random.default_rng(0).bytes(8192), dtype)
    assert encode_array(noise) == encode_array(noise, compress=False)


def test_only_numbers_are_encoded():
    with pytest.raises(InputError, match="object"):
        encode_array(np.array([print]))


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (forge(b"a", [1], version=2), "version 2"),
        (forge(bytes(8), [1], name=b"|O"), "unknown type"),
        (forge(b"a", [1], coding=9), "malformed"),
        (forge(b"a", [2]), "malformed"),
        (forge(b"a", [1] * 200), "malformed"),
        (forge(b"", [0, 1 << 63]), "malformed"),
        (forge(b"a", [1 << 40], coding=1), "limit"),
        (forge(b"a", [1]) + b"a", "follow"),
    ],
    ids=range(8),
)
def test_a_record_that_makes_no_sense_is_rejected(record, reason):
    with pytest.raises(LinkError, match=reason):
        decode_array(record)


@pytest.mark.parametrize("says_its_size", [True, False])
def test_a_payload_that_expands_past_its_shape_is_rejected_before_it_does(says_its_size):
    payload = zstandard.ZstdCompressor(write_content_size=says_its_size).compress(bytes(1 << 24))
    tracemalloc.start()
    with pytest.raises(LinkError, match="declared 100 bytes"):
        decode_array(forge(payload, [100], coding=1))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20


@seeded
@given(
    raw=st.binary(max_size=24),
    packed=st.binary(max_size=24).map(zstandard.compress) | st.just(b""),
    shape=st.lists(st.integers(0, 6) | st.integers(0, 2**64 - 1), max_size=3),
    name=st.sampled_from([b"|u1", b"bfloat16", b"<f4", b"<c16"]),
    coding=st.integers(0, 3),
)
def test_a_forged_record_gives_its_declared_shape_or_a_link_error(raw, packed, shape, name, coding):
    try:
        array = decode_array(forge(raw + packed, shape, name, coding))
    except LinkError:
        return
    assert list(array.shape) == shape
