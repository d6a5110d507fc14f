"""Sparse attention over latents, which serve every head as both keys and values."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.kernels.attention import MASKED
from jaxbatch.kernels.matmul import einsum
from jaxbatch.kernels.recurrent_state import LoopSizes, RecurrentMetadata, where_rows
from jaxbatch.kernels.reference.indexer import read_rows


def attend_to_pools(
    queries: jax.Array,  # [tokens, heads, width]
    latents: jax.Array,  # [pages, 1, page_size, width] with the batch's own
    chosen: jax.Array,  # [tokens, count] pools, or -1
    batch: RecurrentMetadata,
    first_page: jax.Array | int,
    pool_size: int,
    scale: float,
    loop_sizes: LoopSizes,
) -> jax.Array:  # [tokens, heads, width], zero in padding rows
    """Each token reads its chosen pools and its *tail*: the incomplete pool that ends in it."""
    num_tokens, (_, _, page_size, width) = len(queries), latents.shape
    tail = (batch.positions[:, None] + 1) // pool_size
    pools = jnp.concatenate([chosen, tail], axis=1)
    starts = jnp.maximum(pools, 0) * pool_size
    pages = first_page + batch.pages(starts, page_size)
    rows = pages * (page_size // pool_size) + starts % page_size // pool_size
    last = jnp.where(batch.real[:, None] & (pools >= 0), batch.positions[:, None] - starts, -1)

    def one_tile(tile: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        queries, rows, last = tile
        visible = (jnp.arange(pool_size) <= last[..., None]).reshape(len(rows), -1)
        read = read_rows(latents.reshape(-1, pool_size * width), rows)
        # What is not visible may be another sequence's, or a rejected draft's, and not finite.
        read = where_rows(visible, read.reshape(*visible.shape, width), 0)
        scores = einsum("thw,tkw->thk", queries, read) * scale
        weights = jax.nn.softmax(jnp.where(visible[:, None], scores, MASKED))
        return einsum("thk,tkw->thw", weights.astype(read.dtype), read).astype(queries.dtype)

    fitting = max(loop_sizes.gathered // (pools.shape[1] * pool_size * width), 1)
    size = max(n for n in range(1, min(fitting, num_tokens) + 1) if num_tokens % n == 0)
    tiles = tuple(x.reshape(-1, size, *x.shape[1:]) for x in (queries, rows, last))
    return lax.map(one_tile, tiles).reshape(queries.shape)
