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

from jaxbatch.errors import InputError
from jaxbatch.frontends.batch.rows import Row, plain_number, read_rows

CustomId = str | int | float


@dataclass(frozen=True, slots=True)
class Entry:
    """A row, in its place among the others."""

    number: int  # from 1; unlike its line, the same however the file is saved
    line: int
    custom_id: CustomId | None  # None if it cannot be read
    fields: dict[str, Any]  # all the others
    problem: str | None


class Input:
    def __init__(self, path: Path) -> None:
        if os.path.exists(path) and not os.path.isfile(path):
            raise InputError(f"the input {path} is read twice, so it must be a regular file")
        self.path = path
        self._checksums = array("I")
        self._repeats: dict[int, int] = {}  # by row number: the line that had its id first
        digest, any_object, first_problem = hashlib.sha256(), False, ""
        lines: dict[str, int] = {}  # by id
        for number, row in enumerate(read_rows(path), 1):
            digest.update(row.content + b"\n")
            self._checksums.append(zlib.crc32(row.content))
            any_object |= row.fields is not None
            first_problem = first_problem or f"line {row.line}: {row.problem}"
            if (custom_id := _custom_id(row, number)) is None:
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
        custom_id, fields, problem = _custom_id(row, number), dict(row.fields or {}), row.problem
        given = fields.pop("custom_id", None)
        if custom_id is None:
            problem = problem or f"custom_id must be a string or a number, not {given!r:.60}"
        elif first := self._repeats.get(number):
            problem = f"custom_id {custom_id!r:.80} is already used on line {first}: change one"
        return Entry(number, row.line, custom_id, fields, problem)


def _custom_id(row: Row, number: int) -> CustomId | None:
    if row.fields is None:
        return None
    if (given := row.fields.get("custom_id")) is None:
        return f"row-{number}"
    if row.problem:  # which may lie in the id itself
        try:
            json.dumps(given, ensure_ascii=False, allow_nan=False).encode()
        except ValueError:
            return None
    if isinstance(given, float):
        return plain_number(given)
    return given if type(given) in (str, int) else None
