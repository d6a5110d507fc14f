"""Names for the dimensions of weights and state that devices can divide between them."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
from flax import nnx


@dataclass(frozen=True)
class Axis:
    """`count` units of `unit` entries, such as heads. A device never holds a part of a unit."""

    name: Literal["heads", "kv_heads", "inner", "experts", "vocabulary"]
    count: int
    unit: int = 1


@dataclass(frozen=True)
class Blocks:
    """An entry for each `size` entries of another dimension, as the scales of a matrix have."""

    of: int | Axis
    size: int


Dimension = int | Axis | Blocks  # a plain number is whole on every device


def full_size(dimension: Dimension) -> int:
    if isinstance(dimension, Blocks):
        return -(-full_size(dimension.of) // dimension.size)
    return dimension.count * dimension.unit if isinstance(dimension, Axis) else dimension


def full_shape(dimensions: tuple[Dimension, ...]) -> tuple[int, ...]:
    return tuple(map(full_size, dimensions))


def weight(*dimensions: Dimension, **storage: Any) -> nnx.Param[Any]:
    """`storage` sets the optional fields of the weight's `Tensor`, such as `transposed`."""
    empty = jax.ShapeDtypeStruct(full_shape(dimensions), "float32")
    return nnx.Param(empty, dimensions=dimensions, storage=tuple(storage.items()))
