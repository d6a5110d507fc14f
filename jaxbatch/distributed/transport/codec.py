"""Lossless coding of one array.

A record is `_HEADER`, the type's name, the shape and the payload. The shape and the payload are
each followed by padding, so that a raw payload can be used where it lies.
"""

import math
import struct
import threading
import zlib
from enum import IntEnum
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from jaxbatch.errors import InputError, LinkError

type Bytes = bytes | memoryview

VERSION = 1
LIMIT = 1 << 30  # bytes, decoded
ALIGNMENT = 16
MIN_COMPRESSED = 1024  # bytes; below this, zstd takes longer than any wire

# CRC-32 of the rest of the record, version, coding, length of the name, rank, payload bytes
_HEADER = struct.Struct("<IBBBBQ")

_EXTENDED = [n for n in dir(ml_dtypes) if n.startswith(("bfloat", "float", "int", "uint"))]
_TYPES: dict[str, np.dtype] = {
    dtype.str: dtype
    for code in "?bBhHiIqQefdgFD"
    for dtype in (np.dtype(f"<{code}"), np.dtype(f">{code}"))
} | {name: np.dtype(getattr(ml_dtypes, name)) for name in _EXTENDED}
_NAMES = {dtype: name.encode() for name, dtype in _TYPES.items()}


class Coding(IntEnum):
    RAW = 0
    ZSTD = 1
    PLANES = 2  # signs and mantissas raw, then the exponents through zstd
    COLUMNS = 3  # the same, with each exponent of a matrix as its distance from its column's peak


def raw_size(array: np.ndarray) -> int:
    """The length of the array's record without compression. No record is longer."""
    return _payload_start(len(_name(array.dtype)), array.ndim) + aligned(array.nbytes)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def encode_parts(array: Any, compress: bool) -> list[Bytes]:
    """The record in pieces. A raw payload is a view of `array`."""
    array = np.asarray(array)
    name = _name(array.dtype)
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    coding, payload = Coding.RAW, list[Bytes]([data.data])
    if compress and data.size >= MIN_COMPRESSED:
        tried, smaller = _compress(data, array.dtype, array.shape)
        if sum(map(len, smaller)) < data.size:
            coding, payload = tried, smaller
    size = sum(map(len, payload))
    head = _HEADER.pack(0, VERSION, coding, len(name), array.ndim, size)
    head += name + struct.pack(f"<{array.ndim}Q", *array.shape)
    head = head.ljust(aligned(len(head)), b"\0")[4:]
    payload.append(bytes(aligned(size) - size))
    checksum = zlib.crc32(head)
    for part in payload:
        checksum = zlib.crc32(part, checksum)
    return [struct.pack("<I", checksum) + head, *payload]


def decode_first(data: memoryview, limit: int) -> tuple[np.ndarray, memoryview]:
    """The first array in `data`, if it has at most `limit` bytes, and what follows it."""
    if len(data) < _HEADER.size:
        raise LinkError("an array is truncated")
    checksum, version, coding, name_size, rank, size = _HEADER.unpack_from(data)
    if version != VERSION:
        raise LinkError(f"an array has codec version {version}, not {VERSION}")
    start = _payload_start(name_size, rank)
    end = start + aligned(size)
    if end > len(data):
        raise LinkError("an array is truncated")
    if zlib.crc32(data[4:end]) != checksum:
        raise LinkError("an array fails its checksum")
    name = str(data[_HEADER.size : _HEADER.size + name_size], "latin-1")
    if (dtype := _TYPES.get(name)) is None:
        raise LinkError(f"an array has the unknown type {name!r}")
    shape = struct.unpack_from(f"<{rank}Q", data, _HEADER.size + name_size)
    if math.prod(shape) * dtype.itemsize > limit:
        raise LinkError(f"an array expands past the limit of {limit} bytes")
    try:
        flat = _expand(Coding(coding), data[start : start + size], dtype.itemsize, shape)
        return flat.view(dtype).reshape(shape), data[end:]
    except ValueError as error:
        raise LinkError(f"an array is malformed: {error}") from error


def _name(dtype: np.dtype) -> bytes:
    if dtype not in _NAMES:
        raise InputError(f"an array of type {dtype} cannot be sent, only numbers and booleans")
    return _NAMES[dtype]


