"""The pools of paged state on the devices, and the pages that wait in host memory."""

from collections import deque
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.plan import PageMove
from jaxbatch.runtime.mesh import Mesh, Place
from jaxbatch.runtime.programs import Programs
from jaxbatch.runtime.stage import Pools

Lane = tuple[int, int]  # replica, stage
NO_PAGE = -1
# A page in transit takes device memory outside the pool, so the host waits once there are more.
_MOST_IN_TRANSIT = 16


class PagedState:
    def __init__(self, programs: Programs, shapes: list[dict[str, Any]], num_pages: int) -> None:
        self._mesh: Mesh = programs.mesh
        self._run, self._num_pages = programs.run, num_pages
        self.pools: Pools = jax.tree.map(self._mesh.zeros, shapes)
        self.offloaded_bytes = self.fetched_bytes = 0  # of all processes
        leaves = jax.tree.leaves(shapes)
        self._lane_bytes = sum(x.size * x.dtype.itemsize for x in leaves) // num_pages
        self._lane_bytes *= self._mesh.sizes.shard
        self._host: dict[Place, dict[int, list[jax.Array]]] = {p: {} for p in self._mesh.local}
        self._in_transit: deque[Any] = deque()
        self._filler: list[dict[Place, jax.Array]] = []  # for the devices that fetch nothing

    def move(self, moves: dict[Lane, tuple[PageMove, ...]]) -> None:
        """Queue each lane's moves in their order. Lanes that move the same way share a program."""
        for together in zip_longest(*moves.values()):
            for way, run in (("out", self._out), ("in", self._in), ("within", self._within)):
                if same := {lane: m for lane, m in zip(moves, together) if m and m.way == way}:
                    run(same)

    def warmup(self, with_host: bool) -> None:
        for run in (self._within, self._out, self._in) if with_host else (self._within,):
            run({})

    def close(self) -> None:
        for array in jax.tree.leaves(self.pools):
            array.delete()
        self._host, self._in_transit, self._filler = {}, deque(), []

    def _pairs(self, moves: dict[Lane, PageMove]) -> Any:
        pairs = np.full((*self._mesh.sizes[:2], 2), NO_PAGE, np.int32)
        for lane, move in moves.items():
            pairs[lane] = move.source, move.target
        return self._mesh.spread(pairs)

    def _within(self, moves: dict[Lane, PageMove]) -> None:
        self.pools = self._run(
            copy_page, self.pools, self._pairs(moves), donate=(0,), num_pages=self._num_pages
        )

    def _out(self, moves: dict[Lane, PageMove]) -> None:
        page = self._run(read_page, self.pools, self._pairs(moves), num_pages=self._num_pages)
        blocks = [self._mesh.blocks(leaf) for leaf in page]
        self._filler = self._filler or blocks
        for place, device in self._mesh.local.items():
            if move := moves.get(place[:2]):
                own = [leaf[place] for leaf in blocks]
                self._host[place][move.target] = self._transfer(own, device, "pinned_host")
        self.offloaded_bytes += len(moves) * self._lane_bytes

    def _in(self, moves: dict[Lane, PageMove]) -> None:
        by_device = [
            self._transfer(self._host[place][move.source], device, "device")
            if (move := moves.get(place[:2]))
            else [leaf[place] for leaf in self._filler]
            for place, device in self._mesh.local.items()
        ]
        page = [self._mesh.join(list(blocks)) for blocks in zip(*by_device)]
        self.pools = self._run(
            write_page, self.pools, self._pairs(moves), page, donate=(0,), num_pages=self._num_pages
        )
        self.fetched_bytes += len(moves) * self._lane_bytes

    def _transfer(self, arrays: list[jax.Array], device: Any, memory: str) -> list[jax.Array]:
        """Starts a copy, which runs beside the steps that are queued."""
        if len(self._in_transit) >= _MOST_IN_TRANSIT * len(self._mesh.local):
            jax.block_until_ready(self._in_transit.popleft())
        target = jax.sharding.make_single_device_sharding(device, memory_kind=memory)
        self._in_transit.append(copies := jax.device_put(arrays, target))
        return copies


def read_page(pools: Pools, pair: jax.Array, *, num_pages: int) -> list[jax.Array]:
    """The source page: [layers, heads, page_size, dim] from each pool."""
    return [pool[jnp.arange(0, len(pool), num_pages) + pair[0]] for pool in jax.tree.leaves(pools)]


def write_page(pools: Pools, pair: jax.Array, page: list[jax.Array], *, num_pages: int) -> Pools:
    def write(pool: jax.Array, new: jax.Array) -> jax.Array:
        rows = jnp.arange(0, len(pool), num_pages) + pair[1]
        return pool.at[jnp.where(pair[1] == NO_PAGE, len(pool), rows)].set(new, mode="drop")

    leaves, structure = jax.tree.flatten(pools)
    return jax.tree.unflatten(structure, map(write, leaves, page))


def copy_page(pools: Pools, pair: jax.Array, *, num_pages: int) -> Pools:
    return write_page(pools, pair, read_page(pools, pair, num_pages=num_pages), num_pages=num_pages)
