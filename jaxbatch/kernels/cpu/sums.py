"""Several sums in one loop: the way to have XLA's CPU back end keep a tile in registers.

XLA fuses whatever makes the terms into the loop, be it a gather or a widening, and divides the
results' first axis among its threads. Each operand is thus read once, where it lies.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def sums_along(terms: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Of float32 arrays of one shape, over their last axis, a vector of it at a time."""
    return _sums(terms, terms[0].ndim - 1, _add_in_any_order)


def sums_across(terms: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """The same over the axis before the last. Past 16 entries, the loop is not vectorised."""
    return _sums(terms, terms[0].ndim - 2, lax.add)


def _sums(
    terms: Sequence[jax.Array], axis: int, add: Callable[..., jax.Array]
) -> Sequence[jax.Array]:
    zeros = [np.float32(0)] * len(terms)
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(add, a, b)), (axis,))


@jax.jit  # traced and lowered once
def _add_in_any_order(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a + b`. XLA lets LLVM reorder a sum only if its reducer is a single addition, so each
    addition is written as a sum of its own: a + b + -0."""
    is_first = lax.iota(jnp.int32, 2) == 0
    terms = lax.select(is_first, lax.broadcast(b, (2,)), jnp.full(2, -0.0, b.dtype))
    return lax.reduce(terms, a, lambda x, y: x + y, (0,))
