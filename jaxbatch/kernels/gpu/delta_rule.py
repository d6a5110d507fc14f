"""The delta rule on a GPU: how a step's tokens are dealt to its kernels, and their launches.

A long chunk's committed tokens go through the tensor cores in whole tiles. All other tokens go one
by one: decodes, drafts, a chunk's last few, and any chunk that has pending updates to replay.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxbatch.kernels.attention import unpack
from jaxbatch.kernels.gpu import delta_kernels
from jaxbatch.kernels.gpu.delta_kernels import COLUMNS, STAGES, TILE_TOKENS, Prepared, Walk
from jaxbatch.kernels.gpu.instructions import compiler_params, swizzled
from jaxbatch.kernels.recurrent_state import RecurrentMetadata
from jaxbatch.kernels.reference import kda

# Their names in profiles.
TOKENS_KERNEL, PREPARE_KERNEL, TILES_KERNEL = "delta_tokens", "prepare_tiles", "delta_tiles"
HEAD_SIZES = 64, 128  # a larger matrix would spill registers
_MOST_UNTILED = 64  # tokens of a step. So few would not repay two more launches.
_LEAST_TILES = 2  # of a chunk


@dataclass(frozen=True)
class MosaicDeltaRule:
    tma: bool  # copy with the engine that cards have from Hopper on
    tiled: bool  # Tiles round their products' operands to bfloat16. Without them, all is float32.
    interpret: Any = None  # Pallas' InterpretGPUParams, to run without a GPU

    def __call__(
        self,
        queries: jax.Array,
        update: kda.Update,
        state: kda.DeltaState,
        batch: RecurrentMetadata,
        first_state: jax.Array | int,
    ) -> tuple[jax.Array, kda.DeltaState]:
        """As `kda.delta_rule`. The matrices change in place."""
        num_tokens, heads, dim = update.values.shape
        done, committed = kda.progress(state, batch, first_state)
        # The tiles do not depend on this layer's state, so XLA lists them once for all layers.
        lengths = jnp.minimum(batch.committed, batch.ends) - batch.starts
        num_tiles = self.num_tiles(lengths, num_tokens)
        walk = Walk(
            first_state + batch.rows,
            done,
            batch.starts,
            jnp.where(done == batch.starts, num_tiles, 0),
            committed,
            jnp.where(batch.ends > batch.starts, batch.ends, done),
            batch.first_tokens,
            jnp.cumsum(num_tiles) - num_tiles,
            jnp.full_like(done, batch.real.sum()),
        )
        # Or XLA would read `num_committed` again after the kernel has changed it, from a copy.
        walks = lax.optimization_barrier(jnp.stack(walk, axis=1))
        in_place = jax.new_ref(state.matrices), jax.new_ref(lax.empty(update.values.shape, "f4"))
        if self._has_tiles(num_tokens):
            prepared = self._prepare(queries, update, num_tiles, batch.first_tokens)
            self._walk_tiles(num_tiles > 0, walks, prepared, update.values, *in_place)
        grid = {"sequence": len(walks), "head": heads, "columns": dim // COLUMNS}
        scratch = [plgpu.SMEM((COLUMNS,), jnp.float32)]
        launch = self._launch(
            delta_kernels.delta_tokens, TOKENS_KERNEL, grid, scratch_types=scratch
        )
        counts = jax.new_ref(state.num_committed)
        launch(
            walks, queries, update, state.pending if state.pending.size else None, counts, *in_place
        )
        num_committed, matrices, out = map(jax.freeze, (counts, *in_place))
        committed = Walk._make(walks.T).committed
        pending = kda.keep_pending(state.pending, update, committed, batch, first_state, after=out)
        return out, kda.DeltaState(matrices, num_committed, pending)

    def num_tiles(self, lengths: Any, num_tokens: int) -> Any:
        """For chunks with so many committed tokens, in a step of `num_tokens`."""
        whole = lengths // TILE_TOKENS
        return whole * ((whole >= _LEAST_TILES) & self._has_tiles(num_tokens))

    def _has_tiles(self, num_tokens: int) -> bool:
        return self.tiled and num_tokens > _MOST_UNTILED

    def _prepare(
        self, queries: jax.Array, update: kda.Update, num_tiles: jax.Array, first_tokens: jax.Array
    ) -> Prepared:
        num_tokens, heads, dim = update.values.shape
        tiles = jnp.arange(num_tokens // TILE_TOKENS, dtype=jnp.int32)
        sequence, rank, used = unpack(num_tiles, tiles)
        firsts = jnp.where(used, first_tokens[sequence] + rank * TILE_TOKENS, -1)

        def each(*shape: int, dtype: Any = jnp.bfloat16) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(tiles), heads, *shape), dtype)

        square = each(TILE_TOKENS, TILE_TOKENS)
        launch = self._launch(
            delta_kernels.prepare_tile,
            PREPARE_KERNEL,
            {"tile": len(tiles), "head": heads},
            out_type=(each(3 * TILE_TOKENS, dim), square, square, each(dim, dtype=jnp.float32)),
            scratch_types={"staged": plgpu.SMEM((3, TILE_TOKENS, dim), jnp.float32)},
        )
        return Prepared._make(launch(firsts, queries, update))

    def _walk_tiles(
        self, is_long: jax.Array, walks: jax.Array, prepared: Prepared, *operands: Any
    ) -> None:
        tiles, heads, dim = prepared.decay.shape
        entries = jnp.arange(min(tiles // _LEAST_TILES, len(walks)), dtype=jnp.int32)
        sequence, _, used = unpack(is_long.astype(jnp.int32), entries)
        # `cp.async` deals a copy's tiles to four warps, so a row needs two.
        ring = swizzled((STAGES, 3 * TILE_TOKENS, dim), jnp.bfloat16, most_bytes=dim)
        self._launch(
            delta_kernels.delta_tiles,
            TILES_KERNEL,
            {"entry": len(entries), "head": heads, "columns": dim // COLUMNS},
            scratch_types=[ring] + [plgpu.Barrier(num_barriers=STAGES)] * self.tma,
        )(jnp.where(used, sequence, -1), walks, prepared, *operands)

    def _launch(self, body: Any, name: str, grid: dict[str, int], **options: Any) -> Any:
        kernel = partial(plgpu.kernel, compiler_params=compiler_params(), interpret=self.interpret)
        sizes, names = tuple(grid.values()), tuple(grid)
        return kernel(body, grid=sizes, grid_names=names, kernel_name=name, **options)
