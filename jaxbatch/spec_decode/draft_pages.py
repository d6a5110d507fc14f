"""Remembers which tokens each page of a draft model's pool holds."""

from itertools import takewhile
from operator import eq

from jaxbatch.records import Prefix


class DraftPages:
    """A sequence has the same page numbers in both models' pools, so one reservation covers both.

    But the draft model runs only while it pays, and its pages are never moved. So it checks what
    they hold, and computes the rest: after a pause, a fork, a hand-off or a stay in host memory.
    """

    def __init__(self, page_size: int) -> None:
        self._size = page_size
        self._held: dict[int, tuple[bytes, list[int]]] = {}  # all that is before, and its own

    def computed(self, prefix: Prefix) -> int:
        """The leading tokens that are in the pool. Never the last, whose logits are needed."""
        count = 0
        for index in range(-(-len(prefix.tokens) // self._size)):
            held = self._held.get(prefix.pages[index])
            if held != (wanted := self._content(prefix, index)):
                if held and held[0] == wanted[0]:
                    count += sum(takewhile(bool, map(eq, held[1], wanted[1])))
                break
            count += len(wanted[1])
        return min(count, len(prefix.tokens) - 1)

    def fill(self, prefix: Prefix, start: int) -> None:
        """The tokens from `start` on are about to be computed."""
        for index in range(start // self._size, -(-len(prefix.tokens) // self._size)):
            self._held[prefix.pages[index]] = self._content(prefix, index)

    def overwrite(self, prefix: Prefix, num_drafts: int) -> None:
        """Drafts are about to be computed, behind the tokens."""
        first, end = (-(-(len(prefix.tokens) + more) // self._size) for more in (0, num_drafts))
        for page in prefix.pages[first:end]:
            self._held.pop(page, None)

    def clear(self) -> None:
        self._held.clear()

    def _content(self, prefix: Prefix, index: int) -> tuple[bytes, list[int]]:
        before = prefix.digest(index - 1, self._size) if index else b""
        return before, prefix.tokens[index * self._size : (index + 1) * self._size]
