"""Products with matrices that are held as [outputs, inputs], for CPUs.

XLA's dot widens a matrix into memory and repacks it, which for a few rows of `x` takes longer than
the arithmetic. Here a few rows of `x` meet a few rows of the matrices in registers. Those lie far
apart, because a core reads several streams of memory faster than one.
"""

import math
from collections.abc import Sequence
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbatch.kernels.cpu.sums import sums_along

_TILE_ROWS = 4


def _most_streams() -> int:
    """A tile takes 24 of 32 vector registers, or 12 of the 16 that AVX2 has."""
    found = set(np.show_config(mode="dicts")["SIMD Extensions"].get("found", ()))
    return 3 if found & {"AVX2", "X86_V3"} and not found & {"AVX512F", "X86_V4"} else 6


_MOST_STREAMS = _most_streams()


def has_few_rows(x: jax.Array) -> bool:
    """Whether `streamed` beats XLA's dot. All of `x` must stay in a core's cache."""
    most = 64 if x.dtype == jnp.float32 else 16  # many CPUs multiply bfloat16 faster
    return x.size <= min(most * x.shape[-1], 1 << 17)


def streamed(
    x: jax.Array,  # [..., inputs]
    matrices: Sequence[jax.Array],  # [outputs, inputs] each
) -> list[jax.Array]:  # [..., outputs] each, in float32
    flat = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    tile_rows = min(len(flat), _TILE_ROWS)
    padded = jnp.pad(flat, ((0, -len(flat) % tile_rows), (0, 0)))
    # Without the barrier, what makes `x` would be computed again for every output.
    rows = jnp.split(lax.optimization_barrier(padded), tile_rows)

    length = _stream_length([len(matrix) for matrix in matrices])
    streams = [s for matrix in matrices for s in jnp.split(matrix, len(matrix) // length)]
    loops = -(-len(streams) // _MOST_STREAMS)
    tiles = [
        _tile(rows, [streams[i] for i in some])
        for some in np.array_split(range(len(streams)), loops)
    ]
    columns = (column[: len(flat)] for tile in tiles for column in tile)
    return [
        jnp.hstack(list(islice(columns, len(matrix) // length))).reshape(*x.shape[:-1], -1)
        for matrix in matrices
    ]


def _stream_length(widths: list[int]) -> int:
    """The matrices are cut into equal runs of rows: as many as one loop takes, if they can be."""
    common = math.gcd(*widths)
    cuts = range(1, max(_MOST_STREAMS * common // sum(widths), 1) + 1)
    return common // max(n for n in cuts if common % n == 0)


def _tile(rows: list[jax.Array], streams: list[jax.Array]) -> list[jax.Array]:
    """From parts of `x` to all its products with each stream, [rows, stream's length]."""
    sums = sums_along([s[:, None].astype(jnp.float32) * part for s in streams for part in rows])
    return [
        jnp.vstack([part.T for part in sums[first : first + len(rows)]])
        for first in range(0, len(sums), len(rows))
    ]
