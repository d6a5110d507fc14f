"""A job's output, which is also its only record of progress. Rows are only ever appended."""

import fcntl
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

from jaxbatch.entrypoints.batch.identity import ANY_VERSION, FORMAT_VERSION, Identity, parse_row_id
from jaxbatch.entrypoints.batch.input import Entry, Input
from jaxbatch.errors import InputError, RequestFailed

SYNC_SECONDS = 5  # of results that a power cut can undo
_OTHERS = {
    "input": "another input",
    "settings": "other settings (the seed, logprobs_mode, or flags for sampling, parsers, columns)",
    "model": "another model",
}

logger = logging.getLogger(__name__)


class OutputError(Exception):
    """The output takes no more rows. Those that it has are kept."""


class Output:
    """Nothing in the file changes before `begin`, when all of the job is known to match it."""

    def __init__(self, file: FileIO, path: Path, identity: Identity, total: int) -> None:
        self.path, self.total = path, total
        self.num_rows = self.num_errors = 0
        self.first_error: str | None = None
        self._file, self._identity = file, identity
        self._done = bytearray(total + 1)  # by row number
        self._size, self._lacks_newline, self._synced = 0, False, time.monotonic()
        with open(file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            for number, line in enumerate(lines, 1):
                self._read(line, number)

    def __contains__(self, entry: Entry) -> bool:
        return bool(self._done[entry.number])

    def begin(self, model: str) -> None:
        self._match(self._identity._replace(model=model))
        with self._writing():
            if os.fstat(self._file.fileno()).st_size > self._size:
                self._file.truncate(self._size)
        if self._lacks_newline:
            self._append(b"\n")

    def add_result(self, entry: Entry, body: dict[str, Any]) -> None:
        self._add(entry, {"status_code": 200, "request_id": body["id"], "body": body}, None)

    def add_error(self, entry: Entry, error: Exception) -> None:
        mistake = isinstance(error, InputError)
        code = "invalid_request" if mistake else "server_error"
        cause = str(error) if isinstance(error, InputError | RequestFailed) else repr(error)
        message = f"line {entry.line}: {cause}".encode(errors="backslashreplace").decode()
        self._add(entry, None, {"code": code, "message": message, "line": entry.line})

    def sync(self, every: float = 0) -> None:
        if time.monotonic() - self._synced < every:
            return
        with self._writing():
            os.fsync(self._file.fileno())
            if not os.fstat(self._file.fileno()).st_nlink:
                raise OSError("it was deleted or replaced while the job ran")
        self._synced = time.monotonic()

    def _add(self, entry: Entry, response: Any, error: Any) -> None:
        ids = {"id": self._identity.row_id(entry.number), "custom_id": entry.custom_id}
        kept = {"columns": entry.kept} if entry.kept else {}
        row = ids | {"response": response, "error": error} | kept
        self._append(json.dumps(row).encode() + b"\n")
        self._count(entry.number, error)

    def _count(self, number: int, error: Any) -> None:
        self._done[number] = True
        self.num_rows += 1
        if isinstance(error, dict):
            self.num_errors += 1
            self.first_error = self.first_error or error.get("message")

    def _append(self, data: bytes) -> None:
        with self._writing():
            written = 0
            while written < len(data):
                written += self._file.write(data[written:])
        self._size += len(data)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(self._size)
            raise OutputError(f"cannot write {self.path}: {error.strerror or error}") from None

    def _read(self, line: bytes, line_number: int) -> None:
        if line.strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                if not line.endswith(b"\n") and (self.num_rows or self._could_begin_a_row(line)):
                    return  # torn
                row = None
            self._take(row if isinstance(row, dict) else {}, line_number)
        self._size, self._lacks_newline = self._size + len(line), not line.endswith(b"\n")

    def _could_begin_a_row(self, line: bytes) -> bool:
        start = f'{{"id": "{self._identity.prefix}'.encode()
        return start.startswith(line.rstrip(b"\0")[: len(start)])  # a power cut leaves zeros

    def _take(self, row: dict[str, Any], line_number: int) -> None:
        row_id, where = str(row.get("id")), f"line {line_number} of the output {self.path}"
        if (version := ANY_VERSION.match(row_id)) and int(version[1]) > FORMAT_VERSION:
            raise InputError(
                f"the output {self.path} has format version {version[1]}, and this jaxbatch reads "
                f"up to {FORMAT_VERSION}: upgrade jaxbatch, or name a new output"
            )
        if parsed := parse_row_id(row_id):
            self._match(parsed[0])
        if not parsed or parsed[1] > self.total or not {"response", "error"} <= row.keys():
            remedy = "delete that line to resume" if self.num_rows else "name a new output"
            raise InputError(f"{where} is not a row that jaxbatch batch wrote: {remedy}")
        if self._done[parsed[1]]:
            raise InputError(f"{where} repeats an earlier row: delete that line to resume")
        self._count(parsed[1], row["error"])

    def _match(self, other: Identity) -> None:
        for name, ours, theirs in zip(Identity._fields, self._identity, other):
            if ours and ours != theirs:
                raise InputError(
                    f"the output {self.path} holds rows of {_OTHERS[name]}: name a new output, "
                    "or resume with what the job began with"
                )
        self._identity = other


@contextmanager
def open_output(path: Path, source: Input, identity: Identity) -> Iterator[Output]:
    """Opens the output, and locks it until the block or the process ends."""
    if os.path.exists(path) and path.samefile(source.path):
        raise InputError(f"the output {path} is the input: name another")
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"the output {path} is read to resume, so it must be a regular file")
    if path.suffix == ".gz":
        raise InputError(f"the output {path} would not be compressed: leave out '.gz'")
    try:
        file = FileIO(path, "a+")
    except OSError as error:
        raise InputError(f"cannot open the output {path}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another job is writing {path}: wait for it, or stop it") from None
        except OSError as error:  # some cluster file systems have no locks
            logger.warning("cannot lock %s (%s): run only one job on it", path, error.strerror)
        yield Output(file, path, identity, len(source))
