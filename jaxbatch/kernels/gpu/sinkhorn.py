"""Sinkhorn's normalisation of each token's small matrix, with all its iterations in one kernel."""

import operator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxbatch.kernels.gpu.instructions import Ref, compiler_params, store
from jaxbatch.kernels.reference.hyper_connections import Mixing

SINKHORN_KERNEL = "sinkhorn"  # its name in profiles
_TOKENS = 8  # of a thread block: as few as the smallest step has, so that no step needs padding
_Matrix = list[list[jax.Array]]  # each entry is [_TOKENS]
_TOKEN_A_THREAD = plgpu.Layout.TILED(
    plgpu.Tiling(((_TOKENS,), (1,))), (plgpu.Replicated(4),), (plgpu.Replicated(4), -2), -1
)


@dataclass(frozen=True)
class MosaicSinkhorn:
    interpret: Any = None  # Pallas' InterpretGPUParams, to run without a GPU

    def __call__(self, logits: jax.Array, mixing: Mixing) -> jax.Array:
        """As `doubly_stochastic`, of [tokens, streams, streams]."""
        padded = jnp.pad(logits, ((0, -len(logits) % _TOKENS), (0, 0), (0, 0)))
        blocks = padded.reshape(-1, _TOKENS, *padded.shape[1:])
        out = plgpu.kernel(
            partial(_normalise, mixing=mixing),
            out_type=jax.ShapeDtypeStruct(blocks.shape, blocks.dtype),
            grid=(len(blocks),),
            grid_names=("block",),
            kernel_name=SINKHORN_KERNEL,
            compiler_params=compiler_params(),
            interpret=self.interpret,
        )(blocks)
        return out.reshape(padded.shape)[: len(logits)]


def _normalise(logits: Ref, out: Ref, *, mixing: Mixing) -> None:
    block, streams = lax.axis_index("block"), range(logits.shape[-1])
    load = partial(plgpu.load, layout=_TOKEN_A_THREAD, optimized=False)

    def by_rows(matrix: _Matrix, epsilon: float = mixing.epsilon) -> _Matrix:
        shares = [1 / (reduce(operator.add, row) + epsilon) for row in matrix]
        return [[x * share for x in row] for row, share in zip(matrix, shares)]

    def by_columns(matrix: _Matrix) -> _Matrix:
        return _transposed(by_rows(_transposed(matrix)))

    matrix = [[load(logits.at[block, :, row, column]) for column in streams] for row in streams]
    peaks = [reduce(jnp.maximum, row) for row in matrix]
    softmax = by_rows([[jnp.exp(x - peak) for x in row] for row, peak in zip(matrix, peaks)], 0.0)
    matrix = by_columns([[x + mixing.epsilon for x in row] for row in softmax])
    matrix = lax.fori_loop(1, mixing.iterations, lambda _, m: by_columns(by_rows(m)), matrix)
    for row in streams:
        for column in streams:
            store(out.at[block, :, row, column], matrix[row][column])


def _transposed(matrix: _Matrix) -> _Matrix:
    return [list(column) for column in zip(*matrix)]
