"""Asynchronous copies of scattered rows to shared memory, on every card from Ampere on.

Pallas copies only slices, and the copy engine gathers only from Blackwell on. So each thread issues
`cp.async` itself, 16 bytes at a time, and eight neighbouring threads move 128 bytes of one row.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, vector

from jaxbatch.kernels.gpu.instructions import Ref, swizzled

_PIECE, _LINE = 16, 128  # bytes: of one copy, and of a row of a swizzled tile
_TILE_ROWS = 8
_ROWS_AT_ONCE = 16  # 128 threads, eight to a row
_READ_ONLY: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12) else {}
# Of row numbers: register `i` of thread `t` holds entry `16 * i + t // 8`.
ROW_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((_ROWS_AT_ONCE,), (4,), (1,))), (-3,), (-2, plgpu.Replicated(8)), -1
)


class GatheredCopies:
    """Like `AmpereCopies`, for a ring with one gather in each stage."""

    def __init__(self, num_stages: int) -> None:
        self._behind = num_stages - 1

    def start(self, copies: Sequence[tuple[Ref, jax.Array, Ref]], stage: Any) -> None:
        (copy,) = copies
        gather_rows(*copy)

    def wait(self, stage: Any, ring_is_full: Any) -> None:
        lax.cond(ring_is_full, lambda: wait_for_rows(self._behind), lambda: wait_for_rows(0))

    def release(self) -> None:
        """`gather_rows` lines up the warps first."""


def gather_rows(
    pool: Ref,  # [rows, width] in global memory
    rows: jax.Array,  # [n] in `ROW_LAYOUT`. Their bounds are not checked.
    target: Ref,  # [n, width] from `swizzled`, in whole tiles
) -> None:
    """Starts `target[...] = pool[rows]`."""
    row_bytes = pool.shape[1] * pool.dtype.itemsize
    tiled = plgpu.RefType(swizzled(target.shape, target.dtype).transforms)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(**_READ_ONLY), ROW_LAYOUT, tiled))
    def start(_: Any, pool: Any, rows: Any, target: Any) -> None:
        int64 = ir.IntegerType.get_signless(64)

        def advanced(pointer: Any, count: Any) -> Any:
            return mgpu.utils.getelementptr(pointer, [count], ir.IntegerType.get_signless(8))

        thread = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=False) % 128
        in_row, in_target = (each.registers.item() for each in offsets_of(thread, row_bytes))
        targets = advanced(mgpu.utils.memref_ptr(target), in_target)
        to_global = llvm.PointerType.get(address_space=1)
        sources = advanced(llvm.addrspacecast(to_global, mgpu.utils.memref_ptr(pool)), in_row)
        mgpu.warpgroup_barrier()  # all reads of the target have ended
        for index, register in enumerate(rows.registers.flat):
            number = arith.extui(int64, vector.extract(register, [], [0]))
            source = advanced(sources, arith.muli(number, mgpu.c(row_bytes, int64)))
            for column in range(0, row_bytes, _LINE):
                to = advanced(targets, index * _ROWS_AT_ONCE * row_bytes + column * _TILE_ROWS)
                past_l1 = nvvm.LoadCacheModifierKind.CG
                nvvm.cp_async_shared_global(to, advanced(source, column), _PIECE, past_l1)
        nvvm.cp_async_commit_group()

    start(pool, rows, target)


def offsets_of(thread: Any, row_bytes: int) -> tuple[Any, Any]:
    """In bytes, of a thread's first piece: within its row of the pool, and within the target."""
    row, piece = thread // 8, thread % 8
    in_tile = row % _TILE_ROWS
    # Tiles follow each other along the rows. The swizzle permutes the pieces of a tile's row.
    line = (row - in_tile) * row_bytes + in_tile * _LINE
    return piece * _PIECE, line + (piece ^ in_tile) * _PIECE


def wait_for_rows(in_flight: int) -> None:
    """Until all but the latest `in_flight` gathers have arrived, for every thread."""
    plgpu.inline_mgpu()(lambda context: context.await_cp_async_copy(in_flight))()
