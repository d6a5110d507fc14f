"""Qwen3: normalised queries and keys, and a window in some layers."""

from typing import Any

from jaxbatch.layers import Attention, DecoderLayer, GatedMLP, layer_window
from jaxbatch.models.causal_lm import CausalLM


class Qwen3(CausalLM):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"

    def layer(self, config: Any, index: int) -> DecoderLayer:
        bias, window = config.attention_bias, layer_window(config, index)
        attention = Attention(config, qkv_bias=bias, out_bias=bias, qk_norm=True, window=window)
        mlp = GatedMLP(config.hidden_size, config.intermediate_size)
        return DecoderLayer(config, attention, mlp)
