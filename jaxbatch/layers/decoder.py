"""The decoder layer: attention of some kind, and then an MLP."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbatch.layers.backend import Paged, Recurrent, SelfAttention
from jaxbatch.layers.context import Context
from jaxbatch.layers.linear import Linear
from jaxbatch.layers.norm import RMSNorm


class DecoderLayer(nnx.Module):
    def __init__(
        self, config: Any, attention: SelfAttention, mlp: Callable[..., jax.Array]
    ) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def paged_state(self) -> dict[str, Paged]:
        """What the layer keeps for each token, by name."""
        return self.self_attn.paged_state()

    def slot_state(self) -> dict[str, Recurrent]:
        """Its recurrent state: what it keeps for each sequence, by name."""
        return self.self_attn.slot_state()

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        with jax.named_scope("self_attn"):
            x += self.self_attn(self.input_layernorm(x), context)
        with jax.named_scope("mlp"):
            return x + self.mlp(self.post_attention_layernorm(x), context)


class SandwichLayer(DecoderLayer):
    """With a norm before each block, and another after it."""

    def __init__(
        self, config: Any, attention: SelfAttention, mlp: Callable[..., jax.Array]
    ) -> None:
        super().__init__(config, attention, mlp)
        self.pre_feedforward_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_feedforward_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        with jax.named_scope("self_attn"):
            attended = self.self_attn(self.input_layernorm(x), context)
        return self.after_attention(x, attended, context)

    @jax.named_scope("mlp")
    def after_attention(self, x: jax.Array, attended: jax.Array, context: Context) -> jax.Array:
        x += self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.feed_forward(x, context))

    def feed_forward(self, x: jax.Array, context: Context) -> jax.Array:
        return self.mlp(self.pre_feedforward_layernorm(x), context)


class Predictor(nnx.Module):
    """Multi-token prediction (MTP): one more layer, which looks a token further than the model."""

    def __init__(self, config: Any, layer: DecoderLayer) -> None:
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self.enorm, self.hnorm = RMSNorm(width, epsilon), RMSNorm(width, epsilon)
        self.eh_proj = Linear(2 * width, width, False)
        self.layer = layer
        self.shared_head = nnx.Dict(norm=RMSNorm(width, epsilon))

    def paged_state(self) -> dict[str, Paged]:
        return self.layer.paged_state()

    def slot_state(self) -> dict[str, Recurrent]:
        return self.layer.slot_state()

    def __call__(
        self,
        embedded: jax.Array,  # [..., tokens, width] `ends.embed` of each position's next token
        hidden: jax.Array,  # [..., tokens, width] from `ends.leave`, or from an earlier call
        context: Context,
    ) -> jax.Array:  # [..., tokens, width] `ends.head` turns it into logits for the token after
        joined = jnp.concatenate([self.enorm(embedded), self.hnorm(hidden)], -1)
        return self.shared_head["norm"](self.layer(self.eh_proj(joined), context))
