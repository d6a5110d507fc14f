"""All that a range of layers keeps on the devices: pages and, if hybrid, recurrent states."""

from collections.abc import Sequence
from typing import Any

from jaxbatch.records import PageMove
from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.forward.stages import Pools
from jaxbatch.runner.kv_cache.pools import Lane, PagedState
from jaxbatch.runner.setup import Setup

# A recurrent state moves as a page does, in pools of its own.
_STATE_MOVES: dict[str, Any] = {"copy_state": "copy", "import_state": "import"}
_STATES_IN_TRANSIT = 2  # each is as large as hundreds of pages


class KVCache:
    def __init__(self, setup: Setup, programs: Programs) -> None:
        capacity, stages, sizes = setup.capacity, setup.described[1], setup.mesh.sizes
        shapes = stages.pool_shapes(capacity.num_pages, capacity.page_size, setup.dtype, sizes)
        self.pages = PagedState(programs, shapes, capacity.num_pages, setup.page_layout)
        count = capacity.num_states
        shapes = stages.state_shapes(count, capacity.max_speculative, setup.dtype, sizes)
        self.states = PagedState(programs, shapes, count, setup.state_layout, _STATES_IN_TRANSIT)

    @property
    def pools(self) -> Pools:
        """For the forward pass, which tells the two kinds apart by name."""
        return [pages | states for pages, states in zip(self.pages.pools, self.states.pools)]

    @pools.setter
    def pools(self, pools: Pools) -> None:
        for part in (self.pages, self.states):
            part.pools = [{name: new[name] for name in old} for old, new in zip(part.pools, pools)]

    def move(self, moves: dict[Lane, Sequence[PageMove]]) -> None:
        pages, states = {}, {}
        for lane, own in moves.items():
            pages[lane] = [m for m in own if m.kind not in _STATE_MOVES]
            states[lane] = [
                m._replace(kind=_STATE_MOVES[m.kind]) for m in own if m.kind in _STATE_MOVES
            ]
        self.pages.move(pages)
        self.states.move(states)

    def warmup(self, with_host: bool, with_tokens: bool) -> None:
        self.pages.warmup(with_host, with_tokens)
        self.states.warmup(with_host, with_tokens=False)

    def allocate(self) -> None:
        self.pages.allocate()
        self.states.allocate()

    def free(self) -> None:
        self.pages.free()
        self.states.free()
