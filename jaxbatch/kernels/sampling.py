"""The stages of sampling. Each treats the rows apart, so a row's result ignores its neighbours.

Devices may each hold an equal part of the vocabulary. They then exchange a few numbers for each
row, and never the logits.
"""

import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_INFINITY_BITS = 0x7F800000


class Shards(NamedTuple):
    """The axes of a `shard_map` that divide the vocabulary, in order."""

    axes: tuple[str, ...] = ()

    @property
    def number(self) -> int:
        return math.prod(map(lax.axis_size, self.axes))

    def ids(self, size: int) -> jax.Array:
        """The token ids of this device's `size` columns."""
        return self.first(size) + jnp.arange(size, dtype=jnp.int32)

    def first(self, size: int) -> jax.Array | int:
        return lax.axis_index(self.axes) * size if self.axes else 0

    def local(self, tokens: jax.Array, size: int) -> jax.Array:
        """The tokens' columns; `size` for those that another device holds."""
        columns = tokens - self.first(size)
        return jnp.where((columns >= 0) & (columns < size), columns, size)

    def sum(self, x: jax.Array) -> jax.Array:
        return lax.psum(x, self.axes)

    def max(self, x: jax.Array) -> jax.Array:
        return lax.pmax(x, self.axes)

    def best(self, values: jax.Array, ids: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
        """The k largest of all devices' `values` [rows, n], and their ids. Low ids win ties."""
        pairs = jnp.stack([lax.bitcast_convert_type(values, jnp.int32), ids])  # in one exchange
        bits, ids = lax.all_gather(pairs, self.axes, axis=2, tiled=True)
        values, where = lax.top_k(lax.bitcast_convert_type(bits, jnp.float32), k)
        return values, jnp.take_along_axis(ids, where, axis=1)


WHOLE = Shards()


def penalize(
    logits: jax.Array,  # [rows, vocabulary]
    counts: jax.Array,  # [rows, vocabulary] occurrences in the output
    in_prompt: jax.Array,  # [rows, vocabulary]
    repetition: jax.Array,  # [rows]
    frequency: jax.Array,  # [rows]
    presence: jax.Array,  # [rows]
) -> jax.Array:
    scaled = jnp.where(logits > 0, logits / repetition[:, None], logits * repetition[:, None])
    logits = jnp.where(in_prompt | (counts > 0), scaled, logits)
    return logits - frequency[:, None] * counts - presence[:, None] * (counts > 0)


def temper(
    logits: jax.Array,  # [rows, vocabulary]
    temperature: jax.Array,  # [rows] above 0
    min_p: jax.Array,  # [rows]
    shards: Shards = WHOLE,
) -> jax.Array:
    # With the peak at 0, a tiny temperature cannot overflow.
    logits = (logits - shards.max(logits.max(-1, keepdims=True))) / temperature[:, None]
    return jnp.where(logits >= jnp.log(min_p)[:, None], logits, -jnp.inf)


class CutSearch(Protocol):
    def __call__(
        self,
        ranks: jax.Array,  # [rows, vocabulary] not negative
        weighted: bool,  # a token weighs its rank, of which the best is 1; or else each weighs 1
        wanted: jax.Array,  # [rows] a share of the row's weight; or else a number of tokens
        shards: Shards,
    ) -> jax.Array:  # [rows]
        """The highest rank from which on tokens have the `wanted` weight, and at least the best's.

        It is found exactly, digit by digit, which is much cheaper than a sort of the vocabulary.
        """


def keep_top_k(
    logits: jax.Array, k: jax.Array, shards: Shards = WHOLE, search: CutSearch | None = None
) -> jax.Array:
    """Of tempered logits [rows, vocabulary], keep k [rows] and their ties. k = 0 keeps all."""
    depths = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)
    ranks = _as_float(_INFINITY_BITS - depths)  # in the logits' order, and not negative
    cut = (search or _search_in_xla)(ranks, False, k.astype(jnp.float32), shards)
    return jnp.where((ranks >= cut[:, None]) | (k == 0)[:, None], logits, -jnp.inf)


def keep_top_p(
    logits: jax.Array, p: jax.Array, shards: Shards = WHOLE, search: CutSearch | None = None
) -> jax.Array:
    """Of tempered logits [rows, vocabulary], keep the nucleus of mass p [rows], and its ties."""
    weights = jnp.exp(logits)
    cut = (search or _search_in_xla)(weights, True, p, shards)
    return jnp.where((weights >= cut[:, None]) | (p >= 1)[:, None], logits, -jnp.inf)


def _as_float(bits: jax.Array) -> jax.Array:
    """Floats that are not negative are ordered as their bits."""
    return lax.bitcast_convert_type(bits, jnp.float32)


