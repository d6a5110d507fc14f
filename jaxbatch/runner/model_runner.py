"""Launches steps on the devices without waiting for them."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest

import jax
import numpy as np

from jaxbatch.config import EngineConfig
from jaxbatch.loader.sharding import Place
from jaxbatch.loader.weights import Weights
from jaxbatch.records import Plan, Plans, num_repeats
from jaxbatch.runner.ahead_of_time import compile_ahead
from jaxbatch.runner.compilation import Programs, enable_disk_cache
from jaxbatch.runner.forward.forward_pass import ForwardPass, Queued
from jaxbatch.runner.kv_cache.pools import Lane, Page, PagedState
from jaxbatch.runner.mtp import MtpProposer
from jaxbatch.runner.pending import Launch, Passage
from jaxbatch.runner.repeats import Repeats
from jaxbatch.runner.sample.sampler import Sampler
from jaxbatch.runner.sampled import Sampled
from jaxbatch.runner.setup import Setup, overlap_from


class ModelRunner:
    """A range of layers on a mesh. The first range has the embedding, and the last the head."""

    depth = 2
    """How many steps to keep in flight: one running, and the next already queued behind it."""

    def __init__(
        self, setup: Setup, config: EngineConfig, programs: Programs | None = None
    ) -> None:
        if config.compilation_cache:
            enable_disk_cache()
        self.setup, self.capacity, self._config = setup, setup.capacity, config
        capacity, mesh = setup.capacity, setup.mesh
        self.micro_batches = capacity.num_stages
        self.programs = programs or Programs(mesh)
        self._counters = dict.fromkeys(("scheduled_tokens", "padded_tokens", "overlapped_steps"), 0)
        self._pipeline: deque[Passage] = deque(maxlen=capacity.num_stages)  # by stage
        self._asleep = False
        self.clear()

        self.forward = ForwardPass(setup, self.programs, overlap_from(config))
        self._state = self.forward.state
        self._sampler = self._repeats = None
        if setup.samples:
            self._sampler = Sampler(
                self.programs,
                self.forward.ends,
                capacity,
                setup.source.config.vocab_size,
                config.most_logprobs(setup.source.config.vocab_size),
                config.logprobs_mode == "processed_logprobs",
                setup.cut_search,
            )
            self._repeats = Repeats(self.programs, self.forward, self._sampler, capacity)
        predicts = setup.described[1].extra is not None
        self._prediction = MtpProposer(setup, self.programs, self.forward) if predicts else None

    def ready(self) -> bool:
        return True

    def launch(
        self, plans: Plans, activations: Sequence[np.ndarray] = (), tag: object = None
    ) -> Launch:
        """Queue a step: `plans` enter, and the others move on a stage.

        Without the embedding, each plan comes with its `activations` [tokens, *boundary].
        """
        now = time.perf_counter()
        self._pipeline.appendleft(Passage.of(plans, tag))
        stages = tuple(passage.plans for passage in self._pipeline)
        lanes = {(r, s): plan for s, held in enumerate(stages) for r, plan in enumerate(held)}
        self._state.move({lane: plan.moves for lane, plan in lanes.items() if plan.moves})

        queued = None
        if any(plan.chunks for plan in lanes.values()):
            queued = self.forward.run(stages, self._last_tokens, activations)
            self._count(queued.shape.bounds.tokens, sum(plan.num_tokens for plan in plans))
            self._counters["overlapped_steps"] += queued.shape.num_parts > 1
        bucket, done = (queued.shape.bounds.tokens, queued.done) if queued else (0, None)
        sampled = self._sample(stages[-1], queued)
        # Only now has the predictor written its part of them.
        pages, slots = zip(*((p.exported, p.exported_slots) for p in self._pipeline))
        _export(self._state.pages, {lane: p.exports for lane, p in lanes.items()}, pages)
        _export(self._state.slots, {lane: p.slot_exports for lane, p in lanes.items()}, slots)
        outputs = () if self._sampler or done is None else self._outputs(done)
        tags = tuple(passage.tag for passage in self._pipeline)
        return Launch(now, stages, bucket, done, sampled, outputs, pages[-1], slots[-1], tags)

    def clear(self) -> None:
        """Forget the micro-batches that are between stages."""
        nothing = Passage.of((Plan(),) * self.capacity.num_replicas)
        self._pipeline.extend([nothing] * self.capacity.num_stages)

    def warmup(self) -> Iterator[None]:
        """Compile and run every program on padding, which changes no state. Yields between them."""
        yield from compile_ahead(
            self.setup,
            self.programs,
            lambda own: ModelRunner(own.setup, self._config, own)._run_all(),
        )
        yield from self._run_all()

    def _run_all(self) -> Iterator[None]:
        self._state.warmup(self.setup.moves_pages, with_rows=self.capacity.branching)
        yield from self.forward.warmup(self._last_tokens)
        if self._sampler:
            drawn = self._sampler.warmup(self.forward.activations)
            yield from self._prediction.warmup(drawn) if self._prediction else (None for _ in drawn)
        yield from self._repeats.warmup() if self._repeats else ()

    def sleep(self, weights_too: bool) -> None:
        """Free the pools. The weights wait in host memory."""
        self._asleep = True
        if self._sampler:
            self._sampler.free()
        self.forward.sleep(weights_too)

    def wake_up(self, weights_only: bool = False) -> None:
        if weights_only:
            self.forward.weights.restore()
        elif self._asleep:
            self.forward.wake_up()
            if self._sampler:
                self._sampler.allocate()
            self._asleep = False

    @contextmanager
    def replacing(self, weights: Weights) -> Iterator[Callable[[], None]]:
        """See `DeviceWeights.replacing`. The pools make room, and are empty afterwards."""
        asleep = self._asleep
        self.sleep(weights_too=False)
        try:
            with self.forward.weights.replacing(weights) as commit:
                yield commit
        finally:
            if not asleep:
                self.wake_up()

    def close(self) -> None:
        """Free the devices' memory now, whoever still refers to this object."""
        self.sleep(weights_too=False)
        self.forward.close()

    def stats(self) -> dict[str, int]:
        return self._counters | {
            "compilations": len(self.programs.compiled),
            "offloaded_bytes": self._state.pages.offloaded_bytes,
            "fetched_bytes": self._state.pages.fetched_bytes,
        }

    @property
    def _last_tokens(self) -> jax.Array | None:
        return self._sampler.last_tokens if self._sampler else None

    def _sample(self, plans: Plans, queued: Queued | None) -> Sampled | None:
        """Queue all that follows the layers, for the plans that leave the last stage."""
        if not (sampler := self._sampler):
            return None
        sampled = sampler.sample(self.forward.activations, plans)
        if self._prediction:
            drawn = sampled.draws[0].drawn if sampled.draws else None
            sampled.guesses = self._prediction.run(plans, drawn)
        if steps := num_repeats(plans):
            assert self._repeats and queued
            bucket = self._repeats.run(plans, queued, sampled)
            self._count(bucket * steps, sum(sum(plan.repeats) for plan in plans))
        return sampled

    def _count(self, room: int, num_tokens: int) -> None:
        """`room` is that of one replica."""
        self._counters["scheduled_tokens"] += num_tokens
        self._counters["padded_tokens"] += room * self.capacity.num_replicas - num_tokens

    def _outputs(self, output: jax.Array) -> list[jax.Array]:
        blocks, last = self.setup.mesh.blocks(output), self.capacity.num_stages - 1
        own = [blocks[Place(replica, last, 0)] for replica in range(self.capacity.num_replicas)]
        for block in own:
            block.copy_to_host_async()
        return own


def _export(
    state: PagedState, wanted: dict[Lane, tuple[int, ...]], into: Sequence[list[list[Page]]]
) -> None:
    """`into` is by stage, replica and index in `wanted`."""
    for index, together in enumerate(zip_longest(*wanted.values())):
        pages = {lane: page for lane, page in zip(wanted, together) if page is not None}
        for place, blocks in state.read(pages).items():
            into[place.stage][place.replica][index][place] = blocks
