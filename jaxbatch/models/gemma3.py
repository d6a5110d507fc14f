"""Gemma 3: norms before and after each block, and a RoPE for each kind of layer."""

from typing import Any, ClassVar

import jax.numpy as jnp

from jaxbatch.layers import Attention, DecoderLayer, layer_window
from jaxbatch.layers.decoder import SandwichLayer
from jaxbatch.layers.embedding import EmbeddingAndHead, ScaledEmbeddingAndHead
from jaxbatch.layers.mlp import GeluMLP
from jaxbatch.layers.norm import centre_norms
from jaxbatch.layers.rope import Rope
from jaxbatch.models.causal_lm import CausalLM


class Gemma3(CausalLM):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    activations = ("gelu_pytorch_tanh",)
    rope_by_layer_type = True
    sizes = ("head_dim", "query_pre_attn_scalar", "final_logit_softcapping")
    # transformers reads the soft cap of attention, but does not apply it.
    fixed: ClassVar = {"use_bidirectional_attention": False, "attn_logit_softcapping": None}
    extra_keys = frozenset({"rope_local_base_freq", "rope_scaling", "rope_theta"})
    extra_keys |= {"sliding_window_pattern", "cache_implementation"}

    def __init__(self, config: Any, dtype: jnp.dtype) -> None:
        super().__init__(config, dtype)
        centre_norms(self)

    def make_ends(self, config: Any, dtype: jnp.dtype) -> EmbeddingAndHead:
        return gemma_ends(config, dtype)

    def layer(self, config: Any, index: int) -> DecoderLayer:
        bias, window = config.attention_bias, layer_window(config, index)
        rope = Rope.of(config, config.head_dim, config.layer_types[index])
        scale = config.query_pre_attn_scalar**-0.5
        attention = Attention(config, bias, bias, True, window, scale=scale, rope=rope)
        return SandwichLayer(
            config, attention, GeluMLP(config.hidden_size, config.intermediate_size)
        )


def gemma_ends(config: Any, dtype: jnp.dtype) -> EmbeddingAndHead:
    rope, cap = Rope.none(config), config.final_logit_softcapping
    return ScaledEmbeddingAndHead(config, dtype, rope, config.hidden_size**0.5, soft_cap=cap)
