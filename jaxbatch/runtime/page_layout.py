"""Converts a page between the devices' blocks and a form that does not depend on the mesh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch.models.axes import Dimension, full_shape
from jaxbatch.models.layers import DecoderLayer
from jaxbatch.plan import PageData
from jaxbatch.runtime.mesh import Place
from jaxbatch.runtime.shards import part_of
from jaxbatch.runtime.stage import Stages


class Piece(NamedTuple):
    """One layer's share of one thing that it declares."""

    pool: int  # among the leaves of the pools
    slot: int  # the layer's index there
    array: int  # in the `PageData`
    layer: int  # the layer's index there


class PageLayout:
    """A `PageData` has an array for each distinct declaration, in the order of the whole model."""

    def __init__(
        self, layers: Sequence[DecoderLayer], held: range, stages: Stages, sizes: Place
    ) -> None:
        members: dict[tuple[str, tuple[Dimension, Dimension]], list[int]] = {}
        for index, layer in enumerate(layers):
            for declaration in layer.paged_state().items():
                members.setdefault(declaration, []).append(index)
        self._arrays = [(len(indices), dimensions) for (_, dimensions), indices in members.items()]
        self._sizes = sizes
        pools = [
            (i, name) for i, store in enumerate(stages.stores) for name, _ in sorted(store.state)
        ]
        indices = iter(held)
        self._pieces: list[list[Piece]] = []  # by stage
        for order in stages.orders:
            self._pieces.append([])
            for entry, index in zip([entry for entry in order if entry.real], indices):
                store = stages.kinds[entry.kind].store
                for declared in stages.stores[store].state:
                    pool, array = pools.index((store, declared[0])), list(members).index(declared)
                    piece = Piece(pool, entry.layer, array, members[declared].index(index))
                    self._pieces[-1].append(piece)

    def join(self, blocks: dict[Place, list[Any]], num_tokens: int) -> PageData:
        """From the blocks of all a replica's devices. They must hold the whole model."""
        dtype = next(iter(blocks.values()))[0].dtype
        data = tuple(
            np.empty(full_shape((count, heads, num_tokens, dim)), dtype)
            for count, (heads, dim) in self._arrays
        )
        for place, own in blocks.items():
            own = [np.asarray(block) for block in own]
            for piece in self._pieces[place.stage]:
                part = self._part(piece, place, num_tokens)
                data[piece.array][piece.layer][part] = own[piece.pool][piece.slot, :, :num_tokens]
        return data

    def split(self, data: PageData, place: Place, like: list[Any]) -> list[np.ndarray]:
        """A device's blocks, with zeros past the last token."""
        blocks, num_tokens = [np.zeros(x.shape, x.dtype) for x in like], data[0].shape[2]
        for piece in self._pieces[place.stage]:
            part = self._part(piece, place, num_tokens)
            blocks[piece.pool][piece.slot, :, :num_tokens] = data[piece.array][piece.layer][part]
        return blocks

    def _part(self, piece: Piece, place: Place, num_tokens: int) -> Any:
        heads, dim = self._arrays[piece.array][1]
        return part_of((heads, num_tokens, dim), place, self._sizes)
