"""Attention's two products with blocks of pages, in plain XLA.

A pool is [pages, kv_heads, page_size, dim], and `pages` [items, block_pages] names each item's
block. Queries are [items, kv_heads, rows, dim]; scores and weights, [items, kv_heads, rows, keys].
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.kernels.cpu.sums import sums_across, sums_along
from jaxbatch.kernels.matmul import einsum
from jaxbatch.kernels.quantized import read_kv

IN_PLACE_ROWS = 8  # with more, the copy that a dot needs repays itself


class PageProducts(NamedTuple):
    scores: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # of queries, keys and pages
    mix: Callable[..., jax.Array]  # of weights, values, pages and the queries' type


def _gathered_scores(queries: jax.Array, keys: jax.Array, pages: jax.Array) -> jax.Array:
    return einsum("ihrd,ihkd->ihrk", queries, read_kv(_read_blocks(keys, pages), queries.dtype))


def _gathered_mix(weights: jax.Array, values: jax.Array, pages: jax.Array, dtype: Any) -> jax.Array:
    blocks = read_kv(_read_blocks(values, pages), dtype)
    return einsum("ihrk,ihkd->ihrd", weights.astype(dtype), blocks)


def _read_blocks(
    pool: jax.Array,  # [pages, kv_heads, page_size, dim]
    pages: jax.Array,  # [items, block_pages]
) -> jax.Array:  # [items, kv_heads, keys, dim]
    _, kv_heads, _, dim = pool.shape
    index = pages[:, None] * kv_heads + jnp.arange(kv_heads, dtype=jnp.int32)[:, None]
    flat = pool.reshape(len(pool) * kv_heads, -1).at[index.ravel()].get(mode="promise_in_bounds")
    # Fused with the reshape, the gather would run over rows of `dim`, and XLA copies such short
    # rows a number at a time on a CPU.
    return lax.optimization_barrier(flat).reshape(len(pages), kv_heads, -1, dim)


def _scores_in_place(queries: jax.Array, keys: jax.Array, pages: jax.Array) -> jax.Array:
    queries, pages = lax.optimization_barrier((queries.astype(jnp.float32), pages))
    halves = _view(keys, pages, keys.shape[2] // math.gcd(keys.shape[2], 2))
    rows = jnp.unstack(queries[:, :, :, None, None], axis=2)
    parts = jnp.unstack(halves, axis=3)  # two streams of memory, and two sums even for one row
    sums = sums_along([part * row for row in rows for part in parts])
    by_row = [
        jnp.concatenate(sums[i : i + len(parts)], -1) for i in range(0, len(sums), len(parts))
    ]
    return lax.optimization_barrier(jnp.stack(by_row, 2).reshape(*queries.shape[:3], -1))


def _mix_in_place(weights: jax.Array, values: jax.Array, pages: jax.Array, _: Any) -> jax.Array:
    weights, pages = lax.optimization_barrier((weights, pages))
    runs = _view(values, pages, math.gcd(values.shape[2], 16))
    rows = jnp.unstack(weights.reshape(*weights.shape[:3], *runs.shape[2:-1], 1), axis=2)
    sums = sums_across([runs * row for row in rows])
    return jnp.stack([reduce(jnp.add, jnp.unstack(lax.collapse(s, 2, 4), axis=2)) for s in sums], 2)


def _view(pool: jax.Array, pages: jax.Array, run: int) -> jax.Array:
    """[items, kv_heads, block_pages, runs, run, dim] in float32, for a loop to fuse."""
    runs = pool.reshape(*pool.shape[:2], -1, run, pool.shape[3])
    blocks = runs.at[pages].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return read_kv(blocks.swapaxes(1, 2), jnp.float32)


GATHERED = PageProducts(_gathered_scores, _gathered_mix)  # copies the blocks, for XLA's dot
IN_PLACE = PageProducts(_scores_in_place, _mix_in_place)  # for a CPU and a few rows
