"""What the kernels of hybrid models share: the metadata of recurrent state, and rings.

A chunk's last tokens may be *speculative*: its sequence's next chunk can start at any of them. The
tokens before those are *committed*. A ring keeps position `p` at index `p % length`, and has a
spare entry for each speculative token, so going back needs no work.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.kernels.attention import RaggedBatch, token_offsets


class LoopSizes(NamedTuple):
    """How much work each loop does in a pass. It affects speed and rounding, and nothing else."""

    tile_tokens: int  # of one sequence, in the chunked delta rule and the indexer
    sequences: int  # side by side in the recurrent delta rule
    block_pools: int  # scored at once for each tile
    tiles: int  # side by side in the indexer
    gathered: int  # numbers that latent attention reads at once


class RecurrentMetadata(NamedTuple):
    """A `RaggedBatch` in positions. A sequence's row indexes its state and the block table."""

    block_table: jax.Array  # [rows, pages]
    rows: jax.Array  # [sequences]
    starts: jax.Array  # [sequences] the position of the first new token
    committed: jax.Array  # [sequences] the position of the first speculative token, or `ends`
    ends: jax.Array  # [sequences] `starts` in a padding row
    first_tokens: jax.Array  # [sequences] in the flat run
    sequence: jax.Array  # [tokens]
    positions: jax.Array  # [tokens]
    real: jax.Array  # [tokens] not padding

    @classmethod
    def of(cls, batch: RaggedBatch, committed: jax.Array, num_tokens: int) -> "RecurrentMetadata":
        lens, ends = batch.query_lens, batch.context_lens
        per_sequence = ends - lens, jnp.minimum(committed, ends), ends, jnp.cumsum(lens) - lens
        return cls(batch.block_table, batch.rows, *per_sequence, *token_offsets(batch, num_tokens))

    def only_if(self, real: jax.Array | bool) -> "RecurrentMetadata":
        """The same batch where `real` holds, and padding elsewhere."""
        return self._replace(ends=jnp.where(real, self.ends, self.starts), real=self.real & real)

    def pages(self, positions: jax.Array, page_size: int) -> jax.Array:
        """The pages that hold `positions` [tokens, n] of each token's sequence."""
        rows = self.rows[self.sequence][:, None]
        return self.block_table.at[rows, positions // page_size].get(mode="clip")


def recent(
    new: jax.Array,  # [tokens, ...]
    rings: jax.Array,  # [states, count - 1 + most speculative tokens, ...]
    batch: RecurrentMetadata,
    first_state: jax.Array | int,  # added to the rows: where this layer's states begin
    count: int,
    combine: Callable[[jax.Array], Any] = lambda inputs: inputs,  # so they need not be written out
) -> tuple[Any, jax.Array]:  # `combine` of [tokens, count, ...], and the new rings
    """The `count` inputs that end in each token's own, oldest first. Zeros precede a sequence."""
    back = jnp.arange(count - 1, -1, -1, dtype=jnp.int32)
    wanted = batch.positions[:, None] - back
    states = first_state + batch.rows[batch.sequence][:, None]
    kept = where_rows(wanted >= 0, rings[states, wanted % rings.shape[1]], 0)
    fresh = new[jnp.maximum(jnp.arange(len(new), dtype=jnp.int32)[:, None] - back, 0)]
    out = combine(where_rows(wanted >= batch.starts[batch.sequence][:, None], fresh, kept))
    return out, write_rings(rings, new, batch, first_state, after=out)


def write_rings(
    rings: jax.Array,  # [states, length, ...]
    new: jax.Array,  # [tokens, ...]
    batch: RecurrentMetadata,
    first_state: jax.Array | int,
    after: Any,  # made from all that is read of the rings
) -> jax.Array:
    length = rings.shape[1]
    kept = batch.real & (batch.positions >= batch.ends[batch.sequence] - length)
    states = jnp.where(kept, first_state + batch.rows[batch.sequence], len(rings))
    places = batch.positions % length
    if len(batch.rows) * length < len(new):  # a prefill, in which few tokens are a sequence's last
        ranks = (batch.ends - batch.starts)[:, None] - 1 - jnp.arange(length, dtype=jnp.int32)
        last = jnp.maximum(batch.first_tokens[:, None] + ranks, 0)
        states, places, new = (
            jnp.where(ranks >= 0, states[last], len(rings)),
            places[last],
            new[last],
        )
    # Unless the write waits for the reads, XLA copies the rings.
    rings, _ = lax.optimization_barrier((rings, after))
    return rings.at[states, places].set(new, mode="drop")


def where_rows(condition: jax.Array, x: jax.Array, other: jax.Array | int) -> jax.Array:
    """`condition` has the leading dimensions of `x`. Unlike a product with zero, it stops a NaN."""
    return jnp.where(jnp.expand_dims(condition, range(condition.ndim, x.ndim)), x, other)
