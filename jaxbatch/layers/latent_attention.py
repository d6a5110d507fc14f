"""Multi-head latent attention (MLA), over all earlier tokens or those that an indexer chooses."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxbatch.kernels.matmul import precision_for
from jaxbatch.layers.axes import Axis
from jaxbatch.layers.backend import Backend, SelfAttention
from jaxbatch.layers.context import Context
from jaxbatch.layers.indexer import Indexer
from jaxbatch.layers.latent_backends import DenseMLA, SparseMLA, latent_spec
from jaxbatch.layers.linear import Linear, SharedInput
from jaxbatch.layers.norm import RMSNorm


class Expansion(Linear):
    """The matrix that would expand a latent into each head's key and value."""

    stays_wide = True

    def __init__(self, width: int, heads: int, key_dim: int, value_dim: int) -> None:
        super().__init__(width, Axis("heads", heads, key_dim + value_dim), False)
        self.dims = key_dim, value_dim

    def parts(self, dtype: jnp.dtype) -> list[jax.Array]:
        """For keys and for values, each [width, heads, dim]."""
        return self.split(self.matrix(dtype), self.dims)

    @staticmethod
    def split(matrix: jax.Array, dims: tuple[int, int]) -> list[jax.Array]:
        return jnp.split(matrix.reshape(len(matrix), -1, sum(dims)), dims[:1], axis=-1)


class LatentAttention(SelfAttention, SharedInput):
    """The `Expansion` is applied to the queries and the results, and not to the latents. The
    model's RoPE turns a further part of each query and latent."""

    sharing_input: tuple[str, ...] = ("q_a_proj", "kv_a_proj_with_mqa")

    def __init__(
        self,
        config: Any,
        indexer: Indexer | None,
        epsilon: float,
        rope_dim: int = 0,
        sharpness: float = 1.0,  # a further factor of the scores
    ) -> None:
        width, rank, bias = config.hidden_size, config.q_lora_rank, config.attention_bias
        heads, values = config.num_attention_heads, config.v_head_dim
        self.width, self.key_dim = config.kv_lora_rank, config.qk_nope_head_dim
        self.rope_dim, self.interleaved = rope_dim, getattr(config, "rope_interleave", True)
        queries = Axis("heads", heads, self.key_dim + rope_dim)
        if rank is None:
            self.sharing_input = "q_proj", "kv_a_proj_with_mqa"
            self.q_proj = Linear(width, queries, False)
        else:
            self.q_a_proj, self.q_a_layernorm = Linear(width, rank, bias), RMSNorm(rank, epsilon)
            self.q_b_proj = Linear(rank, queries, False)
        self.kv_a_proj_with_mqa = Linear(width, self.width + rope_dim, bias)
        self.kv_a_layernorm = RMSNorm(self.width, epsilon)
        self.kv_b_proj = Expansion(self.width, heads, self.key_dim, values)
        self.o_proj = Linear(Axis("heads", heads, values), width, bias)
        self.indexer, scale = indexer, sharpness * queries.unit**-0.5
        spec = latent_spec(heads, self.width + rope_dim, self.width, scale)
        self.mla: Backend = DenseMLA(spec)
        if hasattr(config, "index_topk"):  # without an indexer, it takes an earlier layer's choice
            pool_size = indexer.pool_size if indexer else 1
            self.mla = SparseMLA(spec, pool_size, config.index_topk // pool_size)

    def backends(self) -> tuple[Backend, ...]:
        return self.mla, *(self.indexer.backends() if self.indexer else ())

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        return self.attend(x, context)[0]

    def attend(self, x: jax.Array, context: Context, *chosen: jax.Array) -> tuple[jax.Array, ...]:
        """The output and, of a sparse layer, the choice: its indexer's, or else the one given."""
        queries, latents = self._project_input(x)
        if "q_a_proj" in self.sharing_input:
            query_latents = self.q_a_layernorm(queries)
            queries = self.q_b_proj(query_latents)
            if self.indexer:
                chosen = (self.indexer(x, query_latents, context),)

        def rotated(y: jax.Array) -> jax.Array:
            return context.rotation(None).apply(y, self.interleaved)

        by_head = queries.reshape(*x.shape[:-1], -1, self.key_dim + self.rope_dim)
        queries, turning = jnp.split(by_head, [self.key_dim], -1)
        to_keys, to_values = self.kv_b_proj.parts(x.dtype)
        # In the activations' type, or a GPU would first write the results out in float32.
        einsum = partial(jnp.einsum, precision=precision_for(x))
        absorbed = einsum("...hd,whd->...hw", queries, to_keys)
        queries = jnp.concatenate([absorbed, rotated(turning)], -1)
        latents, turning = jnp.split(latents[..., None, :], [self.width], -1)
        latents = jnp.concatenate([self.kv_a_layernorm(latents), rotated(turning)], -1)
        mixed = context.attend(self.mla, queries, latents[..., 0, :], *chosen)
        out = einsum("...hw,whd->...hd", mixed, to_values)
        return self.o_proj(out.reshape(*x.shape[:-1], -1), context), *chosen
