"""Phi-3 and Phi-4: Llama, with QKV as one matrix, and gate with up."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbatch.layers import Attention, DecoderLayer, GatedMLP, Linear
from jaxbatch.layers.axes import Axis, Sections
from jaxbatch.models.causal_lm import CausalLM


class FusedAttention(Attention):
    sharing_input = ()

    def __init__(self, config: Any) -> None:
        super().__init__(config, window=config.sliding_window)
        kv_heads = Axis("kv_heads", self.kv_heads, self.dim)
        self.sections = Sections((Axis("heads", self.heads, self.dim), kv_heads, kv_heads))
        self.qkv_proj = Linear(config.hidden_size, self.sections, False)
        del self.q_proj, self.k_proj, self.v_proj

    def _project_input(self, x: jax.Array) -> list[jax.Array]:
        return self.sections.split(self.qkv_proj(x))


class FusedMLP(GatedMLP):
    sharing_input = ()

    def __init__(self, width: int, inner: int) -> None:
        super().__init__(width, inner)
        self.gate_up_proj = Linear(width, Sections((Axis("fused_inner", inner),) * 2), False)
        del self.gate_proj, self.up_proj

    def _project_input(self, x: jax.Array) -> list[jax.Array]:
        return jnp.split(self.gate_up_proj(x), 2, axis=-1)


class Phi3(CausalLM):
    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    extra_keys = frozenset({"full_attn_mod", "interpolate_factor"})  # published, and never read
    partial_rope = True

    def layer(self, config: Any, index: int) -> DecoderLayer:
        mlp = FusedMLP(config.hidden_size, config.intermediate_size)
        return DecoderLayer(config, FusedAttention(config), mlp)
