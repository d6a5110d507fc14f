"""Mistral: Llama with a sliding window."""

from typing import Any

from jaxbatch.layers import Attention, DecoderLayer, GatedMLP
from jaxbatch.models.causal_lm import CausalLM


class Mistral(CausalLM):
    model_type = "mistral"
    architecture = "MistralForCausalLM"

    def layer(self, config: Any, index: int) -> DecoderLayer:
        attention = Attention(config, window=config.sliding_window)
        mlp = GatedMLP(config.hidden_size, config.intermediate_size)
        return DecoderLayer(config, attention, mlp)
