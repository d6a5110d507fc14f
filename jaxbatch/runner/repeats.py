"""Runs the steps that follow a plan's first: see `Plan.repeats`.

The host packs their decodes once. The device derives each step's arrays from the last, so a step
costs the host its launches, and no transfer.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.kernels.attention import BatchBounds
from jaxbatch.records import Capacity, Plan, Plans
from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.forward.forward_pass import ForwardPass, Queued
from jaxbatch.runner.forward.step import StepShape
from jaxbatch.runner.input_batch import MicroBatch, bucket_for, pack
from jaxbatch.runner.sample.metadata import next_rows, select_rows
from jaxbatch.runner.sample.sampler import Sampler
from jaxbatch.runner.sampled import Sampled


class Repeats:
    def __init__(
        self, programs: Programs, forward: ForwardPass, sampler: Sampler, capacity: Capacity
    ) -> None:
        self._run, self._spread = programs.run, programs.mesh.spread
        self._forward, self._sampler, self._capacity = forward, sampler, capacity

    def run(self, plans: Plans, first: Queued, sampled: Sampled) -> int:
        """Queue the steps behind the `first`, and add their draws to `sampled`. Returns their
        bucket."""
        counts = [np.array(plan.repeats, np.int32) for plan in plans]
        # Those with the most repeats come first, so that all who have ended are padding at the end.
        orders = [np.argsort(-own, kind="stable")[: np.count_nonzero(own)] for own in counts]
        bounds, size = self._sizes(max(map(len, orders)))
        packed, rows, left = self._blank(bounds, size)
        for replica, (plan, order) in enumerate(zip(plans, orders)):
            old = MicroBatch.view(first.packed[replica, 0], first.shape.bounds)
            _select(old, plan, order, MicroBatch.view(packed[replica, 0], bounds))
            rows[replica, 0] = select_rows(sampled.rows[replica], order, size, self._capacity)
            left[replica, 0, : len(order)] = counts[replica][order]

        forward, sampler = self._forward, self._sampler
        shape, state = StepShape(bounds), map(self._spread, (packed, rows, left))
        for going in (left[:, 0, :, None] > np.arange(left.max())).sum(1).T.tolist():
            batch, own, _ = state = self._advance(state, bounds)
            forward.queue(batch, shape, sampler.last_tokens)
            sampled.draws.append(sampler.draw(forward.activations, own, sampled.links))
            sampled.owners.append([order[:count] for order, count in zip(orders, going)])
        return bounds.tokens

    def warmup(self) -> Iterator[None]:
        capacity = self._capacity
        if capacity.max_repeats(capacity.max_num_seqs * capacity.num_replicas):
            counts = range(1, min(capacity.max_num_seqs, capacity.buckets[-1]) + 1)
            for bounds, size in dict.fromkeys(map(self._sizes, counts)):
                state = map(self._spread, self._blank(bounds, size))
                jax.block_until_ready(self._advance(state, bounds))
                yield

    def _sizes(self, num_chunks: int) -> tuple[BatchBounds, int]:
        bounds = self._forward.bounds(bucket_for(num_chunks, self._capacity.buckets))
        return bounds, self._sampler.size_for(num_chunks)

    def _blank(self, bounds: BatchBounds, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The arguments of `advance`, as padding."""
        nothing = (Plan(),) * self._capacity.num_replicas
        left = np.zeros((len(nothing), 1, max(bounds.tokens, size)), np.int32)
        return pack([nothing], bounds), self._sampler.pack(nothing, size)[:, None], left

    def _advance(self, state: Any, bounds: BatchBounds) -> Any:
        return self._run(advance, *state, bounds=bounds, max_num_seqs=self._capacity.max_num_seqs)


def _select(old: MicroBatch, plan: Plan, chosen: np.ndarray, new: MicroBatch) -> None:
    """Decodes of the `chosen` chunks' sequences, with the lengths that they had in `old`."""
    count, seats = len(chosen), np.array([chunk.seat for chunk in plan.chunks], np.int32)[chosen]
    new.tokens[:count], new.query_lens[:count] = ~seats, 1
    new.context_lens[:count], new.page_table[:count] = (
        old.context_lens[chosen],
        old.page_table[chosen],
    )
    if len(new.seats):
        new.seats[:count], new.committed_lens[:count] = seats, new.context_lens[:count]


def advance(
    packed: jax.Array,
    rows: jax.Array,
    left: jax.Array,  # [tokens or rows, whichever are more] the steps that each has still to go
    *,
    bounds: BatchBounds,
    max_num_seqs: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The same three for the next step."""

    def kept(values: jax.Array) -> jax.Array:
        return jnp.where(left[: len(values)] > 0, values, 0)

    batch = MicroBatch.view(packed, bounds)
    batch = batch._replace(
        tokens=kept(batch.tokens),
        query_lens=kept(batch.query_lens),
        context_lens=kept(batch.context_lens + 1),
        seats=kept(batch.seats),
        committed_lens=kept(batch.committed_lens + 1),
    )
    packed = jnp.concatenate([field.ravel() for field in batch])
    return packed, next_rows(rows, left[: len(rows)] > 0, max_num_seqs), left - 1
