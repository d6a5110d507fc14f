"""What the step loop needs of whatever runs its plans: a runner here, or several hosts."""

from collections.abc import Iterator
from typing import Protocol

from jaxbatch.records import Chunk, ChunkResult, Plans


class Step(Protocol):
    """See `runner.launch.Launch`."""

    @property
    def time(self) -> float: ...

    @property
    def stages(self) -> tuple[Plans, ...]: ...

    @property
    def bucket(self) -> int: ...

    def read(self) -> list[tuple[Chunk, ChunkResult]]: ...


class Executor(Protocol):
    """`ready`, `launch` and `read` raise `LinkError` once if all pages and all steps in flight
    are lost."""

    @property
    def depth(self) -> int:
        """How many steps to keep in flight."""

    @property
    def micro_batches(self) -> int:
        """How many to deal the sequences into."""

    def ready(self) -> bool:
        """False while a host is missing. Raises `Unreachable` if it has been for too long."""

    def launch(self, plans: Plans) -> Step: ...

    def warmup(self) -> Iterator[None]: ...

    def stats(self) -> dict[str, int]: ...

    def close(self) -> None: ...
