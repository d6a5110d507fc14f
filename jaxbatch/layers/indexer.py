"""Indexers: they choose the earlier tokens that a sparse layer attends to."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbatch.kernels.matmul import project
from jaxbatch.kernels.reference.sparse_attention import Probe
from jaxbatch.layers.axes import weight
from jaxbatch.layers.backend import Backend, RecentTokens
from jaxbatch.layers.context import Context
from jaxbatch.layers.latent_backends import PoolSelection
from jaxbatch.layers.linear import Linear
from jaxbatch.layers.norm import LayerNorm


class Indexer(nnx.Module):
    """DeepSeek's, which scores single tokens. Every device holds all of it: divided by heads, its
    scores would need an all-reduce."""

    def __init__(self, config: Any, pool_size: int = 1, interleaved: bool = False) -> None:
        width, heads, dim = config.hidden_size, config.index_n_heads, config.index_head_dim
        self.dim, self.pool_size, self.interleaved = dim, pool_size, interleaved
        self.count = config.index_topk // pool_size
        self.wq_b = Linear(config.q_lora_rank, heads * dim, False)
        self.weights_proj = Linear(width, heads, False)
        self.wk, self.k_norm = Linear(width, dim, False), LayerNorm(dim)
        self.selection = PoolSelection(dim, pool_size, self.count, heads)

    def backends(self) -> tuple[Backend, ...]:
        return (self.selection,)

    def __call__(self, x: jax.Array, query_latents: jax.Array, context: Context) -> jax.Array:
        """The pools [..., tokens, at most count] that each token attends to, padded with -1."""
        queries = self.wq_b(query_latents).reshape(*x.shape[:-1], -1, self.dim)
        # Only the order of the scores matters, so they are not scaled.
        queries = context.rotation(None).apply(queries, self.interleaved)
        probe = Probe(queries, self.weights_proj.product(x))
        return context.attend(self.selection, probe, self._keys(x, context).astype(x.dtype))

    def _keys(self, x: jax.Array, context: Context) -> jax.Array:
        keys = self.k_norm(self.wk.product(x))[..., None, :]
        return context.rotation(None).apply(keys, self.interleaved)[..., 0, :]


class PooledIndexer(Indexer):
    """It scores pools of tokens, each by a weighted mean of their keys."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, config.index_kpool)
        self.index_kpool_compress_gate = weight(config.hidden_size, self.dim, transposed=True)
        self.index_kpool_compress_ape = weight(self.pool_size, self.dim)
        self.tail = RecentTokens("tail", (2, self.dim), self.pool_size)

    def backends(self) -> tuple[Backend, ...]:
        return self.selection, self.tail

    def _keys(self, x: jax.Array, context: Context) -> jax.Array:
        own = super()._keys(x, context), project(x, self.index_kpool_compress_gate[...])
        recent = context.attend(self.tail, jnp.stack(own, -2).astype(x.dtype))
        keys, gates = jnp.unstack(recent.astype(jnp.float32), axis=-2)
        shares = jax.nn.softmax(gates + self.index_kpool_compress_ape[...], axis=-2)
        return (shares * keys).sum(-2)
