"""Runs the model's multi-token prediction (MTP) layer after each sampling, and drafts with it.

That is one more layer of the last stage, with a KV cache like any other. At each position it takes
the last layer's output and the *next* token, and guesses the token after that.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbatch.kernels import sampling
from jaxbatch.layers.embedding import EmbeddingAndHead
from jaxbatch.records import REJECTED, Decodes, SamplingFlags, SchedulerOutput, Step
from jaxbatch.runner.buckets import bucket_for, bucket_sizes
from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.forward import vocabulary
from jaxbatch.runner.forward.forward_pass import ForwardPass
from jaxbatch.runner.forward.stages import Pools, Stages
from jaxbatch.runner.forward.step import paged_runs
from jaxbatch.runner.input_batch import BatchShape, StepInputs, Tables
from jaxbatch.runner.mesh import from_all_replicas
from jaxbatch.runner.sample import ops
from jaxbatch.runner.sample.metadata import SamplingMetadata
from jaxbatch.runner.setup import Setup


class Tips(NamedTuple):
    """Where the MTP layer stands in each sequence of a micro-batch, in their order."""

    hidden: jax.Array  # [most sequences, width] its output
    positions: jax.Array  # [most sequences]


class MtpProposer:
    def __init__(self, setup: Setup, programs: Programs, forward: ForwardPass) -> None:
        self._run, self._forward = programs.run, forward
        self._mesh, self._capacity = setup.mesh, (capacity := setup.capacity)
        most = min(capacity.max_num_seqs, capacity.buckets[-1])
        self._sizes = bucket_sizes(most, capacity.buckets[0])
        no_tokens = np.zeros((1, 1, capacity.num_replicas, capacity.max_sampled), np.int32)
        self._no_tokens = self._mesh.spread(no_tokens)

    def propose(self, step: Step, tokens: jax.Array | None) -> list[jax.Array]:
        """Queue the work for the micro-batches that have just sampled `tokens`. Returns the drafts
        [replicas, sequences] of each depth."""
        if not (count := max(output.num_sequences for output in step)):
            return []
        bucket = bucket_for(max(output.num_tokens for output in step), self._capacity.buckets)
        tips = self._extend(step, self._no_tokens if tokens is None else tokens, bucket)
        depth = max((chunk.num_predicted for output in step for chunk in output.chunks), default=0)
        random = any(output.sampling_flags & SamplingFlags.RANDOM for output in step)
        return self._draft(step, tips, bucket_for(count, self._sizes), depth, random)

    def warmup(self) -> Iterator[None]:
        nothing = (SchedulerOutput(),) * self._capacity.num_replicas
        for bucket in self._capacity.buckets:
            tips = jax.block_until_ready(self._extend(nothing, self._no_tokens, bucket))
            yield
        for size in self._sizes:
            for random in (False, True):
                jax.block_until_ready(self._draft(nothing, tips, size, 2, random))
                yield

    def _extend(self, step: Step, tokens: jax.Array, bucket: int) -> Tips:
        shape = BatchShape(self._capacity, bucket)
        upload = self._upload(tuple(map(_following, step)), shape)
        return self._layer(draft_extend, shape, upload, self._forward.activations, tokens)

    def _draft(self, step: Step, tips: Tips, size: int, depth: int, random: bool) -> list[Any]:
        forward, shape, drafts = self._forward, BatchShape(self._capacity, size), []
        for number in range(1, depth + 1):
            upload = self._upload(tuple(_one_each(output, number) for output in step), shape)
            held = forward.ends, forward.batch.tables, upload
            drafts.append(self._run(guess, *held, tips, shape=shape, random=random))
            if number < depth:
                tips = self._layer(draft_decode, shape, upload, tips, drafts[-1])
        return drafts

    def _layer(self, program: Any, shape: BatchShape, *inputs: Any) -> Tips:
        forward = self._forward
        held = forward.ends, forward.stages, forward.kv_cache.pools, forward.batch.tables
        forward.kv_cache.pools[:], tips = self._run(
            program, *held, *inputs, donate=(2,), shape=shape, **forward.backends
        )
        return tips

    def _upload(self, step: Step, shape: BatchShape) -> Any:
        return self._forward.batch.pack([step], shape)


def _following(output: SchedulerOutput) -> SchedulerOutput:
    """With each token replaced by the next. The device fills in those that it has sampled."""
    chunks = [
        chunk._replace(tokens=[*chunk.tokens[1:], chunk.following]) for chunk in output.chunks
    ]
    return replace(output, chunks=chunks)


def _one_each(output: SchedulerOutput, depth: int) -> SchedulerOutput:
    """A decode for each sequence. Only the device knows its token and position, so in the token's
    place is whether the sequence wants a deeper draft, and has pages for it."""
    rows = np.array([*output.decodes.rows, *(chunk.row for chunk in output.chunks)], np.intp)
    goes_on = [0] * len(output.decodes.rows) + [c.num_predicted > depth for c in output.chunks]
    return SchedulerOutput(decodes=Decodes(rows, np.ones_like(rows), np.array(goes_on, np.intp)))


def draft_extend(
    ends: EmbeddingAndHead,
    stages: Stages,
    pools: Pools,
    tables: Tables,
    packed: jax.Array,  # see `_following`
    activations: jax.Array,  # [largest bucket, *boundary]
    tokens: jax.Array,  # [replicas, most sampled] from the sampler
    *,
    shape: BatchShape,
    **backends: Any,
) -> tuple[Pools, Tips]:
    """Runs every token of the micro-batch. A tip is at the last one that was accepted."""
    inputs, capacity = StepInputs.view(packed, shape), shape.capacity
    rows, token_index = inputs.sampled[:2]
    index = jnp.where(rows < capacity.max_num_seqs, token_index, shape.tokens)
    following = inputs.tokens.at[index].set(
        tokens[lax.axis_index("data"), : len(index)], mode="drop"
    )
    (run,) = paged_runs(ends, stages, inputs, tables, shape, **backends)
    hidden = ends.leave(activations[: shape.tokens])
    hidden, pools = _predict(ends, stages, pools, run, jnp.maximum(following, 0), hidden, True)

    lasts, rejected = inputs.query_lens.cumsum() - 1, (following == REJECTED).cumsum()
    back = jnp.diff(rejected[lasts], prepend=0)  # a chain's rejected drafts are at its end
    spare = 0, min(capacity.max_num_seqs, capacity.buckets[-1]) - len(lasts)
    tips, positions = (jnp.pad(x - back, spare) for x in (lasts, inputs.context_lens - 1))
    return pools, Tips(vocabulary.from_last_stage(hidden[tips]), positions)


def guess(
    ends: EmbeddingAndHead,
    tables: Tables,
    packed: jax.Array,
    tips: Tips,
    *,
    shape: BatchShape,
    random: bool,
) -> jax.Array:  # [replicas, sequences]
    """A draft for each sequence, with the noise that the model will have at that position."""
    logits = vocabulary.head(ends, tips.hidden[: shape.tokens])
    if random:
        sampled = StepInputs.view(packed, shape).sampled
        metadata = SamplingMetadata.view(
            SamplingMetadata.pack(sampled, tables.sampling, shape.tokens)
        )._replace(position=tips.positions[: shape.tokens] + 2)
        logits /= jnp.where(metadata.temperature > 0, metadata.temperature, 1)[:, None]
        logits = ops.with_noise(logits, metadata)
    return from_all_replicas(sampling.argmax(logits, vocabulary.shards()))


def draft_decode(
    ends: EmbeddingAndHead,
    stages: Stages,
    pools: Pools,
    tables: Tables,
    packed: jax.Array,  # see `_one_each`
    tips: Tips,
    drafts: jax.Array,  # [replicas, sequences]
    *,
    shape: BatchShape,
    **backends: Any,
) -> tuple[Pools, Tips]:
    inputs, size, positions = StepInputs.view(packed, shape), shape.tokens, tips.positions + 1
    lens = (positions[:size] + 1) * inputs.query_lens
    inputs = inputs._replace(context_lens=lens, committed_lens=lens)
    (run,) = paged_runs(ends, stages, inputs, tables, shape, **backends)
    own = drafts[lax.axis_index("data")], tips.hidden[:size], inputs.tokens > 0
    hidden, pools = _predict(ends, stages, pools, run, *own)
    return pools, Tips(tips.hidden.at[:size].set(vocabulary.from_last_stage(hidden)), positions)


def _predict(
    ends: EmbeddingAndHead,
    stages: Stages,
    pools: Pools,
    run: Any,  # from `paged_runs`
    tokens: jax.Array,  # [tokens]
    hidden: jax.Array,  # [tokens, width]
    writes: jax.Array | bool,
) -> tuple[jax.Array, Pools]:
    embedded = vocabulary.embed(ends, tokens)

    def run_layer(layer: Any, index: Any, real: Any, x: jax.Array, pool: Any) -> Any:
        pool = dict(pool)
        return layer(embedded, x, run.context(layer, pool, index, real & writes)), pool

    return stages.run_extra(run_layer, hidden, pools)
