"""Drafts with the model's own multi-token prediction (MTP) layer."""

from jaxbatch.records import Draft
from jaxbatch.scheduler.sequence import Sequence
from jaxbatch.spec_decode.drafter import Drafter
from jaxbatch.trees import Tree


class MtpDrafter(Drafter):
    """That layer needs the last layer's output, so it runs where the model samples, and its drafts
    come with each result. See `runner/mtp.py`."""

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
