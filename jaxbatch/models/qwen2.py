"""Qwen2 and Qwen2.5: biased queries, keys and values, and a window in some layers."""

from typing import Any

from jaxbatch.layers import Attention, DecoderLayer, GatedMLP, layer_window
from jaxbatch.models.causal_lm import CausalLM


class Qwen2(CausalLM):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    def layer(self, config: Any, index: int) -> DecoderLayer:
        attention = Attention(config, qkv_bias=True, window=layer_window(config, index))
        mlp = GatedMLP(config.hidden_size, config.intermediate_size)
        return DecoderLayer(config, attention, mlp)
