"""Puts one replica's micro-batch together."""

import numpy as np

from jaxbatch.records import Chunk, PenaltyState, SchedulerOutput
from jaxbatch.scheduler.drafts import Drafts
from jaxbatch.scheduler.replica import Replica
from jaxbatch.scheduler.sequence import Sequence, SequenceGroup, Work


class OutputBuilder:
    def __init__(self, replica: Replica, step: int, budget: int, drafts: Drafts | None) -> None:
        self.room, self.num_recomputed = budget, 0  # both in tokens
        self._replica, self._drafts, self._output = replica, drafts, SchedulerOutput(step)
        self._prefilled: list[Work] = []

    def add_decodes(self, rows: np.ndarray) -> None:
        """Call it first. Drafts, beams and grammars get chunks, and all others are columns."""
        table, output = self._replica.table, self._output
        others: list[int] = []
        if self._drafts and self._drafts.needs_predictions:
            others = rows[~table.is_pending(rows)].tolist()
        elif table.waiting_rows:
            others = sorted(table.waiting_rows.intersection(rows.tolist()))
        if len(rows := np.setdiff1d(rows, others, assume_unique=True) if others else rows):
            output.decodes = table.schedule(rows, output.step)
            self.room -= len(rows)
        for row in others:
            self.add_chunk(*table.owners[row])

    def add_chunk(self, group: SequenceGroup, sequence: Sequence) -> None:
        """As many of its uncomputed tokens as there is room for."""
        if not self.room:
            return
        request, output, kv_cache = group.request, self._output, self._replica.kv_cache
        table, start = kv_cache.table, sequence.num_computed
        tree, drafts = sequence.draft or ((), ())
        end = kv_cache.reserve_chunk(group, sequence, self.room)
        penalties, num_predicted = None, 0
        if not sequence.has_sampled:
            self._prefilled.append((group, sequence))
        if samples := end == len(tokens := sequence.tokens):
            if self._drafts and self._drafts.needs_predictions:
                num_predicted = self._drafts.reserve_predictions(kv_cache, group, sequence)
            if request.has_penalties and not sequence.has_sampled:
                penalties = _penalty_state(sequence)
            sequence.has_sampled = True
        # A group that was preempted while scoring passes again over what it has scored.
        num_scored = max(0, min(end - group.num_scored, group.num_unscored))
        scored = range(group.num_scored, group.num_scored + num_scored)
        if scored:
            group.num_scored = scored.stop
            num_top = request.params.prompt_logprobs or 0
            output.num_prompt_logprobs = max(output.num_prompt_logprobs, num_top)

        self.num_recomputed += max(min(end, sequence.num_computed_before) - start, 0)
        self.room -= end - start + len(drafts)
        sequence.num_computed, table.last_step[sequence.row] = end, output.step
        if is_prefill := end - start > 1 or start < len(request.prompt):
            kv_cache.cache_full_pages(sequence)
        chunk = Chunk(
            sequence.id,
            sequence.row,
            start,
            [*tokens[start:end], *drafts],
            samples,
            is_prefill,
            num_speculative=len(drafts) + (end == len(request.prompt)),
            following=0 if samples else tokens[end],
            num_predicted=num_predicted,
            tree=tree,
            scored=scored,
            penalties=penalties,
        )
        output.chunks.append(chunk)

    def build(self) -> SchedulerOutput:
        output, table, kv_cache = self._output, self._replica.table, self._replica.kv_cache
        output.moves = kv_cache.take_moves()
        for flags, num_logprobs in table.samplings:
            output.sampling_flags |= flags
            output.num_logprobs = max(output.num_logprobs, num_logprobs)
        if output.num_sequences:  # the forward pass applies them
            output.updates = table.take_updates()
        for group, sequence in self._prefilled:
            kv_cache.after_prefill(group, sequence)
        return output


def _penalty_state(sequence: Sequence) -> PenaltyState:
    request = sequence.request
    output, bias = sequence.tokens[len(request.prompt) :], request.params.logit_bias or {}
    return PenaltyState(request.prompt, output, list(request.stop_token_ids), list(bias.items()))
