"""How much to draft, and which drafts to verify."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from jaxbatch.records import Capacity, Prefix
from jaxbatch.spec_decode.drafter import Proposal
from jaxbatch.spec_decode.estimates import Rates, Times
from jaxbatch.trees import MAX_DRAFTS, Tree, levels, path_of, paths, ranks, subtree

_RANK_PRIORS = [0.8] + [0.5] * (MAX_DRAFTS - 1)  # that a draft is right if its elders are not
_CONFIDENCE_BINS = 10
_LEAST_CHANCE = 0.02  # of a draft that is verified, even in place of padding
_LEAST_GAIN = 1.03  # for which a drafter that costs something is run
_WASTE = 0.01  # the share of time that may go on drafting that comes to nothing
_CREDIT = 0.25  # and how much of it, in steps, may be saved up
_HORIZON = 256  # the most tokens that a sequence is expected to go on for


class Policy:
    """Always the whole tree, or its likeliest nodes where there is no room for more."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._order_nodes(_RANK_PRIORS)

    def size(self, num_sequences: int, micro_batches: int, crowded: bool) -> int:
        """The drafts for each of a micro-batch's sequences."""
        return len(self._tree)

    def tree(self, size: int) -> Tree:
        return subtree(self._tree, sorted(self._order[:size]))

    def repays(self, prefix: Prefix, behind: int) -> bool:
        """Whether to draft for a sequence of which the drafter lacks so many tokens."""
        return True

    def select(
        self, proposals: list[Proposal], replicas: list[int], num_sequences: int
    ) -> list[Sequence[int]]:
        """The nodes to verify, of each proposal."""
        return [range(1, len(proposal.tree) + 1) for proposal in proposals]

    def record_step(self, bucket: int, seconds: float) -> None:
        pass

    def record_drafting(self, trees: list[Tree], behind: int, seconds: float) -> None:
        pass

    def record_outcome(self, proposal: Proposal, tokens: list[int]) -> None:
        pass

    def _order_nodes(self, rates: Sequence[float]) -> None:
        """By their chances, given the rate of each rank. Parents and elder siblings come first."""
        unclaimed = accumulate((1 - rate for rate in rates), mul, initial=1.0)
        falling = list(accumulate(map(mul, rates, unclaimed), min))
        self._chances = _chances(self._tree, [falling[rank] for rank in ranks(self._tree)])
        self._order = sorted(range(1, len(self._tree) + 1), key=lambda n: -self._chances[n])


