"""What a source of drafts has to do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from jaxbatch.records import ChunkResult, Prefix
from jaxbatch.trees import Tree, subtree


class Proposal(NamedTuple):
    tree: Tree
    tokens: tuple[int, ...]
    # For each draft: about how likely it is, if its parent is accepted. Only the order matters
    # much, since the true rates are measured.
    confidences: tuple[float, ...]

    @classmethod
    def within(cls, tree: Tree, drafts: dict[int, tuple[int, float]]) -> "Proposal":
        """From a token and a confidence for some of a tree's nodes."""
        kept = sorted(drafts)
        tokens, confidences = (tuple(drafts[node][i] for node in kept) for i in range(2))
        return cls(subtree(tree, kept), tokens, confidences)  # type: ignore[arg-type]


class Drafter(ABC):
    """Nothing that a drafter proposes can change the output, as long as siblings differ."""

    cost = 0.0
    """Of one depth, as a share of the model's own step. Measurements replace it, unless it is 0."""
    predicts = False
    """Whether each chunk that samples is to run the model's predictor, for the next."""

    @abstractmethod
    def propose(self, wanted: list[tuple[Prefix, Tree]]) -> list[Proposal]:
        """For each sequence, all or a part of its tree."""

    def hear(self, replica: int, seat: int, result: ChunkResult) -> None:  # noqa: B027
        """Every result that has tokens."""

    def behind(self, prefix: Prefix) -> int:
        """The tokens that it would have to compute first."""
        return 0

    @property
    def compilations(self) -> int:
        return 0

    def warmup(self) -> Iterator[None]:
        return iter(())

    def sleep(self, weights_too: bool) -> None:  # noqa: B027 (most hold nothing on a device)
        pass

    def wake_up(self, weights_only: bool = False) -> None:  # noqa: B027
        pass

    def close(self) -> None:  # noqa: B027
        pass
