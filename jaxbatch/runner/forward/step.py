"""The jitted step: each stage takes over a micro-batch, and runs its layers on it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.kernels.attention import (
    AttentionSpec,
    LayerCache,
    PagedAttention,
    RaggedBatch,
    token_offsets,
    write_pages,
)
from jaxbatch.kernels.recurrent_state import RecurrentMetadata
from jaxbatch.layers.decoder import Context, DecoderLayer
from jaxbatch.models.causal_lm import Ends
from jaxbatch.runner.forward import vocabulary
from jaxbatch.runner.forward.expert_dispatch import dispatch
from jaxbatch.runner.forward.hybrid import PagedHybridState, RecurrentShape
from jaxbatch.runner.forward.stages import Pool, Pools, Stages
from jaxbatch.runner.input_batch import BatchShape, StepInputs, Tables
from jaxbatch.runner.mesh import divided
from jaxbatch.runner.sample.metadata import SamplingMetadata


def forward(
    ends: Ends,
    stages: Stages,
    pools: Pools,
    activations: jax.Array,  # [largest bucket, *boundary] the stage's output, from step to step
    tables: Tables,
    last_tokens: jax.Array | None,  # [rows] None if another host samples
    entering: jax.Array | None,  # [bucket, *boundary] from the host before; None to embed tokens
    packed: jax.Array,  # see `StepInputs`
    *,
    shape: BatchShape,
    **backends: Any,
) -> tuple[Pools, jax.Array, Tables, jax.Array]:
    """The new pools, activations and tables, which the next step consumes. The last result is the
    packed `SamplingMetadata` or, if another host samples, the stage's output for that host."""
    inputs = StepInputs.view(packed, shape)
    tables, tokens = tables.updated(inputs.updates), inputs.tokens
    if last_tokens is not None:
        tokens = jnp.where(tokens < 0, last_tokens[~tokens], tokens)
    x = ends.enter(vocabulary.embed(ends, tokens)) if entering is None else entering
    if divided("stage"):
        onward = [(stage, stage + 1) for stage in range(lax.axis_size("stage") - 1)]
        passed = lax.ppermute(activations[: shape.tokens], "stage", onward)
        x = jnp.where(lax.axis_index("stage") == 0, x, passed)

    parts = paged_runs(ends, stages, inputs, tables.block_table, shape, **backends)

    def run_layer(layer: DecoderLayer, index: Any, real: Any, xs: Any, pool: Pool) -> Any:
        pool = dict(pool)
        return [layer(x, p.context(pool, index, real)) for x, p in zip(xs, parts)], pool

    xs, pools = stages.run(run_layer, jnp.split(x, shape.num_parts), pools)
    x = jnp.concatenate(xs)
    activations = lax.dynamic_update_slice_in_dim(activations, x, 0, axis=0)
    if last_tokens is not None:
        x = SamplingMetadata.pack(inputs.sampled, tables.sampling, shape.capacity.max_sampled)
    return pools, activations, tables, x


@jax.named_scope("metadata")
def paged_runs(
    ends: Ends,
    stages: Stages,
    inputs: StepInputs,
    block_table: jax.Array,  # [rows, pages]
    shape: BatchShape,
    attention: PagedAttention,
    slots: RecurrentShape | None,
) -> list["PagedRun"]:
    """One for each part of the micro-batch."""
    size, runs = shape.tokens // shape.num_parts, []
    specs = [spec.of_shard(lax.axis_size("tensor")) for spec in stages.attention_specs]
    for ragged in inputs.split(block_table, shape.num_parts):
        seated = slots and RecurrentMetadata.of(ragged, inputs.rows, inputs.committed_lens, size)
        num_pages = shape.capacity.num_pages
        runs.append(PagedRun(ends, attention, specs, ragged, num_pages, shape, seated, slots))
    return runs


class PagedRun:
    """A run of tokens and their places in the pages, which are the same in every layer."""

    def __init__(
        self,
        ends: Ends,
        attention: PagedAttention,
        specs: list[AttentionSpec],
        batch: RaggedBatch,
        num_pages: int,
        shape: BatchShape,
        seated: RecurrentMetadata | None,
        slots: RecurrentShape | None,
    ) -> None:
        self._attention = attention
        self._num_pages, self._seated, self._slots = num_pages, seated, slots
        num_tokens, page_size = shape.tokens // shape.num_parts, shape.capacity.page_size
        self._plan = partial(attention.plan, batch, num_tokens, page_size)
        self._work_lists = {spec: self._plan(spec) for spec in specs}
        sequence, offsets, real = token_offsets(batch, num_tokens)
        places = (
            real,
            batch.page_table[batch.row_of(sequence), offsets // page_size],
            offsets % page_size,
        )
        hidden = 0 if batch.tree_mask is None else lax.population_count(batch.tree_mask)
        # Or XLA derives them again in every layer's kernels.
        once = lax.optimization_barrier((*places, ends.rope(offsets - hidden)))
        self._real, self._pages, self._rows, self._rotation = once

    def context(self, pool: Pool, layer: Any, writes: Any) -> Context:
        """For one layer of a store. Its attention replaces the arrays in `pool`."""
        first_page = layer * self._num_pages

        def attend(
            queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None
        ) -> jax.Array:
            with jax.named_scope("write_kv"):
                pages = first_page + self._pages
                targets = jnp.where(self._real & writes, pages, len(pool["keys"]))
                pool["keys"] = write_pages(pool["keys"], keys, targets, self._rows)
                # A page's next owner multiplies its stale values by zero, so they must be finite.
                # A sequence that has gone wrong still shows it, through its keys.
                values = jnp.where(jnp.isfinite(values), values, 0)
                pool["values"] = write_pages(pool["values"], values, targets, self._rows)
            with jax.named_scope("attention"):
                spec = AttentionSpec(queries.shape[1], keys.shape[1], keys.shape[2], window)
                # A layer from outside may attend in a way that it has not declared.
                work = self._work_lists.get(spec) or self._plan(spec)
                cache = LayerCache(pool["keys"], pool["values"], first_page)
                out = self._attention(queries, cache, work, spec)
            # Unless the second half's writes wait for the first half's reads, XLA copies the pool.
            out, read = lax.optimization_barrier((out, dict(pool)))
            pool.update(read)
            return out

        total = partial(lax.psum, axis_name=divided("tensor"))
        context = Context(self._rotation, attend, total, partial(dispatch, self._real & writes))
        if self._seated is None or self._slots is None:
            return context
        batch, (num_slots, grain) = self._seated.only_if(writes), self._slots
        return context._replace(
            state=PagedHybridState(pool, batch, first_page, layer * num_slots, grain)
        )
