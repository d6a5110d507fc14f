"""Opens an input, compressed or not, and refuses by name the containers that are not read."""

import codecs
import gzip
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxbatch.errors import InputError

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


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == _PARQUET


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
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
