"""Schedules steps: each lets sequences' computed tokens catch up with their known tokens."""

from collections import OrderedDict
from collections.abc import Container
from functools import partial
from itertools import islice

import numpy as np

from jaxbatch.records import (
    Capacity,
    EngineOutput,
    Fork,
    ModelRunnerOutput,
    Request,
    SchedulerOutput,
    Step,
    split_sequence_id,
)
from jaxbatch.scheduler.commit import commit_chunks, commit_decodes, commit_routed_experts, publish
from jaxbatch.scheduler.drafts import Drafts, Speculator
from jaxbatch.scheduler.kv_transfer import KVTransfers
from jaxbatch.scheduler.output_builder import OutputBuilder
from jaxbatch.scheduler.pacing import Pacer
from jaxbatch.scheduler.replica import Ready, Replica
from jaxbatch.scheduler.sequence import Sequence, SequenceGroup

# A cached prefix draws a request unless its replica has this many sequences more than another.
AFFINITY_SLACK = 8


class Scheduler:
    """One queue, first come first served, in front of the replicas.

    `schedule` may be called again before earlier steps are committed.
    """

    def __init__(
        self,
        capacity: Capacity,
        prefix_caching: bool,
        transfers: KVTransfers | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self.transfers, self.gains = transfers, EngineOutput()
        self._drafts = Drafts(capacity, speculator) if speculator else None
        self.groups: dict[int, SequenceGroup] = {}  # by request id, until it holds nothing
        self.waiting: OrderedDict[int, SequenceGroup] = OrderedDict()  # oldest first
        self._new_replica = partial(Replica, capacity, prefix_caching, self._requeue)
        self.replicas = list(map(self._new_replica, range(capacity.num_replicas)))
        self._pacer = Pacer(capacity)
        self._capacity = capacity
        self._step = self._preemptions = self._recomputed_tokens = self._earlier_hits = 0
        self._drained_at = 0  # the step by which every micro-batch has left the pipeline
        self._last_busy = -1  # the last step with any tokens, until that is committed
        self._ended: list[SequenceGroup] = []

    def add(self, request: Request) -> None:
        self._enqueue(SequenceGroup.of(request))

    def schedule(self, micro_batches: int) -> Step | None:
        """The next step, whose outputs are empty if it only moves earlier ones along the stages.

        None if nothing can run until a step is committed. The sequences are dealt into so many
        `micro_batches`.
        """
        if self._last_busy < 0:
            self._pacer.reset()
        drafts, capacity = self._drafts, self._capacity
        all_wait = capacity.samples_elsewhere or (drafts is not None and drafts.size > 0)
        ready = [replica.ready(self._step, all_wait) for replica in self.replicas]
        if max([r.num_late for r in ready]) and self._worth_waiting(ready):
            return None
        num_decoding, candidates = max([r.num_decoding for r in ready]), self._with_room(ready)
        backlog = self._backlog(ready, candidates)
        size = -(-num_decoding // micro_batches)
        decodes = [
            self._share(replica, r.decodes, size) for replica, r in zip(self.replicas, ready)
        ]
        if drafts:
            rows = [(replica.kv_cache, own) for replica, own in zip(self.replicas, decodes)]
            size = max(size, drafts.attach(rows, min(micro_batches, num_decoding), backlog))
        if candidates and self._worth_gathering(ready, backlog, micro_batches):
            candidates, backlog = [], 0
        budget = self._pacer.budget(size, backlog, micro_batches)

        builders = [OutputBuilder(replica, self._step, budget, drafts) for replica in self.replicas]
        for builder, own, r in zip(builders, decodes, ready):
            builder.add_decodes(own)
            for group, sequence in r.prefills:
                self._prefill(builder, group, sequence)
        if candidates:
            self._pacer.end_gathering()
            self._admit(builders, candidates)
        return self._seal(builders, budget)

    def commit(
        self, step: Step, results: list[ModelRunnerOutput], watched: Container[int] | None = None
    ) -> None:
        """Record what a step has sampled, and finish the sequences that this ends. Only the
        `watched` requests are sure to have their new tokens in `gains` before they end."""
        for replica, output, result in zip(self.replicas, step, results):
            replica.table.last_committed = output.step
            if result.routed_experts is not None:
                commit_routed_experts(replica, output, result)
            commit_decodes(replica, output.decodes, result, watched, self.gains)
            if output.chunks:
                commit_chunks(replica, output, result, self._drafts, self.gains)
            for sequence, group in list(replica.leaving.items()) if replica.leaving else ():
                self._release(group, sequence)
        if step[0].step >= self._last_busy:
            self._last_busy = -1
        self._finish_all()

    def flush(self) -> Step | None:
        """An empty step, for as long as earlier ones are between stages."""
        if self._step >= self._drained_at:
            return None
        self._step += 1
        return tuple(SchedulerOutput(self._step - 1) for _ in self.replicas)

    def publish_all(self) -> None:
        """Put every committed token in `gains`."""
        for group in self.groups.values():
            for sequence in group.sequences:
                publish(sequence, self.gains)

    def retire_pages(self) -> None:
        """The weights have changed, with no step in flight. Whoever has pages keeps them, but
        nobody else will find them. A prompt that a prefill worker had begun starts again."""
        for transfer in reversed([*self.transfers.open.values()] if self.transfers else []):
            self.replicas[transfer.group.replica].preempt(transfer.group)
        for replica in self.replicas:
            replica.kv_cache.epoch += 1
            if replica.adapters:
                replica.adapters.refresh()

    def receive(self) -> bool:
        """Take in what prefill workers have computed. True if a prompt is done."""
        if self.transfers:
            self.transfers.receive([replica.kv_cache for replica in self.replicas], self.gains)
        self._finish_all()
        return self.gains.num_sampled > 0

    def take_gains(self) -> EngineOutput:
        gains, self.gains = self.gains, EngineOutput()
        return gains

    def branch(self, group: SequenceGroup, forks: list[Fork]) -> None:
        """Once every beam of a search has its `candidates`."""
        self.replicas[group.replica].branch(group, forks)

    def finish(self, sequence_id: int) -> None:
        """End a sequence, wherever it is. Its steps in flight must still be committed."""
        request_id, sample = split_sequence_id(sequence_id)
        group = self.groups.get(request_id)
        if group and (index := sample - group.request.first_sample) >= 0:
            self._finish(group, group.sequences[index])

    def abort(self, request_id: int) -> None:
        if group := self.groups.get(request_id):
            group.whole = None
            for sequence in group.sequences:
                self._finish(group, sequence)

    def restart(self) -> None:
        """All pages and all steps in flight are lost. Every group is computed again."""
        groups = list(self.groups.values())
        self.waiting = OrderedDict()
        for group in groups:
            if self.transfers:
                self.transfers.cancel(group)
            (self._enqueue if group.unfinished else self._end)(group.afresh())
        self._earlier_hits = self.stats()["prefix_hit_tokens"]
        self.replicas = list(map(self._new_replica, range(len(self.replicas))))
        self._drained_at, self._last_busy = 0, -1

    def take_ended(self) -> list[SequenceGroup]:
        """Of the requests that have finished, hold nothing and have no work in flight."""
        ended, self._ended = self._ended, []
        return ended

    def stats(self) -> dict[str, int]:
        caches = [replica.kv_cache for replica in self.replicas]
        hosts = [replica.swapper.host for replica in self.replicas if replica.swapper]
        return {
            "steps": self._step,
            "pages_in_use": sum(cache.pool.num_held for cache in caches),
            "host_pages_in_use": sum(host.ordinary.pool.num_held for host in hosts),
            "preemptions": self._preemptions,
            "recomputed_tokens": self._recomputed_tokens,
            "prefix_hit_tokens": self._earlier_hits + sum(own.prefix_hit_tokens for own in caches),
            "handed_off_tokens": self.transfers.num_tokens if self.transfers else 0,
            "draft_tokens": self._drafts.num_drafted if self._drafts else 0,
            "accepted_tokens": self._drafts.num_accepted if self._drafts else 0,
            "num_pages": self._capacity.num_pages * len(caches),
        }

    def _worth_waiting(self, ready: list[Ready]) -> bool:
        """If the only decodes that could run are of the kind that waits for its tokens, they wait
        for the late ones too. Otherwise the two would alternate for good, in half-empty steps."""
        if self._capacity.samples_elsewhere:
            return False
        pairs = zip(self.replicas, ready)
        return not any(replica.table.is_pending(r.decodes).any() for replica, r in pairs)

    def _with_room(self, ready: list[Ready]) -> list[int]:
        """The replicas that could admit a waiting group."""
        if not self.waiting:
            return []
        able = (replica.table for replica, r in zip(self.replicas, ready) if not r.short_of_pages)
        return [table.replica for table in able if table.free_rows]

    def _worth_gathering(self, ready: list[Ready], backlog: int, micro_batches: int) -> bool:
        """See `Pacer.gathers`. Only if requests would be left waiting anyway. Pipelines and
        replicas are paced instead, and drafts and prefill workers change what a step holds."""
        if len(ready) * micro_batches > 1 or self.transfers or (self._drafts and self._drafts.size):
            return False
        num_free = len(self.replicas[0].table.free_rows)
        if ready[0].prefills or len(self.waiting) <= num_free:
            return False
        return self._pacer.gathers(len(ready[0].decodes), backlog, num_free)

    def _share(self, replica: Replica, rows: np.ndarray, size: int) -> np.ndarray:
        """The decodes of one micro-batch. If all will fit in the pipeline, the oldest move over to
        the next micro-batch, which evens them out: the youngest will be the last to end."""
        if len(rows) <= min(size, largest := self._capacity.buckets[-1]):
            return rows
        rows = replica.table.oldest_first(rows)
        return rows[-size:] if size <= largest else rows[:largest]

    def _backlog(self, ready: list[Ready], candidates: list[int]) -> int:
        """About how many tokens a replica has to prefill, in groups that have or can get rows."""
        own = [sum([len(s.tokens) - s.num_computed for _, s in r.prefills]) for r in ready]
        if not candidates:
            return max(own)
        rows = sum([len(self.replicas[index].table.free_rows) for index in candidates])
        new = sum([len(group.request.prompt) for group in islice(self.waiting.values(), rows)])
        return max(*own, -(-(sum(own) + new) // len(ready)))

    def _prefill(self, builder: OutputBuilder, group: SequenceGroup, sequence: Sequence) -> None:
        kv_cache = self.replicas[group.replica].kv_cache
        if not (self.transfers and self.transfers.offer(group, kv_cache)):
            builder.add_chunk(group, sequence)

    def _admit(self, builders: list[OutputBuilder], candidates: list[int]) -> None:
        """Admit the oldest waiting groups while there is room in the step. Nobody overtakes."""
        while self.waiting and any(builders[index].room for index in candidates):
            group = next(iter(self.waiting.values()))
            if any(sequence.is_in_flight for sequence in group.sequences):
                return
            for index in self._by_preference(group, candidates):
                if self.replicas[index].admit(group):
                    break
            else:
                return
            del self.waiting[group.request.id]
            group.replica = index
            if (leader := group.unfinished[0]).pages:  # unless it waits for a time slice
                self._prefill(builders[index], group, leader)

    def _by_preference(self, group: SequenceGroup, candidates: list[int]) -> list[int]:
        """The replicas that hold the longest prefix first, then those with the most free rows."""
        if len(candidates) == 1:
            return candidates
        free = {i: len(self.replicas[i].table.free_rows) for i in candidates}
        least = max(free.values()) - AFFINITY_SLACK

        def merit(i: int) -> tuple[int, int]:
            hits = self.replicas[i].kv_cache.cached_prefix(group) if free[i] > least else []
            return len(hits), free[i]

        return sorted(candidates, key=merit, reverse=True)

    def _seal(self, builders: list[OutputBuilder], budget: int) -> Step | None:
        step = tuple([builder.build() for builder in builders])
        num_tokens = budget - min([builder.room for builder in builders])
        if num_tokens or any(output.moves for output in step):
            self._drained_at = self._step + self._capacity.num_stages
        if self._step >= self._drained_at:
            return None
        self._last_busy = self._step if num_tokens else self._last_busy
        self._step += 1
        self._recomputed_tokens += sum([builder.num_recomputed for builder in builders])
        self._pacer.record(num_tokens)
        return step

    def _enqueue(self, group: SequenceGroup) -> None:
        self.groups[group.request.id] = self.waiting[group.request.id] = group

    def _requeue(self, group: SequenceGroup) -> None:
        self._enqueue(group)
        self.waiting.move_to_end(group.request.id, last=False)
        self._preemptions += 1
        if self.transfers:
            self.transfers.cancel(group)

    def _finish_all(self) -> None:
        for sequence_id in self.gains.finished:
            self.finish(sequence_id)

    def _finish(self, group: SequenceGroup, sequence: Sequence) -> None:
        if sequence.finished:
            return
        group.finish(sequence)
        publish(sequence, self.gains)
        if self.transfers:
            self.transfers.cancel(group)
        if not group.unfinished and not self.waiting.pop(group.request.id, None):
            self.replicas[group.replica].remove(group)
        self._release(group, sequence)

    def _release(self, group: SequenceGroup, sequence: Sequence) -> None:
        self.replicas[group.replica].release(group, sequence)
        if not (group.unfinished or [s for s in group.sequences if s.table]):
            self._end(group)

    def _end(self, group: SequenceGroup) -> None:
        del self.groups[group.request.id]
        if wave := group.next_wave():
            self._enqueue(wave)
        else:
            self._ended.append(group)
