"""How a GPU holds MLA's expansion: as two arrays, so that no step copies its parts out of it."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbatch.layers.latent_attention import Expansion


class SplitExpansion(nnx.Module):
    """Takes the place of a described `Expansion`."""

    def __init__(self, whole: Expansion) -> None:
        tensor: Any = whole.weight.get_value()
        self.to_keys = nnx.Param(replace(tensor, repack=_Part(whole.dims, 0)))
        self.to_values = nnx.Param(replace(tensor, repack=_Part(whole.dims, 1)))

    def parts(self, dtype: jnp.dtype) -> list[jax.Array]:
        return [part[...].astype(dtype).swapaxes(0, 1) for part in (self.to_keys, self.to_values)]


@dataclass(frozen=True)
class _Part:
    dims: tuple[int, int]
    index: int

    def __call__(self, matrix: jax.Array) -> jax.Array:  # [heads, width, dims[index]]
        return Expansion.split(matrix, self.dims)[self.index].swapaxes(0, 1)
