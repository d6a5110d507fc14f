"""The sampler's results, and their way from the device to each chunk."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbatch.records import Chunk, ChunkResult, Plan, Plans, Scores
from jaxbatch.runner.sample.ops import DeviceScores, Links
from jaxbatch.trees import follow

Drawn = tuple[jax.Array, jax.Array]  # for later programs: the tokens, and the packed rows
Guesses = list[tuple[jax.Array, jax.Array]]  # by depth: a draft for each chunk, and its confidence


class Draw(NamedTuple):
    """What one step has sampled. Each array is [replicas, rows, ...]."""

    drawn: Drawn
    tokens: jax.Array
    scores: DeviceScores | None


@dataclass
class Sampled:
    """Results that are still on the device."""

    plans: Plans
    rows: np.ndarray  # [replicas, rows, fields] of the first draw
    links: Links
    draws: list[Draw]  # one for each step, or none if no chunk samples
    owners: list[list[np.ndarray]]  # by draw and replica: the chunk of each row but the padding
    prompt_scores: list[DeviceScores]
    guesses: Guesses = field(default_factory=list)

    @property
    def arrays(self) -> Any:
        return [(draw.tokens, draw.scores) for draw in self.draws], self.prompt_scores, self.guesses

    def read(self) -> list[tuple[Chunk, ChunkResult]]:
        plans = enumerate(self.plans)
        return [pair for i, plan in plans for pair in zip(plan.chunks, self._results(i, plan))]

    def _results(self, replica: int, plan: Plan) -> list[ChunkResult]:
        tokens, scores, counts = self._by_chunk(replica, len(plan.chunks))
        prompt_scores = [s for block in self.prompt_scores for s in _scores(block, replica)]
        scored = _cut(prompt_scores, [len(chunk.scored) for chunk in plan.chunks])
        results = list(map(ChunkResult, _cut(tokens, counts), _cut(scores, counts), scored))
        guesses = [[*zip(*(np.asarray(x)[replica].tolist() for x in g))] for g in self.guesses]
        for index, chunk in enumerate(plan.chunks):
            if chunk.tree or chunk.ahead:
                predicted = [depth[index] for depth in guesses[: chunk.ahead]]
                results[index] = _verified(chunk, results[index])._replace(predicted=predicted)
        return results

    def _by_chunk(self, replica: int, num_chunks: int) -> tuple[list[int], list[Scores], list[int]]:
        """The rows of all draws, each chunk's together, and how many each has."""
        if not self.draws:
            return [], [], [0] * num_chunks
        by_draw = [own[replica] for own in self.owners]
        order = (owners := np.concatenate(by_draw)).argsort(kind="stable")

        def gather(arrays: Iterable[jax.Array]) -> list[Any]:
            blocks = [np.asarray(x)[replica, : len(own)] for x, own in zip(arrays, by_draw)]
            return np.concatenate(blocks)[order].tolist()

        columns = map(gather, zip(*(draw.scores for draw in self.draws if draw.scores)))
        tokens, scores = (
            gather(d.tokens for d in self.draws),
            list(map(Scores._make, zip(*columns))),
        )
        return tokens, scores, np.bincount(owners, minlength=num_chunks).tolist()


def _scores(block: DeviceScores, replica: int) -> Iterable[Scores]:
    return map(Scores, *(np.asarray(column)[replica].tolist() for column in block))


def _cut[T](items: list[T], counts: list[int]) -> list[list[T]]:
    if not items:  # most plans have no scores, and a list for each chunk would be time lost
        return [items] * len(counts)
    return [items[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


def _verified(chunk: Chunk, result: ChunkResult) -> ChunkResult:
    """Only the rows on the path of the accepted drafts."""
    tokens, scores = result.tokens, result.scores
    path = follow(chunk.tree, chunk.drafts, tokens.__getitem__)
    return result._replace(
        tokens=[tokens[node] for node in path], scores=scores and [scores[node] for node in path]
    )
