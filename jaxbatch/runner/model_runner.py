"""Launches steps on the devices without waiting for them."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, zip_longest

import jax
import numpy as np

from jaxbatch.config import EngineConfig
from jaxbatch.loader.sharding import Place
from jaxbatch.loader.weights import Weights
from jaxbatch.records import SchedulerOutput, Step
from jaxbatch.runner.ahead_of_time import compile_ahead
from jaxbatch.runner.compilation import Programs, enable_disk_cache
from jaxbatch.runner.forward.forward_pass import ForwardPass
from jaxbatch.runner.forward.routing import routers_by_stage
from jaxbatch.runner.kv_cache.pools import Lane
from jaxbatch.runner.lora.loading import AdapterLoader
from jaxbatch.runner.mtp import MtpProposer
from jaxbatch.runner.pending import InFlightBatch, PendingOutput, record_routing
from jaxbatch.runner.sample.sampler import Sampler
from jaxbatch.runner.setup import Setup, overlap_from


class ModelRunner:
    """A range of layers on a mesh. The first range has the embedding, and the last the LM head."""

    depth = 2
    """How many steps to keep in flight: one running, and the next already queued behind it."""

    def __init__(
        self, setup: Setup, config: EngineConfig, programs: Programs | None = None
    ) -> None:
        if config.compilation_cache:
            enable_disk_cache()
        self.setup, self.capacity, self._config = setup, setup.capacity, config
        self.micro_batches = setup.capacity.num_stages
        self.programs = programs = programs or Programs(setup.mesh)
        self._counters = dict.fromkeys(("scheduled_tokens", "padded_tokens", "overlapped_steps"), 0)
        self._pipeline: deque[InFlightBatch] = deque(maxlen=setup.capacity.num_stages)  # by stage
        self._asleep = False
        self.clear()

        self.forward = forward = ForwardPass(setup, programs, overlap_from(config))
        self._sampler = Sampler(setup, config, programs, forward) if setup.samples else None
        predicts = setup.described[1].extra is not None
        self._mtp = MtpProposer(setup, programs, forward) if predicts else None
        has_slots = setup.capacity.max_loras > 0
        self._adapters = AdapterLoader(setup, programs, forward.stages) if has_slots else None
        self._routers: list[int] = []  # by stage, if their choices are reported
        if setup.capacity.routed_layers:
            layers = [setup.model.layers[index] for index in setup.layers]
            self._routers = routers_by_stage(layers, setup.capacity.num_stages)

    def ready(self) -> bool:
        return True

    def execute(
        self, step: Step, activations: Sequence[np.ndarray] = (), tag: object = None
    ) -> PendingOutput:
        """Queue a step: its micro-batches enter, and the others move on a stage.

        Without the embedding, each comes with its `activations` [tokens, *boundary].
        """
        now = time.perf_counter()
        self._pipeline.appendleft(InFlightBatch(step, tag))
        stages = [batch.step for batch in self._pipeline]
        has_moves = has_tokens = has_exports = False
        for output in chain(*stages):
            has_moves |= bool(output.moves)
            has_tokens |= output.num_sequences > 0
            has_exports |= bool(output.exports or output.window_exports or output.state_exports)
        if has_moves:
            moves = {lane: own.moves for lane, own in _by_lane(stages).items() if own.moves}
            self.forward.kv_cache.move(moves)
            if self._adapters:
                self._adapters.load(moves)

        pending = PendingOutput(now, tuple(self._pipeline), 0, None, None)
        if has_tokens:
            shape, pending.done = self.forward.run(stages, self._last_tokens, activations)
            pending.bucket = shape.tokens
            self._count(step, shape.tokens, shape.num_parts)
            if self._routers:
                record_routing(pending.batches, self._fetch(self.forward.routing), self._routers)
        if self._sampler:
            pending.output = self._sampler.sample(stages[-1])
            if self._mtp:
                pending.output.predicted = self._mtp.propose(stages[-1], pending.output.tokens)
            pending.output.start_copies(self._fetch)
        elif pending.bucket:
            pending.hidden = self._last_stage(pending.done)
        if has_exports:  # only now has the MTP layer written its part of the pages
            self._export(_by_lane(stages))
        return pending

    def clear(self) -> None:
        """Forget the micro-batches that are between stages."""
        nothing = InFlightBatch((SchedulerOutput(),) * self.capacity.num_replicas)
        self._pipeline.extend([nothing] * self.capacity.num_stages)

    def warmup(self) -> Iterator[None]:
        """Compile and run every program on padding, which changes no state. Yields between them."""
        yield from compile_ahead(
            self.setup,
            self.programs,
            lambda own: ModelRunner(own.setup, self._config, own)._run_all(),
        )
        yield from self._run_all()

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

    def overwrite(self, weights: Weights, names: Sequence[str]) -> None:
        """See `DeviceWeights.overwrite`. The pools stay as they are."""
        self.forward.weights.overwrite(weights, names)

    def close(self) -> None:
        """Free the devices' memory now, whoever still refers to this object."""
        self.sleep(weights_too=False)
        self.forward.close()

    def stats(self) -> dict[str, int]:
        groups = self.forward.kv_cache.pages, self.forward.kv_cache.windows
        return self._counters | {
            "compilations": len(self.programs.compiled),
            "offloaded_bytes": sum(group.offloaded_bytes for group in groups),
            "fetched_bytes": sum(group.fetched_bytes for group in groups),
        }

    @property
    def _last_tokens(self) -> jax.Array | None:
        return self._sampler.last_tokens if self._sampler else None

    def _run_all(self) -> Iterator[None]:
        self.forward.kv_cache.warmup(self.setup.moves_pages, with_tokens=self.capacity.branching)
        if self._adapters:
            self._adapters.warmup()
        yield from self.forward.warmup(self._last_tokens)
        yield from self._sampler.warmup() if self._sampler else ()
        yield from self._mtp.warmup() if self._mtp else ()

    def _count(self, step: Step, bucket: int, num_parts: int) -> None:
        num_tokens = sum([output.num_tokens for output in step])
        self._counters["scheduled_tokens"] += num_tokens
        self._counters["padded_tokens"] += bucket * len(step) - num_tokens
        self._counters["overlapped_steps"] += num_parts > 1

    def _fetch(self, array: jax.Array) -> jax.Array:
        """Starts to copy a result that every device has to the host, from the first local one."""
        if self.setup.mesh.num_devices > 1:
            array = array.addressable_data(0)
        array.copy_to_host_async()
        return array

    def _last_stage(self, hidden: jax.Array) -> list[jax.Array]:
        blocks, last = self.setup.mesh.blocks(hidden), self.capacity.num_stages - 1
        own = [blocks[Place(replica, last, 0)] for replica in range(self.capacity.num_replicas)]
        for block in own:
            block.copy_to_host_async()
        return own

    def _export(self, lanes: dict[Lane, SchedulerOutput]) -> None:
        cache = self.forward.kv_cache
        pools = {"exports": cache.pages, "window_exports": cache.windows}
        for name, pool in (pools | {"state_exports": cache.states}).items():
            wanted = [getattr(output, name) for output in lanes.values()]
            for index, together in enumerate(zip_longest(*wanted)):
                pages = {lane: page for lane, page in zip(lanes, together) if page is not None}
                for place, blocks in pool.read(pages).items():
                    exported = self._pipeline[place.stage].exported
                    exported.setdefault((name, place.replica, index), {})[place] = blocks


def _by_lane(stages: list[Step]) -> dict[Lane, SchedulerOutput]:
    return {(r, s): output for s, step in enumerate(stages) for r, output in enumerate(step)}
