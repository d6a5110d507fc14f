"""Launches steps on the devices, and reads their results later."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.config import EngineConfig
from jaxbatch.kernels.attention import BatchBounds
from jaxbatch.plan import Chunk, ChunkResult, Plan, Plans
from jaxbatch.runtime.packing import MicroBatch, bucket_for, pack
from jaxbatch.runtime.pools import PagedState
from jaxbatch.runtime.programs import Flat, Programs, enable_disk_cache
from jaxbatch.runtime.sampler import Sampled, Sampler
from jaxbatch.runtime.setup import Setup
from jaxbatch.runtime.step import StepShape, step


@dataclass(frozen=True)
class Launch:
    """A step that the devices are working on."""

    time: float  # of the launch, by `perf_counter`
    stages: tuple[Plans, ...]  # what each stage runs
    bucket: int  # 0 if the step only moves pages
    done: Any  # ready once the layers have run
    sampled: Sampled  # for the plans that leave the last stage

    @property
    def arrays(self) -> Any:
        """Ready once the whole step has run."""
        return self.done, self.sampled.tokens, self.sampled.scores, self.sampled.prompt_scores

    def read(self) -> list[tuple[Chunk, ChunkResult]]:
        """Wait for the devices. The results of the chunks that have passed through all stages."""
        jax.block_until_ready(self.done)
        return self.sampled.read()


class Runtime:
    depth = 2
    """How many steps to keep in flight: one running, and the next already queued behind it."""

    def __init__(self, setup: Setup, config: EngineConfig) -> None:
        if config.compilation_cache:
            enable_disk_cache()
        self.setup, self.capacity = setup, setup.capacity
        capacity, mesh = setup.capacity, setup.mesh
        self.programs = Programs(mesh)
        self._counters = dict.fromkeys(("scheduled_tokens", "padded_tokens", "overlapped_steps"), 0)
        overlaps = config.enable_prefill_overlap and mesh.sizes.shard > 1
        self._overlap_from = config.prefill_overlap_tokens if overlaps else None
        nothing = (Plan(),) * capacity.num_replicas
        self._pipeline = deque([nothing] * capacity.num_stages, capacity.num_stages)  # by stage

        ends, stages = setup.loader.load(setup.described)
        self._ends, self._stages = Flat.of(ends), Flat.of(stages)
        shapes = stages.pool_shapes(capacity.num_pages, capacity.page_size, setup.dtype, mesh.sizes)
        self._state = PagedState(self.programs, shapes, capacity.num_pages)
        tokens = jax.ShapeDtypeStruct(capacity.buckets[-1:], jnp.int32)
        self._activations = mesh.zeros(jax.eval_shape(lambda e, t: e.embed(t), ends, tokens))
        self._sampler = Sampler(
            self.programs,
            self._ends,
            capacity.num_seats,
            setup.source.config.vocab_size,
            config.max_logprobs,
            config.logprobs_mode == "processed_logprobs",
        )

    def launch(self, plans: Plans) -> Launch:
        """Queue a step without waiting for it: `plans` enter, and the others move on a stage."""
        now = time.perf_counter()
        self._pipeline.appendleft(plans)
        stages = tuple(self._pipeline)
        lanes = {(r, s): plan for s, held in enumerate(stages) for r, plan in enumerate(held)}
        self._state.move({lane: plan.moves for lane, plan in lanes.items() if plan.moves})

        bucket, done = 0, None
        if any(counts := [plan.num_tokens for plan in lanes.values()]):
            bucket = bucket_for(max(counts), self.capacity.buckets)
            entering = sum(plan.num_tokens for plan in plans)
            self._counters["scheduled_tokens"] += entering
            self._counters["padded_tokens"] += bucket * len(plans) - entering
            all_prefill = all(c.is_prefill for plan in lanes.values() for c in plan.chunks)
            packed = pack(stages, bounds := self.bounds(bucket))
            shape = self._shape(packed, bounds, self._splits(bucket)[-1] if all_prefill else 1)
            self._counters["overlapped_steps"] += shape.num_parts > 1
            done = self._step(packed, shape)
        sampled = self._sampler.sample(self._activations, stages[-1])
        return Launch(now, stages, bucket, done, sampled)

    def warmup(self) -> Iterator[None]:
        """Compile and run every program on padding, which changes no state. Yields between them."""
        self._state.warmup(with_host=self.capacity.num_host_pages > 0)
        for bounds in map(self.bounds, self.capacity.buckets):
            packed = pack([(Plan(),)], bounds)
            for num_parts in self._splits(bounds.tokens):
                for work in self.setup.attention.work_sizes(_part_of(bounds, num_parts)):
                    self._step(packed, StepShape(bounds, work, num_parts), idle=True)
                    yield
        yield from self._sampler.warmup(self._activations)

    def close(self) -> None:
        """Free the devices' memory now, whoever still refers to this object."""
        self._state.close()
        held = (self._ends.leaves, self._stages.leaves, self._activations)
        for array in jax.tree.leaves((held, self._sampler.last_tokens, self._sampler.tables)):
            array.delete()

    def stats(self) -> dict[str, int]:
        return self._counters | {
            "compilations": len(self.programs.compiled),
            "num_pages": self.capacity.num_pages * self.capacity.num_replicas,
            "offloaded_bytes": self._state.offloaded_bytes,
            "fetched_bytes": self._state.fetched_bytes,
        }

    def bounds(self, bucket: int) -> BatchBounds:
        capacity = self.capacity
        max_context = min(capacity.max_model_len, capacity.num_pages * capacity.page_size)
        return BatchBounds(bucket, min(bucket, capacity.num_seats), capacity.page_size, max_context)

    def _splits(self, bucket: int) -> tuple[int, ...]:
        halves = self._overlap_from is not None and bucket >= self._overlap_from and bucket % 2 == 0
        return (1, 2) if halves else (1,)

    def _shape(self, packed: np.ndarray, bounds: BatchBounds, num_parts: int) -> StepShape:
        work = max(
            self.setup.attention.work_size(_part_of(bounds, num_parts), *part[:2])
            for lane in packed.reshape(-1, packed.shape[-1])
            for part in MicroBatch.view(lane, bounds).split(num_parts)
        )
        return StepShape(bounds, work, num_parts)

    def _step(self, packed: np.ndarray, shape: StepShape, idle: bool = False) -> jax.Array:
        """An `idle` step leaves alone the micro-batches that are between stages."""
        activations = self._activations
        if idle:
            activations = self.setup.mesh.zeros(activations.addressable_data(0))
        self._state.pools, activations, done = self.programs.run(
            step,
            self._ends,
            self._stages,
            self._state.pools,
            activations,
            self._sampler.last_tokens,
            self.setup.mesh.spread(packed),
            donate=(2, 3),
            attention=self.setup.attention,
            num_pages=self.capacity.num_pages,
            shape=shape,
        )
        if idle:
            return done.block_until_ready()
        self._activations = activations
        return done


def _part_of(bounds: BatchBounds, num_parts: int) -> BatchBounds:
    return bounds._replace(tokens=bounds.tokens // num_parts)
