"""Matrix products that accumulate in float32 and never round their operands."""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax

# A CPU widens or repacks a matrix before it multiplies. In tiles, the copy stays in its cache.
_TILE_ELEMENTS = 1 << 21


def einsum(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """In float32. `b` may be held in a narrower type than `a`; widening it is exact."""
    # A GPU's default for float32 is TF32.
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(
        subscripts, a, b.astype(a.dtype), precision=precision, preferred_element_type=jnp.float32
    )


def project(
    x: jax.Array,  # [..., inputs]
    weight: jax.Array,  # [inputs, outputs]
) -> jax.Array:  # [..., outputs] float32
    def whole(x: jax.Array, weight: jax.Array) -> jax.Array:
        return einsum("...i,io->...o", x, weight)

    def tiled(x: jax.Array, weight: jax.Array) -> jax.Array:
        # Not a loop: static slices fuse with the slice of stacked layers, and a loop would copy it.
        parts = [slice(start, start + tile) for start in range(0, len(weight), tile)]
        return reduce(jnp.add, (whole(x[..., part], weight[part]) for part in parts))

    tile = _tile_rows(weight)
    if len(weight) <= tile:
        return whole(x, weight)
    return lax.platform_dependent(x, weight, cpu=tiled, default=whole)


def project_on_rows(
    x: jax.Array,  # [..., width]
    table: jax.Array,  # [rows, width]
) -> jax.Array:  # [..., rows] float32
    """`x @ table.T` for a tall table, such as a vocabulary."""

    def whole(x: jax.Array, table: jax.Array) -> jax.Array:
        return einsum("...w,rw->...r", x, table)

    def tiled(x: jax.Array, table: jax.Array) -> jax.Array:
        def one_tile(out: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
            # Slices clamp, so the last tile overlaps the one before.
            product = whole(x, lax.dynamic_slice_in_dim(table, start, tile))
            return lax.dynamic_update_slice_in_dim(out, product, start, out.ndim - 1), None

        out = jnp.zeros((*x.shape[:-1], len(table)), jnp.float32)
        return lax.scan(one_tile, out, jnp.arange(0, len(table), tile))[0]

    tile = _tile_rows(table)
    if len(table) <= tile:
        return whole(x, table)
    return lax.platform_dependent(x, table, cpu=tiled, default=whole)


def _tile_rows(matrix: jax.Array) -> int:
    return 1 << (max(_TILE_ELEMENTS // matrix.shape[1], 1).bit_length() - 1)
