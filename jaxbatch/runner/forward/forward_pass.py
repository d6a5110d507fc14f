"""A mesh's weights and pools, and the step that runs plans through them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbatch.kernels.attention import BatchBounds
from jaxbatch.records import Plan, Plans
from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.forward.step import StepShape, step
from jaxbatch.runner.input_batch import bucket_for, pack, step_parts
from jaxbatch.runner.kv_cache.cache import KVCache
from jaxbatch.runner.setup import Setup
from jaxbatch.runner.weights.device_weights import DeviceWeights


class Queued(NamedTuple):
    packed: np.ndarray
    shape: StepShape
    done: jax.Array  # to wait on, as `step` returns it


class ForwardPass:
    """`last_tokens` is the array in which a step looks up the tokens that the host has not read.
    It is None if another host samples."""

    def __init__(self, setup: Setup, programs: Programs, overlap_from: int | None = None) -> None:
        """`overlap_from`: the smallest bucket of prefill that runs as two halves."""
        self._setup, self._programs, self._overlap_from = setup, programs, overlap_from
        self._capacity = capacity = setup.capacity
        # The pools come first. They need the largest pieces of memory, and weights fit anywhere.
        self.state = KVCache(setup, programs)
        self.weights = DeviceWeights(setup)
        self.ends, self.stages = self.weights.ends, self.weights.stages
        self.activations = setup.mesh.zeros(self._boundary(capacity.buckets[-1]))

    def run(
        self,
        stages: Sequence[Plans],
        last_tokens: jax.Array | None,
        received: Sequence[np.ndarray] = (),
    ) -> Queued:
        """Queue the chunks of each stage's plans."""
        plans = [plan for held in stages for plan in held]
        bucket = bucket_for(max(plan.num_tokens for plan in plans), self._capacity.buckets)
        all_prefill = all(chunk.is_prefill for plan in plans for chunk in plan.chunks)
        if self.state.tables:
            lanes = {(r, s): plan for s, held in enumerate(stages) for r, plan in enumerate(held)}
            self.state.tables.update(lanes)
        packed = pack(stages, bounds := self.bounds(bucket))
        shape = StepShape(bounds, step_parts(bucket, self._overlap_from)[-1] if all_prefill else 1)
        done = self.queue(self._setup.mesh.spread(packed), shape, last_tokens, received)
        return Queued(packed, shape, done)

    def queue(
        self,
        batch: Any,
        shape: StepShape,
        last_tokens: jax.Array | None,
        received: Sequence[np.ndarray] = (),
    ) -> jax.Array:
        """`batch` is a packed array that has been spread."""
        self.activations, done = self._step(batch, shape, self.activations, last_tokens, received)
        return done

    def warmup(self, last_tokens: jax.Array | None) -> Iterator[None]:
        for bounds in map(self.bounds, self._capacity.buckets):
            batch = self._setup.mesh.spread(pack([(Plan(),)], bounds))
            for num_parts in step_parts(bounds.tokens, self._overlap_from):
                # Not the real activations: a micro-batch may be waiting in them.
                spare = self._setup.mesh.zeros(self._boundary(self._capacity.buckets[-1]))
                shape = StepShape(bounds, num_parts)
                jax.block_until_ready(self._step(batch, shape, spare, last_tokens, ()))
                yield

    def sleep(self, weights_too: bool) -> None:
        self.state.free()
        self.activations.delete()
        if weights_too:
            self.weights.park()

    def wake_up(self) -> None:
        """With empty pools."""
        self.sleep(weights_too=False)  # what an attempt that ran out of memory has left
        self.state.allocate()
        self.weights.restore()
        self.activations = self._setup.mesh.zeros(self._boundary(self._capacity.buckets[-1]))

    def close(self) -> None:
        self.sleep(weights_too=False)
        self.weights.close()

    def bounds(self, bucket: int) -> BatchBounds:
        capacity = self._capacity
        max_context = min(capacity.max_model_len, capacity.num_pages * capacity.page_size)
        sequences = min(bucket, capacity.max_num_seqs)
        kind = capacity.branching, capacity.has_slots
        return BatchBounds(bucket, sequences, capacity.page_size, max_context, *kind)

    def _boundary(self, *leading: int) -> Any:
        return jax.ShapeDtypeStruct((*leading, *self._setup.boundary), self._setup.dtype)

    def _step(
        self,
        batch: Any,
        shape: StepShape,
        activations: jax.Array,
        last_tokens: jax.Array | None,
        received: Sequence[np.ndarray],
    ) -> tuple[jax.Array, jax.Array]:
        mesh, entering = self._setup.mesh, None
        if not self._setup.embeds:
            like = self._boundary(self._capacity.num_replicas, 1, shape.bounds.tokens)
            padded = np.zeros(like.shape, like.dtype)
            for replica, rows in enumerate(received):
                padded[replica, 0, : len(rows)] = rows
            entering = mesh.spread(padded)
        self.state.pools, activations, done = self._programs.run(
            step,
            self.ends,
            self.stages,
            self.state.pools,
            activations,
            last_tokens,
            entering,
            batch,
            self.state.tables and self.state.tables.array,
            donate=(2, 3),
            attention=self._setup.attention,
            num_pages=self._capacity.num_pages,
            shape=shape,
            slots=self._setup.slot_shape,
        )
        return activations, done
