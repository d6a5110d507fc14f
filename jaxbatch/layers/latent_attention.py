"""Multi-head latent attention (MLA) without positions, over the tokens that an indexer chooses."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbatch.kernels.matmul import einsum, project
from jaxbatch.kernels.reference.sparse_attention import Probe
from jaxbatch.layers.axes import Axis, weight
from jaxbatch.layers.backend import Backend, RecentTokens, SelfAttention
from jaxbatch.layers.context import Context
from jaxbatch.layers.latent_backends import PoolSelection, SparseMLA
from jaxbatch.layers.linear import Linear
from jaxbatch.layers.norm import LayerNorm, RMSNorm


class Indexer(nnx.Module):
    """Every device holds all of it. Divided by heads, its scores would need an all-reduce."""

    def __init__(self, config: Any) -> None:
        width, heads, dim = config.hidden_size, config.index_n_heads, config.index_head_dim
        self.dim, self.pool_size = dim, config.index_kpool
        self.count = config.index_topk // self.pool_size
        self.wq_b = Linear(config.q_lora_rank, heads * dim, False)
        self.weights_proj = Linear(width, heads, False)
        self.wk, self.k_norm = Linear(width, dim, False), LayerNorm(dim)
        self.index_kpool_compress_gate = weight(width, dim, transposed=True)
        self.index_kpool_compress_ape = weight(self.pool_size, dim)
        self.tail = RecentTokens("tail", (2, dim), self.pool_size)
        self.selection = PoolSelection(dim, self.pool_size, self.count)

    def __call__(self, x: jax.Array, query_latents: jax.Array, context: Context) -> jax.Array:
        """The pools [..., tokens, count] that each token attends to."""
        own = self.k_norm(self.wk.product(x)), project(x, self.index_kpool_compress_gate[...])
        recent = context.attend(self.tail, jnp.stack(own, -2).astype(x.dtype))
        keys, gates = jnp.unstack(recent.astype(jnp.float32), axis=-2)
        shares = jax.nn.softmax(gates + self.index_kpool_compress_ape[...], axis=-2)
        pool_keys = (shares * keys).sum(-2).astype(x.dtype)
        # Only the order of the scores matters, so they are not scaled.
        queries = self.wq_b(query_latents).reshape(*x.shape[:-1], -1, self.dim)
        probe = Probe(queries, self.weights_proj.product(x))
        return context.attend(self.selection, probe, pool_keys)


class LatentAttention(SelfAttention):
    """The matrix that would expand latents into keys and values is applied to the queries and the
    results instead."""

    def __init__(self, config: Any) -> None:
        width, rank, bias = config.hidden_size, config.q_lora_rank, config.attention_bias
        self.width, self.key_dim = config.kv_lora_rank, config.qk_nope_head_dim
        keys, values, both = (
            Axis("heads", config.num_attention_heads, dim)
            for dim in (self.key_dim, config.v_head_dim, self.key_dim + config.v_head_dim)
        )
        self.q_a_proj = Linear(width, rank, bias)
        self.q_a_layernorm = RMSNorm(rank, config.rms_norm_eps)
        self.q_b_proj = Linear(rank, keys, False)
        self.kv_a_proj_with_mqa = Linear(width, self.width, bias)
        self.kv_a_layernorm = RMSNorm(self.width, config.rms_norm_eps)
        self.kv_b_proj = Linear(self.width, both, False)
        self.o_proj = Linear(values, width, bias)
        self.indexer = Indexer(config)
        self.mla = SparseMLA(self.width, self.indexer.pool_size, self.key_dim**-0.5, self.width)

    def backends(self) -> tuple[Backend, ...]:
        return self.mla, self.indexer.selection, self.indexer.tail

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        query_latents = self.q_a_layernorm(self.q_a_proj(x))
        queries = self.q_b_proj(query_latents).reshape(*x.shape[:-1], -1, self.key_dim)
        expansion = self.kv_b_proj.matrix(x.dtype).reshape(self.width, queries.shape[-2], -1)
        to_keys, to_values = jnp.split(expansion, [self.key_dim], axis=-1)
        mixed = context.attend(
            self.mla,
            einsum("...hd,whd->...hw", queries, to_keys).astype(x.dtype),
            self.kv_a_layernorm(self.kv_a_proj_with_mqa(x)),
            self.indexer(x, query_latents, context),
        )
        out = einsum("...hw,whd->...hd", mixed, to_values).astype(x.dtype)
        return self.o_proj(out.reshape(*x.shape[:-1], -1), context)
