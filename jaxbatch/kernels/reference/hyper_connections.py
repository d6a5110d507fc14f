"""Manifold-constrained hyper-connections (mHC): a residual connection of several streams."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.kernels.matmul import project


class Mixing(NamedTuple):
    norm_epsilon: float
    epsilon: float
    iterations: int  # of Sinkhorn's normalisation


def doubly_stochastic(logits: jax.Array, mixing: Mixing) -> jax.Array:  # [..., from, to]
    """Sinkhorn's normalisation: the rows and the columns take turns to sum to 1."""

    def normalised(matrix: jax.Array, axis: int) -> jax.Array:
        return matrix / (matrix.sum(axis, keepdims=True) + mixing.epsilon)

    first = normalised(jax.nn.softmax(logits) + mixing.epsilon, -2)
    return lax.fori_loop(
        1, mixing.iterations, lambda _, m: normalised(normalised(m, -1), -2), first
    )


def connect(
    block: Callable[[jax.Array], jax.Array],  # from [..., width] to the same
    x: jax.Array,  # [..., streams, width]
    projection: jax.Array,  # [streams * width, (2 + streams) * streams]
    bias: jax.Array,  # [(2 + streams) * streams]
    scales: jax.Array,  # [3]
    mixing: Mixing,
    normalise: Callable[[jax.Array], jax.Array] | None = None,  # in place of `doubly_stochastic`
) -> jax.Array:  # [..., streams, width]
    """The streams decide how much of each the block reads, how much of its output each takes, and
    how they mix among themselves."""
    *leading, streams, _ = x.shape
    wide = x.astype(jnp.float32)
    flat = wide.reshape(*leading, -1)
    norm = lax.rsqrt(jnp.mean(flat * flat, -1, keepdims=True) + mixing.norm_epsilon)
    scales = scales[jnp.minimum(jnp.arange(len(bias)) // streams, 2)]
    logits = project(x.reshape(flat.shape), projection) * norm * scales + bias
    gates, mixes = jnp.split(logits, [2 * streams], axis=-1)
    mixes = mixes.reshape(*leading, streams, streams)
    mixes = normalise(mixes) if normalise else doubly_stochastic(mixes, mixing)
    # Or a GPU would launch these small kernels one by one, during the block's all-reduce.
    gates, mixes = lax.optimization_barrier((jax.nn.sigmoid(gates), mixes))
    reads, writes = jnp.split(gates[..., None], 2, axis=-2)

    read = ((reads + mixing.epsilon) * wide).sum(-2)
    out = 2 * writes * block(read.astype(x.dtype))[..., None, :]
    # A sum over so few streams fuses with the rest, and a matrix product would not.
    for source in range(streams):
        out += mixes[..., source, :, None] * wide[..., source, None, :]
    return out.astype(x.dtype)
