"""Copies of slots, without which the cached pages of a model with slots are of no use."""

from collections import OrderedDict

from jaxbatch.records import Capacity


class Snapshots:
    """Each is a slot at the end of a page, under that page's digest. Nobody holds one: it is
    copied in and out by moves, which run in order."""

    def __init__(self, capacity: Capacity) -> None:
        self._blank = list(range(capacity.max_num_seqs, capacity.num_slots))
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._slots

    def use(self, digest: bytes) -> int:
        """The slot of a snapshot. If there is none yet, the caller must fill it."""
        if digest not in self._slots:
            self._slots[digest] = (
                self._blank.pop() if self._blank else self._slots.popitem(False)[1]
            )
        self._slots.move_to_end(digest)
        return self._slots[digest]
