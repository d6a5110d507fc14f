"""Drafts with the model's own predictor (MTP)."""

from jaxbatch.records import ChunkResult, Prefix
from jaxbatch.spec_decode.drafter import Drafter, Proposal
from jaxbatch.trees import Tree


class MtpDrafter(Drafter):
    """The predictor needs the last layer's output, so it runs where the model samples, and its
    drafts come with each result. See `runner/mtp.py`."""

    predicts = True

    def __init__(self, num_layers: int) -> None:
        self.cost = 1 / num_layers
        self._drafts: dict[tuple[int, int], list[tuple[int, float]]] = {}  # by replica and seat

    def hear(self, replica: int, seat: int, result: ChunkResult) -> None:
        self._drafts[replica, seat] = list(result.predicted)

    def propose(self, wanted: list[tuple[Prefix, Tree]]) -> list[Proposal]:
        return [
            Proposal.within(tree, dict(enumerate(self._drafts[p.replica, p.seat][: len(tree)], 1)))
            for p, tree in wanted
        ]