def _search_in_xla(
    ranks: jax.Array, weighted: bool, wanted: jax.Array, shards: Shards
) -> jax.Array:
    if weighted:
        wanted *= shards.sum(ranks.sum(-1))

    def from_on(cut: jax.Array, ranks: jax.Array) -> jax.Array:
        return jnp.where(ranks >= _as_float(cut)[:, None], ranks if weighted else 1.0, 0)

    def enough(weights: jax.Array) -> jax.Array:
        return shards.sum(weights) >= jnp.maximum(wanted, 1)

    def by_bits(cut: jax.Array) -> jax.Array:
        """A CPU is bound by arithmetic, and adds arrays much faster than it reduces one."""
        parts = ranks.reshape(len(ranks), math.gcd(ranks.shape[1], 8), -1)

        def decide(cut: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
            folded = sum(from_on(cut + bit, parts[:, i]) for i in range(parts.shape[1]))
            return cut + bit * enough(lax.optimization_barrier(jnp.asarray(folded)).sum(-1)), None

        return lax.scan(decide, cut, 1 << jnp.arange(30, -1, -1, dtype=jnp.int32))[0]

    def by_octal_digits(cut: jax.Array) -> jax.Array:
        """A GPU is bound by memory, and tries seven cuts in one pass."""
        for shift in (*range(28, 0, -3), 0):
            trials = [from_on(cut + (digit << shift), ranks).sum(-1) for digit in range(1, 8)]
            cut += enough(jnp.stack(trials)).sum(0, dtype=jnp.int32) << shift
        return cut

    lowest = jnp.zeros(len(ranks), jnp.int32)
    return _as_float(lax.platform_dependent(lowest, cpu=by_bits, default=by_octal_digits))


def gumbel_noise(
    keys: jax.Array,  # [rows, 2] uint32: a hash of the seed and the sample index
    positions: jax.Array,  # [rows]
    token_ids: jax.Array,  # [vocabulary]
) -> jax.Array:  # [rows, vocabulary]
    """Noise that is a function of (key, position, token id) alone.

    `jax.random` is not used, because its stream follows global flags and the array's shape.
    """
    positions = positions.astype(jnp.uint32)
    first = _scramble(_scramble(positions ^ keys[:, 0]) + keys[:, 1])[:, None]
    second = _scramble(_scramble(positions + keys[:, 1]) ^ keys[:, 0])[:, None]
    bits = _scramble(_scramble(token_ids.astype(jnp.uint32) ^ first) + second)
    # Winning noise comes from small uniforms, where float32 keeps all 32 bits.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def _scramble(x: jax.Array) -> jax.Array:
    """A bijection of uint32 in which each bit affects all others: MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def argmax(logits: jax.Array, shards: Shards = WHOLE) -> jax.Array:
    return argmax_and_peak(logits, shards)[0]


def argmax_and_peak(logits: jax.Array, shards: Shards = WHOLE) -> tuple[jax.Array, jax.Array]:
    """Of [rows, vocabulary]. The peak of a row that holds a NaN is not finite.

    A reduction that carries an index is slow on a CPU, so a plain one first finds the peak's block.
    """
    rows, size = logits.shape
    blocks = logits.reshape(rows, -1, math.gcd(size, 256))
    block = jnp.argmax(peaks := blocks.max(-1), axis=1)
    within = jnp.argmax(blocks[jnp.arange(rows), block], axis=1)
    ids, peak = (block * blocks.shape[-1] + within).astype(jnp.int32), peaks.max(-1)
    if not shards.axes:
        return ids, peak
    peak = jnp.where(jnp.isnan(peak), jnp.inf, peak)
    peak, ids = shards.best(peak[:, None], shards.first(size) + ids[:, None], 1)
    return ids[:, 0], peak[:, 0]


def score(
    logits: jax.Array,  # [rows, vocabulary]
    tokens: jax.Array,  # [rows]
    num_top: int,
    shards: Shards = WHOLE,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The tokens' logprobs and ranks [rows], and the likeliest ids and logprobs [rows, num_top]."""
    size = logits.shape[1]
    top_logits, top_ids = lax.top_k(logits, min(num_top, size))
    if shards.axes:
        top_logits, top_ids = shards.best(top_logits, shards.first(size) + top_ids, num_top)
    columns = shards.local(tokens, size)[:, None]
    chosen = shards.sum(jnp.take_along_axis(logits, columns, axis=1, mode="fill", fill_value=0))
    peak = top_logits.max(1, keepdims=True)  # with a slice, XLA on a CPU would sort the whole row
    normaliser = peak + jnp.log(shards.sum(jnp.exp(logits - peak).sum(1, keepdims=True)))
    rank = shards.sum((logits > chosen).sum(1)) + 1
    return (chosen - normaliser)[:, 0], rank, top_ids, top_logits - normaliser
