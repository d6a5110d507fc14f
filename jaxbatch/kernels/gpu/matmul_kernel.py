"""The body of the matmul kernel, for quantised linears and for experts. `tiles.py` has its terms.

It computes the transposed product, weights times tokens. That way the weights are the operand
that the tensor cores take from registers, where they are dequantised, and 8 tokens fill a tile.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxbatch.kernels.gpu import widening
from jaxbatch.kernels.gpu.instructions import (
    AmpereCopies,
    Ref,
    TmaCopies,
    store_transposed,
    swizzled,
)
from jaxbatch.kernels.gpu.tiles import SLAB, Encoding
from jaxbatch.kernels.matmul import Gating
from jaxbatch.kernels.quantized import INT4_MIDDLE, MatrixArrays

_COPIES = 3  # of a stage: two tiles of weights, and the tokens'
_MOST_STAGES = 6
Slab = tuple[MatrixArrays, Any]  # references to a matrix's arrays, and a slab's index in them


@dataclass(frozen=True)
class MatmulKernel:
    """A thread block multiplies `rows` tokens by two slabs, which stream through shared memory."""

    encoding: Encoding
    rows: int
    tma: bool
    wgmma: bool

    @property
    def num_stages(self) -> int:
        """As many as let two thread blocks share an SM."""
        stage_bytes = 2 * (2 * SLAB * self.encoding.words + self.rows * self.encoding.step)
        return min(max((96 if self.wgmma else 72) * 1024 // stage_bytes, 2), _MOST_STAGES)

    def scratch(self) -> list[Any]:
        stages, encoding = self.num_stages, self.encoding
        word = jnp.bfloat16 if encoding.number == "bf16" else jnp.uint16
        weights = swizzled((stages, SLAB, encoding.words), word)
        tokens = swizzled((stages, self.rows, encoding.step), jnp.bfloat16, 2 * self._token_run)
        barriers = plgpu.Barrier(num_arrivals=_COPIES, num_barriers=stages)
        return [weights, weights, tokens, *[barriers] * self.tma]

    def linear(self, x: Ref, matrix: MatrixArrays, out: Ref, *scratch: Ref) -> None:
        """From x [tokens, inputs] to [splits, tokens, outputs], whose sum is the product."""
        split, pair, tile = map(lax.axis_index, ("split", "pair", "tile"))
        num_steps, num_splits = x.shape[1] // self.encoding.step, jnp.int32(out.shape[0])
        first, end = (lax.div(edge * num_steps, num_splits) for edge in (split, split + 1))
        slabs = [(matrix, 2 * pair), (matrix, 2 * pair + 1)]
        for index, total in enumerate(self._product(x, tile, slabs, first, end - first, *scratch)):
            self._store(out.at[split], tile, 2 * pair + index, total)

    def grouped(
        self,
        x: Ref,  # [tiles * rows, inputs] each tile of rows is for one expert
        matrices: list[MatrixArrays],  # one projection, or gate and up
        biases: list[Ref],  # [tiles, slabs, SLAB] for each matrix, or for none
        experts: Ref,  # [tiles]
        num_tiles: Ref,  # [1] those in use
        out: Ref,  # [tiles * rows, outputs] of gate and up, their activation
        *scratch: Ref,
        gating: Gating,
    ) -> None:
        tile, pair, is_gated = lax.axis_index("tile"), lax.axis_index("pair"), len(matrices) == 2
        own = [pair, pair] if is_gated else [2 * pair, 2 * pair + 1]

        @pl.when(tile < num_tiles[0])
        def _() -> None:
            first = experts[tile] * (out.shape[1] // SLAB)
            slabs = [(matrices[0], first + own[0]), (matrices[-1], first + own[1])]
            num_steps = jnp.int32(x.shape[1] // self.encoding.step)
            totals = self._product(x, tile, slabs, jnp.int32(0), num_steps, *scratch)
            for index, bias in enumerate([biases[0], biases[-1]] if biases else []):
                column = _load_column(bias.at[tile, own[index]], self._totals_layout)
                totals[index] += _across(column, self.rows, self._totals_layout)
            if is_gated:
                totals = [gating(*totals)]
            for slab, total in zip(own, totals):
                self._store(out, tile, slab, total)

    @property
    def _token_run(self) -> int:
        """The inputs in a swizzled tile of the tokens. `cp.async` deals a copy's tiles of 8 rows to
        four warps, so it may need four side by side."""
        return 64 if self.tma or self.rows % 32 == 0 else self.encoding.step // 4

    @property
    def _weights_layout(self) -> Any:
        return plgpu.Layout.WGMMA if self.wgmma else plgpu.Layout.MMA_LHS(jnp.bfloat16)

    @property
    def _totals_layout(self) -> Any:
        return plgpu.Layout.WGMMA if self.wgmma else plgpu.Layout.MMA_ACC(jnp.bfloat16)

    def _tile_rows(self, tile: Any) -> Any:
        return pl.ds(pl.multiple_of(tile * self.rows, 8), self.rows)

    def _store(self, out: Ref, tile: Any, slab: Any, total: jax.Array) -> None:
        columns = pl.ds(pl.multiple_of(slab * SLAB, SLAB), SLAB)
        store_transposed(out.at[self._tile_rows(tile), columns], total.astype(out.dtype))

    def _product(
        self,
        x: Ref,
        tile: Any,
        slabs: list[Slab],
        first_step: Any,
        num_steps: Any,
        *scratch: Ref,
    ) -> list[jax.Array]:  # [SLAB, rows] for each slab
        step_size, stages = self.encoding.step, self.num_stages
        rings, tokens = scratch[:2], scratch[2]
        copies = TmaCopies(scratch[3]) if self.tma else AmpereCopies(stages, _COPIES)

        def fetch(number: Any) -> None:
            stage, step = lax.rem(number, jnp.int32(stages)), first_step + number
            inputs = pl.ds(pl.multiple_of(step * step_size, step_size), step_size)
            pairs = [(x.at[self._tile_rows(tile), inputs], tokens.at[stage])]
            for (matrix, slab), ring in zip(slabs, rings):
                row = pl.multiple_of((slab * (x.shape[1] // step_size) + step) * SLAB, SLAB)
                pairs.append((matrix.codes.at[pl.ds(row, SLAB)], ring.at[stage]))
            pl.when(number < num_steps)(partial(copies.start, pairs, stage))

        def load_scales(number: Any) -> list[Any]:
            step = first_step + jnp.minimum(number, num_steps - 1)
            return [self._load_scales(slab, step) for slab in slabs]

        def one_step(number: Any, carry: Any) -> Any:
            totals, scales = carry
            upcoming = load_scales(number + 1)  # a step early, so that their latency is hidden
            stage = lax.rem(number, jnp.int32(stages))
            copies.wait(stage, number + stages <= num_steps)
            weights = [partial(self._dequantize, r.at[stage], *s) for r, s in zip(rings, scales)]
            totals = self._multiply(totals, weights, tokens.at[stage])
            copies.release()
            fetch(number + stages)
            return totals, upcoming

        pl.loop(0, stages)(fetch)
        zeros = plgpu.layout_cast(jnp.zeros((SLAB, self.rows), jnp.float32), self._totals_layout)
        start = [zeros, zeros], load_scales(jnp.int32(0))
        totals = lax.fori_loop(jnp.int32(0), num_steps, one_step, start)[0]
        for index, (matrix, slab) in enumerate(slabs):
            if matrix.factors is not None:
                factors = _load_column(matrix.factors.at[slab], self._totals_layout)
                totals[index] *= _across(factors, self.rows, self._totals_layout)
        return totals

    def _load_scales(self, slab: Slab, step: Any) -> list[list[jax.Array]]:
        """The scales and the zero points of a tile, by group."""
        (matrix, index), count = slab, max(self.encoding.step // self.encoding.group, 1)
        return [
            [
                _load_column(ref.at[index, step * count + group], self._weights_layout)
                for group in range(0 if ref is None else count)
            ]
            for ref in (matrix.scales, matrix.zeros)
        ]

    def _dequantize(self, tile: Ref, scales: list[Any], zeros: list[Any]) -> jax.Array:
        """[SLAB, step] in bfloat16."""
        encoding, layout = self.encoding, self._weights_layout
        words = plgpu.load(tile, layout=layout)
        if encoding.number == "bf16":
            return words
        scales = [widening.widen_scales(scale, encoding.scale_type) for scale in scales]
        zeros = list(map(widening.with_offset, zeros))
        width, pieces = min(encoding.group, encoding.words), []
        for plane in range(encoding.planes):
            values = widening.widen(words, encoding.number, plane, layout)
            for start in range(0, encoding.words, width):
                group = (plane * encoding.words + start) // encoding.group
                piece = values[:, start : start + width]
                if zeros:
                    piece -= _across(zeros[group], width, layout)
                elif encoding.number == "int4":
                    piece -= jnp.bfloat16(widening.INT4_OFFSET + INT4_MIDDLE)
                pieces.append(piece * _across(scales[group], width, layout))
        return jnp.concatenate(pieces, axis=1)

    def _multiply(
        self, totals: list[jax.Array], weights: Sequence[Callable[[], jax.Array]], tokens: Ref
    ) -> list[jax.Array]:
        """Adds `weights` [SLAB, step] @ `tokens` [rows, step].T to each slab's total."""
        if self.wgmma:  # it is asynchronous, so the second slab is dequantised meanwhile

            def issue(accumulators: list[Ref]) -> None:
                for accumulator, dequantize in zip(accumulators, weights):
                    plgpu.wgmma(accumulator, dequantize(), tokens.transpose((1, 0)))

            return pl.run_state(issue)(list(map(plgpu.ACC.init, totals)))
        lefts, layout = [dequantize() for dequantize in weights], plgpu.Layout.MMA_RHS(jnp.bfloat16)
        for start in range(0, tokens.shape[1], self._token_run):
            inputs = slice(start, start + self._token_run)
            right = plgpu.load(tokens.at[:, inputs].transpose((1, 0)), layout=layout)
            totals = [plgpu.mma(t, left[:, inputs], right) for t, left in zip(totals, lefts)]
        return totals


def _load_column(ref: Ref, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout.reduce(1), optimized=False)


def _across(column: jax.Array, width: int, layout: Any) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(column, (SLAB, width), [0]), layout)
