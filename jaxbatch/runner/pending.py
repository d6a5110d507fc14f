"""What goes into a runner's pipeline, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxbatch.records import Chunk, ChunkResult, Plans
from jaxbatch.runner.kv_cache.pools import Page
from jaxbatch.runner.sampled import Sampled


@dataclass(frozen=True)
class Passage:
    """One step's plans, on their way through the stages."""

    plans: Plans
    # For each replica and each of its plan's `exports`: the blocks of the stages passed so far.
    exported: list[list[Page]]
    exported_slots: list[list[Page]]  # the same for `slot_exports`
    tag: Any  # the caller's own

    @classmethod
    def of(cls, plans: Plans, tag: Any = None) -> "Passage":
        pages: list[list[Page]] = [[{} for _ in plan.exports] for plan in plans]
        return cls(plans, pages, [[{} for _ in plan.slot_exports] for plan in plans], tag)


@dataclass(frozen=True)
class Launch:
    """A step that the devices are working on. Its results are for the plans in the last stage."""

    time: float  # of the launch, by `perf_counter`
    stages: tuple[Plans, ...]  # what each stage runs
    bucket: int  # 0 if the step only moves pages
    done: Any  # ready once the layers have run
    sampled: Sampled | None  # None if another host has the head
    outputs: Sequence[jax.Array]  # if so, for each replica: [bucket, *boundary]
    exported: list[list[Page]]
    exported_slots: list[list[Page]]
    tags: tuple[Any, ...]  # for each stage: what its plans were launched with

    def wait(self) -> None:
        """For the whole step. Raises if it has failed."""
        jax.block_until_ready((self.done, self.sampled and self.sampled.arrays))

    def read(self) -> list[tuple[Chunk, ChunkResult]]:
        """Waits, and gives the results of the chunks that have passed through all stages."""
        assert self.sampled is not None
        jax.block_until_ready(self.done)
        return self.sampled.read()

    def activations(self) -> list[np.ndarray]:
        """Waits, and gives what the next host needs for each replica: no padding."""
        pairs = zip(self.outputs, self.stages[-1])
        return [np.asarray(output)[: plan.num_tokens] for output, plan in pairs]
