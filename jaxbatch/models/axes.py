"""Names for the dimensions of weights and state that devices can divide between them."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Axis:
    """`count` units of `unit` entries, such as heads. A device never holds a part of a unit."""

    name: Literal["heads", "kv_heads", "inner", "experts", "vocabulary"]
    count: int
    unit: int = 1


Dimension = int | Axis  # a plain number is whole on every device


def full_shape(dimensions: tuple[Dimension, ...]) -> tuple[int, ...]:
    return tuple(d.count * d.unit if isinstance(d, Axis) else d for d in dimensions)
