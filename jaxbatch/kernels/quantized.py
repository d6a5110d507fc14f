"""The narrow number types, and the arithmetic that turns them into weights, keys and values."""

import math
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

FP8 = "float8_e4m3fn"
FP8_MAX = 448.0
FP8_PAIRS = "uint16"  # the type of an FP8 KV cache: see `to_fp8_pairs`
INT4_MIDDLE = 8  # the zero point of a matrix that has none of its own
Number = Literal["fp8", "int4", "fp4"]  # e4m3, unsigned, and e2m1
ScaleType = Literal["float", "e4m3", "e8m0"]  # the last two take a byte


class MatrixArrays(NamedTuple):
    """A weight is (value of its code - zero point) * scale * factor. Any but `codes` may be None.

    These are the shapes in a model. A platform may hold the arrays in other layouts.
    """

    codes: Any  # [..., inputs, outputs]
    scales: Any = None  # [..., blocks of inputs, blocks of outputs]
    zeros: Any = None  # the same
    factors: Any = None  # [..., outputs]
    order: Any = None  # [..., inputs] which of the layer's inputs each row of `codes` takes


def weights_of(arrays: MatrixArrays, number: Number, scale_type: ScaleType) -> Any:
    """In float32, from NumPy's or JAX's arrays that broadcast together. A code has a byte."""
    if number == "fp8":
        values = arrays.codes.view(FP8).astype("float32")
    elif number == "int4":
        zeros = INT4_MIDDLE if arrays.zeros is None else arrays.zeros.astype("float32")
        values = arrays.codes.astype("float32") - zeros
    else:
        size = arrays.codes & 7  # the eight magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6
        halves = size + (size > 4) * (size - 4) + (size == 7) * (size - 5)
        values = halves.astype("float32") * (0.5 - (arrays.codes >> 3).astype("float32"))
    scales = arrays.scales.view(FP8) if scale_type == "e4m3" else arrays.scales
    if scale_type == "e8m0":  # the exponent of a float32
        scales = (scales.astype("uint32") << 23).view("float32")
    values = values * scales.astype("float32")
    return values if arrays.factors is None else values * arrays.factors


def as_bytes(values: jax.Array) -> jax.Array:
    """To slice a stack of FP8, XLA on a CPU would first convert all of it to float32."""
    return values.view("uint8")


def pack_nibbles(codes: jax.Array) -> jax.Array:
    """Each byte takes a code from each half of the last axis."""
    even = jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    low, high = jnp.split(even, 2, axis=-1)
    return low | high << 4


def unpack_nibbles(packed: jax.Array, count: int) -> jax.Array:
    return jnp.concatenate([packed & 15, packed >> 4], -1)[..., :count]


def to_fp8_pairs(x: jax.Array) -> jax.Array:
    """Rounds [..., dim] to FP8, saturating. Word i of the result holds entries i and i + dim / 2,
    so a kernel gets either half of a row with a shift and a mask."""
    codes = as_bytes(x.clip(-FP8_MAX, FP8_MAX).astype(FP8)).astype(FP8_PAIRS)
    low, high = jnp.split(codes, 2, axis=-1)
    return low | high << 8


def read_kv(stored: jax.Array, dtype: Any) -> jax.Array:
    """Rows of the KV cache, of either type, as numbers of `dtype`."""
    if stored.dtype == FP8_PAIRS:
        stored = jnp.concatenate([stored & 255, stored >> 8], -1).astype("uint8").view(FP8)
    return stored.astype(dtype)


@partial(jax.jit, static_argnames="side")
def quantize_fp8(matrix: jax.Array, side: int) -> MatrixArrays:
    """With a scale for each square of [..., inputs, outputs]: the least power of two that brings
    it within `FP8_MAX`. Dividing by that is exact, so every kind of device gives the same codes."""
    *stack, inputs, outputs = matrix.shape
    padding = [(0, 0)] * len(stack) + [(0, -inputs % side), (0, -outputs % side)]
    padded = jnp.pad(matrix.astype(jnp.float32), padding)
    blocks = padded.reshape(*stack, -1, side, padded.shape[-1] // side, side)
    peaks = jnp.abs(blocks).max((-3, -1), keepdims=True)
    fraction, exponent = jnp.frexp(jnp.maximum(peaks, 2.0**-100))
    top_fraction, top_exponent = math.frexp(FP8_MAX)
    exponent += (fraction > top_fraction) - top_exponent
    scales, inverses = (((127 + own) << 23).view(jnp.float32) for own in (exponent, -exponent))
    codes = (blocks * inverses).astype(FP8).reshape(padded.shape)
    return MatrixArrays(codes[..., :inputs, :outputs], scales.squeeze((-3, -1)))
