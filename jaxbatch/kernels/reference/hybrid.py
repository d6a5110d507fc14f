"""The kernels of recurrent and sparse layers, as the one object that a platform chooses."""

from dataclasses import dataclass
from typing import Any

import jax

from jaxbatch.kernels.recurrent_state import LoopSizes
from jaxbatch.kernels.reference import hyper_connections, kda, sparse_attention


@dataclass(frozen=True)
class HybridKernels:
    """In plain XLA. Each takes the arguments of its function, but for `loop_sizes`."""

    loop_sizes: LoopSizes

    def delta_rule(self, *arguments: Any) -> tuple[jax.Array, kda.DeltaState]:
        return kda.delta_rule(*self._with_sizes(arguments))

    def select_pools(self, *arguments: Any) -> jax.Array:
        return sparse_attention.select_pools(*self._with_sizes(arguments))

    def attend_to_pools(self, *arguments: Any) -> jax.Array:
        return sparse_attention.attend_to_pools(*self._with_sizes(arguments))

    def doubly_stochastic(self, *arguments: Any) -> jax.Array:
        return hyper_connections.doubly_stochastic(*arguments)

    def _with_sizes(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return *arguments, self.loop_sizes
