"""The pools of KV pages and recurrent states on the devices, and the moves into and out of them."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import batched, groupby, zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.kernels.attention import write_pages
from jaxbatch.loader.sharding import Place
from jaxbatch.records import PageMove
from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.forward.stages import Pools
from jaxbatch.runner.kv_cache.layout import PageLayout
from jaxbatch.runner.mesh import Mesh
from jaxbatch.runner.setup import Setup

Lane = tuple[int, int]  # replica, stage
Page = dict[Place, list[jax.Array]]  # in host memory: for each device, a block of each pool
NO_PAGE = -1
_TOKENS_AT_ONCE = 32
# A recurrent state moves as a page does, in pools of its own.
_STATE_MOVES: dict[str, Any] = {"copy_state": "copy", "import_state": "import"}


class TokenMoves(NamedTuple):
    kind: str
    pairs: list[tuple[int, int]]  # source and target


class PagedState:
    """A set of pools, which may be empty. Recurrent states are kept as pages of another shape."""

    def __init__(
        self,
        programs: Programs,
        shared: Pools,  # in which it has the arrays that `shapes` names
        shapes: list[dict[str, Any]],
        num_pages: int,
        layout: PageLayout,
    ) -> None:
        self._shared, self._most_in_transit = shared, layout.most_in_transit
        self._mesh: Mesh = programs.mesh
        self._run, self._num_pages, self._layout = programs.run, num_pages, layout
        self._shapes = shapes
        self.offloaded_bytes = self.fetched_bytes = 0  # of all processes
        self._page_shapes = [
            jax.ShapeDtypeStruct((len(x) // num_pages, *x.shape[1:]), x.dtype)
            for x in jax.tree.leaves(shapes)
        ]
        block_bytes = sum(x.size * x.dtype.itemsize for x in self._page_shapes)
        self._lane_bytes = block_bytes * self._mesh.sizes.shard
        self.allocate()

    @property
    def pools(self) -> Pools:
        return [{name: all_[name] for name in own} for all_, own in zip(self._shared, self._shapes)]

    @pools.setter
    def pools(self, pools: Pools) -> None:
        for all_, own in zip(self._shared, pools):
            all_.update(own)

    def allocate(self) -> None:
        self.pools = jax.tree.map(self._mesh.zeros, self._shapes)
        self._host: dict[Place, dict[int, list[jax.Array]]] = {p: {} for p in self._mesh.local}
        self._in_transit: deque[Any] = deque()
        self._filler: Page = {}  # on the devices, for those that take no page in

    def move(self, moves: dict[Lane, list[PageMove]]) -> None:
        """Queue each lane's moves in order. Lanes with the same kind of move share a launch."""
        if not self._page_shapes:
            return
        kinds: dict[str, Any] = {
            "swap_out": self._swap_out,
            "swap_in": self._swap_in,
            "import": self._import,
        }
        kinds |= {"copy": self._copy, "copy_token": self._copy_tokens}
        for together in zip_longest(*map(_bundled, moves.values())):
            for kind, run in kinds.items():
                if same := {lane: m for lane, m in zip(moves, together) if m and m.kind == kind}:
                    run(same)

    def read(self, pages: dict[Lane, int]) -> Page:
        """Queue the copy of a page of each lane to host memory."""
        moves = {lane: PageMove("swap_out", page, NO_PAGE) for lane, page in pages.items()}
        page = self._call(read_page, self._pairs(moves)) if self._page_shapes else []
        blocks = [self._mesh.blocks(leaf) for leaf in page]
        return {
            place: self._transfer([leaf[place] for leaf in blocks], place, "pinned_host")
            for place in self._mesh.local
            if place[:2] in pages
        }

    def warmup(self, with_host: bool, with_tokens: bool) -> None:
        if not self._page_shapes:
            return
        if with_tokens:
            self._copy_tokens({})
        for run in (self._copy, self._swap_out, self._swap_in) if with_host else (self._copy,):
            run({})

    def free(self) -> None:
        for array in jax.tree.leaves(self.pools):
            array.delete()
        self._host, self._in_transit, self._filler = {}, deque(), {}

    def _call(self, program: Any, *args: Any, donate: tuple[int, ...] = ()) -> Any:
        """Pages and states can be equally many, so the owner tells their programs apart."""
        owner = type(self._layout).__name__
        return self._run(
            program, self.pools, *args, donate=donate, owner=owner, num_pages=self._num_pages
        )

    def _pairs(self, moves: dict[Lane, PageMove]) -> Any:
        pairs = np.full((*self._mesh.sizes[:2], 2), NO_PAGE, np.int32)
        for lane, move in moves.items():
            pairs[lane] = move.source, move.target
        return self._mesh.spread(pairs)

    def _copy(self, moves: dict[Lane, PageMove]) -> None:
        self.pools = self._call(copy_page, self._pairs(moves), donate=(0,))

    def _copy_tokens(self, moves: dict[Lane, TokenMoves]) -> None:
        pairs = np.full((*self._mesh.sizes[:2], _TOKENS_AT_ONCE, 2), NO_PAGE, np.int32)
        for lane, own in moves.items():
            pairs[lane][: len(own.pairs)] = own.pairs
        self.pools = self._call(copy_tokens, self._mesh.spread(pairs), donate=(0,))

    def _swap_out(self, moves: dict[Lane, PageMove]) -> None:
        for place, blocks in self.read({lane: m.source for lane, m in moves.items()}).items():
            self._host[place][moves[place[:2]].target] = blocks
        self.offloaded_bytes += len(moves) * self._lane_bytes

    def _swap_in(self, moves: dict[Lane, PageMove]) -> None:
        self._write(moves, lambda move, place: self._host[place][move.source])
        self.fetched_bytes += len(moves) * self._lane_bytes

    def _import(self, moves: dict[Lane, PageMove]) -> None:
        self._write(moves, lambda move, p: self._layout.split(move.data, p, self._page_shapes))

    def _write(self, moves: dict[Lane, PageMove], blocks_of: Any) -> None:
        if not self._filler:
            zeros = [self._mesh.blocks(self._mesh.zeros(x)) for x in self._page_shapes]
            self._filler = {place: [leaf[place] for leaf in zeros] for place in self._mesh.local}
        by_device = [
            self._transfer(blocks_of(move, place), place, "device")
            if (move := moves.get(place[:2]))
            else self._filler[place]
            for place in self._mesh.local
        ]
        page = [self._mesh.join(list(blocks)) for blocks in zip(*by_device)]
        self.pools = self._call(write_page, self._pairs(moves), page, donate=(0,))

    def _transfer(self, blocks: list[Any], place: Place, memory: str) -> list[jax.Array]:
        """Starts a copy, which runs beside the steps that are queued."""
        if len(self._in_transit) >= self._most_in_transit * len(self._mesh.local):
            jax.block_until_ready(self._in_transit.popleft())
        device = self._mesh.local[place]
        target = jax.sharding.make_single_device_sharding(device, memory_kind=memory)
        self._in_transit.append(copies := jax.device_put(blocks, target))
        return copies


