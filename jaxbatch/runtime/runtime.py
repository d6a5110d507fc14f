"""Launches steps on the devices without waiting for them."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import jax
import numpy as np

from jaxbatch.config import EngineConfig
from jaxbatch.kernels.attention import BatchBounds
from jaxbatch.plan import Plan, Plans
from jaxbatch.runtime.launch import Launch, Passage
from jaxbatch.runtime.mesh import Place
from jaxbatch.runtime.packing import MicroBatch, bucket_for, pack
from jaxbatch.runtime.pools import PagedState
from jaxbatch.runtime.programs import Flat, Programs, enable_disk_cache
from jaxbatch.runtime.sampler import Sampler
from jaxbatch.runtime.setup import Setup
from jaxbatch.runtime.step import StepShape, step


class Runtime:
    """A range of layers on a mesh. The first range has the embedding, and the last the head."""

    depth = 2
    """How many steps to keep in flight: one running, and the next already queued behind it."""

    def __init__(self, setup: Setup, config: EngineConfig) -> None:
        if config.compilation_cache:
            enable_disk_cache()
        self.setup, self.capacity = setup, setup.capacity
        capacity, mesh = setup.capacity, setup.mesh
        self.micro_batches = capacity.num_stages
        self.programs = Programs(mesh)
        self._counters = dict.fromkeys(("scheduled_tokens", "padded_tokens", "overlapped_steps"), 0)
        overlaps = config.enable_prefill_overlap and mesh.sizes.shard > 1
        self._overlap_from = config.prefill_overlap_tokens if overlaps else None
        self._pipeline: deque[Passage] = deque(maxlen=capacity.num_stages)  # by stage
        self.clear()

        ends, stages = setup.loader.load(setup.described)
        self._ends, self._stages = Flat.of(ends), Flat.of(stages)
        shapes = stages.pool_shapes(capacity.num_pages, capacity.page_size, setup.dtype, mesh.sizes)
        self._state = PagedState(self.programs, shapes, capacity.num_pages, setup.page_layout)
        self._activations = mesh.zeros(self._boundary(capacity.buckets[-1]))
        self._sampler = None
        if setup.samples:
            self._sampler = Sampler(
                self.programs,
                self._ends,
                capacity.num_seats,
                setup.source.config.vocab_size,
                config.max_logprobs,
                config.logprobs_mode == "processed_logprobs",
            )

    def ready(self) -> bool:
        return True

    def launch(self, plans: Plans, activations: Sequence[np.ndarray] = ()) -> Launch:
        """Queue a step: `plans` enter, and the others move on a stage.

        Without the embedding, each plan comes with its `activations` [tokens, width].
        """
        now = time.perf_counter()
        self._pipeline.appendleft(Passage.of(plans))
        stages = tuple(passage.plans for passage in self._pipeline)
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
            self._activations, done = self._step(packed, shape, self._activations, activations)

        for pages in zip_longest(*(plan.exports for plan in lanes.values())):
            self._export({lane: page for lane, page in zip(lanes, pages) if page is not None})
        sampled = self._sampler.sample(self._activations, stages[-1]) if self._sampler else None
        outputs = () if self._sampler or done is None else self._outputs(done)
        return Launch(now, stages, bucket, done, sampled, outputs, self._pipeline[-1].exported)

    def clear(self) -> None:
        """Forget the micro-batches that are between stages."""
        nothing = Passage.of((Plan(),) * self.capacity.num_replicas)
        self._pipeline.extend([nothing] * self.capacity.num_stages)

    def warmup(self) -> Iterator[None]:
        """Compile and run every program on padding, which changes no state. Yields between them."""
        self._state.warmup(with_host=self.setup.moves_pages)
        for bounds in map(self.bounds, self.capacity.buckets):
            packed = pack([(Plan(),)], bounds)
            for num_parts in self._splits(bounds.tokens):
                for work in self.setup.attention.work_sizes(_part_of(bounds, num_parts)):
                    # Not the real activations: a micro-batch may be waiting in them.
                    spare = self.setup.mesh.zeros(self._boundary(self.capacity.buckets[-1]))
                    shape = StepShape(bounds, work, num_parts)
                    jax.block_until_ready(self._step(packed, shape, spare, ()))
                    yield
        if self._sampler:
            yield from self._sampler.warmup(self._activations)

    def close(self) -> None:
        """Free the devices' memory now, whoever still refers to this object."""
        self._state.close()
        seats = self._sampler and (self._sampler.last_tokens, self._sampler.tables)
        held = (self._ends.leaves, self._stages.leaves, self._activations, seats)
        for array in jax.tree.leaves(held):
            array.delete()

    def stats(self) -> dict[str, int]:
        return self._counters | {
            "compilations": len(self.programs.compiled),
            "offloaded_bytes": self._state.offloaded_bytes,
            "fetched_bytes": self._state.fetched_bytes,
        }

    def bounds(self, bucket: int) -> BatchBounds:
        capacity = self.capacity
        max_context = min(capacity.max_model_len, capacity.num_pages * capacity.page_size)
        return BatchBounds(bucket, min(bucket, capacity.num_seats), capacity.page_size, max_context)

    def _boundary(self, *leading: int) -> Any:
        return jax.ShapeDtypeStruct((*leading, *self.setup.boundary), self.setup.dtype)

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

    def _step(
        self,
        packed: np.ndarray,
        shape: StepShape,
        activations: jax.Array,
        received: Sequence[np.ndarray],
    ) -> tuple[jax.Array, jax.Array]:
        mesh, entering = self.setup.mesh, None
        if not self.setup.embeds:
            like = self._boundary(self.capacity.num_replicas, 1, shape.bounds.tokens)
            padded = np.zeros(like.shape, like.dtype)
            for replica, rows in enumerate(received):
                padded[replica, 0, : len(rows)] = rows
            entering = mesh.spread(padded)
        self._state.pools, activations, done = self.programs.run(
            step,
            self._ends,
            self._stages,
            self._state.pools,
            activations,
            self._sampler and self._sampler.last_tokens,
            entering,
            mesh.spread(packed),
            donate=(2, 3),
            attention=self.setup.attention,
            num_pages=self.capacity.num_pages,
            shape=shape,
        )
        return activations, done

    def _export(self, pages: dict[tuple[int, int], int]) -> None:
        for place, blocks in self._state.read(pages).items():
            own = self._pipeline[place.stage].exported[place.replica]
            next(page for page in own if place not in page)[place] = blocks

    def _outputs(self, output: jax.Array) -> list[jax.Array]:
        blocks, last = self.setup.mesh.blocks(output), self.capacity.num_stages - 1
        own = [blocks[Place(replica, last, 0)] for replica in range(self.capacity.num_replicas)]
        for block in own:
            block.copy_to_host_async()
        return own


def _part_of(bounds: BatchBounds, num_parts: int) -> BatchBounds:
    return bounds._replace(tokens=bounds.tokens // num_parts)
