"""Converts pages and recurrent state between the devices' blocks and a form that fits any mesh."""

from collections.abc import Sequence
from itertools import count
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxbatch.errors import InputError
from jaxbatch.layers.axes import Axis, full_shape
from jaxbatch.layers.backend import Paged, Recurrent
from jaxbatch.layers.decoder import DecoderLayer
from jaxbatch.loader.sharding import Place, part_of
from jaxbatch.records import PageData
from jaxbatch.runner.forward.stages import Stages, in_window


class Piece(NamedTuple):
    """Where one array of one layer's state lies, in the pools and in a `PageData`."""

    pool: int  # among the leaves of the pools
    row: int  # the layer's index there
    array: int  # in the `PageData`
    layer: int  # the layer's index there


class PageLayout:
    """A `PageData` has an array for each distinct declaration, in the order of the whole model."""

    _declared: Literal["paged_state", "slot_state"] = "paged_state"
    _in_window = False
    most_in_transit = 16  # each takes device memory outside the pool, so the host then waits

    def __init__(
        self,
        layers: Sequence[DecoderLayer],
        first: int,  # of the layers that the stages hold
        stages: Stages,
        sizes: Place,
        extent: int,  # for the declarations' `shape`: the page size, or `max_speculative`
    ) -> None:
        members: dict[tuple[str, Paged | Recurrent], list[int]] = {}
        group = self._in_window
        for index, layer in enumerate(layers):
            if in_window(layer, stages.window) == group:
                for name, state in getattr(layer, self._declared)().items():
                    bare = state._replace(window=None) if type(state) is Paged else state
                    members.setdefault((name, bare), []).append(index)
        self._arrays = [(len(indices), state) for (_, state), indices in members.items()]
        self._sizes, self._extent = sizes, extent
        stores = [getattr(s, self._declared) if s.in_window == group else () for s in stages.stores]
        pools = [(i, name) for i, store in enumerate(stores) for name in sorted(dict(store))]
        indices = count(first)
        self._pieces: list[list[Piece]] = []  # by stage
        for stage in range(sizes.stage):
            self._pieces.append([])
            for entry, index in zip(stages.real_layers(stage), indices):
                store = stages.kinds[entry.kind].store
                for declared in stores[store]:
                    pool, array = pools.index((store, declared[0])), list(members).index(declared)
                    piece = Piece(pool, entry.layer, array, members[declared].index(index))
                    self._pieces[-1].append(piece)

    def join(self, blocks: dict[Place, list[Any]], num_tokens: int | None = None) -> PageData:
        """From the blocks of all a replica's devices. They must hold the whole model."""
        data: dict[int, np.ndarray] = {}
        for place, own in blocks.items():
            own = [np.asarray(block) for block in own]
            for piece in self._pieces[place.stage]:
                block = own[piece.pool][piece.row]
                if piece.array not in data:
                    data[piece.array] = np.empty(self._shape(piece.array, num_tokens), block.dtype)
                part = self._part(data[piece.array], piece, place)
                part[...] = block[tuple(map(slice, part.shape))]
        return tuple(data[array] for array in range(len(self._arrays)))

    def split(self, data: PageData, place: Place, like: list[Any]) -> list[np.ndarray]:
        """A device's blocks, with zeros past the last token."""
        blocks = [np.zeros(x.shape, x.dtype) for x in like]
        for piece in self._pieces[place.stage]:
            part = self._part(data[piece.array], piece, place)
            blocks[piece.pool][piece.row][tuple(map(slice, part.shape))] = part
        return blocks

    def _shape(self, array: int, num_tokens: int | None = None) -> tuple[int, ...]:
        num_layers, state = self._arrays[array]
        return num_layers, *full_shape(state.shape(num_tokens or self._extent))

    def _part(self, array: np.ndarray, piece: Piece, place: Place) -> np.ndarray:
        """A view of what the device holds."""
        dimensions = self._arrays[piece.array][1].shape(self._extent)
        sized = zip(dimensions, array.shape[1:])  # a last page has fewer rows, or none
        own = tuple(d if isinstance(d, Axis) else size for d, size in sized)
        return array[piece.layer][part_of(own, place, self._sizes) or (slice(0),) * len(own)]


class WindowLayout(PageLayout):
    """Of the layers that keep only their window."""

    _in_window = True


class RecurrentLayout(PageLayout):
    _declared = "slot_state"
    most_in_transit = 2  # each is as large as hundreds of pages

    def split(self, data: PageData, place: Place, like: list[Any]) -> list[np.ndarray]:
        """Refuses rings of another length, whose entries would stand for other positions."""
        expected = [self._shape(array) for array in range(len(self._arrays))]
        if (found := [array.shape for array in data]) != expected:
            raise InputError(
                f"recurrent state of shapes {found} does not fit {expected}: "
                "give both hosts the same model and speculative_config"
            )
        return super().split(data, place, like)
