"""Gives sequences the tokens that a step has sampled, and tests whether they have ended."""

import numpy as np

from jaxbatch.records import (
    NOT_FINITE,
    REJECTED,
    Decodes,
    EngineOutput,
    LogprobRows,
    ModelRunnerOutput,
    SchedulerOutput,
)
from jaxbatch.scheduler.drafts import Drafts
from jaxbatch.scheduler.replica import Replica
from jaxbatch.scheduler.sequence import Sequence


def commit_decodes(
    replica: Replica, decodes: Decodes, result: ModelRunnerOutput, gains: EngineOutput
) -> None:
    if result.tokens is None or not len(rows := decodes.rows):
        return
    table, positions, tokens = replica.table, decodes.positions, result.tokens[: len(rows)]
    logprobs = None if result.logprobs is None else result.logprobs[: len(rows)]
    if replica.leaving:  # some were scheduled before they were known to have ended
        going = ~table.is_finished[rows]
        rows, positions, tokens = rows[going], positions[going], tokens[going]
        logprobs = None if logprobs is None else logprobs[going]
    ids = table.sequence_id[rows]
    gains.sequence_ids += ids.tolist()
    gains.tokens += tokens.tolist()
    if logprobs is not None:
        wanted = table.num_logprobs[rows]
        for num_top in set(wanted.tolist()) - {-1}:
            own = wanted == num_top
            gains.logprobs.append((ids[own].tolist(), logprobs[own, : 2 + 2 * num_top]))
    for row in table.commit(rows, positions, tokens):
        if _has_ended(sequence := table.owners[row][1]):
            gains.finished.append(sequence.id)


def commit_chunks(
    replica: Replica,
    output: SchedulerOutput,
    result: ModelRunnerOutput,
    drafts: Drafts | None,
    gains: EngineOutput,
) -> None:
    end = num_decodes = len(output.decodes.rows)
    scored_end = 0
    for index, chunk in enumerate(output.chunks, num_decodes):
        group, sequence = replica.table.owners[chunk.row]
        if chunk.scored and result.prompt_logprobs is not None:
            scored = result.prompt_logprobs[scored_end:][: len(chunk.scored)]
            scored_end += len(scored)
            group.num_reported += len(scored)
            width = 2 + 2 * (group.request.params.prompt_logprobs or 0)
            gains.prompt_logprobs.append((group.request.id, scored[:, :width].copy()))
        own, end = slice(end, end + chunk.num_sampled), end + chunk.num_sampled
        if result.tokens is None or not chunk.samples or sequence.finished:
            continue
        sampled = result.tokens[own].tolist()
        nodes = [node for node, token in enumerate(sampled) if token != REJECTED]
        logprobs = None if result.logprobs is None else result.logprobs[own][nodes]
        if group.request.searches_beams and sampled != [NOT_FINITE]:
            sequence.candidates, replica.table.decode_limit[chunk.row] = logprobs, 0
            continue
        append(sequence, [sampled[node] for node in nodes], logprobs, gains)
        if drafts and chunk.tree:
            drafts.settle(replica.kv_cache, group, sequence, nodes)
        if result.predicted is not None:
            predicted = result.predicted[index, : chunk.num_predicted].tolist()
            sequence.predicted = len(sequence.tokens), predicted


def append(
    sequence: Sequence, tokens: list[int], logprobs: np.ndarray | None, gains: EngineOutput
) -> None:
    """Up to the first token that ends the sequence."""
    assert sequence.table is not None
    before = len(sequence.tokens)
    for token in tokens:
        sequence.tokens.append(token)
        if _has_ended(sequence):
            gains.finished.append(sequence.id)
            break
    sequence.table.last_token[sequence.row] = sequence.tokens[-1]
    count, num_top = len(sequence.tokens) - before, sequence.request.params.logprobs
    own: LogprobRows | None = None
    if logprobs is not None and num_top is not None:
        own = logprobs[:count, : 2 + 2 * num_top]
    gains.add(sequence.id, tokens[:count], own)


def _has_ended(sequence: Sequence) -> bool:
    last, request = sequence.tokens[-1], sequence.request
    is_full = len(sequence.tokens) >= request.max_length
    return is_full or last in request.stop_token_ids or last == NOT_FINITE
