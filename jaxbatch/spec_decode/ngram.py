"""Drafts what followed a sequence's last tokens when they occurred before."""

import sys
from collections.abc import Iterator
from itertools import count, islice

from jaxbatch.records import Prefix
from jaxbatch.spec_decode.drafter import Drafter, Proposal
from jaxbatch.trees import Tree, children

_MOST_MATCHES = 8  # that are tried for the branches of a tree


class NgramDrafter(Drafter):
    """A sequence is held as a string of one character a token, which Python searches quickly."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._texts: dict[tuple[int, int], tuple[list[int], str]] = {}  # by replica and seat

    def propose(self, wanted: list[tuple[Prefix, Tree]]) -> list[Proposal]:
        return [self._propose(*pair) for pair in wanted]

    def _propose(self, prefix: Prefix, tree: Tree) -> Proposal:
        tokens, below = prefix.tokens, children(tree)
        drafts: dict[int, tuple[int, float]] = {}
        branches = max(map(len, below)) > 1
        for end, length in islice(self._matches(prefix), _MOST_MATCHES if branches else 1):
            node = 0
            for depth in count():
                token = tokens[end + depth % (len(tokens) - end)]  # past the end, it repeats
                free = [c for c in below[node] if c not in drafts or drafts[c][0] == token]
                if not free:
                    break
                confidence = (
                    (length + depth) / (length + depth + 2) / (1 + free[0] - below[node][0])
                )
                drafts.setdefault(node := free[0], (token, confidence))
        return Proposal.within(tree, drafts)

    def _matches(self, prefix: Prefix) -> Iterator[tuple[int, int]]:
        """Where earlier copies of the last tokens end, and their lengths. The longest come
        first, and of those the latest."""
        text = self._text(prefix)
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
                    yield end, length

    def _text(self, prefix: Prefix) -> str:
        tokens, text = self._texts.get(key := (prefix.replica, prefix.seat), (None, ""))
        text = text if tokens is prefix.tokens else ""
        text += "".join(chr(token % sys.maxunicode) for token in prefix.tokens[len(text) :])
        self._texts[key] = prefix.tokens, text
        return text
