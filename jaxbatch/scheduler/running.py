"""The groups whose pages are on a replica's devices."""

from itertools import count

from jaxbatch.scheduler.request_table import RequestTable
from jaxbatch.scheduler.sequence import SequenceGroup, Work


class RunningGroups:
    def __init__(self, table: RequestTable) -> None:
        self.groups: dict[int, SequenceGroup] = {}  # by request id, oldest first
        self._starting: dict[int, SequenceGroup] = {}  # those with a sequence that does not decode
        self._table, self._ages = table, count()

    def __contains__(self, group: SequenceGroup) -> bool:
        return group.request.id in self.groups

    def add(self, group: SequenceGroup) -> None:
        self.groups[group.request.id] = self._starting[group.request.id] = group
        age = next(self._ages)
        for sequence in group.unfinished:
            self._table.age[sequence.row] = age
            self._table.slice_end[sequence.row] = group.slice_end

    def remove(self, group: SequenceGroup) -> None:
        del self.groups[group.request.id]
        self._starting.pop(group.request.id, None)
        for sequence in group.unfinished:
            self._table.decode_limit[sequence.row] = 0

    def resume(self, group: SequenceGroup) -> None:
        """Its beams have paused, and can decode again."""
        if group in self:
            self._starting[group.request.id] = group

    def prefills(self) -> list[Work]:
        """The sequences that have tokens to catch up with. Those that have just caught up are
        marked as decoding, and from then on the table alone schedules them."""
        found: list[Work] = []
        if not self._starting:
            return found
        for group in [group for group in self._starting.values() if not group.is_remote]:
            all_decode = True
            for s in group.unfinished:
                if not s.pages or s.candidates is not None:  # it waits to fork, or to branch
                    all_decode = False
                elif not s.has_sampled or s.num_computed < len(s.tokens) - 1:
                    all_decode = False
                    found.append((group, s))
                elif not self._table.decode_limit[s.row]:
                    self._table.start_decoding(s)
            if all_decode:
                del self._starting[group.request.id]
        return found