class AdaptivePolicy(Policy):
    """Aims at the most tokens a second. A sequence's *round* takes a step in each stage, and the
    drafting for every micro-batch. It yields a token, and each draft with its chance.

    Before drafting, a node's chance follows from its rank and its ancestors'. Afterwards it
    follows from the drafter's confidence.
    """

    def __init__(self, tree: Tree, capacity: Capacity, cost: float) -> None:
        """`cost`: see `Drafter`."""
        super().__init__(tree)
        self._buckets, self._stages, self._cost = capacity.buckets, capacity.num_stages, cost
        self._room = capacity.max_plan_drafts
        self._steps, self._drafting = Times(), Times()
        self._by_rank = Rates(_RANK_PRIORS[: max(ranks(tree)) + 1])
        self._by_confidence = Rates([(i + 0.5) / _CONFIDENCE_BINS for i in range(_CONFIDENCE_BINS)])
        self._step_times: list[float] = []  # by bucket
        self._micro_batches = 1
        self._saving = 0.0  # seconds, for each token of one sequence
        self._spent = 0.0  # seconds, on the last drafting
        self._debt = 0.0  # seconds of drafting in vain, which plain steps have to pay off

    def size(self, num_sequences: int, micro_batches: int, crowded: bool) -> int:
        room = min(self._buckets[-1] - num_sequences, self._room) // num_sequences
        # In a crowded step each draft takes the place of a token that is sure to be needed.
        if crowded or self._debt > 0 or not self._steps or room < 1:
            return 0
        self._step_times, self._micro_batches = self._steps.estimates(self._buckets), micro_batches
        if not self._cost:
            return len(self._tree)
        self._order_nodes(list(self._by_rank))
        plain = self._round(num_sequences, 0)
        best, size, tokens, widths = plain / _LEAST_GAIN, 0, 1.0, [1]
        for count, node in enumerate(self._order[:room], 1):
            tokens += self._chances[node]
            widths += [0] * ((depth := len(paths(self._tree)[node])) == len(widths))
            widths[depth] += 1
            drafting = self._drafting_time(num_sequences * sum(widths[:-1]), len(widths) - 1)
            if (each := self._round(num_sequences * (1 + count), drafting) / tokens) < best:
                best, size = each, count
        self._saving = (plain - best) / (num_sequences * micro_batches)
        return size

    def repays(self, prefix: Prefix, behind: int) -> bool:
        left = len(prefix.request.prompt) + prefix.request.max_tokens - len(prefix.tokens)
        catching_up = behind * self._cost * self._step_times[-1] / self._buckets[-1]
        return behind <= MAX_DRAFTS + 1 or catching_up < self._saving * min(left, _HORIZON)

    def select(
        self, proposals: list[Proposal], replicas: list[int], num_sequences: int
    ) -> list[Sequence[int]]:
        offers: dict[int, list[tuple[float, int, int]]] = {}  # by replica
        for index, (proposal, replica) in enumerate(zip(proposals, replicas)):
            rates = [self._by_confidence[_bin(c)] for c in proposal.confidences]
            offers.setdefault(replica, []).extend(
                (-chance, node, index)
                for node, chance in enumerate(_chances(proposal.tree, rates))
                if node and chance >= _LEAST_CHANCE
            )
        gains = []  # by replica and by number of drafts
        for own in offers.values():
            own.sort()
            gains.append([0.0, *accumulate(-offer[0] for offer in own)])
        plain, most = max(num_sequences, len(proposals)), max(map(len, gains), default=1) - 1

        def speed(count: int) -> float:
            tokens = plain + sum(own[min(count, len(own) - 1)] for own in gains)
            return tokens / self._round(num_sequences + count, self._spent)

        counts = {min(b - num_sequences, most) for b in self._buckets if b >= num_sequences}
        count = max(sorted(counts), key=speed)
        loss = 1 - speed(count) * self._round(num_sequences, 0) / plain
        self._debt += max(loss, 0) * self._round(num_sequences, 0) / self._micro_batches
        selected: list[list[int]] = [[] for _ in proposals]
        for own in offers.values():
            for _, node, index in own[:count]:
                selected[index].append(node)
        return [sorted(nodes) for nodes in selected]

    def record_step(self, bucket: int, seconds: float) -> None:
        for estimate in (self._steps, self._drafting, self._by_rank, self._by_confidence):
            estimate.age()
        self._steps.record(bucket, seconds)
        self._debt = max(self._debt - _WASTE * seconds, -_CREDIT * seconds)

    def record_drafting(self, trees: list[Tree], behind: int, seconds: float) -> None:
        if not (trees and self._cost):
            self._spent = seconds
            return
        depth = max(len(levels(tree)) for tree in trees) - 1
        computed = sum(levels(tree)[-1].start for tree in trees)
        if behind <= MAX_DRAFTS + 1:
            self._drafting.record(self._bucket(computed / depth), seconds / depth)
        self._spent = self._drafting_time(computed, depth)

    def record_outcome(self, proposal: Proposal, tokens: list[int]) -> None:
        """Drafts that were not verified count too, as far as the tokens tell."""
        path = path_of(proposal.tree, proposal.tokens, tokens)
        judged = path[: len(tokens)]
        for node, parent in enumerate(proposal.tree, 1):
            if parent in judged:
                if not any(parent < other < node for other in path):
                    self._by_rank.record(ranks(proposal.tree)[node - 1], node in path)
                self._by_confidence.record(_bin(proposal.confidences[node - 1]), node in path)

    def _round(self, num_tokens: int, drafting: float) -> float:
        return self._stages * self._step_time(num_tokens) + self._micro_batches * drafting

    def _drafting_time(self, num_tokens: int, depth: int) -> float:
        each = num_tokens / depth
        return depth * (
            self._drafting.measured(self._bucket(each)) or self._cost * self._step_time(each)
        )

    def _step_time(self, num_tokens: float) -> float:
        return self._step_times[self._buckets.index(self._bucket(num_tokens))]

    def _bucket(self, num_tokens: float) -> int:
        return self._buckets[min(bisect_left(self._buckets, num_tokens), len(self._buckets) - 1)]


def _chances(tree: Tree, rates: Sequence[float]) -> list[float]:
    """That each node is accepted, from the `rates` of the drafts whose parents are."""
    chances = [1.0]
    for parent, rate in zip(tree, rates):
        chances.append(chances[parent] * rate)
    return chances


def _bin(confidence: float) -> int:
    return min(int(confidence * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)
