"""Inputs as datasets come: with further columns, as tables, and in containers."""

import bz2
import csv
import gzip
import io
import lzma
import shutil

import pyarrow
import pytest
import zstandard
from pyarrow import parquet

from jaxbatch import InputError
from jaxbatch.entrypoints.batch.input import Input
from tests.entrypoints.batch.files import jsonl, rows_of, text_of
from tests.support.caps import HUGE_STRUCTURES, capped

TEXTS = ['Say "é",\nthen stop', "007", "[1]", "a;b"]
DATASET = [
    {"id": f"q{i}", "question": text, "url": f"page/{i}", "answer": "yes"}
    for i, text in enumerate(TEXTS)
]
NAMED = {"prompt_column": "question", "id_column": "id", "max_tokens": 4}


def as_csv(rows, encoding="utf-8", **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode(encoding)


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO(), row_group_size=3)
    return data.getvalue()


LINES = jsonl(DATASET).encode()
SAVED = {
    "in.csv": as_csv(DATASET),
    "excel.CSV": as_csv(DATASET, "utf-8-sig", delimiter=";"),
    "in.tsv": as_csv(DATASET, "utf-16", delimiter="\t"),
    "in.csv.gz": gzip.compress(as_csv(DATASET)),
    "in.parquet": as_parquet(DATASET),
    "in.jsonl.zst": zstandard.compress(LINES),
    "frames.zst": zstandard.compress(LINES[:50]) + zstandard.compress(LINES[50:]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_or_a_compressed_file_has_the_rows_of_its_json(source, tmp_path, name):
    source.write_bytes(LINES)
    (other := tmp_path / name).write_bytes(SAVED[name])
    assert [entry.fields for entry in Input(other)] == DATASET
    assert Input(other).digest == Input(source).digest


@pytest.mark.parametrize("name", ["in.parquet", "in.jsonl.zst", "in.csv.gz"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    (path := tmp_path / name).write_bytes(SAVED[name][:-9])
    with pytest.raises(InputError, match="cannot read the input"):
        Input(path)


def test_other_containers_are_refused_by_name(source, tmp_path):
    source.write_bytes(LINES)
    for kind, name in {"gztar": "a tar archive", "tar": "a tar archive", "zip": "a zip"}.items():
        archive = shutil.make_archive(tmp_path / "all", kind, tmp_path, source.name)
        with pytest.raises(InputError, match=f"it is {name}"):
            Input(tmp_path / archive)
    for compress, name in {bz2.compress: "bzip2", lzma.compress: "xz"}.items():
        source.write_bytes(compress(LINES))
        with pytest.raises(InputError, match=f"compressed with {name}"):
            Input(source)


def test_further_columns_get_one_early_message_that_names_the_flags(batch, output):
    code, err = batch([{"prompt": "a", "id": 1, "source": "web"}] * 3)
    assert (code, batch.loads, output.exists()) == (2, 0, False)
    assert "['id', 'source']" in err and "--keep-columns all" in err and "--id-column" in err
    assert "no column 'text'" in batch(DATASET, prompt_column="text")[1]


@pytest.mark.parametrize("kept", ["all", "answer,url"])
def test_flags_name_the_columns_and_carry_the_rest_to_the_output(batch, output, tmp_path, kept):
    batch([{"custom_id": row["id"], "prompt": row["question"]} for row in DATASET], max_tokens=4)
    expected = [(row["custom_id"], text_of(row)) for row in rows_of(output)]
    output.unlink()
    assert batch(DATASET, **NAMED, keep_columns=kept)[0] == 0
    rows = rows_of(output)
    assert [(row["custom_id"], text_of(row)) for row in rows] == expected
    assert [row["columns"] for row in rows] == [{"url": r["url"], "answer": "yes"} for r in DATASET]
    (table := tmp_path / "in.parquet").write_bytes(SAVED["in.parquet"])
    output.write_bytes(output.read_bytes()[:-50])
    assert batch(input=table, **NAMED, keep_columns=kept)[0] == 0
    assert rows_of(output) == rows


def test_conversations_and_options_in_a_table_are_those_of_json(batch, output, tmp_path):
    chats = [[{"role": "user", "content": "Hi"}], [{"role": "user", "content": "Ho", "name": "a"}]]
    batch([{"messages": chat, "max_tokens": 3 + index} for index, chat in enumerate(chats)])
    expected = [text_of(row) for row in rows_of(output)]
    rows = [{"prompt": chat, "max_tokens": 3 + index} for index, chat in enumerate(chats)]
    spelt = [{"messages": jsonl([row["prompt"]]), "max_tokens": row["max_tokens"]} for row in rows]
    for name, data in {"in.parquet": as_parquet(rows), "in.csv": as_csv(spelt)}.items():
        (table := tmp_path / name).write_bytes(data)
        output.unlink()
        batch(input=table)
        assert [text_of(row) for row in rows_of(output)] == expected


def test_a_row_with_a_huge_grammar_stops_no_job(batch, spelt_folder, output):
    good = {"prompt": "a", "max_tokens": 3, "guided_regex": "[a-z]+"}
    batch([good], model=spelt_folder)
    output.unlink()
    huge = [{"prompt": "a", "structured_outputs": HUGE_STRUCTURES[n]} for n in ("nested", "chain")]
    with capped(640, 60):
        assert batch([*huge, good], model=spelt_folder)[0] == 0
    *refused, last = rows_of(output)
    assert [row["error"]["code"] for row in refused] == ["invalid_request"] * 2
    assert text_of(last).isalpha()


def test_cells_keep_their_text_whatever_their_type(tmp_path):
    (path := tmp_path / "in.tsv").write_bytes(b'prompt\r\nDear Sir,\r\n"a\r\nb"\r\n')
    assert [entry.fields["prompt"] for entry in Input(path)] == ["Dear Sir,", "a\r\nb"]
    (path := tmp_path / "in.csv").write_text('custom_id, prompt\n  \na, "b, c"\n')
    assert [entry.fields for entry in Input(path)] == [{"prompt": "b, c"}]
    columns = {"prompt": ["é".encode()], "at": pyarrow.array([1], pyarrow.timestamp("ns"))}
    parquet.write_table(pyarrow.table(columns), path := tmp_path / "in.parquet")
    (entry,) = Input(path)
    assert entry.fields == {"prompt": "é", "at": "1970-01-01 00:00:00.000000001"}


def test_beside_the_named_prompt_a_column_of_messages_is_data(batch, output):
    rows = [{"problem": "a", "messages": [{"role": "user", "content": "b"}]}]
    assert "--prompt-column" in batch([{"problem": "a"}], keep_columns="all")[1]
    assert batch(rows, prompt_column="problem", keep_columns="all", max_tokens=1)[0] == 0
    (row,) = rows_of(output)
    assert (row["error"], row["columns"]) == (None, {"messages": rows[0]["messages"]})
