"""The scheduler's half of the persistent batch: a row for each running sequence, as columns."""

from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbatch.records import NOT_FINITE, NUM_SAMPLING_COLUMNS, Decodes

if TYPE_CHECKING:
    from jaxbatch.scheduler.sequence import Sequence, SequenceGroup

_STOP_COLUMNS = 8  # a sequence with more stop tokens is tested in Python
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
        self.waits = column(bool)  # it cannot be scheduled until the host has its last token
        self.is_finished = column(bool)
        self.last_token = column()
        self.sequence_id, self.sampling_flags, self.num_logprobs = column(), column(), column()
        self._tokens = column(object)  # each sequence's own list
        self._last_position = column()  # the token that is sampled from there ends the sequence
        self._stop_tokens = np.zeros((_STOP_COLUMNS, size), np.int32)
        self._updates: dict[tuple[int, int], int] = {}  # that the device lacks, by row and column

    def add(self, group: "SequenceGroup", sequence: "Sequence") -> None:
        request, row = sequence.request, self.free_rows.pop()
        sequence.table, sequence.row = self, row
        self.owners[row], self._tokens[row] = (group, sequence), sequence.tokens
        self.num_computed[row], self.last_step[row] = 0, _NEVER
        self.waits[row], self.is_finished[row] = request.needs_tokens_on_host, False
        self.sequence_id[row], self.sampling_flags[row] = sequence.id, request.sampling_flags
        self.num_logprobs[row] = -1 if request.params.logprobs is None else request.params.logprobs
        stops = [*request.stop_token_ids, *[NOT_FINITE] * _STOP_COLUMNS]
        self._stop_tokens[:, row] = stops[:_STOP_COLUMNS]
        fits = len(request.stop_token_ids) < _STOP_COLUMNS
        self._last_position[row] = request.max_length - 2 if fits else 0
        self._write(row, 0, request.sampling_columns(sequence.index))

    def remove(self, sequence: "Sequence") -> None:
        self.free_rows.append(row := sequence.row)
        self.owners[row] = self._tokens[row] = sequence.table = None  # type: ignore[call-overload]
        self.decode_limit[row] = 0

    def write_pages(self, row: int, first: int, pages: list[int]) -> None:
        """Change the device's block table."""
        self._write(row, NUM_SAMPLING_COLUMNS + first, pages)

    def take_updates(self) -> np.ndarray:
        """See `SchedulerOutput.updates`."""
        updates, self._updates = self._updates, {}
        cells = [number for (row, at), value in updates.items() for number in (row, at, value)]
        return np.array(cells, np.int32).reshape(-1, 3)

    def start_decoding(self, sequence: "Sequence") -> None:
        row = sequence.row
        self.decode_limit[row], self.page_end[row] = sequence.request.max_length - 1, 0
        self.last_token[row] = sequence.tokens[-1]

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

    def commit(self, rows: np.ndarray, positions: np.ndarray, tokens: np.ndarray) -> list[int]:
        """Append a token to each row. Returns the rows that it may have ended."""
        self.last_token[rows] = tokens
        append_each(self._tokens[rows].tolist(), tokens.tolist())
        stops = (self._stop_tokens.take(rows, axis=1) == tokens).any(0)
        return rows[stops | (positions >= self._last_position[rows])].tolist()

    def _write(self, row: int, first: int, values: Any) -> None:
        self._updates |= {(row, at): value for at, value in enumerate(values, first)}


def append_each(lists: Any, items: Any) -> None:
    """A scatter into lists. The loop runs in C."""
    deque(map(list.append, lists, items), maxlen=0)
