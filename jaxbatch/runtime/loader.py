"""Reads each local device's parts of the weights, and nothing else."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.models.weights import FP8, Tensor, Weights
from jaxbatch.runtime.mesh import Mesh, Place
from jaxbatch.runtime.shards import as_held, block_shape, part_of, same_in_replicas
from jaxbatch.runtime.stage import Stacked

Leaf = Tensor | Stacked


def leaf_shape(leaf: Leaf, sizes: Place) -> tuple[int, ...]:
    """Of a device's block."""
    if isinstance(leaf, Stacked):
        return (leaf.depth, *block_shape(leaf.tensors[0].dimensions, sizes))
    return block_shape(leaf.dimensions, sizes)


def narrowest_blocks(described: Any, sizes: Place) -> Any:
    """The shapes and types of a device's blocks in bfloat16, which need no checkpoint."""
    return _blocks(described, sizes, lambda leaf: _fixed_type(leaf) or jnp.bfloat16)


def size_of(blocks: Any) -> int:
    return sum(block.size * block.dtype.itemsize for block in jax.tree.leaves(blocks))


@dataclass(frozen=True)
class Loader:
    weights: Weights
    mesh: Mesh
    dtype: jnp.dtype

    def device_bytes(self, described: Any) -> int:
        return size_of(_blocks(described, self.mesh.sizes, self._held_type))

    def load(self, described: Any) -> Any:
        """One leaf at a time, so that the host never holds them all."""

        def load_leaf(leaf: Leaf) -> jax.Array:
            read = partial(self._read, leaf)
            if not same_in_replicas(_tensors(leaf)[0].dimensions):
                return self.mesh.put(read).block_until_ready()
            once = cache(read)
            return self.mesh.put(lambda p: once(p._replace(replica=0))).block_until_ready()

        return jax.tree.map(load_leaf, described)

    def _read(self, leaf: Leaf, place: Place) -> np.ndarray:
        sizes = self.mesh.sizes
        block = np.zeros(leaf_shape(leaf, sizes), self._held_type(leaf))
        stacked = isinstance(leaf, Stacked)
        tensors = leaf.by_stage[place.stage] if isinstance(leaf, Stacked) else [leaf]
        for target, tensor in zip(block if stacked else [block], tensors):
            if part := part_of(tensor.dimensions, place, sizes):
                array = as_held(self.weights.read(tensor, part), tensor.dimensions, place, sizes)
                held = target.view(array.dtype) if tensor.held == FP8 else target
                held[tuple(map(slice, array.shape))] = array
        return block

    def _held_type(self, leaf: Leaf) -> np.dtype:
        """A CPU keeps bfloat16 weights narrow and widens them at each use, to read less."""
        if fixed := _fixed_type(leaf):
            return jnp.dtype(fixed)
        narrow = all(self.weights.dtype(tensor) == jnp.bfloat16 for tensor in _tensors(leaf))
        on_cpu = self.mesh.device.platform == "cpu"
        return np.dtype(jnp.bfloat16 if narrow and on_cpu else self.dtype)


def _tensors(leaf: Leaf) -> list[Tensor]:
    return leaf.tensors if isinstance(leaf, Stacked) else [leaf]


def _fixed_type(leaf: Leaf) -> str | None:
    """FP8 is held as bytes. To slice a stack of FP8, XLA on a CPU would widen all of it first."""
    held = next((tensor.held for tensor in _tensors(leaf) if tensor.held), None)
    return "uint8" if held == FP8 else held


def _blocks(described: Any, sizes: Place, type_of: Callable[[Leaf], Any]) -> Any:
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf_shape(leaf, sizes), type_of(leaf)), described
    )
