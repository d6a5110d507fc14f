"""A step that has been launched, and the way of its results to the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import numpy as np

from jaxbatch.records import ModelRunnerOutput, Step
from jaxbatch.runner.kv_cache.pools import Page


@dataclass(slots=True)
class DeviceOutput:
    """The fields of `ModelRunnerOutput` while they are on the devices. Every device holds the
    results of all replicas, as [replicas, ...], so that any process can read them."""

    tokens: Any = None
    logprobs: Any = None
    prompt_logprobs: Sequence[Any] = ()  # in blocks
    predicted: Sequence[Any] = ()  # by depth

    def start_copies(self, fetch: Callable[[Any], Any]) -> None:
        """`fetch` starts an array's copy to the host, and returns what is then to be read."""
        self.tokens = None if self.tokens is None else fetch(self.tokens)
        self.logprobs = None if self.logprobs is None else fetch(self.logprobs)
        self.prompt_logprobs = [fetch(block) for block in self.prompt_logprobs]
        self.predicted = [fetch(drafts) for drafts in self.predicted]

    def read(self, num_replicas: int, routed_experts: list[np.ndarray]) -> list[ModelRunnerOutput]:
        arrays = (
            None if self.tokens is None else np.asarray(self.tokens),
            None if self.logprobs is None else np.asarray(self.logprobs),
            np.concatenate(self.prompt_logprobs, axis=1) if self.prompt_logprobs else None,
            np.stack(self.predicted, axis=2) if self.predicted else None,
            routed_experts or None,
        )
        return [
            ModelRunnerOutput._make([None if array is None else array[replica] for array in arrays])
            for replica in range(num_replicas)
        ]


@dataclass(slots=True)
class InFlightBatch:
    """A step's micro-batches, on their way through the stages."""

    step: Step
    tag: Any = None  # the caller's own
    # By the field that lists it, the replica and the index there: the stages' blocks so far.
    exported: dict[tuple[str, int, int], Page] = field(default_factory=dict)
    # For each stage so far: the step's `routing.gathered`, and the stage's layers with experts.
    routings: tuple[tuple[Any, int], ...] = ()


@dataclass(slots=True)
class PendingOutput:
    """The devices are working on it. Its results are those of the batch in the last stage."""

    link_delay: ClassVar[float] = 0.0  # it crosses no link
    time: float  # of the launch, by `perf_counter`
    batches: Sequence[InFlightBatch]  # what each stage runs
    bucket: int  # 0 if the step only moves pages
    done: Any  # an array that is ready once the layers have run
    output: DeviceOutput | None  # None if another host has the LM head
    hidden: Sequence[jax.Array] = ()  # if so, for each replica: [bucket, *boundary]

    @property
    def stages(self) -> list[Step]:
        return [batch.step for batch in self.batches]

    def wait(self) -> None:
        """For the whole step. Raises if it has failed."""
        self.read() if self.output else jax.block_until_ready(self.done)

    def read(self, earlier: Sequence[np.ndarray] = ()) -> list[ModelRunnerOutput]:
        """Waits, and gives each replica's results. For `earlier`, see `routed_experts`."""
        assert self.output is not None
        if self.output.tokens is None:  # or else they come after it
            jax.block_until_ready(self.done)
        return self.output.read(len(self.batches[-1].step), self.routed_experts(earlier))

    def routed_experts(self, earlier: Sequence[np.ndarray]) -> list[np.ndarray]:
        """If they are recorded: waits, and gives each replica's [tokens, layers, top_k], after the
        layers of `earlier` hosts."""
        if not (batch := self.batches[-1]).routings:
            return []
        experts = []
        for replica, output in enumerate(batch.step):
            own = (
                np.asarray(array)[replica, stage, :count, : output.num_tokens].swapaxes(0, 1)
                for stage, (array, count) in enumerate(batch.routings)
            )
            experts.append(np.concatenate([*earlier[replica : replica + 1], *own], axis=1))
        return experts

    def activations(self) -> list[np.ndarray]:
        """Waits, and gives what the next host needs for each replica: no padding."""
        pairs = zip(self.hidden, self.batches[-1].step)
        return [np.asarray(hidden)[: output.num_tokens] for hidden, output in pairs]


def record_routing(batches: Sequence[InFlightBatch], gathered: Any, counts: list[int]) -> None:
    """Gives the batch in each stage its part of a step's routing. `counts` is by stage."""
    for batch, count in zip(batches, counts):
        if any(output.num_sequences for output in batch.step):
            batch.routings += ((gathered, count),)
