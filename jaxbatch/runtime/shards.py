"""Which part of a weight or a pool each device holds."""

from typing import Literal, NamedTuple

from jaxbatch.models.axes import Axis, Dimension
from jaxbatch.models.weights import Part
from jaxbatch.runtime.mesh import Place

VOCABULARY_AXES = ("stage", "tensor")


class Rule(NamedTuple):
    across_stages: bool  # as well as across the shards of a stage
    # If the units do not divide evenly: fill up with zeros, give one to several devices, or refuse.
    uneven: Literal["pad", "repeat", "refuse"]


RULES = {
    "heads": Rule(False, "refuse"),
    "kv_heads": Rule(False, "repeat"),
    "inner": Rule(False, "pad"),
    "vocabulary": Rule(True, "pad"),
}


def divides(axis: Axis, num_shards: int) -> bool:
    uneven = RULES[axis.name].uneven
    repeats = uneven == "repeat" and num_shards % axis.count == 0
    return axis.count % num_shards == 0 or uneven == "pad" or repeats


def block_shape(dimensions: tuple[Dimension, ...], sizes: Place) -> tuple[int, ...]:
    return tuple(_span(dimension, Place(0, 0, 0), sizes)[1] for dimension in dimensions)


def part_of(dimensions: tuple[Dimension, ...], place: Place, sizes: Place) -> Part | None:
    """What a device's block holds before its padding. None if it is all padding."""
    part = []
    for dimension in dimensions:
        start, length = _span(dimension, place, sizes)
        whole = dimension.count * dimension.unit if isinstance(dimension, Axis) else dimension
        if start >= whole:
            return None
        part.append(slice(start, min(start + length, whole)))
    return tuple(part)


def _span(dimension: Dimension, place: Place, sizes: Place) -> tuple[int, int]:
    if not isinstance(dimension, Axis):
        return 0, dimension
    rule, index, parts = RULES[dimension.name], place.shard, sizes.shard
    if rule.across_stages:
        index, parts = place.stage * parts + index, sizes.stage * parts
    units = -(-dimension.count // parts)
    first = index * dimension.count // parts if rule.uneven == "repeat" else index * units
    return first * dimension.unit, units * dimension.unit
