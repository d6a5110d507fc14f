"""Mistral: Llama with a sliding window."""

from typing import Any

from jaxbatch.models.causal_lm import CausalLM
from jaxbatch.models.layers import Attention, DecoderLayer, GatedMLP


class Mistral(CausalLM):
    model_type = "mistral"
    architecture = "MistralForCausalLM"

    def layer(self, config: Any, index: int) -> DecoderLayer:
        attention = Attention(config, window=config.sliding_window)
        mlp = GatedMLP(config.hidden_size, config.intermediate_size)
        return DecoderLayer(config, attention, mlp)
