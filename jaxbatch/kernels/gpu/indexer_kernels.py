"""The bodies of the indexer's two kernels: one scores pools, and one keeps the best of a span.

A score is kept as its *rank*: an int32 with the same order.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxbatch.kernels.gpu import registers
from jaxbatch.kernels.gpu.instructions import AmpereCopies, Ref, TmaCopies, run_layout, store
from jaxbatch.kernels.gpu.registers import LEFT, RIGHT, ROW_A_THREAD, THREADS, TOTALS, spread

BLOCK_POOLS, STAGES = 64, 2  # scored at once, and how many such blocks are in flight
_LEAST_BLOCKS = 4  # of a split; fewer would not repay loading the queries
_DEPTH = 64  # of one product. All at once would spill registers.
# Any layout of eight rows would do.
_QUERIES = plgpu.Layout.TILED(plgpu.Tiling(((8, 64), (2, 64), (4,))), (-5,), (-3, -2), -1)
_NO_RANK, _TOP_RANK = -(2**31), 2**31 - 1


class Tile(NamedTuple):
    """A few neighbouring tokens of one sequence, which share each read of its keys."""

    num_tokens: Any
    num_pools: Any  # that the last can see; 0 unless a tile begins at this token
    row: Any  # of the block table
    first_page: Any


def score_pools(
    tiles: Ref,  # [tokens, fields of `Tile`]
    block_table: Ref,
    queries: Ref,  # [tokens, heads, dim]
    weights: Ref,  # [tokens, heads]
    keys: Ref,  # [pages * page_pools, dim]
    ranks: Ref,  # [tokens, pools] undefined past the pools that a token sees
    queries_smem: Ref,  # [tokens of a tile, heads, dim]
    ring: Ref,  # [STAGES, BLOCK_POOLS, dim]
    barriers: Ref = None,  # from Hopper on
    *,
    page_pools: int,
    num_splits: int,
) -> None:
    """A thread block streams one split of a tile's keys through shared memory."""
    first_token, (_, heads, dim) = lax.axis_index("token"), queries.shape
    tile = Tile._make(tiles[first_token, field] for field in range(len(Tile._fields)))
    all_blocks = _divide_up(tile.num_pools, BLOCK_POOLS)
    share = jnp.maximum(_divide_up(all_blocks, num_splits), _LEAST_BLOCKS)
    first_block = lax.axis_index("split") * share
    num_blocks, copied = jnp.minimum(all_blocks - first_block, share), min(page_pools, BLOCK_POOLS)
    copies = (
        AmpereCopies(STAGES, BLOCK_POOLS // copied) if barriers is None else TmaCopies(barriers)
    )

    def locate(step: Any) -> list[Any]:
        """The keys' rows for each copy of a block. They are in bounds even past the context."""
        size, sources = jnp.int32(page_pools), []
        for start in range(0, BLOCK_POOLS, copied):
            pool = (first_block + step) * BLOCK_POOLS + start
            column = jnp.minimum(lax.div(pool, size), block_table.shape[1] - 1)
            row = (tile.first_page + block_table[tile.row, column]) * size + lax.rem(pool, size)
            sources.append(pl.ds(pl.multiple_of(row, copied), copied))
        return sources

    def fetch(step: Any, sources: list[Any]) -> None:
        stage = lax.rem(step, jnp.int32(STAGES))
        pairs = [
            (keys.at[source], ring.at[stage, pl.ds(index * copied, copied)])
            for index, source in enumerate(sources)
        ]
        pl.when(step < num_blocks)(partial(copies.start, pairs, stage))

    def stage_queries(token: Any, _: None) -> None:
        own = plgpu.load(queries.at[first_token + token], layout=_QUERIES, optimized=False)
        queries_smem[token] = own

    def one_block(step: Any, _: None) -> None:
        stage, upcoming = lax.rem(step, jnp.int32(STAGES)), locate(step + STAGES)
        copies.wait(stage, step + STAGES <= num_blocks)
        block = plgpu.load(ring.at[stage], layout=LEFT)
        copies.release()
        fetch(step + STAGES, upcoming)
        pools = pl.ds(pl.multiple_of((first_block + step) * BLOCK_POOLS, BLOCK_POOLS), BLOCK_POOLS)

        def one_token(token: Any, _: None) -> None:
            own = weights.at[first_token + token]
            factors = plgpu.load(own, layout=TOTALS.reduce(0), optimized=False)
            matches = plgpu.layout_cast(jnp.zeros((BLOCK_POOLS, heads), jnp.float32), TOTALS)
            for start in range(0, dim, _DEPTH):
                right = queries_smem.at[token, :, pl.ds(start, _DEPTH)].transpose((1, 0))
                left = block[:, start : start + _DEPTH]
                matches = plgpu.mma(matches, left, plgpu.load(right, layout=RIGHT))
            scores = (jnp.maximum(matches, 0) * spread(factors, matches.shape, 1, TOTALS)).sum(1)
            store(ranks.at[first_token + token, pools], _rank_of(scores))

        lax.fori_loop(jnp.int32(0), tile.num_tokens, one_token, None)

    @pl.when(num_blocks > 0)
    def stream() -> None:
        for step, sources in enumerate([locate(step) for step in range(STAGES)]):
            fetch(jnp.int32(step), sources)
        lax.fori_loop(jnp.int32(0), tile.num_tokens, stage_queries, None)
        lax.fori_loop(jnp.int32(0), num_blocks, one_block, None)


def keep_best(
    lengths: Ref,  # [tokens] how many candidates each has
    ranks: Ref,  # [tokens, spans, THREADS, width]
    pools: Ref | None,  # the same, ascending; None: a candidate's place is its pool
    best_ranks: Ref,  # [tokens, at least spans * count]
    best_pools: Ref,  # the same
    counts_smem: Ref,  # [THREADS]
    kept_smem: Ref,  # [count]
    *,
    count: int,
) -> None:
    """A thread block holds one span of a token's candidates in registers, and writes out its best
    `count` in their order. Of equal ones it keeps the earliest."""
    token, span, shape = lax.axis_index("token"), lax.axis_index("span"), ranks.shape[2:]
    size = shape[0] * shape[1]
    length = jnp.minimum(lengths[token] - span * size, size)

    def load(ref: Ref) -> jax.Array:
        return plgpu.load(ref.at[token, span], layout=ROW_A_THREAD, optimized=False)

    @pl.when(length > 0)
    def _() -> None:
        places = _index(shape, 0) * shape[1] + _index(shape, 1)
        own = jnp.where(places < length, load(ranks), _NO_RANK)
        cut, reached = _cut(own, jnp.int32(_NO_RANK), 32, length, count)
        # Among the candidates at the cut, a second search goes by their places.
        untied = jnp.where(own > cut, _TOP_RANK, jnp.where(own == cut, size - places, 0))
        cut, _ = _cut(untied, jnp.int32(0), size.bit_length(), reached, count)
        kept = (untied >= jnp.maximum(cut, 1)) & (places < length)

        store(counts_smem, kept.astype(jnp.int32).sum(1))
        firsts = _sums_before(counts_smem)

        def write(target: Ref, values: jax.Array) -> None:
            registers.append(kept_smem, firsts, values, kept)
            packed = plgpu.load(kept_smem, layout=run_layout((count,)), optimized=False)
            store(target.at[token, pl.ds(pl.multiple_of(span * count, count), count)], packed)

        write(best_ranks, load(ranks))  # again, which frees their registers meanwhile
        write(best_pools, span * size + places if pools is None else load(pools))


def _cut(ranks: jax.Array, lowest: Any, bits: int, reached: Any, count: int) -> tuple[Any, Any]:
    """Raises a cut, bit by bit, while at least `count` ranks reach it. It stops early when no more
    than `count` do. `reached` is how many reach the `lowest`. Gives the cut, and that number."""

    def one_bit(carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        bit, cut, reached = carry
        higher = cut ^ (1 << bit)  # for the sign bit too, which a higher cut clears
        found = (ranks >= higher).astype(jnp.int32).sum(1).sum(0)
        is_enough = found >= count
        return bit - 1, jnp.where(is_enough, higher, cut), jnp.where(is_enough, found, reached)

    start = jnp.int32(bits - 1), lowest, reached
    return lax.while_loop(lambda carry: (carry[0] >= 0) & (carry[2] > count), one_bit, start)[1:]


def _sums_before(counts: Ref) -> jax.Array:
    """For each thread, the sum of the earlier threads' `counts` [THREADS]."""
    shape = THREADS, 16

    def add_some(step: Any, sums: jax.Array) -> jax.Array:
        some = counts.at[pl.ds(pl.multiple_of(step * shape[1], shape[1]), shape[1])]
        loaded = plgpu.load(some, layout=ROW_A_THREAD.reduce(0), optimized=False)
        is_earlier = step * shape[1] + _index(shape, 1) < _index(shape, 0)
        return sums + jnp.where(is_earlier, spread(loaded, shape, 1, ROW_A_THREAD), 0).sum(1)

    zeros = plgpu.layout_cast(jnp.zeros(THREADS, jnp.int32), ROW_A_THREAD.reduce(1))
    return lax.fori_loop(jnp.int32(0), THREADS // shape[1], add_some, zeros)


def _rank_of(scores: jax.Array) -> jax.Array:
    """Both zeros get the same, and nothing gets `_NO_RANK`."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    return jnp.where(bits < 0, 0 - (bits & _TOP_RANK), bits)


def _index(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=ROW_A_THREAD)


def _divide_up(x: Any, divisor: int) -> Any:
    return lax.div(x + divisor - 1, jnp.int32(divisor))
