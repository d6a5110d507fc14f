"""The bodies of paged attention's two kernels. See `work_list.py` for their terms.

Logits are kept in base 2, which the hardware's exponential takes.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxbatch.kernels.attention import MASKED, AttentionSpec, Visibility, is_visible
from jaxbatch.kernels.gpu.instructions import (
    WGMMA_ROWS,
    AmpereCopies,
    Copies,
    MmaProducts,
    Products,
    Ref,
    TmaCopies,
    WgmmaProducts,
    run_layout,
    store,
    swizzled,
)
from jaxbatch.kernels.gpu.widening import widen
from jaxbatch.kernels.gpu.work_list import NOT_SPLIT, Geometry, Item, Merge

NARROW_ROWS = 16  # the height of one `mma`. A tile that fits, as a decode does, computes no more.
_MERGED_AT_ONCE = 8  # their loads overlap
_LOG2_E = math.log2(math.e)


class Operands(NamedTuple):
    """Arrays outside the kernel, and references to global memory within it."""

    items: Any  # these three as in `WorkList`
    block_table: Any
    limits: Any
    queries: Any  # [kv_heads, tokens * group + tile_rows, dim]
    keys: Any  # [pages * kv_heads * page_size, dim], or half as wide in FP8
    values: Any  # the same
    sinks: Any  # [kv_heads, tile_rows] or None


class Softmax(NamedTuple):
    """An online softmax over the keys so far."""

    weighted: jax.Array  # [rows, dim] the values, times exp2(logit - peak)
    peak: jax.Array  # [rows] the largest logit
    total: jax.Array  # [rows] the sum of exp2(logit - peak)


@dataclass(frozen=True)
class AttentionKernel:
    """A thread block streams one item's keys and values of one KV head through shared memory."""

    spec: AttentionSpec
    geometry: Geometry
    page_size: int
    tma: bool
    wgmma: bool

    def scratch(self) -> list[Any]:
        barriers = plgpu.Barrier(num_arrivals=self._copies_per_stage, num_barriers=self._stages)
        return [barriers] * self.tma

    def __call__(
        self,
        operands: Operands,
        out: Ref,  # [tokens, heads, dim]
        partials: Ref,  # [slots, heads, dim]
        log_totals: Ref,  # [items, kv_heads, tile_rows]
        barriers: Ref = None,
    ) -> None:
        index, head = lax.axis_index("item"), lax.axis_index("kv_head")
        item = Item._make(operands.items[index, field] for field in range(len(Item._fields)))
        copies = (
            TmaCopies(barriers) if self.tma else AmpereCopies(self._stages, self._copies_per_stage)
        )
        block_keys, width = self.geometry.block_keys, operands.keys.shape[1]
        # `cp.async` deals a copy's tiles to four warps, so the smallest needs narrower tiles.
        swizzle = 128 if self.tma else min(self._copy_keys * width // 16, 128)
        ring = swizzled((self._stages, block_keys, width), operands.keys.dtype, swizzle)
        widened = [swizzled((block_keys, self.spec.dim), jnp.bfloat16)] * self.spec.fp8_kv

        def attend(rows: int) -> None:
            weights = swizzled((rows, block_keys), operands.queries.dtype)
            stream = partial(self._stream, operands, item, head, copies)
            result, log_total = pl.run_scoped(stream, ring, ring, weights, *widened)

            def finish(padded: Ref) -> None:  # in the memory that the ring has given back
                staging = padded.at[:, : self.spec.dim]
                staging[...] = result
                write = partial(self._write_tokens, staging, item.num_tokens, head)
                pl.when(item.first_slot == NOT_SPLIT)(partial(write, out, item.first_token))

                @pl.when(item.first_slot != NOT_SPLIT)
                def _() -> None:
                    write(partials, item.first_slot)
                    store(log_totals.at[index, head, pl.ds(0, rows)], log_total)

            # The padding puts neighbouring rows in different banks.
            pl.run_scoped(finish, plgpu.SMEM((rows, self.spec.dim + 8), jnp.float32))

        num_rows = item.num_tokens * self.spec.group
        if self.spec.group <= NARROW_ROWS:
            pl.when((num_rows > 0) & (num_rows <= NARROW_ROWS))(partial(attend, NARROW_ROWS))
        pl.when(num_rows > NARROW_ROWS)(partial(attend, self.geometry.tile_rows))

    @property
    def _stages(self) -> int:
        """Key blocks in flight. With more, fewer thread blocks would share an SM."""
        return 3 if self.spec.fp8_kv else 2

    @property
    def _copy_keys(self) -> int:
        return min(self.page_size, self.geometry.block_keys)

    @property
    def _copies_per_stage(self) -> int:
        return 2 * self.geometry.block_keys // self._copy_keys

    def _stream(
        self,
        operands: Operands,
        item: Item,
        head: Any,
        copies: Copies,
        keys: Ref,  # [stages, block_keys, dim]
        values: Ref,  # the same
        weights_smem: Ref,  # [rows, block_keys]
        widened: Ref = None,  # [block_keys, dim] if the cache is FP8
    ) -> tuple[jax.Array, jax.Array]:  # the result [rows, dim], and log2 of its divisor [rows]
        rows, block_keys = weights_smem.shape

        def fetch(step: Any, sources: list[Any]) -> None:
            stage = lax.rem(step, jnp.int32(self._stages))
            parts = [pl.ds(i * self._copy_keys, self._copy_keys) for i in range(len(sources))]
            pairs = [
                (pool.at[source], ring.at[stage, part])
                for source, part in zip(sources, parts)
                for pool, ring in ((operands.keys, keys), (operands.values, values))
            ]
            pl.when(step < item.num_blocks)(partial(copies.start, pairs, stage))

        locate = partial(self._locate, operands.block_table, item, head)
        for step, sources in enumerate([locate(step) for step in range(self._stages)]):
            fetch(jnp.int32(step), sources)

        queries = operands.queries.at[head, pl.ds(item.first_token * self.spec.group, rows)]
        products: Products
        if self.wgmma and rows == WGMMA_ROWS:
            products = WgmmaProducts(queries)
        else:
            products = MmaProducts(queries, weights_smem)
        by_row = products.layout.reduce(1)

        def load_rows(ref: Ref) -> jax.Array:
            return plgpu.load(ref.at[pl.ds(0, rows)], layout=by_row, optimized=False)

        limits = operands.limits.at[item.tile]
        limits = [load_rows(limits.at[field]) for field in range(limits.shape[0])]

        def across(column: jax.Array, width: int) -> jax.Array:
            repeated = lax.broadcast_in_dim(column, (rows, width), [0])
            return plgpu.layout_cast(repeated, products.layout)

        def one_block(step: Any, earlier: Softmax) -> Softmax:
            stage = lax.rem(step, jnp.int32(self._stages))
            upcoming = locate(
                step + self._stages
            )  # early, so that the block table's latency is hidden
            copies.wait(stage, step + self._stages <= item.num_blocks)
            logits = self.spec.logits(
                products.scores(self._in_bfloat16(keys.at[stage], widened)), _LOG2_E
            )
            offsets = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=products.layout)
            offsets += (item.first_block + step) * block_keys
            seen = Visibility(*(across(limit, block_keys) for limit in limits))
            logits = jnp.where(is_visible(seen, offsets), logits, MASKED)

            peak = jnp.maximum(earlier.peak, logits.max(axis=1))
            weights = jnp.exp2(logits - across(peak, block_keys))
            decay = jnp.exp2(earlier.peak - peak)
            total = earlier.total * decay + weights.sum(axis=1)
            weighted = earlier.weighted * across(decay, self.spec.dim)
            block = self._in_bfloat16(values.at[stage], widened)
            weighted = products.mix(weighted, weights.astype(queries.dtype), block)
            if products.reads_by_loads or self.spec.fp8_kv:
                copies.release()
            fetch(step + self._stages, upcoming)
            return Softmax(weighted, peak, total)

        peak = plgpu.layout_cast(jnp.full(rows, MASKED, jnp.float32), by_row)
        total = plgpu.layout_cast(jnp.zeros(rows, jnp.float32), by_row)
        if operands.sinks is not None:  # the first split starts with the sink as its one logit
            is_first = (item.split == 0).astype(jnp.float32)
            sinks = load_rows(operands.sinks.at[head]) * _LOG2_E
            peak, total = sinks * is_first + peak * (1 - is_first), total + is_first
        weighted = plgpu.layout_cast(jnp.zeros(queries.shape, jnp.float32), products.layout)
        start = Softmax(weighted, peak, total)
        weighted, peak, total = lax.fori_loop(jnp.int32(0), item.num_blocks, one_block, start)
        total = jnp.maximum(total, 1)  # it is at least that, unless the item has no keys
        return weighted * across(1 / total, self.spec.dim), peak + jnp.log2(total)

    def _in_bfloat16(self, block: Ref, widened: Ref) -> Ref:
        """A block of keys or values, which is first copied to `widened` if it is FP8."""
        if not self.spec.fp8_kv:
            return block
        layout = plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=block.shape[0] // 16)
        pairs = plgpu.load(block, layout=layout)
        widened[...] = jnp.concatenate([widen(pairs, "fp8", half, layout) for half in (0, 1)], 1)
        if self.wgmma:
            plgpu.commit_smem()
        return widened

    def _locate(self, block_table: Ref, item: Item, head: Any, step: Any) -> list[Any]:
        """The pool's rows for each copy of a block. They are in bounds even past the context."""
        page_size, sources = jnp.int32(self.page_size), []
        for start in range(0, self.geometry.block_keys, self._copy_keys):
            offset = (item.first_block + step) * self.geometry.block_keys + start
            column = jnp.minimum(lax.div(offset, page_size), block_table.shape[1] - 1)
            page = item.first_page + block_table[item.sequence, column]
            row = (page * self.spec.kv_heads + head) * page_size + lax.rem(offset, page_size)
            sources.append(pl.ds(pl.multiple_of(row, self._copy_keys), self._copy_keys))
        return sources

    def _write_tokens(
        self, staging: Ref, num_tokens: Any, head: Any, target: Ref, first: Any
    ) -> None:
        """Writes only the tile's own rows, since those after them belong to other sequences."""
        group = self.spec.group

        def write(token: Any, _: None) -> None:
            own = staging.at[pl.ds(token * group, group)]
            heads = plgpu.load(own, layout=run_layout(own.shape), optimized=False)
            store(target.at[first + token, pl.ds(head * group, group)], heads.astype(target.dtype))

        lax.fori_loop(jnp.int32(0), num_tokens, write, None)


