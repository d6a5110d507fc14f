"""The operations of hybrid layers, on pages and slots, within a program."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.kernels import recurrent_state
from jaxbatch.kernels.attention import write_pages
from jaxbatch.kernels.recurrent_state import Grain, RecurrentMetadata
from jaxbatch.kernels.reference import indexer, kda, latent
from jaxbatch.layers.state import State
from jaxbatch.runner.forward.stages import Pool


class RecurrentShape(NamedTuple):
    """What a program knows of a model's slots."""

    num_slots: int
    grain: Grain


class PagedHybridState(State):
    """For one layer. Its operations replace the arrays in `pool`."""

    def __init__(
        self, pool: Pool, batch: RecurrentMetadata, first_page: Any, first_slot: Any, grain: Grain
    ) -> None:
        self._pool, self._batch, self._grain = pool, batch, grain
        self._first_page, self._first_slot = first_page, first_slot

    def recent(self, name: str, x: jax.Array, count: int) -> jax.Array:
        out, rings = recurrent_state.recent(
            x, self._pool[name], self._batch, self._first_slot, count
        )
        return self._after_reading(out, **{name: rings})

    def delta_rule(self, queries: jax.Array, update: kda.Update) -> jax.Array:
        state = kda.DeltaState._make(self._pool[name] for name in kda.DeltaState._fields)
        out, state = kda.delta_rule(
            queries, update, state, self._batch, self._first_slot, self._grain
        )
        return self._after_reading(out, **state._asdict())

    def select_pools(
        self, probe: indexer.Probe, keys: jax.Array, pool_size: int, count: int
    ) -> jax.Array:
        paged = self._write("pool_keys", keys, pool_size)
        chosen = indexer.select_pools(
            probe, paged, self._batch, self._first_page, pool_size, count, self._grain
        )
        return self._after_reading(chosen, pool_keys=paged)

    def attend_to_pools(
        self,
        queries: jax.Array,
        latents: jax.Array,
        chosen: jax.Array,
        pool_size: int,
        scale: float,
    ) -> jax.Array:
        paged = self._write("latents", latents, 1)
        out = latent.attend_to_pools(
            queries, paged, chosen, self._batch, self._first_page, pool_size, scale, self._grain
        )
        return self._after_reading(out, latents=paged)

    def _write(self, name: str, new: jax.Array, tokens_a_row: int) -> jax.Array:
        """The last token of each row writes its `new` [tokens, dim]."""
        paged, batch = self._pool[name], self._batch
        page_size = paged.shape[2] * tokens_a_row
        writes = batch.real & ((batch.positions + 1) % tokens_a_row == 0)
        pages = self._first_page + batch.pages(batch.positions[:, None], page_size)[:, 0]
        rows = batch.positions % page_size // tokens_a_row
        return write_pages(paged, new[:, None], jnp.where(writes, pages, len(paged)), rows)

    def _after_reading(self, out: jax.Array, **arrays: jax.Array) -> jax.Array:
        """Unless later writes wait for the reads that made `out`, XLA copies the arrays."""
        out, arrays = lax.optimization_barrier((out, arrays))
        self._pool.update(arrays)
        return out
