"""Which part of a weight or a pool each device holds."""

import math
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from jaxbatch.layers.axes import Axis, Blocks, Dimension, Sections, full_size
from jaxbatch.loader.weights import Part

VOCABULARY_AXES = ("stage", "tensor")


class Place(NamedTuple):
    """A device's index on each axis of a mesh, or the sizes of a mesh."""

    replica: int
    stage: int
    shard: int


class Rule(NamedTuple):
    also_across: Literal["stage", "replica"] | None  # as well as across the shards of a stage
    # If the units do not divide evenly: fill up with zeros, give one to several devices, or refuse.
    uneven: Literal["pad", "repeat", "refuse"]


RULES = {
    "heads": Rule(None, "refuse"),
    "kv_heads": Rule(None, "repeat"),
    "inner": Rule(None, "pad"),
    "fused_inner": Rule(None, "refuse"),  # a section has no room for padding
    "experts": Rule("replica", "pad"),
    "vocabulary": Rule("stage", "pad"),
}


def divides(axis: Axis, num_shards: int) -> bool:
    uneven = RULES[axis.name].uneven
    repeats = uneven == "repeat" and num_shards % axis.count == 0
    return axis.count % num_shards == 0 or uneven == "pad" or repeats


def same_in_replicas(dimensions: tuple[Dimension, ...]) -> bool:
    return all(RULES[d.name].also_across != "replica" for d in dimensions if isinstance(d, Axis))


def block_shape(dimensions: tuple[Dimension, ...], sizes: Place) -> tuple[int, ...]:
    return tuple(_length(dimension, sizes) for dimension in dimensions)


def part_of(dimensions: tuple[Dimension, ...], place: Place, sizes: Place) -> Part | None:
    """What a device's block holds before its padding. None if it is all padding."""
    own = [_entries(dimension, place, sizes) for dimension in dimensions]
    return tuple(slice(int(e[0]), int(e[-1]) + 1) for e in own) if all(map(len, own)) else None


def to_block(
    array: np.ndarray, dimensions: tuple[Dimension, ...], place: Place, sizes: Place
) -> np.ndarray:
    """From what `part_of` names to the device's block before its padding."""
    for axis, dimension in enumerate(dimensions):
        if isinstance(dimension, Blocks | Sections):
            indices = _entries(dimension, place, sizes)
            array = array.take(indices - indices[0], axis)
    return array


def _length(dimension: Dimension, sizes: Place) -> int:
    if isinstance(dimension, Blocks):
        return _length(dimension.of, sizes) // _granule(dimension, sizes)
    if isinstance(dimension, Sections):
        return sum(_length(part, sizes) for part in dimension.parts)
    return _span(dimension, Place(0, 0, 0), sizes)[1]


def _entries(dimension: Dimension, place: Place, sizes: Place) -> np.ndarray:
    """The index in the whole tensor of each entry of a block, but for its padding."""
    if isinstance(dimension, Blocks):
        return _entries(dimension.of, place, sizes)[:: _granule(dimension, sizes)] // dimension.size
    if isinstance(dimension, Sections):
        pairs = zip(dimension.parts, accumulate(map(full_size, dimension.parts), initial=0))
        return np.concatenate([start + _entries(part, place, sizes) for part, start in pairs])
    start, length = _span(dimension, place, sizes)
    return np.arange(start, min(start + length, full_size(dimension)))


def _granule(blocks: Blocks, sizes: Place) -> int:
    """Shards may begin and end within a block. So a device holds a scale for each run of this
    many entries, which crosses neither kind of edge."""
    parts = blocks.of.parts if isinstance(blocks.of, Sections) else [blocks.of]
    return math.gcd(*(_length(part, sizes) for part in parts), blocks.size)


def _span(dimension: int | Axis, place: Place, sizes: Place) -> tuple[int, int]:
    if not isinstance(dimension, Axis):
        return 0, dimension
    rule, index, parts = RULES[dimension.name], place.shard, sizes.shard
    if rule.also_across:
        outer, count = getattr(place, rule.also_across), getattr(sizes, rule.also_across)
        index, parts = outer * parts + index, count * parts
    units = -(-dimension.count // parts)
    first = index * dimension.count // parts if rule.uneven == "repeat" else index * units
    return first * dimension.unit, units * dimension.unit
