"""The jitted step: each stage takes over a micro-batch, and runs its layers on it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.kernels.attention import BatchBounds, PagedAttention
from jaxbatch.kernels.recurrent_state import RecurrentMetadata
from jaxbatch.layers.decoder import DecoderLayer
from jaxbatch.layers.embedding import EmbeddingAndHead as Ends
from jaxbatch.runner.forward import vocabulary
from jaxbatch.runner.forward.paged_run import PagedRun, RecurrentShape
from jaxbatch.runner.forward.stages import Pool, Pools, Stages
from jaxbatch.runner.input_batch import MicroBatch
from jaxbatch.runner.mesh import divided


class StepShape(NamedTuple):
    """What tells one program of the step from another."""

    bounds: BatchBounds
    num_parts: int = 1  # 2: one half's sums over shards can overlap the other half's products


def step(
    ends: Ends,
    stages: Stages,
    pools: Pools,
    activations: jax.Array,  # [largest bucket, *boundary] the stage's output, from step to step
    last_tokens: jax.Array | None,  # [seats] None if another host samples
    entering: jax.Array | None,  # [bucket, *boundary] from the host before; None to embed tokens
    packed: jax.Array,
    page_tables: jax.Array | None = None,  # [seats, pages] for a model with slots
    *,
    attention: PagedAttention,
    num_pages: int,
    shape: StepShape,
    slots: RecurrentShape | None = None,
) -> tuple[Pools, jax.Array, jax.Array]:
    """The new pools and activations, which the next step consumes, and an array to wait on: the
    stage's output if another host needs it, else one number."""
    bounds = shape.bounds
    batch = MicroBatch.view(packed, bounds)
    tokens = batch.tokens
    if last_tokens is not None:
        tokens = jnp.where(tokens < 0, last_tokens[~tokens], tokens)
    x = ends.enter(vocabulary.embed(ends, tokens)) if entering is None else entering
    if divided("stage"):
        onward = [(stage, stage + 1) for stage in range(lax.axis_size("stage") - 1)]
        passed = lax.ppermute(activations[: bounds.tokens], "stage", onward)
        x = jnp.where(lax.axis_index("stage") == 0, x, passed)

    parts = paged_runs(ends, stages, batch, page_tables, attention, num_pages, shape, slots)

    def run_layer(layer: DecoderLayer, index: Any, real: Any, xs: Any, pool: Pool) -> Any:
        pool = dict(pool)
        return [layer(x, p.context(pool, index, real)) for x, p in zip(xs, parts)], pool

    xs, pools = stages.run(run_layer, jnp.split(x, shape.num_parts), pools)
    x = jnp.concatenate(xs)
    activations = lax.dynamic_update_slice_in_dim(activations, x, 0, axis=0)
    return pools, activations, x if last_tokens is None else x[0].ravel()[:1]


@jax.named_scope("metadata")
def paged_runs(
    ends: Ends,
    stages: Stages,
    batch: MicroBatch,
    page_tables: jax.Array | None,
    attention: PagedAttention,
    num_pages: int,
    shape: StepShape,
    slots: RecurrentShape | None,
) -> list["PagedRun"]:
    """One for each part of the micro-batch."""
    size, runs = shape.bounds.tokens // shape.num_parts, []
    for ragged in batch.split(shape.num_parts):
        seated = None
        if page_tables is not None:
            by_seat = ragged._replace(page_table=page_tables)
            seated = RecurrentMetadata.of(by_seat, batch.seats, batch.committed_lens, size)
            ragged = ragged._replace(page_table=page_tables[batch.seats])  # dropped if unused
        sizes = size, num_pages, shape.bounds.page_size
        runs.append(PagedRun(ends, stages, attention, ragged, *sizes, seated, slots))
    return runs
