"""The devices of an engine, as replicas of stages of tensor shards.

Every array of the runner is one *block* for each device, joined along the first axis. Programs
run under `shard_map`, so they are written for one device and see only its blocks.
"""

import math
from collections.abc import Callable
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxbatch.config import EngineConfig
from jaxbatch.errors import InputError
from jaxbatch.layers.axes import axes_in
from jaxbatch.loader.sharding import Place, divides
from jaxbatch.models.causal_lm import CausalLM

AXES = ("data", "stage", "tensor")
# Sending so many takes less than compiling a program that fills them, for each shape and device.
_MOST_SENT_ZEROS = 1 << 20


class Mesh:
    def __init__(self, devices: list[Any], sizes: Place) -> None:
        """Neighbours in `devices` share a stage, since its shards exchange the most."""
        grid = np.array(devices).reshape(sizes)
        self.sizes, self.num_devices = sizes, len(devices)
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
        shape = (rows * self.num_devices, *rest)
        return jax.make_array_from_single_device_arrays(shape, self.sharding, blocks)

    def blocks(self, array: jax.Array) -> dict[Place, jax.Array]:
        on = {shard.device: shard.data for shard in array.addressable_shards}
        return {place: on[device] for place, device in self.local.items()}

    def put(self, block_for: Callable[[Place], np.ndarray]) -> jax.Array:
        return self.join([jax.device_put(block_for(p), d) for p, d in self.local.items()])

    def zeros(self, like: Any) -> jax.Array:
        if math.prod(like.shape) <= _MOST_SENT_ZEROS:
            return self.put(lambda place: np.zeros(like.shape, like.dtype))

        def block(device: Any) -> jax.Array:
            with jax.default_device(device):  # or JAX fills it on the first device, and copies it
                return jnp.zeros(like.shape, like.dtype, device=device)

        return self.join(list(map(block, self.local.values())))

    def spread(self, blocks: np.ndarray) -> Any:
        """A program's input, from blocks [replicas or 1, stages or 1, ...] on the host."""
        if self.num_devices == 1:
            return blocks[0, 0]
        each = np.broadcast_to(blocks[:, :, None], (*self.sizes, *blocks.shape[2:]))
        joined = each.reshape(-1, *blocks.shape[3:])
        if self.sharding.is_fully_addressable:
            return joined  # a program transfers it fastest itself
        return jax.make_array_from_callback(joined.shape, self.sharding, joined.__getitem__)


def divided(*axes: str) -> tuple[str, ...]:
    """Within a program: the axes that have several devices. An all-reduce over none is free."""
    return tuple(axis for axis in axes if lax.axis_size(axis) > 1)


def from_all_replicas(tree: Any) -> Any:
    """Within a program: [replicas, ...] on every device, so that any process can read results."""
    if not divided("data"):
        return jax.tree.map(lambda array: array[None], tree)
    return lax.all_gather(tree, "data")


def candidate_devices(config: EngineConfig) -> list[Any]:
    """Under `jax.distributed`, a mesh of several devices spans the processes unless it is given
    local `devices`, or its layers go on in `workers`."""
    local = jax.local_devices()
    if config.devices is None:
        return local if config.num_devices == 1 or config.workers else jax.devices()
    for device in config.devices:
        if not (isinstance(device, jax.Device) or device in range(len(local))):
            raise InputError(
                f"devices holds {device!r}: give JAX devices, or indices below {len(local)}"
            )
    devices = [d if isinstance(d, jax.Device) else local[int(d)] for d in config.devices]
    if config.num_devices == 1:
        return devices[:1]
    if len(set(devices)) < len(devices):
        raise InputError(f"devices={config.devices} names a device twice: list each once")
    return devices


def spans_processes(config: EngineConfig) -> bool:
    processes = {device.process_index for device in candidate_devices(config)}
    return len(processes) == jax.process_count() > 1


def choose_mesh(
    config: EngineConfig, candidates: list[Any], model: CausalLM, num_layers: int
) -> Mesh:
    """Takes the first devices, and as many from each process."""
    sizes = Place(
        config.data_parallel_size, config.pipeline_parallel_size, config.tensor_parallel_size
    )
    by_process = sorted(candidates, key=lambda device: device.process_index)
    hosts = [list(own) for _, own in groupby(by_process, lambda device: device.process_index)]
    if len(hosts) != jax.process_count() and not set(candidates) <= set(jax.local_devices()):
        raise InputError(
            f"devices are of {len(hosts)} of the {jax.process_count()} processes: "
            "give devices of every process, or only of this one"
        )
    totals = [len(hosts) * each for each in range(1, min(map(len, hosts)) + 1)]
    _check(sizes, totals, model, num_layers)
    return Mesh([d for own in hosts for d in own[: config.num_devices // len(hosts)]], sizes)


def _check(sizes: Place, totals: list[int], model: CausalLM, num_layers: int) -> None:
    """Refuses sizes that the model or the machine cannot have, and lists those that they can."""
    dimensions = {d for tensor in jax.tree.leaves(model) for d in tensor.dimensions}
    axes = sorted({axis for d in dimensions for axis in axes_in(d)}, key=lambda axis: axis.name)
    if uneven := [axis for axis in axes if not divides(axis, sizes.shard)]:
        counts = " and ".join(dict.fromkeys(f"{axis.count} {axis.name}" for axis in uneven))
        reason = f"tensor_parallel_size={sizes.shard} does not divide the model's {counts}"
    elif sizes.stage > num_layers:
        whose = "the model's" if num_layers == len(model.layers) else "this host's"
        reason = f"pipeline_parallel_size={sizes.stage} exceeds {whose} {num_layers} layers"
    elif math.prod(sizes) not in totals:
        reason = f"the mesh needs {math.prod(sizes)} devices, but there are {totals[-1]}"
        if totals[0] > 1:
            reason += f" in {totals[0]} processes, each of which must give as many"
    else:
        return

    heads = max(axis.count for axis in axes if axis.name == "heads")
    shards = [n for n in range(1, heads + 1) if all(divides(axis, n) for axis in axes)]
    total = totals[-1]
    meshes = [
        f"{stages} x {n} x {total // (stages * n)}"
        for n in shards
        for stages in range(1, num_layers + 1)
        if total % (stages * n) == 0
    ]
    raise InputError(
        f"{reason}. For this model, tensor_parallel_size can be {', '.join(map(str, shards))}, "
        f"and pipeline_parallel_size 1 to {num_layers}. These sizes of pipeline x tensor x data "
        f"use all the devices: {', '.join(meshes)}"
    )
