"""The kernels of recurrent and sparse layers on a GPU."""

from dataclasses import dataclass
from typing import Any

import jax

from jaxbatch.kernels.reference import kda
from jaxbatch.kernels.reference.hybrid import HybridKernels


@dataclass(frozen=True)
class GpuHybridKernels(HybridKernels):
    """Each operation takes our kernel, or plain XLA where that is None."""

    delta_kernel: Any = None
    indexer_kernel: Any = None
    sinkhorn_kernel: Any = None
    sparse_kernel: Any = None

    def delta_rule(self, *arguments: Any) -> tuple[jax.Array, kda.DeltaState]:
        return (self.delta_kernel or super().delta_rule)(*arguments)

    def select_pools(self, *arguments: Any) -> jax.Array:
        return (self.indexer_kernel or super().select_pools)(*arguments)

    def attend_to_pools(self, *arguments: Any) -> jax.Array:
        return (self.sparse_kernel or super().attend_to_pools)(*arguments)

    def doubly_stochastic(self, *arguments: Any) -> jax.Array:
        return (self.sinkhorn_kernel or super().doubly_stochastic)(*arguments)
