"""A mesh's weights, KV cache and persistent batch, and the launch of the forward pass over them."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxbatch.records import SchedulerOutput, Step
from jaxbatch.runner.buckets import bucket_for, step_parts
from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.forward.step import forward
from jaxbatch.runner.input_batch import BatchShape, InputBatch
from jaxbatch.runner.kv_cache.pools import KVCache
from jaxbatch.runner.setup import Setup
from jaxbatch.runner.weights.device_weights import DeviceWeights


class ForwardPass:
    """`last_tokens` is the array in which it looks up the tokens of decodes. It is None if another
    host samples."""

    def __init__(self, setup: Setup, programs: Programs, overlap_from: int | None = None) -> None:
        """`overlap_from`: the smallest bucket of prefill that runs as two halves."""
        self._setup, self._programs, self._overlap_from = setup, programs, overlap_from
        self._capacity = setup.capacity
        self.backends: dict[str, Any] = {"attention": setup.attention, "hybrid": setup.hybrid}
        # The pools come first. They need the largest pieces of memory, and weights fit anywhere.
        self.kv_cache = KVCache(setup, programs)
        self.weights = DeviceWeights(setup)
        self.ends, self.stages = self.weights.ends, self.weights.stages
        self.batch = InputBatch(programs, setup.capacity)
        self.activations = self._no_activations()
        self.sampling_metadata: Any = None  # as the last launch has left it
        self.routing: Any = None  # the same; see `routing.gathered`

    def run(
        self,
        stages: Sequence[Step],
        last_tokens: jax.Array | None,
        received: Sequence[np.ndarray] = (),
    ) -> tuple[BatchShape, jax.Array]:
        """Queue each stage's micro-batches. Also returns the fourth result of `forward`."""
        outputs = [output for step in stages for output in step]
        bucket = bucket_for(max([output.num_tokens for output in outputs]), self._capacity.buckets)
        parts = step_parts(bucket, self._overlap_from)[-1]
        if parts > 1 and not all(map(_is_prefill, outputs)):
            parts = 1
        shape = BatchShape(self._capacity, bucket, parts)
        self.activations, done = self._launch(
            stages, shape, self.activations, last_tokens, received
        )
        return shape, done

    def warmup(self, last_tokens: jax.Array | None) -> Iterator[None]:
        self.batch.write([])
        for bucket in self._capacity.buckets:
            for parts in step_parts(bucket, self._overlap_from):
                # Not the real activations: a micro-batch may be waiting in them.
                shape, spare = BatchShape(self._capacity, bucket, parts), self._no_activations()
                done = self._launch([(SchedulerOutput(),)], shape, spare, last_tokens, ())
                jax.block_until_ready(done)
                yield

    def sleep(self, weights_too: bool) -> None:
        self.kv_cache.free()
        self.batch.free()
        self.activations.delete()
        self.sampling_metadata = self.routing = None
        if weights_too:
            self.weights.offload()

    def wake_up(self) -> None:
        """With empty pools."""
        self.sleep(weights_too=False)  # what an attempt that ran out of memory has left
        self.kv_cache.allocate()
        self.weights.restore()
        self.batch.allocate()
        self.activations = self._no_activations()

    def close(self) -> None:
        self.sleep(weights_too=False)
        self.weights.close()

    def _no_activations(self) -> jax.Array:
        shape = self._capacity.buckets[-1], *self._setup.boundary
        return self._setup.mesh.zeros(jax.ShapeDtypeStruct(shape, self._setup.dtype))

    def _launch(
        self,
        stages: Sequence[Step],
        shape: BatchShape,
        activations: jax.Array,
        last_tokens: jax.Array | None,
        received: Sequence[np.ndarray],
    ) -> tuple[jax.Array, jax.Array]:
        setup, entering = self._setup, None
        if not setup.embeds:
            padded = np.zeros((len(stages[0]), 1, shape.tokens, *setup.boundary), setup.dtype)
            for replica, rows in enumerate(received):
                padded[replica, 0, : len(rows)] = rows
            entering = setup.mesh.spread(padded)
        upload = self.batch.upload(stages, shape)
        pools = self.kv_cache.pools
        pools[:], activations, self.batch.tables, done, self.routing = self._programs.run(
            forward,
            self.ends,
            self.stages,
            pools,
            activations,
            self.batch.tables,
            last_tokens,
            entering,
            upload,
            donate=(2, 3, 4),
            shape=shape,
            **self.backends,
        )
        self.sampling_metadata = None if last_tokens is None else done
        return activations, done


def _is_prefill(output: SchedulerOutput) -> bool:
    return not len(output.decodes.rows) and all(chunk.is_prefill for chunk in output.chunks)
