"""DeepSeek-V3, R1 and Kimi-K2: latent attention, and experts that a bias balances."""

import math
import re
from typing import Any, ClassVar

import jax.numpy as jnp

from jaxbatch.layers import DecoderLayer, GatedMLP
from jaxbatch.layers.backend import SelfAttention
from jaxbatch.layers.decoder import Predictor
from jaxbatch.layers.indexer import Indexer
from jaxbatch.layers.latent_attention import LatentAttention
from jaxbatch.layers.moe import SharedAndRoutedExperts
from jaxbatch.models.causal_lm import CausalLM

_SIZES = "head_dim kv_lora_rank n_shared_experts q_lora_rank qk_nope_head_dim v_head_dim"
_LATENT_EPSILON = 1e-6  # whatever `rms_norm_eps` is


class DeepseekV3(CausalLM):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    sizes = tuple(_SIZES.split())
    fixed: ClassVar[dict[str, Any]] = {
        "moe_layer_freq": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }
    extra_keys = frozenset(
        {"aux_loss_alpha", "ep_size", "num_nextn_predict_layers", "qk_head_dim", "seq_aux"}
    )

    def __init__(self, config: Any, dtype: jnp.dtype) -> None:
        super().__init__(config, dtype)
        if getattr(config, "num_nextn_predict_layers", getattr(config, "num_mtp_layers", 0)):
            layer = DecoderLayer(config, self.attention(config), SharedAndRoutedExperts(config))
            self.predictor = Predictor(config, layer)

    def layer(self, config: Any, index: int) -> DecoderLayer:
        return DecoderLayer(config, self.attention(config), self.mlp(config, index))

    def attention(self, config: Any) -> SelfAttention:
        return latent_attention(config, None)

    def mlp(self, config: Any, index: int) -> Any:
        kinds = getattr(config, "mlp_layer_types", None)
        if kinds[index] == "sparse" if kinds else index >= config.first_k_dense_replace:
            return SharedAndRoutedExperts(config)
        return GatedMLP(config.hidden_size, config.intermediate_size)

    def tensor_name(self, path: tuple[str | int, ...]) -> str:
        name = super().tensor_name(path)
        return re.sub(r"\bpredictor(\.layer)?\.", f"layers.{len(self.layers)}.", name)

    def ignores(self, name: str) -> bool:
        """What the predictor does not use of the layer after the last."""
        return f".layers.{len(self.layers)}." in name or super().ignores(name)


class KimiK2(DeepseekV3):
    model_type = "kimi_k2"
    config_type = "deepseek_v3"


def latent_attention(config: Any, indexer: Indexer | None) -> LatentAttention:
    """YaRN's `mscale_all_dim` sharpens the whole score, not only its rotated part."""
    rope, sharpness = config.rope_parameters, 1.0
    if rope["rope_type"] != "default" and (strength := rope.get("mscale_all_dim")):
        sharpness = (1 + 0.1 * strength * math.log(max(rope["factor"], 1))) ** 2
    return LatentAttention(config, indexer, _LATENT_EPSILON, config.qk_rope_head_dim, sharpness)
