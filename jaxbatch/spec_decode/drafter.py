"""What a source of drafts has to do, and the one that needs no work of its own: the MTP layer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from jaxbatch.records import Draft
from jaxbatch.scheduler.sequence import Sequence
from jaxbatch.trees import Tree


class Drafter(ABC):
    """Nothing that a drafter proposes can change the output, as long as siblings differ."""

    cost = 0.0
    """Of one depth, as a share of the model's own step. Measurements replace it, unless it is 0."""
    predicts = False
    """Whether each chunk that samples is to run the model's MTP layer, for the next."""

    @abstractmethod
    def propose(self, wanted: list[tuple[Sequence, Tree]]) -> list[Draft]:
        """Drafts tokens for all or a part of each sequence's tree."""

    def behind(self, sequence: Sequence) -> int:
        """How many of the sequence's tokens it must compute before it can draft."""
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


class MtpDrafter(Drafter):
    """The multi-token prediction (MTP) layer needs the last layer's output, so it runs where the
    model samples, and its drafts come with each result. See `runner/mtp.py`."""

    predicts = True

    def __init__(self, num_layers: int) -> None:
        self.cost = 1 / num_layers

    def propose(self, wanted: list[tuple[Sequence, Tree]]) -> list[Draft]:
        drafts = []
        for sequence, chain in wanted:
            length, tokens = sequence.predicted
            tokens = tokens[: len(chain)] if length == len(sequence.tokens) else []
            drafts.append(Draft(chain[: len(tokens)], tuple(tokens)))
        return drafts
