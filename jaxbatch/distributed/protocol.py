"""The records as JSON values and arrays. The processes of a mesh and the workers of a pipeline are
sent the same bytes for a step, and need nothing else to run it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, fields
from itertools import islice
from typing import Any

import numpy as np

from jaxbatch.errors import InputError
from jaxbatch.records import (
    Chunk,
    Decodes,
    EngineOutput,
    ModelRunnerOutput,
    PageMove,
    PenaltyState,
    Request,
    SchedulerOutput,
    Step,
)
from jaxbatch.sampling_params import SamplingParams

VERSION = 8  # of these encodings, and of the messages that carry them
Encoded = tuple[list[Any], list[Any]]  # JSON values, and arrays


def encode_step(step: Step) -> Encoded:
    values, arrays = list[Any](), list[Any]()
    for output in step:
        arrays += np.array(output.decodes, np.int32), output.updates
        arrays += [chunk.allowed for chunk in output.chunks if chunk.allowed is not None]
        arrays += [array for move in output.moves for array in move.data]
        chunks = list(map(_encode_chunk, output.chunks))
        moves = [(*move[:3], len(move.data), move.in_window) for move in output.moves]
        wanted = output.sampling_flags, output.num_logprobs, output.num_prompt_logprobs
        values.append([output.step, chunks, moves, *wanted])
    return values, arrays


def decode_step(values: list[Any], arrays: Iterable[Any]) -> Step:
    data, step = iter(arrays), []
    for number, chunks, moves, *wanted in values:
        decodes, updates = Decodes(*next(data)), next(data)
        chunks = [_decode_chunk(chunk, data) for chunk in chunks]
        moves = [
            PageMove._make([*move, tuple(islice(data, count)), in_window])
            for *move, count, in_window in moves
        ]
        step.append(SchedulerOutput(number, decodes, chunks, updates, moves, *wanted))
    return tuple(step)


def _encode_chunk(chunk: Chunk) -> list[Any]:
    first, end = chunk.scored.start, chunk.scored.stop
    return [*chunk[:-3], first, end, chunk.penalties, chunk.allowed is not None]


def _decode_chunk(values: list[Any], data: Iterator[Any]) -> Chunk:
    *plain, tree, first, end, penalties, is_masked = values
    rest = tuple(tree), range(first, end), penalties and PenaltyState(*penalties)
    return Chunk._make([*plain, *rest, next(data) if is_masked else None])


def encode_results(results: Sequence[ModelRunnerOutput]) -> Encoded:
    present = [[array is not None for array in result] for result in results]
    return present, [array for result in results for array in result if array is not None]


def decode_results(values: list[Any], arrays: Iterable[Any]) -> list[ModelRunnerOutput]:
    data = iter(arrays)
    return [ModelRunnerOutput(*(next(data) if has else None for has in own)) for own in values]


def encode_gains(gains: EngineOutput) -> Encoded:
    owned: Any = gains.logprobs, gains.prompt_logprobs, gains.routed_experts
    owners = [[owner for owner, _ in pairs] for pairs in owned]
    return [gains.tokens, *owners, gains.finished], [rows for pairs in owned for _, rows in pairs]


def decode_gains(values: list[Any], arrays: Iterable[Any]) -> EngineOutput:
    (tokens, *owners, finished), data = values, iter(arrays)
    logprobs, prompt_logprobs, experts = ([*zip(own, data)] for own in owners)
    return EngineOutput(tokens, logprobs, prompt_logprobs, finished, routed_experts=tuple(experts))


def encode_request(request: Request) -> dict[str, Any]:
    """Of an adapter, only the fields of its `LoRARequest` travel."""
    return {own.name: getattr(request, own.name) for own in fields(request) if own.init} | {
        "params": request.params.model_dump(exclude_defaults=True),
        "stop_token_ids": sorted(request.stop_token_ids),
        "adapter": request.adapter and astuple(request.adapter.request),
    }


def decode_request(values: dict[str, Any]) -> Request:
    """Without its adapter."""
    typed: dict[str, Any] = {
        "adapter": None,
        "prompt": tuple(values["prompt"]),
        "params": SamplingParams(**values["params"]),
        "stop_token_ids": frozenset(values["stop_token_ids"]),
    }
    return Request(**values | typed)


def refuse_differences(first: dict[str, Any], second: dict[str, Any], one: str, other: str) -> None:
    """Refuses hosts that differ. The values are compared as JSON, in which one side's came."""
    first, second = json.loads(json.dumps([first, second]))
    for name in first | second:
        if first.get(name) != second.get(name):
            raise InputError(
                f"{name} is {first.get(name)!r} on {one}, but {second.get(name)!r} on {other}: "
                "start both with the same model, options and versions"
            )
