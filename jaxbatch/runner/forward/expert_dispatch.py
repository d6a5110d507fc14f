"""Brings tokens to the devices that hold their experts, within a program."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.layers.moe import RoutedExperts
from jaxbatch.runner.mesh import divided


def dispatch(
    real: jax.Array,  # [tokens] Padding chooses no expert.
    experts: RoutedExperts,
    x: jax.Array,  # [tokens, width]
    choices: jax.Array,  # [tokens, active]
    shares: jax.Array,  # [tokens, active]
) -> jax.Array:  # [tokens, width] this tensor shard's term of the sum
    choices = jnp.where(real[:, None], choices, -1)
    if not experts.is_spread:
        return experts(x, choices, shares)
    first = lax.axis_index(("data", "tensor")) * experts.num_held  # as in `sharding.py`
    if not divided("data"):
        return experts(x, choices - first, shares)
    # The shards of a replica have the same tokens already.
    x, choices, shares = lax.all_gather((x, choices, shares), "data", tiled=True)
    return lax.psum_scatter(experts(x, choices - first, shares), "data", tiled=True)
