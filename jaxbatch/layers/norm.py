"""Normalisation, computed in float32."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbatch.layers.axes import Axis, weight
from jaxbatch.layers.context import Context


def normalised(x: jax.Array, epsilon: float) -> jax.Array:
    """In float32, with a root mean square of 1."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + epsilon)


class RMSNorm(nnx.Module):
    is_centred = False  # whether the checkpoint holds the weight less 1

    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = weight(width)
        self.epsilon = epsilon

    @jax.named_scope("norm")
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.weight[...].astype(jnp.float32) + 1 if self.is_centred else self.weight[...]
        return (normalised(x, self.epsilon) * scale).astype(x.dtype)


def centre_norms(model: nnx.Module, but_in: type | tuple[type, ...] = ()) -> None:
    """Marks every `RMSNorm` as centred, but for the children of modules of those types."""
    for _, module in nnx.iter_modules(model):
        for child in vars(module).values():
            if isinstance(child, RMSNorm) and not isinstance(module, but_in):
                child.is_centred = True


class NormAcrossHeads(nnx.Module):
    """An RMS norm over all of [..., heads, dim], of which each tensor shard holds a part."""

    def __init__(self, heads: Axis, epsilon: float) -> None:
        self.weight, self.epsilon = weight(heads), epsilon

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        wide = x.astype(jnp.float32)
        own = jnp.mean(wide * wide, (-2, -1), keepdims=True)
        mean = context.all_reduce(own) / context.all_reduce(jnp.float32(1))
        scale = self.weight[...].reshape(x.shape[-2:])
        return (wide * jax.lax.rsqrt(mean + self.epsilon) * scale).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.weight, self.bias = weight(width), weight(width)

    def __call__(self, x: jax.Array) -> jax.Array:  # in float32
        x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
        return x * self.weight[...] + self.bias[...]
