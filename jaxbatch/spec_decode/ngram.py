"""Drafts what followed a sequence's last tokens when they occurred before."""

import sys
from collections.abc import Iterator
from itertools import count, islice
from weakref import WeakKeyDictionary

from jaxbatch.records import Draft
from jaxbatch.scheduler.sequence import Sequence
from jaxbatch.spec_decode.drafter import Drafter
from jaxbatch.trees import Tree, children, subtree

_MOST_MATCHES = 8  # that are tried for the branches of a tree


class NgramDrafter(Drafter):
    """A sequence is held as a string of one character a token, which Python searches quickly."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._texts = WeakKeyDictionary[Sequence, str]()

    def propose(self, wanted: list[tuple[Sequence, Tree]]) -> list[Draft]:
        return [self._propose(*pair) for pair in wanted]

    def _propose(self, sequence: Sequence, tree: Tree) -> Draft:
        tokens, below = sequence.tokens, children(tree)
        drafts: dict[int, int] = {}  # by node
        branches = max(map(len, below)) > 1
        for end in islice(self._matches(sequence), _MOST_MATCHES if branches else 1):
            node = 0
            for depth in count():
                token = tokens[end + depth % (len(tokens) - end)]  # past the end, it repeats
                if not (free := [c for c in below[node] if drafts.get(c, token) == token]):
                    break
                drafts[node := free[0]] = token
        kept = sorted(drafts)
        return Draft(subtree(tree, kept), tuple(drafts[node] for node in kept))

    def _matches(self, sequence: Sequence) -> Iterator[int]:
        """Where earlier copies of the last tokens end. The longest come first, and of those the
        latest."""
        text = self._texts.get(sequence, "")
        text += "".join(chr(token % sys.maxunicode) for token in sequence.tokens[len(text) :])
        self._texts[sequence] = text
        longest, end = 0, len(text) - 1
        for length in range(self._shortest, min(self._longest + 1, len(text))):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            longest, end = length, start + length
        seen = set()
        for length in range(longest, self._shortest - 1, -1):
            end = len(text)
            while (start := text.rfind(text[-length:], 0, end - 1)) >= 0:
                if (end := start + length) not in seen:
                    seen.add(end)
                    yield end
