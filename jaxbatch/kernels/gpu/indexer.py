"""The indexer's exact choice of pools on a GPU: what its kernels can serve, and their launches.

One kernel scores the pools that each token sees. A tournament then finds the best: each round
divides a token's candidates into spans, and keeps the best of each span, until one span is left.
The launches are sized for `max_model_len`, but a thread block beyond the context ends at once.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxbatch.kernels.gpu import indexer_kernels
from jaxbatch.kernels.gpu.indexer_kernels import BLOCK_POOLS, STAGES, Tile
from jaxbatch.kernels.gpu.instructions import compiler_params, swizzled
from jaxbatch.kernels.gpu.registers import THREADS
from jaxbatch.kernels.recurrent_state import RecurrentMetadata
from jaxbatch.kernels.reference.sparse_attention import Probe

SCORE_KERNEL, KEEP_KERNEL = "score_pools", "keep_best_pools"  # their names in profiles
_TILE_QUERIES = 128  # tokens times heads
_SPAN = 64 * THREADS  # a longer one would spill registers
_LEAST_SPAN = 4 * THREADS


def unsupported(dtype: Any, dim: int, page_pools: int, count: int) -> str | None:
    """Why the kernels cannot serve these shapes, if they cannot."""
    if dtype != jnp.bfloat16:
        return f"it computes in bfloat16, not {dtype}"
    if dim not in (64, 128):
        return f"it needs heads of 64 or 128, not {dim}"
    if page_pools not in (8, 16, 32) and page_pools % BLOCK_POOLS:
        return f"page_size must hold 8, 16, 32 or a multiple of 64 pools, not {page_pools}"
    if count % THREADS or count > _SPAN // 2:
        return f"it chooses a multiple of {THREADS} pools up to {_SPAN // 2}, not {count}"
    return None


def tile_tokens(heads: int) -> int:
    """How many tokens of a sequence share a read of its keys."""
    return max(_TILE_QUERIES // heads, 1)


@dataclass(frozen=True)
class MosaicIndexer:
    tma: bool  # copy with the engine that cards have from Hopper on
    most_scores: int  # kept at once. A step that could have more takes its tokens in slabs.
    target_blocks: int = 8192  # of the scoring kernel, so that one long context fills the card
    span: int = _SPAN
    interpret: Any = None  # Pallas' InterpretGPUParams, to run without a GPU

    def __call__(
        self,
        probe: Probe,
        keys: jax.Array,
        batch: RecurrentMetadata,
        first_page: jax.Array | int,
        pool_size: int,
        count: int,
    ) -> jax.Array:
        """As `sparse_attention.select_pools`. Each token's pools ascend."""
        num_tokens, page_pools = len(batch.real), keys.shape[2]
        most = batch.block_table.shape[1] * page_pools
        num_complete = jnp.where(batch.real, (batch.positions + 1) // pool_size, 0)
        first = jnp.arange(min(count, most), dtype=jnp.int32)
        every_pool = jnp.where(first < num_complete[:, None], first, -1)
        if most <= count:
            return every_pool

        more_heads = (0, 0), (0, -probe.weights.shape[1] % 8), (0, 0)  # `mma` takes eight at a time
        probe = Probe(*(jnp.pad(x, more_heads[: x.ndim]) for x in probe))
        width, heads = self._padded(most), probe.weights.shape[1]
        slab = min(max(self.most_scores // width, 1), num_tokens)
        tiles = _tiles(batch, first_page, pool_size, count, tile_tokens(heads), slab)
        lengths = jnp.where(num_complete > count, num_complete, 0)
        # Every slab writes to the same scores, so XLA cannot hold several at once.
        ranks, chosen = lax.empty((slab, width), jnp.int32), []
        choose = jax.jit(partial(self._choose, count=count))  # so that it is lowered once
        for start in range(0, num_tokens, slab):
            own = jax.tree.map(lambda x, s=start: x[s : s + slab], (probe, tiles, lengths))
            pools, ranks = choose(*own, keys, batch.block_table, ranks)
            chosen.append(pools)
        return jnp.where(lengths[:, None] > 0, jnp.concatenate(chosen), every_pool)

    def _choose(
        self,
        probe: Probe,
        tiles: jax.Array,
        lengths: jax.Array,
        keys: jax.Array,
        block_table: jax.Array,
        ranks: jax.Array,
        count: int,
    ) -> tuple[jax.Array, jax.Array]:  # the pools, and the scores' memory for the next slab
        ranks = self._score(probe, tiles, keys, block_table, ranks)
        best, pools, most = ranks, None, ranks.shape[1]
        while most > count:
            span = min(self.span, best.shape[1])
            num_spans = -(-most // span)
            most = num_spans * count
            best, pools = self._keep_best(lengths, best, pools, span, num_spans, count)
            lengths = lengths // span * count + jnp.minimum(lengths % span, count)
        assert pools is not None
        return lax.optimization_barrier((pools[:, :count], ranks))

    def _score(
        self, probe: Probe, tiles: jax.Array, keys: jax.Array, table: jax.Array, ranks: jax.Array
    ) -> jax.Array:
        (num_tokens, heads, dim), page_pools = probe.queries.shape, keys.shape[2]
        num_splits = min(-(-self.target_blocks // num_tokens), 256, ranks.shape[1] // 256)
        copied = min(page_pools, BLOCK_POOLS)
        # `cp.async` deals a copy's tiles to four warps, so the smallest needs narrower tiles.
        swizzle = 128 if self.tma else min(copied * dim // 16, 128)
        barriers = plgpu.Barrier(num_arrivals=BLOCK_POOLS // copied, num_barriers=STAGES)
        in_place = jax.new_ref(ranks)
        self._launch(
            partial(indexer_kernels.score_pools, page_pools=page_pools, num_splits=num_splits),
            grid=(num_splits, num_tokens),  # neighbouring blocks read the same keys
            grid_names=("split", "token"),
            kernel_name=SCORE_KERNEL,
            scratch_types=[
                swizzled((tile_tokens(heads), heads, dim), jnp.bfloat16),
                swizzled((STAGES, BLOCK_POOLS, dim), jnp.bfloat16, swizzle),
                *[barriers] * self.tma,
            ],
        )(tiles, table, *probe, keys.reshape(-1, dim), in_place)
        return jax.freeze(in_place)

    def _keep_best(
        self,
        lengths: jax.Array,
        ranks: jax.Array,
        pools: jax.Array | None,
        span: int,
        num_spans: int,
        count: int,
    ) -> tuple[jax.Array, jax.Array]:
        kept = jax.ShapeDtypeStruct((len(lengths), self._padded(num_spans * count)), jnp.int32)
        spans = jax.tree.map(
            lambda x: x.reshape(len(x), -1, THREADS, span // THREADS), (ranks, pools)
        )
        return self._launch(
            partial(indexer_kernels.keep_best, count=count),
            out_type=(kept, kept),
            grid=(num_spans, len(lengths)),
            grid_names=("span", "token"),
            kernel_name=KEEP_KERNEL,
            scratch_types=[plgpu.SMEM((size,), jnp.int32) for size in (THREADS, count)],
        )(lengths, *spans)

    def _padded(self, length: int) -> int:
        """To whole spans, or to one shorter span."""
        return length + -length % (self.span if length > self.span else _LEAST_SPAN)

    def _launch(self, body: Any, **options: Any) -> Any:
        params = compiler_params()
        return plgpu.kernel(body, compiler_params=params, interpret=self.interpret, **options)


def _tiles(
    batch: RecurrentMetadata,
    first_page: jax.Array | int,
    pool_size: int,
    count: int,
    size: int,  # the most tokens of a tile
    slab: int,  # no tile crosses a multiple of this
) -> jax.Array:  # [tokens, fields of `Tile`]
    in_slab = jnp.arange(len(batch.real), dtype=jnp.int32) % slab
    is_first = (in_slab % size == 0) | (batch.positions == batch.starts[batch.sequence])
    room = jnp.minimum(size - in_slab % size, slab - in_slab)
    num_tokens = jnp.minimum(batch.ends[batch.sequence] - batch.positions, room)
    num_pools = (batch.positions + num_tokens) // pool_size
    num_pools = jnp.where(batch.real & is_first & (num_pools > count), num_pools, 0)
    rows = batch.rows[batch.sequence]
    return jnp.stack(Tile(num_tokens, num_pools, rows, jnp.full_like(rows, first_page)), axis=1)
