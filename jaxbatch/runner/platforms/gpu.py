"""Has a GPU hold a layer's matrices so that each product is one call of cuBLAS, which reads the
weights where they lie."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbatch.kernels.matmul import einsum, precision_for
from jaxbatch.layers.context import Context
from jaxbatch.layers.linear import Linear, SharedInput
from jaxbatch.loader.sharding import Place, block_shape
from jaxbatch.loader.weights import Tensor


@dataclass(frozen=True)
class Merged:
    """Tensors that a device holds as one array: its parts of their outputs, one after another."""

    parts: tuple[Tensor, ...]


class GpuLinear(Linear):
    """One or more described `Linear`s of one input. `weight` is [outputs, inputs], as checkpoints
    store it."""

    def __init__(self, linears: list[Any], sizes: Place) -> None:
        weights = tuple(replace(each.weight.get_value(), by_output=True) for each in linears)
        biases = tuple(each.bias.get_value() for each in linears if each.bias is not None)
        self.weight = nnx.Param(Merged(weights))
        self.bias = nnx.Param(Merged(biases)) if biases else None
        self.widths = tuple(block_shape(weight.dimensions, sizes)[1] for weight in weights)
        self.by_output = False  # which would choose the CPU's kernel

    def matrix(self, dtype: jnp.dtype) -> jax.Array:
        return self.weight[...].T

    def product(self, x: jax.Array) -> jax.Array:
        return einsum("...i,oi->...o", x, self.weight[...])

    def __call__(self, x: jax.Array, context: Context | None = None) -> jax.Array:
        # cuBLAS accumulates in float32 and rounds once. It can then add a bias or the residual
        # itself, and an all-reduce sends half the bytes.
        matrix = self.weight[...].astype(x.dtype)
        y = jnp.einsum("...i,oi->...o", x, matrix, precision=precision_for(x))
        return self.finish(y if context is None else context.all_reduce(y), x.dtype)

    def each(self, x: jax.Array) -> list[jax.Array]:
        """The output of each of the merged layers."""
        return jnp.split(self(x), list(accumulate(self.widths[:-1])), axis=-1)


def merge_projections[Layer: nnx.Module](described: Layer, sizes: Place) -> Layer:
    """A copy of a described layer, with QKV as one matrix, and gate with up.

    A layer that has a class from outside stays as it is, since that may read `q_proj` itself.
    """
    layer = nnx.clone(described)
    modules = [module for _, module in nnx.iter_modules(layer)]
    if not all(type(module).__module__.startswith(("jaxbatch.", "flax.")) for module in modules):
        return described
    for module in modules:
        plain = {name: child for name, child in vars(module).items() if _is_plain(child)}
        if isinstance(module, SharedInput) and plain.keys() >= set(module.sharing_input):
            linears = [plain[name] for name in module.sharing_input]
            if len({linear.bias is None for linear in linears}) == 1:
                module.merged = GpuLinear(linears, sizes)
                for name in module.sharing_input:
                    del plain[name]
                    delattr(module, name)
        for name, linear in plain.items():
            setattr(module, name, GpuLinear([linear], sizes))
    return layer


def _is_plain(module: Any) -> bool:
    return isinstance(module, Linear) and module.weight_scale_inv is None
