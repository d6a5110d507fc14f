"""Runs the model's predictor (MTP) after each sampling, and drafts with it.

The predictor is one more layer of the last stage, with pages and slots like any other. At each
position it takes the last layer's output and the *next* token, and guesses the token after that.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbatch.kernels import sampling
from jaxbatch.layers.embedding import EmbeddingAndHead as Ends
from jaxbatch.records import Chunk, Plan, Plans
from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.forward import vocabulary
from jaxbatch.runner.forward.forward_pass import ForwardPass
from jaxbatch.runner.forward.stages import Pools, Stages
from jaxbatch.runner.forward.step import StepShape, paged_runs
from jaxbatch.runner.input_batch import MicroBatch, bucket_for, bucket_sizes, pack
from jaxbatch.runner.mesh import from_all_replicas
from jaxbatch.runner.sample import ops
from jaxbatch.runner.sample.metadata import Rows, pack_rows
from jaxbatch.runner.sample.sampler import readable
from jaxbatch.runner.sampled import Drawn, Guesses
from jaxbatch.runner.setup import Setup


class Tips(NamedTuple):
    """Where the predictor stands in each chunk's sequence. Each is [seats, ...], in their order."""

    hidden: jax.Array  # its output
    positions: jax.Array


class MtpProposer:
    def __init__(self, setup: Setup, programs: Programs, forward: ForwardPass) -> None:
        self._setup, self._run, self._forward = setup, programs.run, forward
        self._mesh, self._capacity = setup.mesh, setup.capacity
        self._sizes = bucket_sizes(setup.capacity.max_num_seqs, setup.capacity.buckets[0])

    def run(self, plans: Plans, drawn: Drawn | None) -> Guesses:
        """Queue the work for the plans that have just left the last stage."""
        if not (chunks := [chunk for plan in plans for chunk in plan.chunks]):
            return []
        bucket = bucket_for(max(plan.num_tokens for plan in plans), self._capacity.buckets)
        tips = self._absorb(plans, drawn, bucket)
        size = bucket_for(max(len(plan.chunks) for plan in plans), self._sizes)
        random = any(chunk.request.params.temperature > 0 for chunk in chunks)
        return self._draft(plans, tips, size, max(chunk.ahead for chunk in chunks), random)

    def warmup(self, drawn: Iterator[Drawn]) -> Iterator[None]:
        """`drawn`: padding, in each of the sampler's sizes."""
        nothing = (Plan(),) * self._capacity.num_replicas
        for each in drawn:
            self._absorb(nothing, each, self._capacity.buckets[0])
            yield
        for bucket in self._capacity.buckets:
            tips = jax.block_until_ready(self._absorb(nothing, None, bucket))
            yield
        for size in self._sizes:
            for random in (False, True):
                jax.block_until_ready(self._draft(nothing, tips, size, 2, random))
                yield

    def _absorb(self, plans: Plans, drawn: Drawn | None, bucket: int) -> Tips:
        capacity = self._capacity
        known = self._spread(
            [[t for c in p.chunks for t in (*c.tokens[1:], c.following)] for p in plans],
            capacity.buckets[-1],
        )
        following = known
        if drawn:
            following = self._run(with_sampled, known, *drawn, max_num_seqs=capacity.max_num_seqs)
        counts = self._spread(
            [[len(c.tree) for c in p.chunks] for p in plans], capacity.max_num_seqs
        )
        inputs = self._forward.activations, following, known, counts
        return self._layer(absorb, plans, bucket, *inputs, max_drafts=capacity.max_drafts)

    def _draft(self, plans: Plans, tips: Tips, size: int, depth: int, random: bool) -> Guesses:
        if not depth:
            return []
        plans = tuple(Plan(tuple(map(_one_token, plan.chunks))) for plan in plans)
        vocab_size = self._setup.model.ends.vocab_size
        rows = np.stack([pack_rows(p.chunks, size, self._capacity, vocab_size) for p in plans])
        packed, guesses = self._mesh.spread(rows[:, None]), []
        for number in range(1, depth + 1):
            tokens, found = self._run(guess, self._forward.ends, tips, packed, random=random)
            guesses.append(readable(found))
            if number < depth:
                going = self._spread([[c.ahead > number for c in p.chunks] for p in plans], size)
                tips = self._layer(advance, plans, size, tips, tokens, going)
        return guesses

    def _layer(self, program: Any, plans: Plans, size: int, *inputs: Any, **static: Any) -> Tips:
        forward, state = self._forward, self._forward.state
        layout = Layout(
            self._setup.attention,
            self._capacity.num_pages,
            StepShape(forward.bounds(size)),
            self._setup.slot_shape,
        )
        batch = self._mesh.spread(pack([plans], layout.shape.bounds))
        held = forward.ends, forward.stages, state.pools, batch, state.tables and state.tables.array
        state.pools, tips = self._run(program, *held, *inputs, donate=(2,), layout=layout, **static)
        return tips

    def _spread(self, by_replica: list[list[Any]], size: int) -> Any:
        padded = np.zeros((len(by_replica), 1, size), np.int32)
        for row, values in zip(padded, by_replica):
            row[0, : len(values)] = values
        return self._mesh.spread(padded)


