"""Page tables that stay on the devices, a row for each seat.

With room for a million tokens a row is 256 kB, which is too much to pack for every step.
"""

from bisect import bisect_left

import jax
import numpy as np

from jaxbatch.records import Plan
from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.kv_cache.pools import Lane

_ENTRIES_AT_ONCE = 512


class PageTables:
    def __init__(self, programs: Programs, max_num_seqs: int, num_columns: int) -> None:
        self._run, self._mesh, self._max_num_seqs = programs.run, programs.mesh, max_num_seqs
        self._shape = jax.ShapeDtypeStruct((max_num_seqs, num_columns), np.int32)
        self.allocate()

    def allocate(self) -> None:
        self.array = self._mesh.zeros(self._shape)
        self._rows: dict[tuple[Lane, int], tuple[int, ...]] = {}  # how each seat's row begins

    def free(self) -> None:
        self.array.delete()

    def update(self, plans: dict[Lane, Plan]) -> None:
        """Queue the entries that the chunks need and the devices lack. Most steps have none."""
        entries: dict[Lane, list[tuple[int, int, int]]] = {lane: [] for lane in plans}
        for lane, plan in plans.items():
            for chunk in plan.chunks:
                old, new = self._rows.get((lane, chunk.seat), ()), chunk.pages
                first = _common_length(old, new)
                entries[lane] += [(chunk.seat, i, new[i]) for i in range(first, len(new))]
                self._rows[lane, chunk.seat] = new
        for start in range(0, max(map(len, entries.values())), _ENTRIES_AT_ONCE):
            self.write({k: own[start : start + _ENTRIES_AT_ONCE] for k, own in entries.items()})

    def write(self, entries: dict[Lane, list[tuple[int, int, int]]]) -> None:
        packed = np.full((*self._mesh.sizes[:2], _ENTRIES_AT_ONCE, 3), self._max_num_seqs, np.int32)
        for lane, own in entries.items():
            packed[lane][: len(own)] = np.reshape(own, (-1, 3))
        self.array = self._run(write_entries, self.array, self._mesh.spread(packed), donate=(0,))


def _common_length(old: tuple[int, ...], new: tuple[int, ...]) -> int:
    """Of their beginnings. They usually differ near the end, if at all."""
    if new[: len(old)] == old:
        return len(old)
    lengths = range(1, min(len(old), len(new)) + 1)
    return bisect_left(lengths, True, key=lambda length: old[:length] != new[:length])


def write_entries(tables: jax.Array, entries: jax.Array) -> jax.Array:
    """`entries` is [n, 3]: seat, column and page. A seat past the last drops its entry."""
    return tables.at[entries[:, 0], entries[:, 1]].set(entries[:, 2], mode="drop")
