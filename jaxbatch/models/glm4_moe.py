"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with grouped-query attention."""

from typing import Any

from jaxbatch.layers import Attention
from jaxbatch.models.deepseek_v3 import DeepseekV3


class Glm4Moe(DeepseekV3):
    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"
    partial_rope = True

    def attention(self, config: Any) -> Attention:
        return Attention(config, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm)
