"""The back ends of multi-head latent attention (MLA).

A token keeps one *latent* for all heads. The whole latent is its key, and the leading `value_width`
entries are its value. The rest, if there is any, is the part that RoPE has rotated.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxbatch.kernels.attention import AttentionSpec, LayerCache
from jaxbatch.kernels.matmul import einsum
from jaxbatch.kernels.recurrent_state import RecurrentMetadata
from jaxbatch.kernels.reference.sparse_attention import Choice, Probe
from jaxbatch.layers.attention import FullAttention
from jaxbatch.layers.backend import Backend, LayerState, Paged, StepMetadata


def latent_spec(heads: int, width: int, value_width: int, scale: float) -> AttentionSpec:
    """`heads` is the number before sharding."""
    return AttentionSpec(heads, 1, width, scale=scale, latent_values=value_width)


class DenseMLA(FullAttention):
    """Queries [..., tokens, heads, width] attend to all latents [..., tokens, width] up to their
    own, and give [..., tokens, heads, value_width]. Its spec is a `latent_spec`."""

    def state(self) -> dict[str, Any]:
        return {"keys": Paged(1, self.spec.dim)}

    def plain(self, queries: jax.Array, latents: jax.Array) -> jax.Array:  # type: ignore[override]
        causal = jnp.tri(latents.shape[-2], dtype=bool)
        return _attend(queries, latents, causal, self.spec.scale, self.spec.value_dim)

    def paged(self, layer: LayerState, queries: jax.Array, latents: jax.Array) -> Any:  # type: ignore[override]
        spec = self.spec.of_shard(layer.step.num_shards)
        with jax.named_scope("write_kv"):
            # As in `FullAttention`, values must be finite. The rest still shows a fault.
            kept = jnp.isfinite(latents) | (jnp.arange(spec.dim) >= spec.value_dim)
            keys = layer.write("keys", jnp.where(kept, latents, 0)[:, None])
        with jax.named_scope("attention"):
            cache = LayerCache(keys, keys, layer.first_page)
            return layer.step.attention(queries, cache, layer.plan, spec), {"keys": keys}


class _Sparse(Backend):
    """Pools are runs of consecutive positions, which the nodes of a draft tree are not."""

    follows_trees = False

    def plan(self, step: StepMetadata) -> RecurrentMetadata:
        return RecurrentMetadata.of(step.batch, step.batch.context_lens, len(step.real))


@dataclass(frozen=True)
class PoolSelection(_Sparse):
    """Takes the keys [..., tokens, dim] of the pool that would end in each token, and gives each
    token's best pools [..., tokens, at most count], padded with -1."""

    dim: int
    pool_size: int
    count: int
    heads: int = 32  # of a probe, for the check of a kernel

    def state(self) -> dict[str, Any]:
        return {"pool_keys": Paged(1, self.dim, self.pool_size)}

    def plain(self, probe: Probe, keys: jax.Array) -> jax.Array:
        length, size = keys.shape[-2], self.pool_size
        empty = Choice.empty(*keys.shape[:-1], min(self.count, length))
        complete = jnp.broadcast_to(jnp.arange(1, length + 1) // size, keys.shape[:-1])
        return empty.improved(probe, keys[..., size - 1 :: size, :], 0, complete).pools

    def paged(self, layer: LayerState, probe: Probe, keys: jax.Array) -> Any:
        step, keys = layer.step, layer.write("pool_keys", keys[:, None], self.pool_size)
        sizes = self.pool_size, self.count
        chosen = step.hybrid.select_pools(probe, keys, layer.plan, layer.first_page, *sizes)
        return chosen, {"pool_keys": keys}


@dataclass(frozen=True)
class SparseMLA(_Sparse):
    """Queries [..., tokens, heads, width] attend to the latents [..., tokens, width] of their
    chosen pools [..., tokens, count], and of the incomplete pool that ends in their token. They
    give [..., tokens, heads, value_width]."""

    spec: AttentionSpec  # from `latent_spec`
    pool_size: int
    count: int

    def of_shard(self, num_shards: int) -> "SparseMLA":
        return replace(self, spec=self.spec.of_shard(num_shards))

    def state(self) -> dict[str, Any]:
        return {"latents": Paged(1, self.spec.dim)}

    def plain(self, queries: jax.Array, latents: jax.Array, chosen: jax.Array) -> jax.Array:
        positions = jnp.arange(latents.shape[-2])
        pools, tail = positions // self.pool_size, (positions[:, None] + 1) // self.pool_size
        visible = (chosen[..., None] == pools).any(-2) | (pools == tail)
        visible &= positions <= positions[:, None]
        return _attend(queries, latents, visible, self.spec.scale, self.spec.value_dim)

    def paged(self, layer: LayerState, queries: Any, latents: jax.Array, chosen: jax.Array) -> Any:
        step, latents = layer.step, layer.write("latents", latents[:, None])
        sizes = self.pool_size, self.spec.scale, self.spec.value_dim
        out = step.hybrid.attend_to_pools(
            queries, latents, chosen, layer.plan, layer.first_page, *sizes
        )
        return out, {"latents": latents}


def _attend(
    queries: jax.Array,  # [..., tokens, heads, width]
    latents: jax.Array,  # [..., tokens, width]
    visible: jax.Array,  # [..., tokens, tokens] the latents that each token sees
    scale: Any,
    value_width: int,
) -> jax.Array:
    scores = einsum("...qhw,...kw->...qhk", queries, latents) * scale
    weights = jax.nn.softmax(scores, where=visible[..., None, :]).astype(latents.dtype)
    return einsum("...qhk,...kw->...qhw", weights, latents[..., :value_width]).astype(queries.dtype)
