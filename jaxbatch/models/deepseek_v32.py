"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3, attending only to the tokens that an indexer chooses."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxbatch.errors import InputError
from jaxbatch.layers import DecoderLayer
from jaxbatch.layers.context import Context
from jaxbatch.layers.embedding import EmbeddingAndHead
from jaxbatch.layers.indexer import Indexer
from jaxbatch.layers.latent_attention import LatentAttention
from jaxbatch.models.deepseek_v3 import DeepseekV3, latent_attention

# A choice passes between layers as digits in base 256, which bfloat16 holds exactly.
_DIGIT_SHIFTS = (0, 8, 16)


class DeepseekV32(DeepseekV3):
    model_type = "deepseek_v32"
    architecture = "DeepseekV32ForCausalLM"
    sizes = (*DeepseekV3.sizes, "index_head_dim", "index_n_heads", "index_topk")
    fixed: ClassVar = DeepseekV3.fixed | {"mlp_bias": False, "rope_interleave": True}
    layer_kinds: ClassVar = {
        "layer_types": {"indexed_attention"},
        "mlp_layer_types": {"dense", "sparse"},
    }

    def attention(self, config: Any) -> LatentAttention:
        return latent_attention(config, Indexer(config))


class ChoiceSharingLayer(DecoderLayer):
    """After the residual, its input and output hold the latest indexer's choice."""

    self_attn: LatentAttention

    def __call__(self, carried: jax.Array, context: Context) -> jax.Array:
        x, digits = jnp.split(carried, self.input_layernorm.weight.shape, -1)
        pairs = zip(jnp.split(digits.astype(jnp.int32), len(_DIGIT_SHIFTS), -1), _DIGIT_SHIFTS)
        given = jnp.stack([digit << shift for digit, shift in pairs]).sum(0) - 1
        with jax.named_scope("self_attn"):
            attended, chosen = self.self_attn.attend(self.input_layernorm(x), context, given)
            x += attended
        if self.self_attn.indexer:
            whole = jnp.zeros_like(given).at[..., : chosen.shape[-1]].set(chosen + 1)
            digits = jnp.concatenate([whole >> shift & 255 for shift in _DIGIT_SHIFTS], -1)
        with jax.named_scope("mlp"):
            x += self.mlp(self.post_attention_layernorm(x), context)
        return jnp.concatenate([x, digits.astype(x.dtype)], -1)


class GlmMoeDsa(DeepseekV32):
    """Some layers may have no indexer, and take the choice of the last one before them."""

    model_type = "glm_moe_dsa"
    architecture = "GlmMoeDsaForCausalLM"
    fixed: ClassVar = DeepseekV32.fixed | {"indexer_rope_interleave": True}
    layer_kinds: ClassVar = DeepseekV32.layer_kinds | {"indexer_types": {"full", "shared"}}
    extra_keys = DeepseekV32.extra_keys | {
        "index_share_for_mtp_iteration",  # it could change only the drafts
        "index_skip_topk_offset",
        "index_topk_freq",
        "index_topk_pattern",
    }

    def make_ends(self, config: Any, dtype: jnp.dtype) -> EmbeddingAndHead:
        if config.indexer_types[0] == "shared":
            raise InputError("indexer_types begins with 'shared', but no indexer precedes it")
        ends = super().make_ends(config, dtype)
        if "shared" in config.indexer_types:
            ends.boundary = (config.hidden_size + len(_DIGIT_SHIFTS) * config.index_topk,)
        return ends

    def layer(self, config: Any, index: int) -> DecoderLayer:
        if "shared" not in config.indexer_types:
            return super().layer(config, index)
        has_indexer = config.indexer_types[index] == "full"
        attention = self.attention(config) if has_indexer else latent_attention(config, None)
        return ChoiceSharingLayer(config, attention, self.mlp(config, index))

    def attention(self, config: Any) -> LatentAttention:
        return latent_attention(config, Indexer(config, interleaved=True))
