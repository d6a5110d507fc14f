"""Layouts of arrays in registers, and moves that depend on which thread holds what.

Pallas' interpreter knows no threads, so the tests replace the moves. Call those through the module.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector

from jaxbatch.kernels.gpu.instructions import Ref, store_transposed

__all__ = ["append", "as_left_operand", "load_transposed", "spread", "store_transposed"]

THREADS = 128  # of a block
# Of `mma`, where each warp has 16 of 64 rows.
TOTALS = plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=4)
LEFT = plgpu.Layout.MMA_LHS(jnp.bfloat16, m_warps=4)
RIGHT = plgpu.Layout.MMA_RHS(jnp.bfloat16, m_warps=4)
# For [THREADS, a multiple of 4].
ROW_A_THREAD = plgpu.Layout.TILED(plgpu.Tiling(((THREADS, 4), (32, 4))), (-4,), (-2,), -1)


def spread(x: jax.Array, shape: tuple[int, ...], axis: int, layout: Any) -> jax.Array:
    """Repeats a scalar, or a vector that lies along `axis`, to fill `shape`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [axis] * x.ndim), layout)


def load_transposed(ref: Ref) -> jax.Array:
    """From [columns, 64] in global memory to totals [64, columns]."""
    layout = plgpu.Layout.WGMMA_TRANSPOSED
    loaded = plgpu.load(ref.transpose((1, 0)), layout=layout, optimized=False)
    return plgpu.layout_cast(loaded, TOTALS)


def as_left_operand(totals: jax.Array) -> jax.Array:
    """Rounded to bfloat16. Two neighbouring tiles of totals are one tile of a left operand, with
    each number in the same thread, so nothing moves."""
    narrow = totals.astype(jnp.bfloat16)

    @plgpu.inline_mgpu(
        arg_types=(TOTALS,), return_type=plgpu.ShapeDtypeStruct(totals.shape, narrow.dtype, LEFT)
    )
    def rename(_: Any, array: Any) -> Any:
        layout = LEFT.to_mgpu()
        registers = array.registers.reshape(layout.registers_shape(totals.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return rename(narrow)


def append(
    ref: Ref,  # [length] int32 in shared memory
    firsts: jax.Array,  # [THREADS]
    values: jax.Array,  # [THREADS, width] in `ROW_A_THREAD`
    kept: jax.Array,  # the same shape, of booleans
) -> None:
    """Each thread writes the kept values of its row one after another, from its first place on."""
    layouts = ROW_A_THREAD.reduce(1), ROW_A_THREAD, ROW_A_THREAD

    def numbers(array: Any) -> list[Any]:
        return [
            vector.extract(register, [], ir.DenseI64ArrayAttr.get([index]))
            for register in np.ravel(array.registers)
            for index in range(array.layout.vector_length)
        ]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *layouts))
    def write(_: Any, target: Any, firsts: Any, values: Any, kept: Any) -> None:
        (place,) = numbers(firsts)
        mgpu.warpgroup_barrier()  # after earlier reads and writes, as for any store
        for value, count in zip(numbers(values), numbers(kept)):
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.ne, count, mgpu.c(0, count.type))):
                memref.store(value, target, [arith.index_cast(ir.IndexType.get(), place)])
            place = arith.addi(place, count)
        mgpu.warpgroup_barrier()

    write(ref, firsts, values, kept.astype(jnp.int32))
