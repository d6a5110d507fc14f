"""Saved recurrent states, without which the cached pages of a hybrid model are of no use."""

from collections import OrderedDict

from jaxbatch.records import Capacity


class Snapshots:
    """Each is a recurrent state at the end of a page, under that page's digest. They need no
    reference counts, since they are only copied in and out, by moves that run in order."""

    def __init__(self, capacity: Capacity) -> None:
        self._blank = list(range(capacity.max_num_seqs, capacity.num_states))
        self._used: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._used

    def use(self, digest: bytes) -> int:
        """The index of a snapshot's state. If there is none yet, the caller must fill it."""
        if digest not in self._used:
            self._used[digest] = self._blank.pop() if self._blank else self._used.popitem(False)[1]
        self._used.move_to_end(digest)
        return self._used[digest]