def _payload_start(name_size: int, rank: int) -> int:
    return aligned(_HEADER.size + name_size + 8 * rank)


def _compress(
    data: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]
) -> tuple[Coding, list[Bytes]]:
    zstd = _zstd()
    if not _is_float(dtype):
        return Coding.ZSTD, [zstd.matching.compress(data.data)]
    if dtype.itemsize == 1:
        return Coding.ZSTD, [zstd.entropy.compress(data.data)]
    # The top 16 bits of a float: a sign, eight bits that are mostly exponent, and seven more.
    words = data.view("<u2").reshape(-1, dtype.itemsize // 2).T
    top = np.ascontiguousarray(words[-1])
    exponents = (top >> 7).astype(np.uint8)
    rest = top.astype(np.uint8)
    rest &= 0x7F
    rest |= (top >= 0x8000).view(np.uint8) * np.uint8(0x80)
    lower = words[:-1].ravel().view(np.uint8)
    coding = Coding.PLANES
    if len(shape) == 2 and (peaks := _column_peaks(matrix := exponents.reshape(shape))) is not None:
        peak = peaks.max(keepdims=True)
        exponents = np.concatenate([peak, peak - peaks, (peaks - matrix).ravel()])
        coding = Coding.COLUMNS
    return coding, [lower.data, rest.data, zstd.entropy.compress(exponents.data)]


def _column_peaks(exponents: np.ndarray) -> np.ndarray | None:
    """Each column's peak, if the columns differ in scale as the channels of activations do."""
    if min(exponents.shape) < 16:
        return None
    even, odd = exponents[::2].max(0), exponents[1::2].max(0)
    covariance = np.mean((even - even.mean()) * (odd - odd.mean()))
    # Not the plain maximum: a sequence's first token dwarfs the rest. Its distances wrap round.
    return np.minimum(even, odd) if covariance > 0.08 else None


def _expand(
    coding: Coding, payload: memoryview, itemsize: int, shape: tuple[int, ...]
) -> np.ndarray:
    nbytes = math.prod(shape) * itemsize
    if coding == Coding.RAW:
        return np.frombuffer(payload, np.uint8)
    if coding == Coding.ZSTD:
        return _zstd().expand(payload, nbytes).copy()
    count, width = nbytes // itemsize, itemsize // 2
    lower = np.frombuffer(payload[: nbytes - 2 * count], "<u2").reshape(width - 1, count)
    rest = np.frombuffer(payload, np.int8, count, lower.nbytes)
    if coding == Coding.PLANES:
        exponents = _zstd().expand(payload[nbytes - count :], count)
    else:
        _, columns = shape
        if not count:
            raise ValueError("an empty matrix has no peaks")
        coded = _zstd().expand(payload[nbytes - count :], 1 + columns + count)
        peaks = coded[:1] - coded[1 : 1 + columns]
        exponents = (peaks - coded[1 + columns :].reshape(shape)).ravel()
    top = rest.astype("<u2")  # widening carries the sign to the top bit
    top &= 0x807F
    top |= np.left_shift(exponents, 7, dtype=np.uint16)
    return top if width == 1 else np.stack([*lower, top], axis=1).reshape(-1)


@cache
def _is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


class _Zstd(threading.local):
    """zstd's contexts. They cannot be shared, so each thread gets its own."""

    def __init__(self) -> None:
        import zstandard

        self._library = zstandard
        self.matching = zstandard.ZstdCompressor(level=1)
        # Exponents are skewed but do not repeat, so the search for matches is all but off.
        self.entropy = zstandard.ZstdCompressor(
            compression_params=zstandard.ZstdCompressionParameters(
                strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6
            )
        )
        self._decompressor = zstandard.ZstdDecompressor()

    def expand(self, data: memoryview, size: int) -> np.ndarray:
        try:
            # zstd allocates what its own header says, and writes no further.
            if self._library.frame_content_size(data) != size:
                raise ValueError(f"it does not expand to its declared {size} bytes")
            expanded = self._decompressor.decompress(data, allow_extra_data=False)
        except self._library.ZstdError as error:
            raise ValueError(error) from error
        return np.frombuffer(expanded, np.uint8)


_zstd = cache(_Zstd)  # made at the first use, since importing zstandard takes time
