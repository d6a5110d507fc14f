"""The scheduler's half of the persistent batch: a row for each running sequence, as columns."""

from collections import Counter
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbatch.records import (
    ADAPTER_COLUMN,
    NO_UPDATES,
    NOT_FINITE,
    NUM_SAMPLING_COLUMNS,
    Decodes,
    Request,
)

if TYPE_CHECKING:
    from jaxbatch.scheduler.sequence import Sequence, SequenceGroup

_RECENT = 256  # tokens of a row, after which they have to be moved to its sequence
_STOP_BINS = 1 << 16  # token ids that are equal modulo this share an entry of the stop table
_MOST_STOPS = 64  # a sequence with more stop tokens has each of its tokens tested in Python
_NEVER = -(2**40)  # a step


class RequestTable:
    """A step of plain decodes reads and writes whole columns. Python runs for a single row only
    at an event: when its sequence is admitted, needs a page, or ends."""

    def __init__(self, size: int, replica: int = 0, samples_elsewhere: bool = False) -> None:
        def column(dtype: Any = np.int32) -> np.ndarray:
            return np.zeros(size, dtype)

        self.replica, self.free_rows = replica, list(range(size))[::-1]
        self.owners: list[tuple[SequenceGroup, Sequence]] = [None] * size  # type: ignore[list-item]
        self.last_committed = -1  # a step; they are committed in order
        self.num_computed = column()  # tokens with KV, once the steps in flight have run
        self.last_step = column(np.int64)  # in which the row was scheduled
        self.decode_limit = column()  # it decodes while it has computed fewer; 0 unless it decodes
        self.page_end = column()  # it may compute so many tokens before it needs the KV manager
        self.slice_end = column()  # with swapping: from so many on, it may be swapped out
        self.age = column(np.int64)  # lower for a group that has been running for longer
        self.waiting_rows: set[int] = set()  # cannot be scheduled until the host has their token
        self.samplings = Counter[tuple[int, int]]()  # rows, by `sampling_flags` and `num_logprobs`
        self.is_finished = column(bool)
        self.sequence_id, self.num_logprobs = column(np.int64), column()
        # Kept only if a pipeline worker samples. Otherwise the device has them: a row samples in a
        # chunk before its first decode, and so its last token is always one that was sampled there.
        self._last_token = column() if samples_elsewhere else None
        # The tokens that sequences' lists still lack. A row's are from row * _RECENT to its cursor.
        self._recent, self._cursor = np.zeros(size * _RECENT, np.int32), np.arange(size) * _RECENT
        self._check_at = column(np.int64)  # the cursor of the next token that needs Python
        # The stop table: an entry is above 0 if one of its tokens would end some row's sequence.
        self._stops = np.zeros(_STOP_BINS, np.int32)
        self._stops[NOT_FINITE] = 1
        self._updates: dict[tuple[int, int], int] = {}  # the cells that the device lacks

    def add(self, group: "SequenceGroup", sequence: "Sequence") -> None:
        request, row = sequence.request, self.free_rows.pop()
        sequence.table, sequence.row = self, row
        self.owners[row], self.last_step[row] = (group, sequence), _NEVER
        self.num_computed[row], self.is_finished[row] = 0, False
        self.sequence_id[row], self.num_logprobs[row] = sequence.id, request.num_logprobs
        if request.needs_tokens_on_host:
            self.waiting_rows.add(row)
        self._count(request, 1)
        for column, value in enumerate(request.sampling_columns(sequence.index)):
            self._updates[row, column] = value

    def remove(self, sequence: "Sequence") -> None:
        self.collect(sequence)
        self.free_rows.append(row := sequence.row)
        self.owners[row] = sequence.table = None  # type: ignore[call-overload]
        self.decode_limit[row] = 0
        self.waiting_rows.discard(row)
        self._count(sequence.request, -1)

    def write_page(self, row: int, index: int, page: int) -> None:
        """Change the device's block table."""
        self._updates[row, NUM_SAMPLING_COLUMNS + index] = page

    def write_window_page(self, row: int, index: int, page: int) -> None:
        self._updates[row, ~index] = page

    def write_adapter(self, row: int, slot: int) -> None:
        self._updates[row, ADAPTER_COLUMN] = slot

    def take_updates(self) -> np.ndarray:
        """See `SchedulerOutput.updates`."""
        if not (updates := self._updates):
            return NO_UPDATES
        self._updates = {}
        rows, columns = zip(*updates)
        cells = np.fromiter(chain(rows, columns, updates.values()), np.int32, 3 * len(updates))
        return cells.reshape(3, -1).T

    def start_decoding(self, sequence: "Sequence") -> None:
        row = sequence.row
        self.decode_limit[row], self.page_end[row] = sequence.request.max_length - 1, 0

    def collect(self, sequence: "Sequence") -> None:
        """Move a row's recent tokens to its sequence's list."""
        if (end := self._cursor.item(row := sequence.row)) > (first := row * _RECENT):
            sequence.collected += self._recent[first:end].tolist()
            self._cursor[row] = first
            self.update_row(sequence)

    def update_row(self, sequence: "Sequence") -> None:
        """After a sequence's list has grown: note its last token, and when it next needs Python."""
        request, row, known = sequence.request, sequence.row, sequence.collected
        room = min(request.max_length - len(known), _RECENT)
        has_many_stops = len(request.stop_token_ids) > _MOST_STOPS
        self._check_at[row] = 0 if has_many_stops else row * _RECENT + room
        if self._last_token is not None:
            self._last_token[row] = known[-1]

    def oldest_first(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.age[rows].argsort(kind="stable")]

    def is_pending(self, rows: np.ndarray) -> np.ndarray:
        """Of rows that decode: whether only the device knows their last token."""
        return self.last_step[rows] > self.last_committed

    def schedule(self, rows: np.ndarray, step: int) -> Decodes:
        self.num_computed[rows] = lengths = self.num_computed[rows] + 1
        self.last_step[rows] = step
        return Decodes(rows, lengths, ~rows if self._last_token is None else self._last_token[rows])

    def commit(self, rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Give each row its next token. Returns a mask of those that need Python: they may have
        ended, or have no room for more recent tokens."""
        self._recent[cursors := self._cursor[rows]] = tokens
        self._cursor[rows] = cursors = cursors + 1
        if self._last_token is not None:
            self._last_token[rows] = tokens
        return np.logical_or(cursors >= self._check_at[rows], self._stops.take(tokens, mode="wrap"))

    def _count(self, request: Request, change: int) -> None:
        """Add a row to the counts of sampling options and stop tokens, or with -1 take one off."""
        self.samplings[key := (request.sampling_flags, request.num_logprobs)] += change
        if not self.samplings[key]:
            del self.samplings[key]
        if len(request.stop_token_ids) <= _MOST_STOPS:
            for token in request.stop_token_ids:
                self._stops[token % _STOP_BINS] += change
