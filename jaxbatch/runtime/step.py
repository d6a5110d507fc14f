"""The jitted step: each stage takes over a micro-batch, and runs its layers on it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.kernels.attention import (
    BatchBounds,
    PagedAttention,
    RaggedBatch,
    token_offsets,
    write_pages,
)
from jaxbatch.models.causal_lm import Ends
from jaxbatch.models.layers import Context, DecoderLayer
from jaxbatch.runtime import vocabulary
from jaxbatch.runtime.dispatch import dispatch
from jaxbatch.runtime.mesh import divided
from jaxbatch.runtime.packing import MicroBatch
from jaxbatch.runtime.stage import Pool, Pools, Stages


class StepShape(NamedTuple):
    """What tells one program of the step from another."""

    bounds: BatchBounds
    work: int  # see `PagedAttention`
    num_parts: int = 1  # 2: one half's sums over shards can overlap the other half's products


def step(
    ends: Ends,
    stages: Stages,
    pools: Pools,
    activations: jax.Array,  # [largest bucket, width] the stage's output, from step to step
    last_tokens: jax.Array | None,  # [seats] None if another host samples
    entering: jax.Array | None,  # [bucket, width] from the host before; None to embed the tokens
    packed: jax.Array,
    *,
    attention: PagedAttention,
    num_pages: int,
    shape: StepShape,
) -> tuple[Pools, jax.Array, jax.Array]:
    """The new pools and activations, which the next step consumes, and an array to wait on: the
    stage's output if another host needs it, else one number."""
    bounds = shape.bounds
    batch = MicroBatch.view(packed, bounds)
    tokens = batch.tokens
    if last_tokens is not None:
        tokens = jnp.where(tokens < 0, last_tokens[~tokens], tokens)
    x = vocabulary.embed(ends, tokens) if entering is None else entering
    if divided("stage"):
        onward = [(stage, stage + 1) for stage in range(lax.axis_size("stage") - 1)]
        passed = lax.ppermute(activations[: bounds.tokens], "stage", onward)
        x = jnp.where(lax.axis_index("stage") == 0, x, passed)

    size = bounds.tokens // shape.num_parts
    parts = [
        PagedRun(ends, attention, ragged, size, bounds.page_size, shape.work)
        for ragged in batch.split(shape.num_parts)
    ]

    def run_layer(layer: DecoderLayer, index: Any, real: Any, xs: Any, pool: Pool) -> Any:
        pool = dict(pool)
        return [layer(x, p.context(pool, index * num_pages, real)) for x, p in zip(xs, parts)], pool

    xs, pools = stages.run(run_layer, jnp.split(x, shape.num_parts), pools)
    x = jnp.concatenate(xs)
    activations = lax.dynamic_update_slice_in_dim(activations, x, 0, axis=0)
    return pools, activations, x if last_tokens is None else x[0, :1]


class PagedRun:
    """A run of tokens and their places in the pages, which are the same in every layer."""

    def __init__(
        self,
        ends: Ends,
        attention: PagedAttention,
        batch: RaggedBatch,
        num_tokens: int,
        page_size: int,
        work: int,
    ) -> None:
        self._attention, self._batch, self._work = attention, batch, work
        sequence, offsets, self._real = token_offsets(batch, num_tokens)
        self._pages = batch.page_table[sequence, offsets // page_size]
        self._rows = offsets % page_size
        hidden = 0 if batch.tree_mask is None else lax.population_count(batch.tree_mask)
        self._rotation = ends.rope(offsets - hidden)

    def context(self, pool: Pool, first_page: Any, writes: Any) -> Context:
        """For one layer. Its attention replaces the arrays in `pool`."""

        def attend(
            queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None
        ) -> jax.Array:
            targets = jnp.where(self._real & writes, first_page + self._pages, len(pool["keys"]))
            pool["keys"] = write_pages(pool["keys"], keys, targets, self._rows)
            # A page's next owner multiplies its stale values by zero, so they must be finite.
            # A sequence that has gone wrong still shows it, through its keys.
            values = jnp.where(jnp.isfinite(values), values, 0)
            pool["values"] = write_pages(pool["values"], values, targets, self._rows)
            out = self._attention(
                queries, pool["keys"], pool["values"], self._batch, first_page, window, self._work
            )
            # Unless the second half's writes wait for the first half's reads, XLA copies the pool.
            out, read = lax.optimization_barrier((out, dict(pool)))
            pool.update(read)
            return out

        total = partial(lax.psum, axis_name=divided("tensor"))
        return Context(self._rotation, attend, total, partial(dispatch, self._real & writes))
