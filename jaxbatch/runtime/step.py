"""The jitted step: a packed micro-batch through the layers, over paged state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.kernels.attention import (
    BatchBounds,
    PagedAttention,
    RaggedBatch,
    token_offsets,
    write_pages,
)
from jaxbatch.models.causal_lm import Ends
from jaxbatch.models.layers import Context, DecoderLayer
from jaxbatch.plan import ON_DEVICE
from jaxbatch.runtime.packing import MicroBatch
from jaxbatch.runtime.stage import Pool, Pools, Stage


def step(
    ends: Ends,
    stage: Stage,
    pools: Pools,
    activations: jax.Array,  # [largest bucket, width] overwritten with the last layer's output
    last_tokens: jax.Array,  # [seats]
    packed: jax.Array,
    *,
    attention: PagedAttention,
    num_pages: int,
    bounds: BatchBounds,
    work: int,
) -> tuple[Pools, jax.Array, jax.Array]:
    """The new pools and activations, and a scalar to wait on: the next step consumes those two."""
    batch = MicroBatch.view(packed, bounds)
    ragged = RaggedBatch(batch.query_lens, batch.context_lens, batch.page_table)
    sequence, positions, real = token_offsets(ragged, bounds.tokens)
    tokens = jnp.where(batch.tokens == ON_DEVICE, last_tokens[batch.seats[sequence]], batch.tokens)
    pages = batch.page_table[sequence, positions // bounds.page_size]
    rows = positions % bounds.page_size
    rotation = ends.rope(positions)

    def run_layer(layer: DecoderLayer, index: Any, x: Any, pool: Pool) -> tuple[Any, Pool]:
        pool, first_page = dict(pool), index * num_pages

        def attend(
            queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None
        ) -> jax.Array:
            targets = jnp.where(real, first_page + pages, len(pool["keys"]))
            pool["keys"] = write_pages(pool["keys"], keys, targets, rows)
            # A page's next owner multiplies its stale values by zero, so they must be finite.
            # A sequence that has gone wrong still shows it, through its keys.
            values = jnp.where(jnp.isfinite(values), values, 0)
            pool["values"] = write_pages(pool["values"], values, targets, rows)
            return attention(
                queries, pool["keys"], pool["values"], ragged, first_page, window, work
            )

        return layer(x, Context(rotation, attend)), pool

    x, pools = stage.run(run_layer, ends.embed(tokens), pools)
    return pools, lax.dynamic_update_slice_in_dim(activations, x, 0, axis=0), x[0, 0]
