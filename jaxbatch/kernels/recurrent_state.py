"""What the kernels of hybrid models share: a batch whose sequences have slots, and rings.

A chunk's last tokens may be *tentative*: its sequence's next chunk can start at any of them. The
tokens before those are *firm*. A ring keeps position `p` in row `p % rows`, and has a spare row for
each tentative token, so going back needs no work.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.kernels.attention import RaggedBatch, token_offsets


class Grain(NamedTuple):
    """How much a pass of each loop takes on. It changes the rounding at most."""

    tile_tokens: int  # of one sequence, in the chunked delta rule and the indexer
    sequences: int  # side by side in the recurrent delta rule
    block_pools: int  # scored at once for each tile
    tiles: int  # side by side in the indexer
    gathered: int  # numbers that latent attention reads at once


CPU_GRAIN = Grain(16, 4, 1024, 1, 1 << 19)  # stays in the cache, and computes little padding
GPU_GRAIN = Grain(64, 64, 4096, 8, 1 << 27)  # few passes, since each can wait for the host


class RecurrentMetadata(NamedTuple):
    """A `RaggedBatch` in positions. A sequence's seat is its slot and its row of the page table."""

    page_table: jax.Array  # [seats, pages]
    seats: jax.Array  # [sequences]
    starts: jax.Array  # [sequences] the position of the first new token
    firm: jax.Array  # [sequences] the position of the first tentative token, or `ends`
    ends: jax.Array  # [sequences] `starts` in a padding row
    first_tokens: jax.Array  # [sequences] in the flat run
    sequence: jax.Array  # [tokens]
    positions: jax.Array  # [tokens]
    real: jax.Array  # [tokens] not padding

    @classmethod
    def of(
        cls, batch: RaggedBatch, seats: jax.Array, firm: jax.Array, num_tokens: int
    ) -> "RecurrentMetadata":
        lens, ends = batch.query_lens, batch.context_lens
        rows = seats, ends - lens, jnp.minimum(firm, ends), ends, jnp.cumsum(lens) - lens
        return cls(batch.page_table, *rows, *token_offsets(batch, num_tokens))

    def only_if(self, real: jax.Array | bool) -> "RecurrentMetadata":
        """Otherwise, all of it is padding."""
        return self._replace(ends=jnp.where(real, self.ends, self.starts), real=self.real & real)

    def pages(self, positions: jax.Array, page_size: int) -> jax.Array:
        """Those that hold `positions` [tokens, n] of each token's sequence."""
        seats = self.seats[self.sequence][:, None]
        return self.page_table.at[seats, positions // page_size].get(mode="clip")


def recent(
    new: jax.Array,  # [tokens, ...]
    rings: jax.Array,  # [slots, count - 1 + most tentative tokens, ...]
    batch: RecurrentMetadata,
    first_slot: jax.Array | int,  # added to the seats: where this layer's slots begin
    count: int,
) -> tuple[jax.Array, jax.Array]:  # [tokens, count, ...], and the new rings
    """The `count` rows that end in each token's own, oldest first. Zeros precede a sequence."""
    back = jnp.arange(count - 1, -1, -1, dtype=jnp.int32)
    wanted = batch.positions[:, None] - back
    slots = first_slot + batch.seats[batch.sequence][:, None]
    kept = where_rows(wanted >= 0, rings[slots, wanted % rings.shape[1]], 0)
    fresh = new[jnp.maximum(jnp.arange(len(new), dtype=jnp.int32)[:, None] - back, 0)]
    out = where_rows(wanted >= batch.starts[batch.sequence][:, None], fresh, kept)
    return out, write_rings(rings, new, batch, first_slot, after=out)


def write_rings(
    rings: jax.Array,  # [slots, rows, ...]
    new: jax.Array,  # [tokens, ...]
    batch: RecurrentMetadata,
    first_slot: jax.Array | int,
    after: jax.Array,  # made from all that is read of the rings
) -> jax.Array:
    rows = rings.shape[1]
    kept = batch.real & (batch.positions >= batch.ends[batch.sequence] - rows)
    slots = jnp.where(kept, first_slot + batch.seats[batch.sequence], len(rings))
    # Unless the write waits for the reads, XLA copies the rings.
    rings, _ = lax.optimization_barrier((rings, after))
    return rings.at[slots, batch.positions % rows].set(new, mode="drop")


def where_rows(condition: jax.Array, x: jax.Array, other: jax.Array | int) -> jax.Array:
    """`condition` has the leading dimensions of `x`. Unlike a product with zero, it stops a NaN."""
    return jnp.where(jnp.expand_dims(condition, range(condition.ndim, x.ndim)), x, other)
