"""A drafter that knows the true continuation, and errs at chosen nodes."""

from collections import Counter

from jaxbatch.records import Draft
from jaxbatch.spec_decode.drafter import Drafter
from jaxbatch.trees import paths, ranks
from tests.support.tiny_models import VOCAB


class Oracle(Drafter):
    """Each proposal is right down to one node, by default the one that has been so least often."""

    def __init__(self, results, params, choose=None):
        self._truth = {
            (p.seed, out.index): result.prompt_token_ids + out.token_ids
            for result, p in zip(results, params)
            for out in result.outputs
        }
        self._choose = choose
        self.planted = Counter()  # by the ranks along the path that is right

    def propose(self, wanted):
        return [self._propose(*pair) for pair in wanted]

    def _propose(self, sequence, tree):
        truth = self._truth[sequence.request.params.seed, sequence.index]
        assert sequence.tokens == truth[: len(sequence.tokens)]
        ahead = truth[len(sequence.tokens) :] + [0] * len(tree)
        names = [tuple(ranks(tree)[node - 1] for node in path) for path in paths(tree)]
        rarest = names.index(min(reversed(names), key=self.planted.__getitem__))
        right = paths(tree)[last := self._choose(tree) if self._choose else rarest]
        self.planted[names[last]] += 1
        # Below a wrong node the tokens are right for their depth, and must not be accepted.
        tokens = []
        for node, path in enumerate(paths(tree)[1:], 1):
            beside = path[:-1] == right[: len(path) - 1]
            error = (node not in right) * beside + ranks(tree)[node - 1] * (node not in right)
            tokens.append((ahead[len(path) - 1] + error) % VOCAB)
        return Draft(tree, tuple(tokens))

    def install(self, llm):
        llm._engine.loop.core.speculator.drafter = self
        return self


def fixed(**options):
    return {"speculative_config": {"method": "ngram", "adaptive": False} | options}
