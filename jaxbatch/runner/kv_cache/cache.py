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


class KVCache:
    def __init__(self, setup: Setup, programs: Programs) -> None:
        capacity, stages, sizes = setup.capacity, setup.described[1], setup.mesh.sizes
        shapes = stages.pool_shapes(capacity.num_pages, capacity.page_size, setup.dtype, sizes)
        # Both kinds, by name. The list stays the same object, whatever becomes of its arrays.
        self.pools: Pools = [{} for _ in shapes]
        self.pages = PagedState(programs, self.pools, shapes, capacity.num_pages, setup.page_layout)
        count = capacity.num_states
        shapes = stages.state_shapes(count, capacity.max_speculative, setup.dtype, sizes)
        self.states = PagedState(programs, self.pools, shapes, count, setup.state_layout)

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
