"""Linear layers."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbatch.kernels.matmul import project, project_by_output, widen
from jaxbatch.layers.axes import Dimension, weight
from jaxbatch.layers.context import Context


class Linear(nnx.Module):
    def __init__(self, inputs: Dimension, outputs: Dimension, bias: bool) -> None:
        self.weight = weight(inputs, outputs, transposed=True)
        self.weight_scale_inv: nnx.Param[Any] | None = nnx.data(None)  # see `fp8.py`
        self.bias = weight(outputs) if bias else None
        self.by_output = False  # `weight` is [outputs, inputs]; see `runner/platforms/cpu.py`

    def matrix(self, dtype: jnp.dtype) -> jax.Array:
        """[inputs, outputs], for other uses than `product`. `weight` may be FP8, and unscaled."""
        held = self.weight[...]
        return held.T if self.by_output else widen(held, self._scales(), dtype)

    def product(self, x: jax.Array) -> jax.Array:
        """In float32, without the bias or the sum over devices."""
        if self.by_output:
            return project_by_output(x, [self.weight[...]])[0]
        return project(x, self.weight[...], self._scales())

    def _scales(self) -> jax.Array | None:
        return None if self.weight_scale_inv is None else self.weight_scale_inv[...]

    def __call__(self, x: jax.Array, context: Context | None = None) -> jax.Array:
        """Pass `context` if the inputs are an `Axis`."""
        y = self.product(x)
        return self.finish(y if context is None else context.all_reduce(y), x.dtype)

    def finish(self, product: jax.Array, dtype: jnp.dtype) -> jax.Array:
        return (product if self.bias is None else product + self.bias[...]).astype(dtype)


class SharedInput(nnx.Module):
    """A block whose first projections all take its input, so that one kernel can do them all."""

    sharing_input: ClassVar[tuple[str, ...]]
    merged: Any  # on a GPU, in their place; see `runner/platforms/gpu.py`

    def _project_input(self, x: jax.Array) -> list[jax.Array]:
        if hasattr(self, "merged"):
            return self.merged.each(x)
        linears = [getattr(self, name) for name in self.sharing_input]
        if not all(linear.by_output for linear in linears):
            return [linear(x) for linear in linears]
        products = project_by_output(x, [linear.weight[...] for linear in linears])
        return [linear.finish(y, x.dtype) for linear, y in zip(linears, products)]
