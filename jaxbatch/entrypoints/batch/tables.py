"""Reads the rows of CSV and Parquet files. Each comes with its line or number."""

import csv
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from jaxbatch.entrypoints.batch.columns import REQUEST_FIELDS
from jaxbatch.errors import InputError

_PARQUET_ROWS_AT_ONCE = 256


def csv_rows(
    text: TextIO, usual_delimiter: str, most_characters: int
) -> Iterator[tuple[int, dict[str, Any] | str]]:
    """Yields each row's line and cells or, in place of the cells, what is wrong with the row."""
    header = text.readline(most_characters)
    csv.field_size_limit(most_characters)
    # Spreadsheets in many countries write semicolons.
    delimiter = max(usual_delimiter + ",\t;", key=header.count)
    spaced = f"{delimiter} " in header  # as people type it
    lines = chain([header], text)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = 1
    try:
        names = [name.strip() for name in next(filter(None, reader), [])]
        if len(named := list(filter(None, names))) > len(set(named)):
            raise InputError(f"its first line names a column twice: {header.strip():.200}")
        line = reader.line_num + 1
        for cells in reader:
            if any(cells[len(names) :]):
                yield line, f"the row has {len(cells)} cells for {len(names)} columns: quote texts"
            elif "".join(cells).strip():  # a column without a name is pandas' index
                yield line, {name: _cell(name, cell) for name, cell in zip(names, cells) if name}
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"the row that begins on line {line} is not valid CSV: {error}") from None


def _cell(name: str, text: str) -> Any:
    """A prompt stays text, whatever it looks like."""
    if name != "prompt" and name in REQUEST_FIELDS and text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text or None


def parquet_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow
    from pyarrow import parquet
    from pyarrow.types import is_timestamp

    try:
        with parquet.ParquetFile(path) as file:
            # Python's times cannot hold nanoseconds.
            schema = pyarrow.schema(
                field.with_type(pyarrow.string()) if is_timestamp(field.type) else field
                for field in file.schema_arrow
            )
            batches = (batch.cast(schema) for batch in file.iter_batches(_PARQUET_ROWS_AT_ONCE))
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            for number, row in enumerate(rows, 1):
                own = (name for name in row if not name.startswith("__index_level_"))  # pandas'
                yield number, {name: _plain(row[name]) for name in own}
    except (pyarrow.ArrowException, KeyError, ValueError) as error:
        raise InputError(f"it cannot be read as Parquet: {error}") from None


def _plain(value: Any) -> Any:
    """In a column of objects, each has every key of any of them, with a null where it had none."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, bytes):  # some writers store text so
        return value.decode(errors="replace")
    return None if isinstance(value, float) and math.isnan(value) else value
