"""Names for the dimensions of weights and state that devices can divide between them."""

from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx


@dataclass(frozen=True)
class Axis:
    """`count` units of `unit` entries, such as heads. A device never holds a part of a unit."""

    name: Literal["heads", "kv_heads", "inner", "fused_inner", "experts", "vocabulary"]
    count: int
    unit: int = 1


@dataclass(frozen=True)
class Sections:
    """Axes one after another, as in a fused QKV matrix. A device holds its part of each."""

    parts: tuple[Axis, ...]

    def split(self, x: jax.Array) -> list[jax.Array]:
        """Along the last axis, which is a device's part."""
        each = (
            [-(-axis.count // shards) * axis.unit for axis in self.parts] for shards in count(1)
        )
        lengths = next(lengths for lengths in each if sum(lengths) <= x.shape[-1])
        return jnp.split(x, list(accumulate(lengths[:-1])), axis=-1)


@dataclass(frozen=True)
class Blocks:
    """An entry for each `size` entries of another dimension, as the scales of a matrix have."""

    of: int | Axis | Sections
    size: int


Dimension = int | Axis | Sections | Blocks  # a plain number is whole on every device


def axes_in(dimension: Dimension) -> tuple[Axis, ...]:
    if isinstance(dimension, Sections):
        return dimension.parts
    return (dimension,) if isinstance(dimension, Axis) else ()


def full_size(dimension: Dimension) -> int:
    if isinstance(dimension, Blocks):
        return -(-full_size(dimension.of) // dimension.size)
    if isinstance(dimension, int):
        return dimension
    return sum(axis.count * axis.unit for axis in axes_in(dimension))


def full_shape(dimensions: tuple[Dimension, ...]) -> tuple[int, ...]:
    return tuple(map(full_size, dimensions))


def weight(*dimensions: Dimension, **storage: Any) -> nnx.Param[Any]:
    """`storage` sets the optional fields of the weight's `Tensor`, such as `transposed`."""
    empty = jax.ShapeDtypeStruct(full_shape(dimensions), "float32")
    return nnx.Param(empty, dimensions=dimensions, storage=tuple(storage.items()))
