"""Asks a drafter for trees, and passes on the drafts that are worth verifying."""

import time
from collections.abc import Iterator

from jaxbatch.records import ChunkResult, Draft, Prefix
from jaxbatch.spec_decode.drafter import Drafter, Proposal
from jaxbatch.spec_decode.policy import Policy
from jaxbatch.trees import subtree


class Speculator:
    """The scheduler's `Speculator`. Without `overlapping` steps, each begins when the last ends."""

    def __init__(self, drafter: Drafter, policy: Policy, overlapping: bool) -> None:
        self.drafter, self._policy, self._overlapping = drafter, policy, overlapping
        self._open: dict[tuple[int, int], Proposal] = {}  # by replica and seat
        self._compilations = self._own_compilations = 0
        self._compiled_at = self._step_ended_at = self._busy_until = 0.0

    @property
    def predicts(self) -> bool:
        return self.drafter.predicts

    def size(self, num_sequences: int, micro_batches: int, crowded: bool) -> int:
        return self._policy.size(num_sequences, micro_batches, crowded)

    def draft(self, wanted: list[tuple[Prefix, int]], num_sequences: int) -> list[Draft]:
        policy, drafts = self._policy, [Draft((), ())] * len(wanted)
        behind = [self.drafter.behind(prefix) for prefix, _ in wanted]
        chosen = [i for i, (prefix, _) in enumerate(wanted) if policy.repays(prefix, behind[i])]
        trees = [(wanted[i][0], policy.tree(wanted[i][1])) for i in chosen]
        proposals = self.drafter.propose(trees)
        if self.predicts and not any(proposal.tree for proposal in proposals):
            return drafts  # it has only just been asked for them, which is no failure

        # The host's time since the last step counts too: without drafts it would be hidden.
        seconds, self._busy_until = (now := time.perf_counter()) - self._busy_until, now
        before, self._own_compilations = self._own_compilations, self.drafter.compilations
        if before == self._own_compilations:
            caught_up = max((behind[i] for i in chosen), default=0)
            policy.record_drafting([tree for _, tree in trees], caught_up, seconds)

        replicas = [prefix.replica for prefix, _ in trees]
        selected = policy.select(proposals, replicas, num_sequences)
        for index, (prefix, _), proposal, kept in zip(chosen, trees, proposals, selected):
            self._open[prefix.replica, prefix.seat] = proposal
            tokens = tuple(proposal.tokens[node - 1] for node in kept)
            drafts[index] = Draft(subtree(proposal.tree, kept), tokens)
        return drafts

    def learn(self, replica: int, seat: int, result: ChunkResult) -> None:
        self.drafter.hear(replica, seat, result)
        if proposal := self._open.pop((replica, seat), None):
            self._policy.record_outcome(proposal, result.tokens)

    def observe(self, launched_at: float, bucket: int, compilations: int) -> None:
        """A step has just been read. `compilations`: all so far."""
        now = time.perf_counter()
        start = launched_at if self._overlapping else max(launched_at, self._step_ended_at)
        self._step_ended_at = self._busy_until = now
        if compilations != self._compilations:
            self._compilations, self._compiled_at = compilations, now
        if bucket and launched_at > self._compiled_at:
            self._policy.record_step(bucket, now - start)

    def warmup(self) -> Iterator[None]:
        return self.drafter.warmup()

    def stats(self) -> dict[str, int]:
        return {"compilations": self.drafter.compilations}

    def close(self) -> None:
        self.drafter.close()
