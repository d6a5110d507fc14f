"""Beam search, by the rules of transformers' `generate` without early stopping."""

from typing import NamedTuple

import numpy as np

from jaxbatch.engine.input.tokenizer import Tokenizer
from jaxbatch.outputs import BeamSearchOutput, BeamSearchSequence, RequestOutput
from jaxbatch.records import Fork, LogprobRows, Request, Step, sequence_id, split_sequence_id
from jaxbatch.scheduler.scheduler import Scheduler


class Beam(NamedTuple):
    """An output, as its last token and the beam before that."""

    logprob: float
    parent: "Beam | None" = None
    token: int = -1
    rank: int = 0  # of the token
    candidates: np.ndarray | None = None  # of the parent: one of `LogprobRows`

    def output(self) -> tuple[list[int], LogprobRows]:
        beam, tokens, rows = self, [], []
        while beam.parent and (row := beam.candidates) is not None:
            tokens.append(beam.token)
            rows.append([row[2 * beam.rank + 1], beam.rank, *row[2:]])
            beam = beam.parent
        return tokens[::-1], np.array(rows[::-1], np.int32)


class BeamSearch:
    def __init__(self, request: Request) -> None:
        self._request, self._width, self._length = request, request.params.n, 0
        self._beams = [Beam(0.0)]  # at first all sequences are alike, and one stands for them
        self.ended: list[tuple[float, Beam]] = []  # with their merits, the best first

    def advance(self, candidates: LogprobRows) -> list[Fork]:
        """Chooses the next beams from each beam's likeliest tokens. Empty if the search ends."""
        request, self._length = self._request, self._length + 1
        ranked: list[tuple[int, Beam]] = []  # with the sequence that each continues
        for index, (parent, row) in enumerate(zip(self._beams, candidates)):
            pairs = zip(row[2::2].tolist(), row[3::2].view(np.float32).tolist())
            for rank, (token, logprob) in enumerate(pairs, 1):
                ranked.append((index, Beam(parent.logprob + logprob, parent, token, rank, row)))
        ranked.sort(key=lambda candidate: -candidate[1].logprob)
        last, stops = self._length == request.max_tokens, request.stop_token_ids
        for _, beam in ranked[: self._width]:
            if last or beam.token in stops:
                self.ended.append((self._merit(beam), beam))
        self.ended = sorted(self.ended, key=lambda entry: -entry[0])[: self._width]
        going = [(index, beam) for index, beam in ranked if beam.token not in stops][: self._width]
        full = len(self.ended) == self._width
        if last or (full and self._merit(going[0][1]) <= self.ended[-1][0]):
            return []
        # A beam's best child stays in its sequence, and the others take those of beams that end.
        heirs = dict(reversed(going))
        others = ((index, beam) for index, beam in going if heirs[index] is not beam)
        placed = [(i, heirs[i]) if i in heirs else next(others) for i in range(self._width)]
        self._beams = [beam for _, beam in placed]
        return [Fork(parent, beam.token) for parent, beam in placed]

    def _merit(self, beam: Beam) -> float:
        return beam.logprob / self._length ** (self._request.length_penalty or 0)


class BeamSearches:
    """A search's samples stay empty until it ends, and are then its best outputs, in order."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self.open = scheduler, dict[int, BeamSearch]()  # by request id

    def advance(self, step: Step) -> None:
        """Once a step is committed: branch the searches whose beams have all sampled."""
        gains = self._scheduler.gains
        chunks = (chunk for output in step for chunk in output.chunks)
        ids = dict.fromkeys(split_sequence_id(chunk.sequence_id)[0] for chunk in chunks)
        for request_id in filter(self.open.__contains__, ids):
            if not (group := self._scheduler.groups.get(request_id)):
                continue
            found = [s.candidates for s in group.unfinished if s.candidates is not None]
            if len(found) < len(group.sequences):
                continue
            gains.num_sampled += len(found)
            search, width = self.open[request_id], 2 + 2 * (group.request.params.logprobs or 0)
            if forks := search.advance(np.concatenate([rows[:, :width] for rows in found])):
                self._scheduler.branch(group, forks)
                continue
            for index, (_, beam) in enumerate(search.ended):
                number, (tokens, rows) = sequence_id(request_id, index), beam.output()
                gains.tokens.append((number, tokens))
                gains.logprobs.append(([number] * len(tokens), rows))
            self._scheduler.abort(request_id)


def search_output(result: RequestOutput, tokenizer: Tokenizer | None) -> BeamSearchOutput:
    """Converts the result of a beam search, whose samples are its best beams."""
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
