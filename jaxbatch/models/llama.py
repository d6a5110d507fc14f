"""Llama 1 to 3, and models of their shape such as SmolLM2."""

from typing import Any

from jaxbatch.layers import Attention, DecoderLayer, GatedMLP
from jaxbatch.models.causal_lm import CausalLM


class Llama(CausalLM):
    model_type = "llama"
    architecture = "LlamaForCausalLM"

    def layer(self, config: Any, index: int) -> DecoderLayer:
        bias = config.attention_bias
        attention = Attention(config, qkv_bias=bias, out_bias=bias)
        mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.mlp_bias)
        return DecoderLayer(config, attention, mlp)
