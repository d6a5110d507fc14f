"""The devices of an engine, as replicas of stages of tensor shards.

Every array of the runner is one *block* for each device, joined along the first axis. Programs
run under `shard_map`, so they are written for one device and see only its blocks.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxbatch.loader.sharding import Place

AXES = ("data", "stage", "tensor")


class Mesh:
    def __init__(self, devices: list[Any], sizes: Place) -> None:
        """Neighbours in `devices` share a stage, since its shards exchange the most."""
        grid = np.array(devices).reshape(sizes)
        self.sizes = sizes
        self.sharding = NamedSharding(jax.sharding.Mesh(grid, AXES), PartitionSpec(AXES))
        self.local = {
            Place(*index): device
            for index, device in np.ndenumerate(grid)
            if device.process_index == jax.process_index()
        }
        self.device = next(iter(self.local.values()))  # stands for them all

    def join(self, blocks: list[jax.Array]) -> jax.Array:
        """From a block on each local device, in their order."""
        rows, *rest = blocks[0].shape
        shape = (rows * self.sharding.num_devices, *rest)
        return jax.make_array_from_single_device_arrays(shape, self.sharding, blocks)

    def blocks(self, array: jax.Array) -> dict[Place, jax.Array]:
        on = {shard.device: shard.data for shard in array.addressable_shards}
        return {place: on[device] for place, device in self.local.items()}

    def put(self, block_for: Callable[[Place], np.ndarray]) -> jax.Array:
        return self.join([jax.device_put(block_for(p), d) for p, d in self.local.items()])

    def zeros(self, like: Any) -> jax.Array:
        def block(device: Any) -> jax.Array:
            with jax.default_device(device):  # or JAX fills it on the first device, and copies it
                return jnp.zeros(like.shape, like.dtype, device=device)

        return self.join(list(map(block, self.local.values())))

    def spread(self, blocks: np.ndarray) -> Any:
        """A program's input, from blocks [replicas or 1, stages or 1, ...] on the host."""
        if self.sharding.num_devices == 1:
            return blocks[0, 0]
        each = np.broadcast_to(blocks[:, :, None], (*self.sizes, *blocks.shape[2:]))
        joined = each.reshape(-1, *blocks.shape[3:])
        if self.sharding.is_fully_addressable:
            return joined  # a program transfers it fastest itself
        return jax.make_array_from_callback(joined.shape, self.sharding, joined.__getitem__)


def divided(*axes: str) -> tuple[str, ...]:
    """Within a program: those of the axes that have several devices. Over none, a sum is free."""
    return tuple(axis for axis in axes if lax.axis_size(axis) > 1)


def from_all_replicas(tree: Any) -> Any:
    """Within a program: [replicas, ...] on every device, so that any process can read results."""
    if not divided("data"):
        return jax.tree.map(lambda array: array[None], tree)
    return lax.all_gather(tree, "data")
