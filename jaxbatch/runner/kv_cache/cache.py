"""All that a range of layers keeps on the devices: its pages and, in a hybrid model, its slots."""

from typing import Any

from jaxbatch.records import PageMove
from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.forward.stages import Pools
from jaxbatch.runner.kv_cache.pools import Lane, PagedState
from jaxbatch.runner.setup import Setup
from jaxbatch.runner.tables import PageTables

# A slot moves as a page does, in pools of its own.
_SLOT_WAYS: dict[str, Any] = {"slot": "within", "import_slot": "import"}
_SLOTS_IN_TRANSIT = 2  # each is as large as hundreds of pages


class KVCache:
    def __init__(self, setup: Setup, programs: Programs) -> None:
        capacity, stages, sizes = setup.capacity, setup.described[1], setup.mesh.sizes
        shapes = stages.pool_shapes(capacity.num_pages, capacity.page_size, setup.dtype, sizes)
        self.pages = PagedState(programs, shapes, capacity.num_pages, setup.page_layout)
        shapes = stages.slot_shapes(
            capacity.num_slots, capacity.max_speculative, setup.dtype, sizes
        )
        self.slots = PagedState(
            programs, shapes, capacity.num_slots, setup.slot_layout, _SLOTS_IN_TRANSIT
        )
        self.tables = None
        self._parts: list[PagedState | PageTables] = [self.pages, self.slots]
        if capacity.has_slots:
            columns = min(-(-capacity.max_model_len // capacity.page_size), capacity.num_pages)
            self.tables = PageTables(programs, capacity.max_num_seqs, columns)
            self._parts.append(self.tables)

    @property
    def pools(self) -> Pools:
        """For a step, which tells the two kinds apart by name."""
        return [pages | slots for pages, slots in zip(self.pages.pools, self.slots.pools)]

    @pools.setter
    def pools(self, pools: Pools) -> None:
        for part in (self.pages, self.slots):
            part.pools = [{name: new[name] for name in old} for old, new in zip(part.pools, pools)]

    def move(self, moves: dict[Lane, tuple[PageMove, ...]]) -> None:
        pages, slots = {}, {}
        for lane, own in moves.items():
            pages[lane] = tuple(m for m in own if m.way not in _SLOT_WAYS)
            slots[lane] = tuple(
                m._replace(way=_SLOT_WAYS[m.way]) for m in own if m.way in _SLOT_WAYS
            )
        self.pages.move(pages)
        self.slots.move(slots)

    def warmup(self, with_host: bool, with_rows: bool) -> None:
        self.pages.warmup(with_host, with_rows)
        self.slots.warmup(with_host, with_rows=False)
        if self.tables:
            self.tables.write({})

    def allocate(self) -> None:
        for part in self._parts:
            part.allocate()

    def free(self) -> None:
        for part in self._parts:
            part.free()
