"""Mixtral: Mistral with experts in every layer."""

from typing import Any

from jaxbatch.layers import Attention, DecoderLayer
from jaxbatch.layers.moe import RoutedExperts, Router, SparseMLP
from jaxbatch.models.causal_lm import CausalLM

NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class Mixtral(CausalLM):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"

    def layer(self, config: Any, index: int) -> DecoderLayer:
        width, count = config.hidden_size, config.num_local_experts
        router = Router(width, count, config.num_experts_per_tok, normalise=True)
        mlp = SparseMLP(router, RoutedExperts(count, width, config.intermediate_size))
        return DecoderLayer(config, Attention(config, window=config.sliding_window), mlp)

    def tensor_name(self, path: tuple[str | int, ...]) -> str:
        return super().tensor_name(tuple(NAMES.get(str(key), key) for key in path))
