"""Qwen3-MoE: Qwen3 with experts in some or all layers."""

from typing import Any

from jaxbatch.errors import InputError
from jaxbatch.layers import Attention, DecoderLayer, GatedMLP
from jaxbatch.layers.moe import RoutedExperts, Router, SparseMLP
from jaxbatch.models.causal_lm import CausalLM


class Qwen3Moe(CausalLM):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    # transformers writes `num_experts` as the first. Published configs set the others to no effect.
    extra_keys = frozenset({"num_local_experts", "max_window_layers", "use_qk_norm"})

    def layer(self, config: Any, index: int) -> DecoderLayer:
        bias, window = config.attention_bias, config.sliding_window
        attention = Attention(config, qkv_bias=bias, out_bias=bias, qk_norm=True, window=window)
        width, count = config.hidden_size, config.num_experts
        if not has_experts(config, index):
            return DecoderLayer(config, attention, GatedMLP(width, config.intermediate_size))
        router = Router(width, count, config.num_experts_per_tok, config.norm_topk_prob)
        experts = RoutedExperts(count, width, config.moe_intermediate_size)
        return DecoderLayer(config, attention, SparseMLP(router, experts))


def has_experts(config: Any, index: int) -> bool:
    if (step := config.decoder_sparse_step) < 1:
        raise InputError(f"config.json sets decoder_sparse_step={step}, which must be positive")
    return (
        config.num_experts > 0 and (index + 1) % step == 0 and index not in config.mlp_only_layers
    )
