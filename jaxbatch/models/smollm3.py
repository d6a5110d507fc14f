"""SmolLM3: Llama, with no positions in some layers."""

from typing import Any

from jaxbatch.layers import Attention, DecoderLayer, GatedMLP, layer_window
from jaxbatch.layers.rope import Rope
from jaxbatch.models.causal_lm import CausalLM


class SmolLM3(CausalLM):
    model_type = "smollm3"
    architecture = "SmolLM3ForCausalLM"
    extra_keys = frozenset({"max_window_layers"})  # the published config sets it to no effect

    def layer(self, config: Any, index: int) -> DecoderLayer:
        rope = None if config.no_rope_layers[index] else Rope.none(config)  # there, 1 means RoPE
        bias, window = config.attention_bias, layer_window(config, index)
        mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.mlp_bias)
        return DecoderLayer(config, Attention(config, bias, bias, window=window, rope=rope), mlp)
