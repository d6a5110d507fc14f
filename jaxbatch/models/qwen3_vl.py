"""The text model of dense Qwen3-VL: Qwen3 without windows."""

from typing import Any

from jaxbatch.layers import Attention, DecoderLayer, GatedMLP
from jaxbatch.models.causal_lm import CausalLM


class Qwen3VL(CausalLM):
    model_type = "qwen3_vl_text"
    architecture = "Qwen3VLTextModel"
    extra_keys = frozenset({"eos_token_id", "tie_word_embeddings"})

    def layer(self, config: Any, index: int) -> DecoderLayer:
        attention = Attention(config, config.attention_bias, config.attention_bias, qk_norm=True)
        return DecoderLayer(
            config, attention, GatedMLP(config.hidden_size, config.intermediate_size)
        )
