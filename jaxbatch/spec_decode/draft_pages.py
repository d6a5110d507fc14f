"""Remembers which tokens each page of a draft model's pool holds."""

from itertools import takewhile
from operator import eq

from jaxbatch.scheduler.sequence import Sequence


class DraftPages:
    """A sequence has the same page numbers in both models' pools, so one reservation covers both.

    But the draft model runs only while it pays, and its pages are never moved. So it checks what
    they hold, and computes the rest: after a pause, a fork, a KV transfer or a swap.
    """

    def __init__(self, page_size: int) -> None:
        self._size = page_size
        self._held: dict[int, tuple[bytes, list[int]]] = {}  # all that is before, and its own

    def computed(self, sequence: Sequence) -> int:
        """The leading tokens that are in the pool. Never the last, whose logits are needed."""
        count = 0
        for index in range(-(-len(sequence.tokens) // self._size)):
            held = self._held.get(sequence.pages[index])
            if held != (wanted := self._content(sequence, index)):
                if held and held[0] == wanted[0]:
                    count += sum(takewhile(bool, map(eq, held[1], wanted[1])))
                break
            count += len(wanted[1])
        return min(count, len(sequence.tokens) - 1)

    def fill(self, sequence: Sequence, start: int) -> None:
        """The tokens from `start` on are about to be computed."""
        for index in range(start // self._size, -(-len(sequence.tokens) // self._size)):
            self._held[sequence.pages[index]] = self._content(sequence, index)

    def overwrite(self, sequence: Sequence, num_drafts: int) -> None:
        """Drafts are about to be computed, behind the tokens."""
        first, end = (-(-(len(sequence.tokens) + more) // self._size) for more in (0, num_drafts))
        for page in sequence.pages[first:end]:
            self._held.pop(page, None)

    def clear(self) -> None:
        self._held.clear()

    def _content(self, sequence: Sequence, index: int) -> tuple[bytes, list[int]]:
        before = sequence.digest(index - 1, self._size) if index else b""
        return before, sequence.tokens[index * self._size : (index + 1) * self._size]
