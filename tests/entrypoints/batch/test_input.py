import gzip
import json
import os
import tracemalloc

import pytest

from jaxbatch import InputError
from jaxbatch.entrypoints.batch import rows
from jaxbatch.entrypoints.batch.input import Input
from tests.entrypoints.batch.files import jsonl, sample_rows

ROWS = [*sample_rows(6), {"prompt": 'a\u2028b\x85 😀 ]}, "\\'}]
CLEAN = jsonl(ROWS)
SAVED = {
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "joined files": b"".join(jsonl([row]).encode("utf-8-sig") for row in ROWS),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n" + CLEAN.replace("\n", " \n\t\n\n")).encode(),
    "no final newline": CLEAN[:-1].encode(),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-16, no mark": CLEAN.encode("utf-16-le"),
    "escaped and sorted": "\n".join(json.dumps(row, sort_keys=True) for row in ROWS).encode(),
    "commas": CLEAN.replace("\n", ",\n").encode(),
    "whole numbers with a point": CLEAN.replace(": 7", ": 7.0").encode(),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip of an array in UTF-16": gzip.compress(json.dumps(ROWS).encode("utf-16")),
}


@pytest.fixture
def read(source):
    def read(data):
        source.write_bytes(data if isinstance(data, bytes) else data.encode())
        return Input(source)

    return read


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_is_the_same_input(read, name):
    digest = read(CLEAN).digest
    saved = read(SAVED[name])
    assert saved.digest == digest
    assert [(entry.custom_id, entry.fields, entry.problem) for entry in saved] == [
        (row.get("custom_id", f"row-{n}"), {k: row[k] for k in row if k != "custom_id"}, None)
        for n, row in enumerate(ROWS, 1)
    ]


@pytest.mark.parametrize("chunk", range(1, 40, 3))
def test_an_array_is_read_alike_wherever_its_chunks_end(read, monkeypatch, chunk):
    monkeypatch.setattr(rows, "_CHUNK", chunk)
    entries = list(read('[\n{"a":\n"]\\""}, 12345 ,\n\n{"b": NaN},{"c": [{}]}\n]\n'))
    assert [(entry.line, entry.fields) for entry in entries if not entry.problem] == [
        (2, {"a": ']"'}),
        (5, {"c": [{}]}),
    ]
    assert [(entry.line, entry.problem[-6:]) for entry in entries if entry.problem] == [
        (3, " 12345"),
        (5, "number"),
    ]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("bad", "custom_id", "cause"),
    [
        (b'{"prompt": "a', None, "not valid JSON: Unterminated string starting at column 12"),
        (b"{", None, "not valid JSON"),
        (b"[1, 2]", None, "must be a JSON object, not [1, 2]"),
        (b"null", None, "must be a JSON object"),
        (b'{"custom_id": "x", "prompt": "caf\xe9"}', "x", "not valid text"),
        (b'{"custom_id": "caf\xe9"}', None, "not valid text"),
        (b'{"custom_id": "x", "prompt": "\\ud83d"}', "x", "'\\ud83d' is half of a surrogate"),
        (b'{"custom_id": "x", "top_p": NaN}', "x", "NaN"),
        (b'{"custom_id": 1e999}', None, "infinite"),
        (b'{"custom_id": true}', None, "a string or a number, not True"),
        (b'{"seed": %s}' % (b"9" * 5000), None, "5000 digits"),
        (b'{"a": %s%s}' % (b"[" * 64, b"]" * 64), None, "nested over 64"),
        (b'{"a": %s}' % (b"[" * 50_000), None, "nested over 64"),
        (b'{"prompt": "%s"}' % (b"a" * 300_000), None, "over 100000 characters"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_row_spoils_only_itself(read, monkeypatch, bad, custom_id, cause, first):
    monkeypatch.setattr(rows, "MAX_CHARACTERS", 100_000)
    good = b'{"prompt": "a"}\n'
    *_, spoilt, last = read((b"\n\n" if first else good + b"\n") + bad + b"\n" + good)
    assert (spoilt.line, spoilt.custom_id) == (3, custom_id)
    assert cause in spoilt.problem
    assert (last.line, last.fields, last.problem) == (4, {"prompt": "a"}, None)


def test_broken_utf_16_spoils_only_its_row(read):
    text = '{"prompt": "\ud800a"}\n{"prompt": "b"}'
    spoilt, last = read(text.encode("utf-16", "surrogatepass"))
    assert "not valid text" in spoilt.problem
    assert (last.fields, last.problem) == ({"prompt": "b"}, None)


def test_an_id_may_be_a_number_or_missing_but_is_used_once(read):
    entries = list(read(jsonl({"custom_id": i} for i in [0, None, "a", "0", "a", "row-2", 0.0])))
    assert [entry.custom_id for entry in entries] == [0, "row-2", "a", "0", "a", "row-2", 0]
    assert [entry.problem for entry in entries[:3]] == [None] * 3
    for entry, line in zip(entries[3:], [1, 3, 2, 1]):
        assert f"already used on line {line}" in entry.problem


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "holds no rows:"),
        (b"\xef\xbb\xbf\r\n \n", "holds no rows:"),
        (b"[]", "holds no rows:"),
        (b"id,prompt\n1,hello\n", r"holds no rows \(line 1: the row is not valid JSON"),
        (b'[\n{"prompt": "a"},\n{"prompt": "b}\n]', "begins on line 3 is not valid JSON"),
        (b'[\n{"prompt": "a"},\n', "cut short"),
        (gzip.compress(CLEAN.encode())[:-9], "Compressed file ended"),
    ],
)
def test_a_file_that_cannot_be_cut_into_rows_is_refused(read, data, reason):
    with pytest.raises(InputError, match=reason):
        read(data)


def test_a_pipe_is_refused_without_waiting_for_it(source):
    os.mkfifo(source)
    with pytest.raises(InputError, match="regular file"):
        Input(source)


@pytest.mark.parametrize("changed", [ROWS[:2], [*ROWS[:2], *ROWS]])
def test_an_input_that_changes_under_the_job_stops_it(read, source, changed):
    surveyed = read(CLEAN)
    source.write_bytes(jsonl(changed).encode())
    with pytest.raises(InputError, match="changed at row 3"):
        list(surveyed)


@pytest.mark.parametrize("dump", [jsonl, json.dumps])
def test_a_file_is_never_held_whole(source, dump):
    source.write_bytes(gzip.compress(dump([{"prompt": "a" * 10_000}] * 2000).encode(), 1))
    tracemalloc.start()
    try:
        assert sum(len(entry.fields["prompt"]) for entry in Input(source)) == 20_000_000
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