def merge_kernel(
    merges: Ref, partials: Ref, log_totals: Ref, out: Ref, *, spec: AttentionSpec
) -> None:
    """A thread block joins the slots of one token and head, in a fixed order."""
    index, head = lax.axis_index("merge"), lax.axis_index("head")
    merge = Merge._make(merges[index, field] for field in range(len(Merge._fields)))
    group, layout = jnp.int32(spec.group), run_layout((spec.dim,))
    kv_head, row = lax.div(head, group), merge.in_tile * group + lax.rem(head, group)

    def some_splits(number: Any, earlier: Softmax) -> Softmax:
        logs, results, peak = [], [], earlier.peak
        for within in range(_MERGED_AT_ONCE):
            wanted = number * _MERGED_AT_ONCE + within
            split = jnp.minimum(wanted, merge.num_splits - 1)
            log_total = log_totals[merge.first_item + split, kv_head, row]
            logs.append(jnp.where(wanted == split, log_total, -jnp.inf))
            slot = partials.at[merge.first_slot + split * merge.slot_stride, head]
            results.append(plgpu.load(slot, layout=layout, optimized=False))
            peak = jnp.maximum(peak, logs[-1])
        decay = jnp.exp2(earlier.peak - peak)
        weighted, total = earlier.weighted * decay, earlier.total * decay
        for log_total, result in zip(logs, results):
            weight = jnp.exp2(log_total - peak)
            weighted, total = weighted + result * weight, total + weight
        return Softmax(weighted, peak, total)

    @pl.when(merge.num_splits > 0)
    def _() -> None:
        zeros = plgpu.layout_cast(jnp.zeros(spec.dim, jnp.float32), layout)
        nothing = Softmax(zeros, jnp.float32(MASKED), jnp.float32(0))
        count = lax.div(merge.num_splits + _MERGED_AT_ONCE - 1, jnp.int32(_MERGED_AT_ONCE))
        weighted, _, total = lax.fori_loop(jnp.int32(0), count, some_splits, nothing)
        store(out.at[merge.token, head], (weighted / total).astype(out.dtype))
