"""What layers keep: how they declare it, and the operations by which hybrid layers reach it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxbatch.kernels.matmul import einsum
from jaxbatch.kernels.reference import kda
from jaxbatch.kernels.reference.indexer import Choice, Probe
from jaxbatch.layers.axes import Dimension


class Paged(NamedTuple):
    """Kept in the pages: a row of [heads, dim] for each run of `tokens` tokens."""

    heads: Dimension
    dim: int
    tokens: int = 1

    def shape(self, num_tokens: int) -> tuple[Dimension, ...]:
        return self.heads, num_tokens // self.tokens, self.dim


class Recurrent(NamedTuple):
    """Kept in a sequence's slot."""

    dimensions: tuple[Dimension, ...]
    dtype: str | None = None  # None: that of the activations
    # If set, a ring of such arrays: one for each tentative token, and for this many before them.
    history: int | None = None

    def shape(self, max_speculative: int) -> tuple[Dimension, ...]:
        rows = () if self.history is None else (self.history + max_speculative,)
        return *rows, *self.dimensions


class State:
    """Handed to a layer by whoever runs it. This one has whole sequences, so it keeps nothing, and
    is differentiable. The runner's works on the state whose names are given here."""

    def recent(
        self,
        name: str,  # of a ring with a history of `count - 1`
        x: jax.Array,  # [..., tokens, heads, dim]
        count: int,
    ) -> jax.Array:  # [..., tokens, count, heads, dim]
        """The rows that end in each token's own, oldest first. Zeros precede a sequence."""
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 3) + [(count - 1, 0), (0, 0), (0, 0)])
        return padded[..., jnp.arange(x.shape[-3])[:, None] + jnp.arange(count), :, :]

    def delta_rule(
        self,
        queries: jax.Array,  # [..., tokens, heads, dim]
        update: kda.Update,
    ) -> jax.Array:  # [..., tokens, heads, dim]
        """Keeps the fields of `kda.DeltaState`."""
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[-3:]), (queries, update))
        return jax.vmap(kda.whole_sequence)(*flat).reshape(queries.shape)

    def select_pools(
        self,
        probe: Probe,
        keys: jax.Array,  # [..., tokens, dim] of the pool that would end in each token
        pool_size: int,
        count: int,
    ) -> jax.Array:  # [..., tokens, at most count] pools, or -1
        """Keeps `pool_keys`."""
        length = keys.shape[-2]
        empty = Choice.empty(*keys.shape[:-1], min(count, length))
        complete = jnp.broadcast_to(jnp.arange(1, length + 1) // pool_size, keys.shape[:-1])
        return empty.improved(probe, keys[..., pool_size - 1 :: pool_size, :], 0, complete).pools

    def attend_to_pools(
        self,
        queries: jax.Array,  # [..., tokens, heads, width]
        latents: jax.Array,  # [..., tokens, width]
        chosen: jax.Array,  # [..., tokens, count]
        pool_size: int,
        scale: float,
    ) -> jax.Array:  # [..., tokens, heads, width]
        """And to the incomplete pool that ends in the token. Keeps `latents`."""
        positions = jnp.arange(latents.shape[-2])
        pools, tail = positions // pool_size, (positions[:, None] + 1) // pool_size
        visible = (chosen[..., None] == pools).any(-2) | (pools == tail)
        visible &= positions <= positions[:, None]
        scores = einsum("...qhw,...kw->...qhk", queries, latents) * scale
        weights = jax.nn.softmax(scores, where=visible[..., None, :]).astype(latents.dtype)
        return einsum("...qhk,...kw->...qhw", weights, latents).astype(queries.dtype)