def _one_token(chunk: Chunk) -> Chunk:
    """It stands for each further draft. Only the device knows its token and its position."""
    return chunk._replace(tokens=(0,), samples=True, tree=(), accepted=(), num_speculative=0)


class Layout(NamedTuple):
    """The static arguments of `paged_runs`."""

    attention: Any
    num_pages: int
    shape: StepShape
    slots: Any


def with_sampled(
    known: jax.Array, tokens: jax.Array, packed: jax.Array, *, max_num_seqs: int
) -> jax.Array:
    """The token after each of a micro-batch's: the one sampled there, or else the `known` one."""
    rows = Rows.view(packed)
    index = jnp.where(rows.seat < max_num_seqs, rows.token_index, len(known))
    return known.at[index].set(tokens[lax.axis_index("data")], mode="drop")


def absorb(
    ends: Ends,
    stages: Stages,
    pools: Pools,
    packed: jax.Array,
    tables: jax.Array | None,
    activations: jax.Array,  # [largest bucket, *boundary]
    following: jax.Array,  # [largest bucket]
    known: jax.Array,  # the same, with drafts in place of what was sampled
    num_drafts: jax.Array,  # [seats] of each chunk
    *,
    layout: Layout,
    max_drafts: int,
) -> tuple[Pools, Tips]:
    """Runs every token of the micro-batch. A tip is at the last one that was accepted."""
    batch, size = MicroBatch.view(packed, layout.shape.bounds), layout.shape.bounds.tokens
    inputs = following[:size], ends.leave(activations[:size])
    hidden, pools = _predict(ends, stages, pools, batch, tables, layout, *inputs, True)

    spare = len(num_drafts) - len(batch.query_lens)
    roots, positions = (
        jnp.pad(x, (0, spare)) - 1 - num_drafts
        for x in (batch.query_lens.cumsum(), batch.context_lens)
    )
    depths = jnp.arange(max_drafts)
    right = (following == known)[roots[:, None] + depths] & (depths < num_drafts[:, None])
    accepted = jnp.cumprod(right, axis=1, dtype=jnp.int32).sum(1)
    return pools, Tips(vocabulary.from_last_stage(hidden[roots + accepted]), positions + accepted)


def guess(ends: Ends, tips: Tips, packed: jax.Array, *, random: bool) -> tuple[jax.Array, Any]:
    """Drafts [rows], and for the host the same with their confidences. The noise is the model's."""
    rows, shards = Rows.view(packed), vocabulary.shards()
    logits = vocabulary.head(ends, tips.hidden[: len(packed)])
    if random:
        logits /= jnp.where(rows.temperature > 0, rows.temperature, 1)[:, None]
        logits = ops.with_noise(logits, rows._replace(position=tips.positions[: len(packed)] + 2))
    tokens = sampling.argmax(logits, shards)
    total = shards.sum(jnp.exp(logits - shards.max(logits.max(1, keepdims=True))).sum(1))
    return tokens, from_all_replicas((tokens, jnp.nan_to_num(1 / total)))


def advance(
    ends: Ends,
    stages: Stages,
    pools: Pools,
    packed: jax.Array,
    tables: jax.Array | None,
    tips: Tips,
    tokens: jax.Array,  # [rows] the drafts
    going: jax.Array,  # [rows] whether the sequence wants another, and has pages for it
    *,
    layout: Layout,
) -> tuple[Pools, Tips]:
    size, positions = len(tokens), tips.positions + 1
    batch = MicroBatch.view(packed, layout.shape.bounds)
    batch = batch._replace(context_lens=(positions[:size] + 1) * batch.query_lens)
    inputs = tokens, tips.hidden[:size]
    hidden, pools = _predict(ends, stages, pools, batch, tables, layout, *inputs, going > 0)
    return pools, Tips(tips.hidden.at[:size].set(vocabulary.from_last_stage(hidden)), positions)


def _predict(
    ends: Ends,
    stages: Stages,
    pools: Pools,
    batch: MicroBatch,
    tables: jax.Array | None,
    layout: Layout,
    tokens: jax.Array,  # [tokens]
    hidden: jax.Array,  # [tokens, width]
    writes: jax.Array | bool,
) -> tuple[jax.Array, Pools]:
    (run,) = paged_runs(ends, stages, batch, tables, *layout)
    embedded = vocabulary.embed(ends, tokens)

    def run_layer(layer: Any, index: Any, real: Any, x: jax.Array, pool: Any) -> Any:
        pool = dict(pool)
        return layer(embedded, x, run.context(pool, index, real & writes)), pool

    return stages.run_extra(run_layer, hidden, pools)
