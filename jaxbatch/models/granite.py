"""Granite 3: Llama, with factors on its embedding, scores, residuals and logits."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbatch.layers import Attention, DecoderLayer, GatedMLP
from jaxbatch.layers.attention import head_dim
from jaxbatch.layers.context import Context
from jaxbatch.layers.embedding import EmbeddingAndHead, ScaledEmbeddingAndHead
from jaxbatch.layers.rope import Rope
from jaxbatch.models.causal_lm import CausalLM


class GraniteLayer(DecoderLayer):
    def __init__(self, config: Any, attention: Attention, mlp: GatedMLP) -> None:
        super().__init__(config, attention, mlp)
        self.factor = config.residual_multiplier

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        with jax.named_scope("self_attn"):
            x += self.self_attn(self.input_layernorm(x), context) * self.factor
        with jax.named_scope("mlp"):
            return x + self.mlp(self.post_attention_layernorm(x), context) * self.factor


class Granite(CausalLM):
    model_type = "granite"
    architecture = "GraniteForCausalLM"
    sizes = ("head_dim", "logits_scaling")

    def make_ends(self, config: Any, dtype: jnp.dtype) -> EmbeddingAndHead:
        rope, factors = (
            Rope.of(config, head_dim(config)),
            (config.embedding_multiplier, 1 / config.logits_scaling),
        )
        return ScaledEmbeddingAndHead(config, dtype, rope, *factors)

    def layer(self, config: Any, index: int) -> DecoderLayer:
        bias = config.attention_bias
        attention = Attention(config, bias, bias, scale=config.attention_multiplier)
        mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.mlp_bias)
        return GraniteLayer(config, attention, mlp)
