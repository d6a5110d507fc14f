"""Matrices in FP8 e4m3, with a scale for each block of entries."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxbatch.layers.axes import Blocks, weight
from jaxbatch.layers.quantization import QuantMethod

FP8 = "float8_e4m3fn"
SCALES = "_scale_inv"  # after an FP8 matrix's name. Despite the name, they multiply.


@dataclass(frozen=True)
class BlockFp8(QuantMethod):
    block: tuple[int, int]  # outputs, inputs

    def declare(self, *dimensions: Any, **storage: Any) -> dict[str, Any]:
        *stack, inputs, outputs = dimensions
        blocks = Blocks(inputs, self.block[1]), Blocks(outputs, self.block[0])
        return {
            "weight": weight(*dimensions, **storage, fixed_type=FP8, repack=_as_bytes),
            "weight" + SCALES: weight(*stack, *blocks, **storage, fixed_type="float32"),
        }

    def dequantize(self, tensors: list[jax.Array], dtype: jnp.dtype) -> jax.Array:
        """A shard's blocks may be smaller than `block`, so their size is read from the shapes."""
        values, scales = tensors
        *stack, rows, columns = scales.shape
        blocks = values.reshape(*stack, rows, values.shape[-2] // rows, columns, -1).view(FP8)
        scaled = blocks.astype(jnp.float32) * scales[..., :, None, :, None]
        return scaled.astype(dtype).reshape(values.shape)


def _as_bytes(values: Any) -> Any:
    """To slice a stack of FP8, XLA on a CPU would first convert all of it to float32."""
    return values.view("uint8")
