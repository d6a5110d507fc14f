"""Multi-token prediction (MTP): one more layer, which looks a token further than the model."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbatch.layers.backend import Paged, Recurrent
from jaxbatch.layers.context import Context
from jaxbatch.layers.decoder import DecoderLayer
from jaxbatch.layers.linear import Linear
from jaxbatch.layers.norm import RMSNorm


class Predictor(nnx.Module):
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
