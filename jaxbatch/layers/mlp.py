"""The dense MLP."""

import jax

from jaxbatch.kernels.matmul import GEGLU, Gating
from jaxbatch.layers.axes import Axis
from jaxbatch.layers.context import Context
from jaxbatch.layers.linear import Linear, SharedInput


class GatedMLP(SharedInput):
    sharing_input: tuple[str, ...] = ("gate_proj", "up_proj")

    def __init__(
        self, width: int, inner: int, bias: bool = False, limit: float | None = None
    ) -> None:
        axis, self.limit = Axis("inner", inner), limit
        self.gate_proj = Linear(width, axis, bias)
        self.up_proj = Linear(width, axis, bias)
        self.down_proj = Linear(axis, width, bias)

    @property
    def gating(self) -> Gating:
        return Gating(self.limit)

    def hidden(self, x: jax.Array) -> jax.Array:
        return self.gating(*self._project_input(x)).astype(x.dtype)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        return self.down_proj(self.hidden(x), context)


class GeluMLP(GatedMLP):
    gating = GEGLU
