"""What the engine needs of whatever runs its steps: a model runner here, or several hosts."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from jaxbatch.records import ModelRunnerOutput, Step


class Pending(Protocol):
    """See `runner.pending.PendingOutput`."""

    @property
    def time(self) -> float: ...

    @property
    def stages(self) -> Sequence[Step]: ...

    @property
    def bucket(self) -> int: ...

    def read(self) -> list[ModelRunnerOutput]: ...


class Executor(Protocol):
    """`ready`, `execute` and `read` raise `LinkError` once if all pages and all steps in flight
    are lost."""

    @property
    def depth(self) -> int:
        """How many steps to keep in flight."""

    @property
    def micro_batches(self) -> int:
        """How many to deal the sequences into."""

    def ready(self) -> bool:
        """False while a host is missing. Raises `Unreachable` if it has been for too long."""

    def execute(self, step: Step) -> Pending: ...

    def warmup(self) -> Iterator[None]: ...

    def stats(self) -> dict[str, int]: ...

    def close(self) -> None: ...
