"""Reads each local device's parts of the weights, and nothing else."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.models.weights import Tensor, Weights
from jaxbatch.runtime.mesh import Mesh, Place
from jaxbatch.runtime.shards import block_shape, part_of
from jaxbatch.runtime.stage import Stacked

Leaf = Tensor | Stacked


def leaf_shape(leaf: Leaf, sizes: Place) -> tuple[int, ...]:
    """Of a device's block."""
    if isinstance(leaf, Stacked):
        return (leaf.depth, *block_shape(leaf.tensors[0].dimensions, sizes))
    return block_shape(leaf.dimensions, sizes)


@dataclass(frozen=True)
class Loader:
    weights: Weights
    mesh: Mesh
    dtype: jnp.dtype

    def device_bytes(self, described: Any) -> int:
        return sum(
            math.prod(leaf_shape(leaf, self.mesh.sizes)) * self._held_type(leaf).itemsize
            for leaf in jax.tree.leaves(described)
        )

    def load(self, described: Any) -> Any:
        """One leaf at a time, so that the host never holds them all."""

        def load_leaf(leaf: Leaf) -> jax.Array:
            read = cache(lambda place: self._read(leaf, place))  # replicas hold the same
            return self.mesh.put(lambda p: read(p._replace(replica=0))).block_until_ready()

        return jax.tree.map(load_leaf, described)

    def _read(self, leaf: Leaf, place: Place) -> np.ndarray:
        block = np.zeros(leaf_shape(leaf, self.mesh.sizes), self._held_type(leaf))
        stacked = isinstance(leaf, Stacked)
        tensors = leaf.by_stage[place.stage] if isinstance(leaf, Stacked) else [leaf]
        for target, tensor in zip(block if stacked else [block], tensors):
            if part := part_of(tensor.dimensions, place, self.mesh.sizes):
                array = self.weights.read(tensor, part)
                target[tuple(map(slice, array.shape))] = array
        return block

    def _held_type(self, leaf: Leaf) -> np.dtype:
        """A CPU keeps bfloat16 weights narrow and widens them at each use, to read less."""
        tensors = leaf.tensors if isinstance(leaf, Stacked) else [leaf]
        if held := next((tensor.held for tensor in tensors if tensor.held), None):
            return jnp.dtype(held)
        narrow = all(self.weights.dtype(tensor) == jnp.bfloat16 for tensor in tensors)
        on_cpu = self.mesh.device.platform == "cpu"
        return np.dtype(jnp.bfloat16 if narrow and on_cpu else self.dtype)
