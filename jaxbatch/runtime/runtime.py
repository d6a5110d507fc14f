"""Launches plans on the device, and reads their results later."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.config import EngineConfig
from jaxbatch.kernels.attention import BatchBounds
from jaxbatch.plan import ChunkResult, Plan, Scores
from jaxbatch.runtime.packing import MicroBatch, bucket_for, pack
from jaxbatch.runtime.programs import Flat, Programs, enable_disk_cache
from jaxbatch.runtime.sampler import DeviceScores, Sampler
from jaxbatch.runtime.setup import Setup
from jaxbatch.runtime.stage import copy_page
from jaxbatch.runtime.step import step


@dataclass(frozen=True)
class Launch:
    """A plan that the device is working on."""

    plan: Plan
    done: jax.Array  # ready once the layers have run
    tokens: jax.Array | None  # [rows] one for each chunk that samples
    scores: DeviceScores | None
    prompt_scores: list[DeviceScores]

    def read(self) -> list[ChunkResult]:
        """Wait for the device. One result for each of the plan's chunks."""
        self.done.block_until_ready()
        tokens = iter([] if self.tokens is None else self.tokens.tolist())
        scores = iter([] if self.scores is None else _on_host(self.scores))
        prompt_scores = chain.from_iterable(map(_on_host, self.prompt_scores))
        return [
            ChunkResult(
                next(tokens) if chunk.samples else None,
                next(scores, None) if chunk.samples else None,
                list(islice(prompt_scores, len(chunk.scored))),
            )
            for chunk in self.plan.chunks
        ]


def _on_host(scores: DeviceScores) -> list[Scores]:
    return [Scores(*row) for row in zip(*(column.tolist() for column in scores))]


class Runtime:
    depth = 2
    """How many plans to keep in flight: one running, and the next already queued behind it."""

    def __init__(self, setup: Setup, config: EngineConfig) -> None:
        if config.compilation_cache:
            enable_disk_cache()
        self.setup, self.capacity = setup, setup.capacity
        self.programs = Programs(setup.device)
        self.scheduled_tokens = self.padded_tokens = 0
        capacity, shape = setup.capacity, setup.source.config

        def zeros(like: Any) -> jax.Array:
            return jnp.zeros(like.shape, like.dtype, device=self.programs.sharding)

        ends, stage = setup.load(setup.described)
        self._ends, self._stage = Flat.of(ends), Flat.of(stage)
        pools = stage.pool_shapes(capacity.num_pages, capacity.page_size, setup.dtype)
        self._pools = jax.tree.map(zeros, pools)
        tokens = jax.ShapeDtypeStruct(capacity.buckets[-1:], jnp.int32)
        self._activations = zeros(jax.eval_shape(lambda e, t: e.embed(t), ends, tokens))
        self._sampler = Sampler(
            self.programs,
            capacity.num_seats,
            shape.vocab_size,
            config.max_logprobs,
            config.logprobs_mode == "processed_logprobs",
        )

    def launch(self, plan: Plan) -> Launch:
        """Queue a plan's work on the device without waiting for it."""
        for source, target in plan.page_copies:
            self._copy_page(source, target)
        chunk_ends = list(accumulate(len(chunk.tokens) for chunk in plan.chunks))
        bounds = self.bounds(bucket_for(chunk_ends[-1], self.capacity.buckets))
        self.scheduled_tokens += chunk_ends[-1]
        self.padded_tokens += bounds.tokens - chunk_ends[-1]
        packed = pack(plan.chunks, bounds)
        batch = MicroBatch.view(packed, bounds)
        work = self.setup.attention.work_size(bounds, batch.query_lens, batch.context_lens)
        done = self._step(packed, bounds, work)

        tokens = scores = None
        if sampling := [chunk for chunk in plan.chunks if chunk.samples]:
            indices = [end - 1 for chunk, end in zip(plan.chunks, chunk_ends) if chunk.samples]
            tokens, scores = self._sampler.sample(self._ends, self._activations, sampling, indices)
            tokens.copy_to_host_async()
        return Launch(plan, done, tokens, scores, self._score_prompts(plan, chunk_ends))

    def warmup(self) -> Iterator[None]:
        """Compile and run every program on padding, which changes no state. Yields between them."""
        self._copy_page(0, 0)
        for bounds in map(self.bounds, self.capacity.buckets):
            for work in self.setup.attention.work_sizes(bounds):
                self._step(pack((), bounds), bounds, work).block_until_ready()
                yield
        yield from self._sampler.warmup(self._ends, self._activations)

    def close(self) -> None:
        """Free the device's memory now, whoever still refers to this object."""
        held = (self._ends.leaves, self._stage.leaves, self._pools, self._activations)
        for array in jax.tree.leaves((held, self._sampler.last_tokens, self._sampler.tables)):
            array.delete()

    def bounds(self, bucket: int) -> BatchBounds:
        capacity = self.capacity
        max_context = min(capacity.max_model_len, capacity.num_pages * capacity.page_size)
        return BatchBounds(bucket, min(bucket, capacity.num_seats), capacity.page_size, max_context)

    def _step(self, packed: np.ndarray, bounds: BatchBounds, work: int) -> jax.Array:
        self._pools, self._activations, done = self.programs.run(
            step,
            self._ends,
            self._stage,
            self._pools,
            self._activations,
            self._sampler.last_tokens,
            packed,
            donate=(2, 3),
            attention=self.setup.attention,
            num_pages=self.capacity.num_pages,
            bounds=bounds,
            work=work,
        )
        return done

    def _copy_page(self, source: int, target: int) -> None:
        pages = np.int32(source), np.int32(target)
        self._pools = self.programs.run(
            copy_page, self._pools, *pages, donate=(0,), num_pages=self.capacity.num_pages
        )

    def _score_prompts(self, plan: Plan, chunk_ends: list[int]) -> list[DeviceScores]:
        indices: list[int] = []
        targets: list[int] = []
        num_top = 0
        for chunk, end in zip(plan.chunks, chunk_ends):
            if chunk.scored:
                shift = end - len(chunk.tokens) - chunk.start
                indices += range(chunk.scored.start + shift, chunk.scored.stop + shift)
                targets += chunk.request.prompt[chunk.scored.start + 1 : chunk.scored.stop + 1]
                num_top = max(num_top, chunk.request.params.prompt_logprobs or 0)
        if not indices:
            return []
        return self._sampler.score_prompts(self._ends, self._activations, indices, targets, num_top)
