"""Gives sequences the tokens that a step has sampled, and tests whether they have ended."""

from collections.abc import Container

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
from jaxbatch.sampling_params import MAX_SAMPLES
from jaxbatch.scheduler.drafts import Drafts
from jaxbatch.scheduler.replica import Replica
from jaxbatch.scheduler.sequence import Sequence


def commit_decodes(
    replica: Replica,
    decodes: Decodes,
    result: ModelRunnerOutput,
    watched: Container[int] | None,
    gains: EngineOutput,
) -> None:
    if result.tokens is None or not len(rows := decodes.rows):
        return
    table, lengths, tokens = replica.table, decodes.lengths, result.tokens[: len(rows)]
    logprobs = None if result.logprobs is None else result.logprobs[: len(rows)]
    if replica.leaving:  # some were scheduled before they were known to have ended
        going = ~table.is_finished[rows]
        rows, lengths, tokens = rows[going], lengths[going], tokens[going]
        logprobs = None if logprobs is None else logprobs[going]
    gains.num_sampled += len(rows)
    if logprobs is not None:
        ids, wanted = table.sequence_id[rows], table.num_logprobs[rows]
        for num_top in set(wanted.tolist()) - {-1}:
            own = wanted == num_top
            gains.logprobs.append((ids[own].tolist(), logprobs[own, : 2 + 2 * num_top]))
    due = table.commit(rows, tokens)
    if watched:
        request_ids = (table.sequence_id[rows] // MAX_SAMPLES).tolist()
        own = ~due & np.fromiter(map(watched.__contains__, request_ids), bool, len(rows))
        for row, length, token in zip(*(x[own].tolist() for x in (rows, lengths, tokens))):
            _publish_last(table.owners[row][1], length, token, gains)
    for row in rows[due].tolist():
        publish(sequence := table.owners[row][1], gains)
        if _has_ended(sequence):
            gains.finished.append(sequence.id)


def publish(sequence: Sequence, gains: EngineOutput) -> None:
    """The tokens that the output processor lacks. A search publishes only its best beams."""
    new = sequence.tokens[len(sequence.request.prompt) + sequence.num_published :]
    if new and (not sequence.request.searches_beams or new[-1] == NOT_FINITE):
        sequence.num_published += len(new)
        gains.tokens.append((sequence.id, new))
        if log := sequence.routed:
            gains.routed_experts += tuple((sequence.id, x) for x in log.take(sequence.num_routed))


def _publish_last(sequence: Sequence, length: int, token: int, gains: EngineOutput) -> None:
    """`publish` for the token that follows `length` others. If it alone is new, the sequence's list
    need not be brought up to date."""
    if sequence.routed or len(sequence.request.prompt) + sequence.num_published < length:
        return publish(sequence, gains)
    sequence.num_published += 1
    gains.tokens.append((sequence.id, [token]))


def commit_routed_experts(
    replica: Replica, output: SchedulerOutput, result: ModelRunnerOutput
) -> None:
    """Before the tokens, and for sequences that have ended too: others may share their pages."""
    assert result.routed_experts is not None
    experts, owners, decodes = result.routed_experts, replica.table.owners, output.decodes
    for index, (row, length) in enumerate(zip(decodes.rows.tolist(), decodes.lengths.tolist())):
        if log := owners[row][1].routed:
            log.write(length - 1, experts[index : index + 1])
    end = end_sampled = len(decodes.rows)
    for chunk in output.chunks:
        own, end = experts[end : end + len(chunk.tokens)], end + len(chunk.tokens)
        end_sampled += chunk.num_sampled
        if chunk.tree and result.tokens is not None:  # only accepted drafts stay
            after_drafts = result.tokens[end_sampled - len(chunk.tree) : end_sampled]
            own = np.delete(own, (after_drafts == REJECTED).nonzero()[0] - len(chunk.tree), axis=0)
        if log := owners[chunk.row][1].routed:
            log.write(chunk.start, own)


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
    sequence: Sequence, tokens: list[int], logprobs: LogprobRows | None, gains: EngineOutput
) -> None:
    """Up to the first token that ends the sequence."""
    assert sequence.table is not None
    before = len(known := sequence.tokens)
    for token in tokens:
        known.append(token)
        if _has_ended(sequence):
            gains.finished.append(sequence.id)
            break
    sequence.table.update_row(sequence)
    count, num_top = len(known) - before, sequence.request.params.logprobs
    if logprobs is not None and num_top is not None:
        gains.logprobs.append(([sequence.id] * count, logprobs[:count, : 2 + 2 * num_top]))
    gains.num_sampled += count
    publish(sequence, gains)


def _has_ended(sequence: Sequence) -> bool:
    tokens, request = sequence.collected, sequence.request
    is_full = len(tokens) >= request.max_length
    return is_full or tokens[-1] in request.stop_token_ids or tokens[-1] == NOT_FINITE