def _bundled(moves: list[PageMove]) -> Iterator[PageMove | TokenMoves]:
    """Batches successive token copies, which is safe since none reads what another has written."""
    for kind, same in groupby(moves, lambda move: move.kind):
        if kind != "copy_token":
            yield from same
            continue
        for some in batched(same, _TOKENS_AT_ONCE):
            yield TokenMoves(kind, [(move.source, move.target) for move in some])


def copy_tokens(pools: Pools, pairs: jax.Array, *, num_pages: int) -> Pools:
    """`pairs` is [tokens, 2]."""

    def copy(pool: jax.Array) -> jax.Array:
        _, heads, page_size, _ = pool.shape
        each = jnp.tile(pairs, (len(pool) // num_pages, 1))
        layers = jnp.repeat(jnp.arange(0, len(pool), num_pages), len(pairs))
        pages, rows = layers[:, None] + each // page_size, each % page_size
        moved = pool[pages[:, :1], jnp.arange(heads), rows[:, :1]]
        targets = jnp.where(each[:, 1] == NO_PAGE, len(pool), pages[:, 1])
        return write_pages(pool, moved, targets, rows[:, 1])

    return jax.tree.map(copy, pools)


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


class KVCache:
    """All that a range of layers keeps on the devices: pages, window pages and recurrent states."""

    def __init__(self, setup: Setup, programs: Programs) -> None:
        capacity, stages, sizes = setup.capacity, setup.described[1], setup.mesh.sizes
        shapes = stages.pool_shapes(capacity.num_pages, capacity.page_size, setup.dtype, sizes)
        # All kinds, by name. The list stays the same object, whatever becomes of its arrays.
        self.pools: Pools = [{} for _ in shapes]
        self.pages = PagedState(programs, self.pools, shapes, capacity.num_pages, setup.page_layout)
        count = capacity.num_window_pages
        shapes = stages.pool_shapes(count, capacity.page_size, setup.dtype, sizes, in_window=True)
        self.windows = PagedState(programs, self.pools, shapes, count, setup.window_layout)
        count = capacity.num_states
        shapes = stages.state_shapes(count, capacity.max_speculative, setup.dtype, sizes)
        self.states = PagedState(programs, self.pools, shapes, count, setup.state_layout)

    def move(self, moves: dict[Lane, Sequence[PageMove]]) -> None:
        pages, windows, states = {}, {}, {}
        for lane, own in moves.items():
            pages[lane] = [m for m in own if not (m.in_window or m.kind in _STATE_MOVES)]
            windows[lane] = [m for m in own if m.in_window]
            states[lane] = [
                m._replace(kind=_STATE_MOVES[m.kind]) for m in own if m.kind in _STATE_MOVES
            ]
        self.pages.move(pages)
        self.windows.move(windows)
        self.states.move(states)

    def warmup(self, with_host: bool, with_tokens: bool) -> None:
        self.pages.warmup(with_host, with_tokens)
        self.windows.warmup(with_host, with_tokens)
        self.states.warmup(with_host, with_tokens=False)

    def allocate(self) -> None:
        self.pages.allocate()
        self.windows.allocate()
        self.states.allocate()

    def free(self) -> None:
        self.pages.free()
        self.windows.free()
        self.states.free()
