"""Normalisation, computed in float32."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbatch.layers.axes import weight


class RMSNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = weight(width)
        self.epsilon = epsilon

    @jax.named_scope("norm")
    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.epsilon)
        return (wide * self.weight[...]).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.weight, self.bias = weight(width), weight(width)

    def __call__(self, x: jax.Array) -> jax.Array:  # in float32
        x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
        return x * self.weight[...] + self.bias[...]
