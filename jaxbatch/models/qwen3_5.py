"""Qwen3.5, its successors and Qwen3-Next: Gated DeltaNet, with gated attention in some layers."""

import re
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxbatch.layers import Attention, DecoderLayer, GatedMLP, Linear
from jaxbatch.layers.axes import Axis
from jaxbatch.layers.context import Context
from jaxbatch.layers.decoder import Predictor
from jaxbatch.layers.gated_delta import GatedDeltaNet, InterleavedGatedDeltaNet
from jaxbatch.layers.moe import GatedSharedExpert, RoutedExperts, Router
from jaxbatch.layers.norm import centre_norms
from jaxbatch.models.causal_lm import CausalLM
from jaxbatch.models.qwen3_moe import has_experts

_SIZES = """head_dim linear_conv_kernel_dim linear_key_head_dim linear_num_key_heads
linear_num_value_heads linear_value_head_dim shared_expert_intermediate_size"""
_MTP_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "layer": "layers.0",
    "shared_head.norm": "norm",
}


class GatedAttention(Attention):
    """Each head of `q_proj` has a query, and a gate for that head's output."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, bias := config.attention_bias, bias, qk_norm=True)
        self.q_proj = Linear(config.hidden_size, Axis("heads", self.heads, 2 * self.dim), bias)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        both, keys, values = self._heads(x)
        out = self._attend(both[..., ::2, :], keys, values, context)
        gates = jax.nn.sigmoid(both[..., 1::2, :].astype(jnp.float32)).reshape(out.shape)
        return self.o_proj((out * gates).astype(x.dtype), context)


class Qwen3_5(CausalLM):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    sizes = tuple(_SIZES.split())
    fixed: ClassVar = {
        "attn_output_gate": True,
        "output_gate_type": "swish",
        "mtp_use_dedicated_embeddings": False,
    }
    # The state is float32 whatever `mamba_ssm_dtype` says, and `mlp_only_layers` is not read.
    extra_keys = frozenset(
        {"full_attention_interval", "mamba_ssm_dtype", "mlp_only_layers", "mtp_num_hidden_layers"}
    )
    layer_kinds: ClassVar = {"layer_types": {"linear_attention", "full_attention"}}
    partial_rope = True
    linear_attention: ClassVar[type[GatedDeltaNet]] = GatedDeltaNet

    def __init__(self, config: Any, dtype: jnp.dtype) -> None:
        super().__init__(config, dtype)
        if getattr(config, "mtp_num_hidden_layers", 1):  # Qwen3-Next's config does not name its own
            mlp = self.mlp(config, config.num_hidden_layers - 1)
            self.predictor = Predictor(config, DecoderLayer(config, GatedAttention(config), mlp))
        centre_norms(self, but_in=GatedDeltaNet)

    def layer(self, config: Any, index: int) -> DecoderLayer:
        is_linear = config.layer_types[index] == "linear_attention"
        attention = self.linear_attention(config) if is_linear else GatedAttention(config)
        return DecoderLayer(config, attention, self.mlp(config, index))

    def mlp(self, config: Any, index: int) -> Any:
        return GatedMLP(config.hidden_size, config.intermediate_size)

    def tensor_name(self, path: tuple[Any, ...]) -> str:
        name = super().tensor_name(path).replace(".shared_experts.", ".shared_expert.")
        if path[0] == "layers" and isinstance(self.layers[path[1]].self_attn, GatedDeltaNet):
            return name.replace(".self_attn.", ".linear_attn.")
        ours = rf"^model\.predictor\.({'|'.join(_MTP_NAMES)})\b"
        return re.sub(ours, lambda found: f"mtp.{_MTP_NAMES[found[1]]}", name)

    def ignores(self, name: str) -> bool:
        return name.startswith("mtp.")


class Qwen3_5Moe(Qwen3_5):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    extra_keys = Qwen3_5.extra_keys | {"intermediate_size"}  # of dense layers, and there are none

    def mlp(self, config: Any, index: int) -> Any:
        width, count = config.hidden_size, config.num_experts
        normalise = getattr(config, "norm_topk_prob", True)
        return GatedSharedExpert(
            Router(width, count, config.num_experts_per_tok, normalise),
            RoutedExperts(count, width, config.moe_intermediate_size),
            GatedMLP(width, config.shared_expert_intermediate_size),
        )


class Qwen3Next(Qwen3_5Moe):
    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    linear_attention = InterleavedGatedDeltaNet

    def mlp(self, config: Any, index: int) -> Any:
        return (Qwen3_5Moe if has_experts(config, index) else Qwen3_5).mlp(self, config, index)
