"""Beam search, by the rules of transformers' `generate` without early stopping."""

from typing import NamedTuple

from jaxbatch.engine.input.tokenizer import Tokenizer
from jaxbatch.engine.output.collector import Transcript, not_finite
from jaxbatch.engine.output.detokenizer import TextRules
from jaxbatch.outputs import BeamSearchOutput, BeamSearchSequence, RequestOutput
from jaxbatch.records import NOT_FINITE, ChunkResult, Fork, Request, Scores


class Beam(NamedTuple):
    """An output, as its last token and the beam before that."""

    logprob: float
    parent: "Beam | None" = None
    token: int = -1
    scores: Scores | None = None

    def steps(self) -> list["Beam"]:
        beam, steps = self, []
        while beam.parent:
            steps.append(beam)
            beam = beam.parent
        return steps[::-1]


class BeamTranscript(Transcript):
    """It is given a result for each beam in turn. Its samples stay empty until the search ends,
    and are then the best outputs, in order."""

    def __init__(self, request: Request, text: str | None, rules: TextRules | None) -> None:
        super().__init__(request, text, rules)
        self.forks: list[Fork] = []  # for each sequence, after a whole step; none after the last
        self._width, self._length = request.params.n, 0
        self._beams = [Beam(0.0)]  # at first all sequences are alike, and one stands for them
        self._candidates: list[tuple[int, Beam]] = []  # with the sequence that each continues
        self._ended: list[tuple[float, Beam]] = []  # the best first

    def record(self, index: int, result: ChunkResult) -> bool:
        if NOT_FINITE in result.tokens:
            raise not_finite()
        if index < len(self._beams):
            parent, (scores,) = self._beams[index], result.scores
            for rank, (token, logprob) in enumerate(zip(scores.top_ids, scores.top_logprobs), 1):
                own = scores._replace(logprob=logprob, rank=rank)
                self._candidates.append((index, Beam(parent.logprob + logprob, parent, token, own)))
        if index == self._width - 1:
            self._advance()
        return False

    def _advance(self) -> None:
        request, self._length = self.request, self._length + 1
        ranked = sorted(self._candidates, key=lambda candidate: -candidate[1].logprob)
        last, stops = self._length == request.max_tokens, request.stop_token_ids
        for _, beam in ranked[: self._width]:
            if last or beam.token in stops:
                self._ended.append((self._merit(beam), beam))
        self._ended = sorted(self._ended, key=lambda entry: -entry[0])[: self._width]
        going = [(index, beam) for index, beam in ranked if beam.token not in stops][: self._width]
        self._candidates, self.forks = [], []

        full = len(self._ended) == self._width
        if last or (full and self._merit(going[0][1]) <= self._ended[-1][0]):
            for index, (_, beam) in enumerate(self._ended):
                tokens, scores = zip(*((step.token, step.scores) for step in beam.steps()))
                super().record(index, ChunkResult(list(tokens), list(scores), []))
            return
        # A beam's best child stays in its sequence, and the others take those of beams that end.
        heirs = dict(reversed(going))
        others = ((index, beam) for index, beam in going if heirs[index] is not beam)
        placed = [(i, heirs[i]) if i in heirs else next(others) for i in range(self._width)]
        self._beams = [beam for _, beam in placed]
        self.forks = [Fork(parent, beam.token) for parent, beam in placed]

    def _merit(self, beam: Beam) -> float:
        return beam.logprob / self._length ** (self.request.length_penalty or 0)


def search_output(result: RequestOutput, tokenizer: Tokenizer | None) -> BeamSearchOutput:
    """From the samples of a `BeamTranscript`."""
    text = result.prompt
    if text is None:
        text = tokenizer.decode(result.prompt_token_ids) if tokenizer else ""
    sequences = [
        BeamSearchSequence(
            tokens=result.prompt_token_ids + output.token_ids,
            text=text + output.text,
            logprobs=output.logprobs or [],
            cum_logprob=output.cumulative_logprob or 0.0,
            finish_reason=output.finish_reason,
        )
        for output in result.outputs
    ]
    return BeamSearchOutput(sequences)
