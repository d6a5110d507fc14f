"""OLMo 3: norms follow each block, and those of queries and keys span all heads."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbatch.layers import Attention, DecoderLayer, GatedMLP, RMSNorm, layer_window
from jaxbatch.layers.attention import head_dim
from jaxbatch.layers.axes import Axis
from jaxbatch.layers.context import Context
from jaxbatch.layers.embedding import EmbeddingAndHead
from jaxbatch.layers.norm import NormAcrossHeads
from jaxbatch.layers.rope import Rope
from jaxbatch.models.causal_lm import CausalLM


class Olmo3Attention(Attention):
    def __init__(self, config: Any, window: int | None, rope: Rope) -> None:
        super().__init__(
            config, config.attention_bias, config.attention_bias, window=window, rope=rope
        )
        self.norm_q = NormAcrossHeads(Axis("heads", self.heads, self.dim), config.rms_norm_eps)
        self.norm_k = NormAcrossHeads(
            Axis("kv_heads", self.kv_heads, self.dim), config.rms_norm_eps
        )

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        queries, keys, values = self._heads(x)
        queries, keys = self.norm_q(queries, context), self.norm_k(keys, context)
        return self.o_proj(self._attend(queries, keys, values, context), context)


class PostNormLayer(DecoderLayer):
    def __init__(self, config: Any, attention: Attention, mlp: GatedMLP) -> None:
        super().__init__(config, attention, mlp)
        self.post_feedforward_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        del self.input_layernorm

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        with jax.named_scope("self_attn"):
            x += self.post_attention_layernorm(self.self_attn(x, context))
        with jax.named_scope("mlp"):
            return x + self.post_feedforward_layernorm(self.mlp(x, context))


class Olmo3(CausalLM):
    model_type = "olmo3"
    architecture = "Olmo3ForCausalLM"
    rope_by_layer_type = True
    extra_keys = frozenset({"rope_scaling", "rope_theta"})

    def make_ends(self, config: Any, dtype: jnp.dtype) -> EmbeddingAndHead:
        return EmbeddingAndHead(config, dtype, Rope.none(config))

    def layer(self, config: Any, index: int) -> DecoderLayer:
        rope = Rope.of(config, head_dim(config), config.layer_types[index])
        attention = Olmo3Attention(config, layer_window(config, index), rope)
        return PostNormLayer(
            config, attention, GatedMLP(config.hidden_size, config.intermediate_size)
        )

    def tensor_name(self, path: tuple[str | int, ...]) -> str:
        return super().tensor_name(path).replace("norm_q", "q_norm").replace("norm_k", "k_norm")
