"""Sinkhorn's normalisation of each token's small matrix, with all its iterations in one kernel."""

import operator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxbatch.kernels.gpu.instructions import Ref, compiler_params, run_layout, store
from jaxbatch.kernels.gpu.registers import THREADS
from jaxbatch.kernels.reference.hyper_connections import Mixing

SINKHORN_KERNEL = "sinkhorn"  # its name in profiles
_Matrix = list[list[jax.Array]]  # each entry is [THREADS]: a thread has a token


@dataclass(frozen=True)
class MosaicSinkhorn:
    interpret: Any = None  # Pallas' InterpretGPUParams, to run without a GPU

    def __call__(self, logits: jax.Array, mixing: Mixing) -> jax.Array:
        """As `doubly_stochastic`, of [tokens, streams, streams]."""
        padded = jnp.pad(logits.transpose(1, 2, 0), ((0, 0), (0, 0), (0, -len(logits) % THREADS)))
        blocks = padded.reshape(*padded.shape[:2], -1, THREADS)
        out = plgpu.kernel(
            partial(_normalise, mixing=mixing),
            out_type=jax.ShapeDtypeStruct(blocks.shape, blocks.dtype),
            grid=(blocks.shape[2],),
            grid_names=("block",),
            kernel_name=SINKHORN_KERNEL,
            compiler_params=compiler_params(),
            interpret=self.interpret,
        )(blocks)
        return out.reshape(padded.shape)[..., : len(logits)].transpose(2, 0, 1)


def _normalise(logits: Ref, out: Ref, *, mixing: Mixing) -> None:
    block, streams = lax.axis_index("block"), range(logits.shape[0])
    load = partial(plgpu.load, layout=run_layout((THREADS,)), optimized=False)

    def by_rows(matrix: _Matrix, epsilon: float = mixing.epsilon) -> _Matrix:
        shares = [1 / (reduce(operator.add, row) + epsilon) for row in matrix]
        return [[x * share for x in row] for row, share in zip(matrix, shares)]

    def by_columns(matrix: _Matrix) -> _Matrix:
        return _transposed(by_rows(_transposed(matrix)))

    matrix = [[load(logits.at[row, column, block]) for column in streams] for row in streams]
    peaks = [reduce(jnp.maximum, row) for row in matrix]
    softmax = by_rows([[jnp.exp(x - peak) for x in row] for row, peak in zip(matrix, peaks)], 0.0)
    matrix = by_columns([[x + mixing.epsilon for x in row] for row in softmax])
    matrix = lax.fori_loop(1, mixing.iterations, lambda _, m: by_columns(by_rows(m)), matrix)
    for row in streams:
        for column in streams:
            store(out.at[row, column, block], matrix[row][column])


def _transposed(matrix: _Matrix) -> _Matrix:
    return [list(column) for column in zip(*matrix)]
