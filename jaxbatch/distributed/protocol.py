"""Requests, plans and results as JSON values, for other processes."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from jaxbatch.records import Chunk, ChunkResult, PageMove, Plan, Plans, Request, Scores
from jaxbatch.sampling_params import SamplingParams


def write_request(request: Request) -> dict[str, Any]:
    return {
        "id": request.id,
        "prompt": request.prompt,
        "params": request.params.model_dump(exclude_defaults=True),
        "seed": request.seed,
        "max_tokens": request.max_tokens,
        "stop_token_ids": sorted(request.stop_token_ids),
        "needs_tokens_on_host": request.needs_tokens_on_host,
        "length_penalty": request.length_penalty,
        "cache_salt": request.cache_salt,
        "wave_size": request.wave_size,
        "first_sample": request.first_sample,
    }


def read_request(values: dict[str, Any]) -> Request:
    typed: dict[str, Any] = {
        "prompt": tuple(values["prompt"]),
        "params": SamplingParams(**values["params"]),
        "stop_token_ids": frozenset(values["stop_token_ids"]),
    }
    return Request(**values | typed)


def read_result(values: list[Any]) -> ChunkResult:
    """A result is a tuple of tuples, so it is written as it is."""
    tokens, *scores, predicted = values
    own, prompt = ([Scores(*entry) for entry in entries] for entries in scores)
    return ChunkResult(tokens, own, prompt, predicted)


class PlanStream:
    """Either end of a stream of plans. A request is sent only when it is new to its seat."""

    def __init__(self) -> None:
        self._seated: dict[tuple[int, int], Request] = {}  # by replica and seat

    def write(self, plans: Plans, arrays: list[Any]) -> list[Any]:
        """Appends the chunks' masks and the moves' data to `arrays`."""
        for plan in plans:
            arrays += [chunk.allowed for chunk in plan.chunks if chunk.allowed is not None]
            arrays += [array for move in plan.moves for array in move.data]
        return [
            [
                [self._write_chunk(replica, chunk) for chunk in plan.chunks],
                [(*move[:-1], len(move.data)) for move in plan.moves],
                *plan.repeats,
            ]
            for replica, plan in enumerate(plans)
        ]

    def read(self, values: list[Any], arrays: Iterable[Any]) -> Plans:
        data = iter(arrays)
        return tuple(
            Plan(
                tuple(self._read_chunk(replica, data, *chunk) for chunk in chunks),
                tuple(PageMove._make([*move, tuple(islice(data, n))]) for *move, n in moves),
                repeats=tuple(repeats),
            )
            for replica, (chunks, moves, *repeats) in enumerate(values)
        )

    def _write_chunk(self, replica: int, chunk: Chunk) -> list[Any]:
        new = self._seated.get((replica, chunk.seat)) is not chunk.request
        self._seated[replica, chunk.seat] = chunk.request
        scored = chunk.scored.start, chunk.scored.stop
        request = write_request(chunk.request) if new else None
        masked = chunk.allowed is not None
        return [request, *chunk._replace(scored=scored, allowed=masked)[1:]]  # type: ignore[arg-type]

    def _read_chunk(self, replica: int, data: Iterator[Any], request: Any, *fields: Any) -> Chunk:
        chunk = Chunk._make([None, *(tuple(f) if isinstance(f, list) else f for f in fields)])
        if request is not None:
            self._seated[replica, chunk.seat] = read_request(request)
        request = self._seated[replica, chunk.seat]
        allowed = next(data) if chunk.allowed else None
        return chunk._replace(request=request, scored=range(*chunk.scored), allowed=allowed)
