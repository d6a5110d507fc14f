"""The engine's `Context`, within a program: layers run over the KV cache and recurrent state."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.kernels.attention import PagedAttention, RaggedBatch, token_offsets
from jaxbatch.kernels.recurrent_state import RecurrentMetadata
from jaxbatch.kernels.reference.hybrid import HybridKernels
from jaxbatch.layers.backend import Backend, LayerState, StepMetadata
from jaxbatch.layers.context import Context
from jaxbatch.layers.embedding import EmbeddingAndHead
from jaxbatch.layers.moe import RoutedExperts
from jaxbatch.records import Capacity
from jaxbatch.runner.forward.stages import Pool, Stages
from jaxbatch.runner.mesh import divided


class PagedRun:
    """A run of tokens, with all that is computed once for every layer."""

    def __init__(
        self,
        ends: EmbeddingAndHead,
        stages: Stages,
        attention: PagedAttention,
        hybrid: HybridKernels,
        batch: RaggedBatch,
        num_tokens: int,
        capacity: Capacity,
        recurrent: RecurrentMetadata | None,
    ) -> None:
        self._num_pages, self._num_states = capacity.num_pages, capacity.num_states
        page_size = capacity.page_size
        sequence, offsets, real = token_offsets(batch, num_tokens)
        pages = batch.block_table[batch.rows[sequence], offsets // page_size]
        places = real, pages, offsets % page_size
        hidden = 0 if batch.tree_mask is None else lax.population_count(batch.tree_mask)
        positions = offsets - hidden
        rotations = [(rope or ends.rope)(positions) for rope in stages.ropes]
        # Without the barrier, XLA derives these again in every layer's kernels.
        (real, pages, within), rotations = lax.optimization_barrier((places, rotations))
        self._rotary = positions, dict(zip(stages.ropes, rotations))
        shards = lax.axis_size("tensor")
        self._step = StepMetadata(
            batch, real, pages, within, page_size, shards, attention, recurrent, hybrid
        )
        self._plans = {backend: backend.plan(self._step) for backend in stages.backends}

    def context(self, pool: Pool, layer: Any, writes: Any) -> Context:
        """For one layer of a store. Its back ends replace the arrays in `pool`."""
        recurrent = self._step.recurrent and self._step.recurrent.only_if(writes)
        step = self._step._replace(real=self._step.real & writes, recurrent=recurrent)

        def attend(backend: Backend, *inputs: Any) -> jax.Array:
            # A layer from outside may use a back end that it has not declared.
            plan = self._plans[backend] if backend in self._plans else backend.plan(step)
            state = LayerState(step, plan, pool, layer * self._num_pages, layer * self._num_states)
            # Unless later writes wait for the reads that made `out`, XLA copies the arrays.
            out, changed = lax.optimization_barrier(backend.paged(state, *inputs))
            pool.update(changed)
            return out

        all_reduce = partial(lax.psum, axis_name=divided("tensor"))
        return Context(*self._rotary, attend, all_reduce, partial(dispatch, step.real), _own_heads)


def _own_heads(x: jax.Array) -> jax.Array:
    """As `sharding.py` deals out KV heads."""
    heads, shards = x.shape[-2], lax.axis_size("tensor")
    first = lax.axis_index("tensor") * heads // shards
    return lax.dynamic_slice_in_dim(x, first, max(heads // shards, 1), x.ndim - 2)


def dispatch(
    real: jax.Array,  # [tokens] Padding chooses no expert.
    experts: RoutedExperts,
    x: jax.Array,  # [tokens, width]
    choices: jax.Array,  # [tokens, active]
    shares: jax.Array,  # [tokens, active]
) -> jax.Array:  # [tokens, width] this tensor shard's term of the sum
    """Brings tokens to the devices that hold their experts."""
    choices = jnp.where(real[:, None], choices, -1)
    if not experts.is_spread:
        return experts(x, choices, shares)
    first = lax.axis_index(("data", "tensor")) * experts.num_local  # as in `sharding.py`
    if not divided("data"):
        return experts(x, choices - first, shares)
    # The shards of a replica have the same tokens already.
    x, choices, shares = lax.all_gather((x, choices, shares), "data", tiled=True)
    return lax.psum_scatter(experts(x, choices - first, shares), "data", tiled=True)
