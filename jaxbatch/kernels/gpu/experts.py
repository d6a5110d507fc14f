"""The gated MLPs of routed experts on a GPU: a gather, and two grouped products.

A *pair* is a token and one expert that it chose. The pairs' rows are gathered into *tiles*, each
of which belongs to one expert. There are tiles enough for any routing, so no token is dropped, and
those that stay unused cost nothing: no kernel reads or writes them.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxbatch.kernels.gpu.instructions import Ref, run_layout, store
from jaxbatch.kernels.gpu.matmul import MosaicMatmul
from jaxbatch.kernels.gpu.tiles import pad_last
from jaxbatch.kernels.reference.experts import Experts, Matrices

GATHER_KERNEL = "gather_pairs"  # its name in profiles


@dataclass(frozen=True)
class MosaicExperts:
    """Takes the place of `mix_experts`, for tiled matrices."""

    matmul: MosaicMatmul
    total: int  # the experts on all devices
    most_rows: int

    def tiles(self, num_pairs: int, count: int) -> tuple[int, int]:
        """How many tiles `count` experts may need, and their rows. One tile has room for twice an
        expert's even share, so that nearly every expert is read once."""
        rows = min(max(pl.next_power_of_2(-(-2 * num_pairs // self.total)), 8), self.most_rows)
        return min(num_pairs, count + max(num_pairs - count, 0) // rows), rows

    def __call__(
        self, x: jax.Array, choices: jax.Array, shares: jax.Array, experts: Experts
    ) -> jax.Array:  # [tokens, width] in the type of `x`
        chosen = (choices >= 0) & (choices < experts.count)
        rows, places, owners, num_tiles = self.gather(
            x, jnp.where(chosen, choices, experts.count), experts.count
        )

        def product(rows: jax.Array, *projections: Matrices, biases: Any = ()) -> jax.Array:
            method = projections[0].method
            arrays = [each.method.arrays(each.tensors) for each in projections]
            if (orders := arrays[0].order) is not None:
                inputs = method.gather_inputs(rows[:, : orders.shape[1]])
                tiled = inputs.reshape(len(owners), -1, inputs.shape[1])
                own = orders.at[owners + experts.first, None].get(mode="clip")
                rows = pad_last(lax.collapse(jnp.take_along_axis(tiled, own, 2), 0, 2))
            tiles = owners + experts.first, num_tiles
            by_tile = [pad_last(bias.at[owners].get(mode="clip")) for bias in biases]
            return self.matmul.grouped(
                rows, arrays, method.encoding, *tiles, experts.gating, by_tile
            )

        gate, up, down = experts.stacks
        if gate.method.merges_with(up.method):
            hidden = product(rows, gate, up, biases=experts.biases)
        else:
            apart = (
                product(rows, m, biases=experts.biases[i:][:1]) for i, m in enumerate([gate, up])
            )
            hidden = experts.gating(*apart).astype(x.dtype)
        out = product(hidden, down)
        places = jnp.where(chosen, places.reshape(choices.shape), 0)
        own = out.at[places, : x.shape[1]].get(mode="promise_in_bounds")
        weighted = jnp.where(chosen[..., None], own * shares[..., None], 0)
        return reduce(jnp.add, jnp.unstack(weighted, axis=1)).astype(x.dtype)

    def gather(self, x: jax.Array, choices: jax.Array, count: int) -> list[jax.Array]:
        """The outputs of `_gather_kernel`. A pair that chose `count` is left out."""
        x, pairs = pad_last(x), choices.ravel()
        num_tiles, rows = self.tiles(len(pairs), count)
        ids = jnp.arange(count)
        sizes = (pairs == ids[:, None]).sum(1, dtype=jnp.int32)
        # As sums under a mask: on a GPU a cumulative sum takes several kernels.
        lengths = jnp.stack([sizes, (sizes + rows - 1) // rows])
        starts = jnp.where(ids < jnp.arange(count + 1)[:, None], lengths[:, None], 0).sum(2)
        integers = partial(jax.ShapeDtypeStruct, dtype=jnp.int32)
        out = jax.ShapeDtypeStruct((num_tiles * rows, x.shape[1]), x.dtype)
        return self.matmul.launch(
            partial(_gather_kernel, tile_rows=rows, active=choices.shape[1]),
            GATHER_KERNEL,
            (out, integers(pairs.shape), integers((num_tiles,)), integers((1,))),
            expert=count,
            part=rows // 2,
        )(x, jnp.argsort(pairs), starts)


def _gather_kernel(
    x: Ref,  # [tokens, width]
    order: Ref,  # [pairs] sorted by expert
    starts: Ref,  # [2, experts + 1] where each expert's pairs begin in `order`, and its tiles
    rows: Ref,  # out: [tiles * tile_rows, width]
    places: Ref,  # out: [pairs] each one's row
    owners: Ref,  # out: [tiles] each one's expert
    num_tiles: Ref,  # out: [1]
    *,
    tile_rows: int,
    active: int,
) -> None:
    """The thread blocks of an expert take its pairs in turn."""
    expert, part, parts = lax.axis_index("expert"), lax.axis_index("part"), tile_rows // 2
    first, first_tile = starts[0, expert], starts[1, expert]

    @pl.when((expert == 0) & (part == 0))
    def _() -> None:
        num_tiles[0] = starts[1, starts.shape[1] - 1]

    def copy(turn: Any, carry: None) -> None:
        rank = turn * parts + part
        pair, place = order[first + rank], first_tile * tile_rows + rank
        source = x.at[lax.div(pair, jnp.int32(active))]
        store(rows.at[place], plgpu.load(source, layout=run_layout(x.shape[1:]), optimized=False))
        places[pair] = place

        @pl.when(lax.rem(rank, jnp.int32(tile_rows)) == 0)
        def _() -> None:
            owners[lax.div(place, jnp.int32(tile_rows))] = expert

    turns = lax.div(starts[0, expert + 1] - first - part + parts - 1, jnp.int32(parts))
    lax.fori_loop(jnp.int32(0), turns, copy, None)
