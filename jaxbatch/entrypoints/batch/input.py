"""A job's input. It is surveyed before the model loads, and read again as the job goes."""

import hashlib
import json
import os
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from jaxbatch.entrypoints.batch.columns import Columns, has_prompt, unknown_columns
from jaxbatch.entrypoints.batch.rows import Row, plain_number, read_rows
from jaxbatch.errors import InputError

CustomId = str | int | float


@dataclass(frozen=True, slots=True)
class Entry:
    """A row, in its place among the others."""

    number: int  # from 1; unlike its line, the same however the file is saved
    line: int
    custom_id: CustomId | None  # None if it cannot be read
    fields: dict[str, Any]  # of the request
    problem: str | None
    kept: dict[str, Any]  # columns for the output


class Input:
    def __init__(self, path: Path, columns: Columns | None = None) -> None:
        if os.path.exists(path) and not os.path.isfile(path):
            raise InputError(f"the input {path} is read twice, so it must be a regular file")
        self.path, self._columns = path, columns or Columns()
        self._missing = self._columns.names  # until a row has them
        self._unknown: list[str] = []  # the columns of a row that no request has
        self._num_with_unknown, self._any_prompt = 0, False
        self._checksums = array("I")
        self._repeats: dict[int, int] = {}  # by row number: the line that had its id first
        digest, any_object, first_problem = hashlib.sha256(), False, ""
        lines: dict[str, int] = {}  # by id
        for number, row in enumerate(read_rows(path), 1):
            digest.update(row.content + b"\n")
            self._checksums.append(zlib.crc32(row.content))
            any_object |= row.fields is not None
            first_problem = first_problem or f"line {row.line}: {row.problem}"
            given_id, fields, _ = self._columns.split(row.fields or {})
            self._missing -= (row.fields or {}).keys()
            self._any_prompt = self._any_prompt or has_prompt(fields)
            if unknown := unknown_columns(fields):
                self._unknown = self._unknown or unknown
                self._num_with_unknown += 1
            if (custom_id := _custom_id(row, given_id, number)) is None:
                continue
            if str(custom_id) in lines:
                self._repeats[number] = lines[str(custom_id)]
            else:
                lines[str(custom_id)] = row.line
        if not any_object:
            raise InputError(
                f"the input {path} holds no rows{first_problem and f' ({first_problem})'}: "
                'give it lines such as {"prompt": "Hello"}'
            )
        self.digest = digest.hexdigest()

    def check_columns(self) -> None:
        """Refuses the input if its columns would make errors of most rows."""
        if self._missing:
            raise InputError(f"the input {self.path} has no column {min(self._missing)!r}")
        if 2 * self._num_with_unknown > len(self):
            raise InputError(
                f"the input {self.path} has the columns {self._unknown!r:.300}, which mean nothing "
                "to a request: carry them to the output with --keep-columns all, and name the "
                "prompt's and the id's with --prompt-column and --id-column"
            )
        if self._columns.chosen and not self._any_prompt:
            raise InputError(f"no row of {self.path} has a prompt: name it with --prompt-column")

    def __len__(self) -> int:
        return len(self._checksums)

    def __iter__(self) -> Iterator[Entry]:
        pairs = zip_longest(read_rows(self.path), self._checksums)
        for number, (row, checksum) in enumerate(pairs, 1):
            if row is None or zlib.crc32(row.content) != checksum:
                raise InputError(
                    f"the input {self.path} changed at row {number} while the job ran: "
                    "restore it to resume, or name a new output"
                )
            yield self._entry(row, number)

    def _entry(self, row: Row, number: int) -> Entry:
        given, fields, kept = self._columns.split(row.fields or {})
        custom_id, problem = _custom_id(row, given, number), row.problem
        if custom_id is None:
            problem = problem or f"custom_id must be a string or a number, not {given!r:.60}"
        elif first := self._repeats.get(number):
            problem = f"custom_id {custom_id!r:.80} is already used on line {first}: change one"
        return Entry(number, row.line, custom_id, fields, problem, {} if row.problem else kept)


def _custom_id(row: Row, given: Any, number: int) -> CustomId | None:
    if row.fields is None:
        return None
    if given is None:
        return f"row-{number}"
    if row.problem:  # which may lie in the id itself
        try:
            json.dumps(given, ensure_ascii=False, allow_nan=False).encode()
        except ValueError:
            return None
    if isinstance(given, float):
        return plain_number(given)
    return given if type(given) in (str, int) else None
