"""Cuts a file into rows, however it was saved, in bounded memory."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

from jaxbatch.entrypoints.batch import tables
from jaxbatch.errors import InputError

MAX_CHARACTERS = 2**24
MAX_DEPTH = 64  # far below any recursion limit, so that no verdict depends on the stack
_CHUNK = 2**16

# Not where a list is only the first of several lines.
_ARRAY = re.compile(r"\s*\[(?!.*\][ \t]*\n\s*[{\[])")
_INDENTED_OBJECTS = re.compile(r'\s*(?=\{[ \t]*\n[ \t]+")')
_TABLE_NAME = re.compile(r".*\.([ct])sv(\.\w+)?", re.IGNORECASE)
_GAP = re.compile(r"[\s,]*")
# Stands for bytes that are not text, which then spoil only their row. No codec yields it.
UNDECODABLE = "\udcff"
codecs.register_error("jaxbatch.mark", lambda error: (UNDECODABLE, error.end))

_GZIP, _ZSTD, _PARQUET = rb"\x1f\x8b", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", rb"PAR1"
_REFUSED = {
    "a tar archive": rb"(?s).{257}ustar(\0|  \0)",
    "a zip archive or a spreadsheet": rb"PK\x03\x04",
    "a 7z archive": rb"7z\xbc\xaf",
    "a rar archive": rb"Rar!\x1a",
    "compressed with bzip2": rb"BZh\d1AY&SY",
    "compressed with xz": rb"\xfd7zXZ",
    "compressed with lz4": rb"\x04\x22\x4d\x18",
    "an Arrow file": rb"ARROW1\0|\xff{4}",
    "compressed twice": rb"%s|%s" % (_GZIP, _ZSTD),
    "a compressed Parquet file": _PARQUET + rb"\x15",
}


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # where it begins
    content: bytes  # the same however the row is spaced, escaped or encoded
    fields: dict[str, Any] | None  # None if it is no JSON object
    problem: str | None = None


def read_rows(path: Path) -> Iterator[Row]:
    try:
        if is_parquet(path):
            yield from starmap(_of_table, tables.parquet_rows(path))
            return
        with open_text(path) as text:
            head = text.read(_CHUNK)
            if opening := _ARRAY.match(head) or _INDENTED_OBJECTS.match(head):
                yield from starmap(_parse, _values(text, head, opening.end(), opening.re is _ARRAY))
                return
        if (name := _TABLE_NAME.fullmatch(path.name)) and not head.lstrip().startswith("{"):
            with open_text(path, newline="") as text:
                delimiter = "\t" if name[1] in "tT" else ","
                yield from starmap(_of_table, tables.csv_rows(text, delimiter, MAX_CHARACTERS))
        else:
            with open_text(path) as text:
                yield from starmap(_parse, _lines(text))
    except (OSError, EOFError, zlib.error, InputError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the input {path}: {reason}") from None


def _of_table(line: int, cells: dict[str, Any] | str) -> Row:
    if isinstance(cells, str):
        return Row(line, cells.encode(), None, cells)
    return _parse(line, json.dumps(cells, ensure_ascii=False, default=str))


def _lines(text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line.removesuffix("\n")) > MAX_CHARACTERS:
            while (rest := text.readline(_CHUNK)) and not rest.endswith("\n"):
                pass
            yield number, line
        # Files that cat has joined keep their marks, and lines cut from an array their commas.
        elif line := line.removeprefix("\ufeff").rstrip().removesuffix(","):
            yield number, line


def _values(
    text: io.TextIOWrapper, buffer: str, start: int, in_array: bool
) -> Iterator[tuple[int, str]]:
    """Rows that may span or share lines. After broken syntax, the next one cannot be found."""
    decoder, line = json.JSONDecoder(strict=False), 1 + buffer.count("\n", 0, start)
    while True:
        begin = _GAP.match(buffer, start).end()  # type: ignore[union-attr]
        line, start = line + buffer.count("\n", start, begin), begin
        if in_array and buffer.startswith("]", start):
            start, in_array = start + 1, False
            continue
        try:
            end, failure = decoder.raw_decode(buffer, start)[1], None
        except (ValueError, RecursionError) as error:
            end, failure = len(buffer), error
        unread = len(buffer) - start
        if end == len(buffer) and unread <= MAX_CHARACTERS and (more := text.read(_CHUNK + unread)):
            buffer, start = buffer[start:] + more, 0
        elif not failure:
            yield line, buffer[start:end]
            line, start = line + buffer.count("\n", start, end), end
        elif unread:
            reason = getattr(failure, "msg", "a value is too large")
            raise InputError(
                f"the row that begins on line {line} is not valid JSON, or has over "
                f"{MAX_CHARACTERS} characters ({reason}): mend it, or save one row a line"
            )
        elif in_array:
            raise InputError(f"it ends on line {line}, before its array does: is it cut short?")
        else:
            return


def _parse(line: int, text: str) -> Row:
    fields = None
    try:
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"the row has over {MAX_CHARACTERS} characters: shorten it")
        value = json.loads(text)
        if text.count("[") + text.count("{") > MAX_DEPTH and _too_deep(value):
            raise RecursionError
        if not isinstance(value, dict):
            raise ValueError(f"a row must be a JSON object, not {value!r:.60}")
        fields = value
        return Row(line, _content(text), fields)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        problem = f"the row is not valid JSON: {reason} at column {error.colno}"
    except RecursionError:
        problem = f"the row is nested over {MAX_DEPTH} levels deep"
    except UnicodeEncodeError as error:
        problem = f"{error.object[error.start]!r} is half of a surrogate pair, and no character"
    except ValueError as error:
        problem = "the row holds NaN or an infinite number" if fields else str(error)
    if UNDECODABLE in text:
        problem = "the row holds bytes that are not valid text: save the file as UTF-8"
    return Row(line, re.sub(r"\s+", "", text).encode(errors="replace"), fields, problem)


def _content(text: str) -> bytes:
    value = json.loads(text, parse_float=lambda digits: plain_number(float(digits)))
    return json.dumps(value, ensure_ascii=False, allow_nan=False, sort_keys=True).encode()


def plain_number(number: float) -> int | float:
    """Some tools write 1 as 1.0, and others the reverse."""
    return int(number) if number.is_integer() else number


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        inner = (v.values() if isinstance(v, dict) else v for v in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return bool(level)


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == _PARQUET


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
    """Decompresses gzip and zstd, and refuses other containers by name."""
    with path.open("rb") as file:
        data: Any = file
        if re.match(_GZIP, file.peek()):
            data = io.BufferedReader(gzip.GzipFile(fileobj=file))
        elif re.match(_ZSTD, file.peek()):
            import pyarrow  # unlike zstandard, it notices a file that is cut short

            data = io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
        head = data.peek(512)
        for kind, magic in _REFUSED.items():
            if re.match(magic, head):
                raise InputError(
                    f"it is {kind}: unpack it, or save it as JSON lines, CSV or Parquet"
                )
        with io.TextIOWrapper(data, json.detect_encoding(head), "jaxbatch.mark", newline) as text:
            yield text
