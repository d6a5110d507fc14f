"""Matrices of 8-bit or 4-bit codes, with a scale for each block of them."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.kernels.quantized import (
    FP8,
    MatrixArrays,
    Number,
    ScaleType,
    as_bytes,
    pack_nibbles,
    unpack_nibbles,
    weights_of,
)
from jaxbatch.layers.axes import Blocks, full_size, weight
from jaxbatch.layers.quantization import QuantMethod

WHOLE = 0  # as the side of a block: all inputs, or all outputs
# The attribute that holds each array. The scales' is public, and despite its name they multiply.
NAMES = MatrixArrays("weight", "weight_scale_inv", "weight_zero", "weight_factor", "weight_order")
_SCALE_STORAGE: dict[str, dict[str, Any]] = {
    "float": {"fixed_type": "float32"},
    "e4m3": {"fixed_type": FP8, "repack": as_bytes},
    "e8m0": {"fixed_type": "uint8"},
}


@dataclass(frozen=True)
class Scaled(QuantMethod):
    """Every published format comes to this. See `MatrixArrays` for the arithmetic."""

    number: Number
    block: tuple[int, int]  # the outputs and the inputs that share a scale
    scale_type: ScaleType = "float"
    has_zeros: bool = False
    has_factors: bool = False
    # The inputs of a block are not neighbours, as with GPTQ's `desc_act`. They are held sorted by
    # block, and this is the number of them on all devices.
    permuted_inputs: int = 0

    @property
    def fields(self) -> tuple[str, ...]:
        present = True, True, self.has_zeros, self.has_factors, self.permuted_inputs
        return tuple(field for field, has in zip(MatrixArrays._fields, present) if has)

    def arrays(self, tensors: list[Any]) -> MatrixArrays:
        return MatrixArrays(**dict(zip(self.fields, tensors)))

    def declare(self, *dimensions: Any, **storage: Any) -> dict[str, Any]:
        *stack, inputs, outputs = dimensions
        sides = zip((inputs, outputs), self.block[::-1])
        blocks = [Blocks(axis, side or full_size(axis)) for axis, side in sides]
        code, repack = (FP8, as_bytes) if self.number == "fp8" else ("uint8", pack_nibbles)
        declared = MatrixArrays(
            weight(*dimensions, **storage, fixed_type=code, repack=repack),
            weight(*stack, *blocks, **storage, **_SCALE_STORAGE[self.scale_type]),
            weight(*stack, *blocks, **storage, fixed_type="uint8"),
            weight(*stack, outputs, **storage, fixed_type="float32"),
            weight(*stack, inputs, **storage, fixed_type="int32"),
        )
        return {getattr(NAMES, field): getattr(declared, field) for field in self.fields}

    def gather_inputs(self, x: jax.Array) -> jax.Array:
        if x.shape[-1] >= self.permuted_inputs:
            return x
        return lax.all_gather(x, "tensor", axis=x.ndim - 1, tiled=True)[..., : self.permuted_inputs]

    def dequantize(self, tensors: list[jax.Array], dtype: jnp.dtype) -> jax.Array:
        """A shard's blocks may be smaller than `block`, so their size is read from the shapes."""
        codes, scales, zeros, factors, order = self.arrays(tensors)
        *stack, rows, columns = scales.shape
        if self.number != "fp8":  # each output has its own scales
            codes = unpack_nibbles(codes, columns)

        def spread(blocks: Any) -> Any:
            return blocks if blocks is None else blocks[..., :, None, :, None]

        arrays = MatrixArrays(
            codes.reshape(*stack, rows, codes.shape[-2] // rows, columns, -1),
            spread(scales),
            spread(zeros),
            factors if factors is None else spread(factors[..., None, :]),
        )
        matrix = weights_of(arrays, self.number, self.scale_type).astype(dtype).reshape(codes.shape)
        if order is None:
            return matrix

        def unsort(matrix: jax.Array, order: jax.Array) -> jax.Array:
            return jnp.zeros((self.permuted_inputs, columns), dtype).at[order].add(matrix)

        return jnp.vectorize(unsort, signature="(i,o),(i)->(n,o)")(matrix, order)
