"""Quantisation methods: how a matrix is held and multiplied, for linears and experts alike."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbatch.kernels.matmul import project
from jaxbatch.layers.axes import Dimension, weight


@dataclass(frozen=True)
class QuantMethod:
    """This one leaves the matrix unquantised, and the others subclass it.

    `tensors` are the arrays that `declare` names, in its order.
    """

    def declare(self, *dimensions: Dimension, **storage: Any) -> dict[str, nnx.Param[Any]]:
        """The tensors of a matrix [..., inputs, outputs], by their names in a checkpoint."""
        return {"weight": weight(*dimensions, **storage)}

    def gather_inputs(self, x: jax.Array) -> jax.Array:
        """The inputs that `dequantize` has rows for. They may include other shards'."""
        return x

    def dequantize(self, tensors: list[jax.Array], dtype: jnp.dtype) -> jax.Array:
        """[..., inputs, outputs], in `dtype` or in a type that converts to it exactly."""
        return tensors[0]

    def matmul(self, x: jax.Array, tensors: list[jax.Array]) -> jax.Array:
        """From [..., inputs] to float32 [..., outputs]."""
        return project(self.gather_inputs(x), self.dequantize(tensors, x.dtype))


class Projection(nnx.Module):
    """A module whose matrix is held as its `quant_method` declares."""

    weight: nnx.Param[Any]
    stays_wide = False  # dequantised as it loads, since a layer reads it as a matrix at every step

    def __init__(self, *dimensions: Dimension, **storage: Any) -> None:
        self.weight_scale_inv = nnx.data(None)  # a public attribute, which stays None unquantised
        self.dimensions, self._storage = dimensions, tuple(storage.items())
        self.quantize(QuantMethod())

    def quantize(self, method: QuantMethod, **storage: Any) -> None:
        """Declares the method's tensors. Call it before any weights are loaded."""
        tensors = method.declare(*self.dimensions, **dict(self._storage), **storage)
        self.quant_method, self._tensor_names = method, tuple(tensors)
        for name, tensor in tensors.items():
            setattr(self, name, tensor)

    def tensors(self) -> list[Any]:
        return [getattr(self, name).get_value() for name in self._tensor_names]
