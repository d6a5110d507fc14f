"""Finds where top-k or top-p cuts a row, exactly, with one kernel for each digit in base 32.

A row is divided into runs, and a thread block takes one. It reads the last pass's sums and so
learns the next digit of the cut. Then it sums its run's weight from each of 32 finer cuts on. After
about three digits most runs have no rank between those cuts, and are no longer read.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxbatch.kernels.gpu.instructions import Ref, compiler_params, run_layout
from jaxbatch.kernels.sampling import CutSearch, Shards

CUT_KERNEL = "search_cut"  # its name in profiles
_BASE, _DIGIT_BITS = 32, 5


class _Pass(NamedTuple):
    """What a pass leaves for the next, of each row and run."""

    cut: Any  # [rows, runs] the digits so far, as a float's bits
    unit: Any  # [rows, runs] of the next digit
    at_cut: Any  # [rows, runs] the run's weight from the cut on
    sums: Any  # [rows, base, runs] the same from cut + unit on, from cut + 2 * unit on, ...


@dataclass(frozen=True)
class MosaicCutSearch(CutSearch):
    num_runs: int = 32  # of a row; on a card, a multiple of 16
    interpret: Any = None  # Pallas' InterpretGPUParams, to run without a GPU

    def __call__(
        self, ranks: jax.Array, weighted: bool, wanted: jax.Array, shards: Shards
    ) -> jax.Array:
        rows, size = ranks.shape
        runs = jnp.pad(ranks, ((0, 0), (0, -size % (self.num_runs * 512))), constant_values=-1)
        runs = runs.reshape(rows, self.num_runs, -1)
        each = partial(jax.ShapeDtypeStruct, (rows, self.num_runs))
        sums = jax.ShapeDtypeStruct((rows, _BASE, self.num_runs), jnp.float32)
        num_bits = 30 if weighted else 31  # of floats up to 1, or up to infinity
        launch = plgpu.kernel(
            partial(_one_pass, weighted=weighted, first_unit=2**num_bits // _BASE),
            out_type=(each(jnp.int32), each(jnp.int32), each(jnp.float32), sums),
            grid=(rows, self.num_runs),
            grid_names=("row", "run"),
            kernel_name=CUT_KERNEL,
            compiler_params=compiler_params(),
            interpret=self.interpret,
        )
        launch = jax.jit(launch)  # so that the passes are traced and lowered once
        last = _Pass._make(launch(runs, None))
        if weighted:
            wanted *= shards.sum(last.at_cut.sum(1))
        wanted = jnp.maximum(wanted, 1)
        for _ in range(0, num_bits, _DIGIT_BITS):
            last = _Pass._make(launch(runs, (last, shards.sum(last.sums), wanted)))
        return lax.bitcast_convert_type(last.cut[:, 0], jnp.float32)


def _one_pass(
    runs: Ref,  # [rows, runs, length]
    earlier: tuple[_Pass, Ref, Ref] | None,  # with the sums of all shards, and the wanted weight
    *outputs: Ref,
    weighted: bool,
    first_unit: int,
) -> None:
    row, run, out = lax.axis_index("row"), lax.axis_index("run"), _Pass._make(outputs)

    def sum_run(cut: Any, unit: Any) -> None:
        ranks = plgpu.load(runs.at[row, run], layout=run_layout(runs.shape[2:]), optimized=False)
        bits = lax.bitcast_convert_type(ranks, jnp.int32)
        weights = ranks if weighted else jnp.ones_like(ranks)
        if earlier is None:
            out.at_cut[row, run] = jnp.where(bits >= 0, weights, 0).sum()

        @pl.loop(0, _BASE)
        def _(digit: Any) -> None:
            below = cut + digit * unit + (unit - 1)  # one more could overflow
            out.sums[row, digit, run] = jnp.where(bits > below, weights, 0).sum()

    if earlier is None:
        cut, unit = jnp.int32(0), jnp.int32(first_unit)
        sum_run(cut, unit)
    else:
        last, all_sums, wanted = earlier
        tile = plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=2)  # any layout of 32 rows would do
        totals = plgpu.load(all_sums.at[row], layout=tile, optimized=False).sum(axis=1)
        digit = (totals >= wanted[row]).astype(jnp.float32).sum().astype(jnp.int32)
        digit = jnp.minimum(digit, _BASE - 1)
        cut = last.cut[row, run] + digit * last.unit[row, run]
        unit = jnp.maximum(lax.div(last.unit[row, run], jnp.int32(_BASE)), 1)
        at_cut = last.sums[row, jnp.maximum(digit - 1, 0), run]
        at_cut = jnp.where(digit == 0, last.at_cut[row, run], at_cut)
        out.at_cut[row, run], beyond = at_cut, last.sums[row, digit, run]

        def repeat_sum() -> None:
            @pl.loop(0, _BASE)
            def _(digit: Any) -> None:
                out.sums[row, digit, run] = beyond

        lax.cond(at_cut == beyond, repeat_sum, partial(sum_run, cut, unit))
    out.cut[row, run], out.unit[row, run] = cut, unit
