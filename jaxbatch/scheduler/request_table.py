"""The scheduler's half of the persistent batch: a row for each running sequence, as columns."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbatch.records import ADAPTER_COLUMN, NO_UPDATES, NOT_FINITE, NUM_SAMPLING_COLUMNS, Decodes

if TYPE_CHECKING:
    from jaxbatch.scheduler.sequence import Sequence, SequenceGroup

_STOP_COLUMNS = 8  # a sequence with more stop tokens is tested in Python
_RECENT = 256  # tokens of a row, after which they have to be moved to its sequence
_NEVER = -(2**40)  # a step


class RequestTable:
    """A step of plain decodes reads and writes whole columns. Python runs for a single row only
    at an event: when its sequence is admitted, needs a page, or ends."""

    def __init__(self, size: int, replica: int = 0) -> None:
        def column(dtype: Any = np.int64) -> np.ndarray:
            return np.zeros(size, dtype)

        self.replica, self.free_rows = replica, list(range(size))[::-1]
        self.owners: list[tuple[SequenceGroup, Sequence]] = [None] * size  # type: ignore[list-item]
        self.last_committed = -1  # a step; they are committed in order
        self.num_computed = column()  # tokens with KV, once the steps in flight have run
        self.last_step = column()  # in which the row was scheduled
        self.decode_limit = column()  # it decodes while it has computed fewer; 0 unless it decodes
        self.page_end = column()  # it may compute so many tokens before it needs the KV manager
        self.slice_end = column()  # with swapping: from so many on, it may be swapped out
        self.age = column()  # lower for a group that has been running for longer
        self.waiting_rows: set[int] = set()  # cannot be scheduled until the host has their token
        self.samplings = Counter[tuple[int, int]]()  # rows, by `sampling_flags` and `num_logprobs`
        self.is_finished = column(bool)
        self.last_token = column(np.int32)
        self.sequence_id, self.num_logprobs = column(), column()
        self._num_known = column()  # tokens that the host has, if more than the sequence's list
        self._recent = np.zeros((_RECENT, size), np.int32)  # the nth of them is at n % _RECENT
        self._check_from = column()  # from this many tokens on, each needs Python
        self._stop_tokens = np.zeros((_STOP_COLUMNS, size), np.int32)
        # The cells that the device lacks, by row and column.
        self._updates: dict[tuple[int, int], tuple[int, int, int]] = {}

    def add(self, group: "SequenceGroup", sequence: "Sequence") -> None:
        request, row = sequence.request, self.free_rows.pop()
        sequence.table, sequence.row = self, row
        self.owners[row], self.last_step[row] = (group, sequence), _NEVER
        self.num_computed[row] = self._num_known[row] = 0
        self.sequence_id[row], self.num_logprobs[row] = sequence.id, request.num_logprobs
        self.is_finished[row] = False
        self.samplings[request.sampling_flags, request.num_logprobs] += 1
        if request.needs_tokens_on_host:
            self.waiting_rows.add(row)
        stops = [*request.stop_token_ids, *[NOT_FINITE] * _STOP_COLUMNS]
        self._stop_tokens[:, row] = stops[:_STOP_COLUMNS]
        self._write(row, 0, request.sampling_columns(sequence.index))

    def remove(self, sequence: "Sequence") -> None:
        self.collect(sequence)
        self.free_rows.append(row := sequence.row)
        self.owners[row] = sequence.table = None  # type: ignore[call-overload]
        self.decode_limit[row] = 0
        self.waiting_rows.discard(row)
        self.samplings[key := (sequence.request.sampling_flags, sequence.request.num_logprobs)] -= 1
        if not self.samplings[key]:
            del self.samplings[key]

    def write_pages(self, row: int, first: int, pages: list[int]) -> None:
        """Change the device's block table."""
        self._write(row, NUM_SAMPLING_COLUMNS + first, pages)

    def write_window_page(self, row: int, index: int, page: int) -> None:
        self._write(row, ~index, [page])

    def write_adapter(self, row: int, slot: int) -> None:
        self._write(row, ADAPTER_COLUMN, [slot])

    def take_updates(self) -> np.ndarray:
        """See `SchedulerOutput.updates`."""
        if not (updates := self._updates):
            return NO_UPDATES
        self._updates = {}
        return np.array(list(updates.values()), np.int32)

    def start_decoding(self, sequence: "Sequence") -> None:
        row = sequence.row
        self.decode_limit[row], self.page_end[row] = sequence.request.max_length - 1, 0
        self.last_token[row] = sequence.tokens[-1]
        self._check_from[row] = _next_check(sequence)

    def collect(self, sequence: "Sequence") -> None:
        """Move a row's recent tokens to its sequence's list."""
        row, known = sequence.row, sequence.collected
        while (count := self._num_known.item(row) - len(known)) > 0:  # twice, if the ring wraps
            first = (len(known) + 1) % _RECENT
            known += self._recent[first : first + count, row].tolist()
            self._check_from[row] = _next_check(sequence)

    def oldest_first(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.age[rows].argsort(kind="stable")]

    def is_pending(self, rows: np.ndarray) -> np.ndarray:
        """Of rows that decode: whether only the device knows their last token."""
        return self.last_step[rows] > self.last_committed

    def schedule(self, rows: np.ndarray, step: int) -> Decodes:
        positions = self.num_computed[rows]
        decodes = Decodes(rows, positions, self.last_token[rows], self.is_pending(rows))
        self.num_computed[rows], self.last_step[rows] = positions + 1, step
        return decodes

    def commit(self, rows: np.ndarray, positions: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Give each row the token after its position. Returns a mask of those that need Python:
        they may have ended, or their ring is full."""
        self._num_known[rows] = lengths = positions + 2
        self.last_token[rows] = self._recent[lengths % _RECENT, rows] = tokens
        stops = np.logical_or.reduce(self._stop_tokens.take(rows, axis=1) == tokens)
        return stops | (lengths >= self._check_from[rows])

    def _write(self, row: int, first: int, values: Any) -> None:
        for column, value in enumerate(values, first):
            self._updates[row, column] = row, column, value


def _next_check(sequence: "Sequence") -> int:
    if len((request := sequence.request).stop_token_ids) >= _STOP_COLUMNS:
        return 0
    return min(request.max_length, len(sequence.collected) + _RECENT)
