"""The command within this process, on engines that outlive it."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from jaxbatch import LLM, InputError, RequestHandle, SamplingParams
from jaxbatch.entrypoints.batch import command
from jaxbatch.entrypoints.batch.output import Output
from jaxbatch.entrypoints.openai.call import Call
from jaxbatch.entrypoints.openai.translation import Translator
from tests.entrypoints.batch.files import (
    SMALL,
    jsonl,
    lines_of,
    rows_of,
    sample_rows,
    text_of,
)
from tests.support import tiny_models
from tests.support.fake_runner import fake_runners
from tests.support.helpers import mesh

TEN = sample_rows(10)
STORED = Path(__file__).parent / "format_1"


@pytest.fixture
def halfway(batch, output):
    """Leaves five rows and a part of the sixth. Returns the lines of the whole job."""
    assert batch(TEN)[0] == 0
    lines = lines_of(output)
    output.write_bytes(b"".join(lines[:5]) + lines[5][:100])
    return lines


def test_rows_of_every_kind_get_the_answers_of_the_library(batch, llm, output):
    sampling = {"seed": 5, "max_tokens": 7, "top_k": 20}
    messages = [{"role": "user", "content": "Hi"}]
    bodies = [{"messages": messages} | sampling, {"prompt": "Hi"} | sampling]
    wrapped = [
        {"custom_id": url, "method": "POST", "url": url, "body": body | {"model": "gpt-4o"}}
        for url, body in zip(["/v1/chat/completions", "/v1/completions"], bodies)
    ]
    code, err = batch([*wrapped, bodies[0] | {"custom_id": 7}, bodies[1] | {"stop": None}])
    rows, params = rows_of(output), SamplingParams(**sampling)
    expected = llm.chat(messages, params) + llm.generate("Hi", params)
    assert [text_of(row) for row in rows] == [result.outputs[0].text for result in expected] * 2
    assert [row["custom_id"] for row in rows] == [*(row["url"] for row in wrapped), 7, "row-4"]
    for row, kind in zip(rows, [ChatCompletion, Completion] * 2):
        assert list(row) == ["id", "custom_id", "response", "error"]
        assert (row["error"], row["response"]["status_code"]) == (None, 200)
        kind.model_validate(row["response"]["body"])
    tokens = 2 * sum(len(result.outputs[0].token_ids) for result in expected)
    assert code == 0
    assert "4 with a result, 0 with an error" in err
    assert f" {tokens} output tokens" in err


def test_three_rows_of_which_the_second_is_too_long_give_two_results_and_an_error(batch, output):
    code, err = batch([{"prompt": "a"}, {"prompt": "a" * 96, "custom_id": "long"}, {"prompt": "b"}])
    first, second, third = rows_of(output)
    assert (code, first["error"], third["error"]) == (0, None, None)
    assert (second["custom_id"], second["response"], second["error"]["line"]) == ("long", None, 2)
    assert "line 2: This model's maximum context length is 96" in second["error"]["message"]
    assert "2 with a result, 1 with an error" in err


def test_each_bad_row_is_an_error_row_with_its_line_and_cause(batch, source, output):
    causes = {
        '{"prompt": "a", "temprature": 1}': "did you mean 'temperature'",
        '{"prompt": "a", "top_p": 2}': "top_p=2",
        '{"prompt": ""}': "empty",
        '{"prompt": [999]}': "outside the vocabulary",
        '{"text": "a"}': "either 'prompt' or 'messages', and has ['text']",
        '{"messages": [{"role": "user"}]}': "content",
        '{"url": "/v1/embeddings", "body": {}}': "/v1/embeddings",
        '{"url": "/v1/completions"}': "body=None",
        '{"method": "GET", "body": {"prompt": "a"}}': "'POST'",
        '{"body": {"prompt": "a"}, "seed": 1}': "move it into the body",
        '{"prompt": "\\udc00"}': "surrogate",
        '{"prompt": ': "not valid JSON",
    }
    source.write_text("\n\n".join([*causes, '{"prompt": "a", "max_tokens": 1}']))
    assert batch()[0] == 0
    *bad, good = rows_of(output)
    assert good["error"] is None
    for index, (row, cause) in enumerate(zip(bad, causes.values(), strict=True)):
        assert row["error"]["line"] == 2 * index + 1
        assert cause in row["error"]["message"]


@pytest.mark.parametrize("method", [(Translator, "read"), (Call, "response")])
def test_a_defect_that_one_row_meets_does_not_stop_the_others(batch, output, monkeypatch, method):
    sound, faults = getattr(*method), [KeyError("oops")]

    def faulty(*arguments):
        if faults:
            raise faults.pop()
        return sound(*arguments)

    monkeypatch.setattr(*method, faulty)
    assert (batch(TEN)[0], len(rows_of(output))) == (0, 10)
    (error,) = (row["error"] for row in rows_of(output) if row["error"])
    assert error["code"] == "server_error"
    assert "KeyError('oops')" in error["message"]


def test_a_request_that_the_engine_refuses_on_its_way_is_an_error_row(batch, output, monkeypatch):
    def refuse(handle):
        if len(result(handle).prompt_token_ids) == 1:
            raise InputError("its grammar is too costly")
        return result(handle)

    result = RequestHandle.result
    monkeypatch.setattr(RequestHandle, "result", refuse)
    assert batch([TEN[0], {"prompt": "a"}, TEN[1]])[0] == 0
    errors = [row["error"] and row["error"]["message"] for row in rows_of(output)]
    assert errors == [None, "line 2: its grammar is too costly", None]


def test_an_unseeded_row_draws_from_the_engine_seed_and_its_id_alone(batch, output):
    def texts(ids, **options):
        output.unlink(missing_ok=True)
        batch([{"custom_id": i, "prompt": "a", "ignore_eos": True} for i in ids], **options)
        return {row["custom_id"]: text_of(row) for row in rows_of(output)}

    first = texts("abc")
    assert len(set(first.values())) == 3
    assert first.items() <= texts("xcba").items()
    assert texts("a", seed=1)["a"] != first["a"]


def test_sampling_flags_fill_in_what_a_row_leaves_out(batch, llm, output):
    body = {"prompt": "a", "ignore_eos": True}
    chat = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True}
    rows = [body, {"body": body}, body | {"max_tokens": 2}, chat | {"max_completion_tokens": 3}]
    batch(rows, max_tokens=5, temperature=0)
    rows = rows_of(output)
    assert [row["response"]["body"]["usage"]["completion_tokens"] for row in rows] == [5, 5, 2, 3]
    (greedy,) = llm.generate("a", SamplingParams(temperature=0, max_tokens=5, ignore_eos=True))
    assert text_of(rows[0]) == text_of(rows[1]) == greedy.outputs[0].text


def test_a_job_stopped_at_row_5_of_10_computes_only_the_rest(batch, halfway, llm, output):
    before = llm.stats()["generated_tokens"]
    code, err = batch()
    assert (code, lines_of(output)) == (0, halfway)
    rest = [json.loads(line)["response"]["body"]["usage"] for line in halfway[5:]]
    assert llm.stats()["generated_tokens"] - before == sum(u["completion_tokens"] for u in rest)
    assert "10 of 10 rows" in err
    assert "this run: 5 rows" in err


def test_an_output_cut_at_any_point_resumes(batch, halfway, output):
    whole, first = b"".join(halfway), len(halfway[0])
    cuts = [1, 20, 45, first - 2, first - 1, first, first + 1, len(whole) - 1, len(whole)]
    for data in [*(whole[:cut] for cut in cuts), whole[: first + 9] + bytes(99), bytes(9)]:
        output.write_bytes(data)
        assert (batch()[0], lines_of(output)) == (0, halfway)


def test_a_job_resumes_from_the_same_rows_and_model_saved_elsewhere_on_another_layout(
    batch, halfway, model, output, tmp_path
):
    (array := tmp_path / "rows.gz").write_bytes(gzip.compress(json.dumps(TEN).encode("utf-16")))
    copy = shutil.copytree(model, tmp_path / "copy")
    assert batch(input=array, model=copy, **mesh(stages=2, data=2))[0] == 0
    renamed = [line.replace(bytes(copy), bytes(model)) for line in lines_of(output)]
    assert renamed == halfway


@pytest.mark.parametrize(
    ("rows", "options", "reason"),
    [
        (TEN[:9], {}, "another input"),
        ([*TEN[:9], TEN[9] | {"custom_id": "other"}], {}, "another input"),
        (TEN, {"seed": 1}, "other settings"),
        (TEN, {"temperature": 0}, "other settings"),
        (TEN, {"reasoning_parser": "think"}, "other settings"),
    ],
)
def test_the_output_of_another_job_is_refused_before_the_model_loads(
    batch, halfway, output, rows, options, reason
):
    before = output.read_bytes()
    code, err = batch(rows, **options)
    assert (code, batch.loads, output.read_bytes()) == (2, 1, before)
    assert reason in err


@pytest.mark.parametrize("change", ["weights", "config", "template"])
def test_another_model_at_the_same_path_is_refused(batch, halfway, model, output, tmp_path, change):
    other = shutil.copytree(model, tmp_path / "model")
    config, tensors = tiny_models.read_checkpoint(other)
    if change == "weights":
        tensors["model.norm.weight"] = tensors["model.norm.weight"] * 2
    if change == "config":
        config["rope_theta"] = 9.0
    tiny_models.write_checkpoint(other, config, tensors)
    if change == "template":
        (other / "chat_template.jinja").write_text("{{ messages[0].content }}")
    before = output.read_bytes().replace(bytes(model), bytes(other))
    output.write_bytes(before)
    code, err = batch(model=other)
    assert (code, output.read_bytes()) == (2, before)
    assert "another model" in err


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"my notes", "line 1 of the output"),
        (b'{"id": "mine"}', "line 1 of the output"),
        (b"\xff\xfe\x00\n\x01", "line 1 of the output"),
        (b'{"id": "batch_req_1a", "response": null, "error": null}\n', "line 1 of the output"),
        (b'{"id": "batch_req_v1_0123456789', "line 1 of the output"),
        (b'{"id": "batch_req_v2_anything"}\n', "upgrade jaxbatch"),
    ],
)
def test_a_file_that_is_no_output_of_this_job_is_left_alone(batch, output, data, reason):
    output.write_bytes(data)
    code, err = batch(TEN)
    assert (code, batch.loads, output.read_bytes()) == (2, 0, data)
    assert reason in err


def test_a_damaged_or_doubled_line_is_named_and_nothing_after_it_is_cut(batch, halfway, output):
    for line in (halfway[1][:50] + b"\n", halfway[0]):
        output.write_bytes(data := halfway[0] + line + halfway[2])
        code, err = batch()
        assert (code, output.read_bytes()) == (2, data)
        assert "line 2 of the output" in err
        assert "delete that line" in err


def test_bad_paths_are_refused_before_the_model_loads(batch, source, output, tmp_path):
    source.write_bytes(data := jsonl(TEN).encode())
    (link := tmp_path / "link").hardlink_to(source)
    (empty := tmp_path / "empty").touch()
    for options, reason in [
        ({"input": tmp_path / "nowhere"}, "No such file"),
        ({"input": empty}, "holds no rows"),
        ({"input": tmp_path}, "regular file"),
        ({"output": link}, "is the input"),
        ({"output": tmp_path}, "regular file"),
        ({"output": tmp_path / "nowhere/out"}, "No such file"),
        ({"output": tmp_path / "out.gz"}, "compressed"),
        ({"top_p": 2}, "top_p=2"),
    ]:
        code, err = batch(**options)
        assert (code, batch.loads, source.read_bytes(), output.exists()) == (2, 0, data, False)
        assert reason in err


def test_an_engine_failure_stops_the_job_and_blames_no_row(batch, output, monkeypatch, model):
    batch(TEN)
    expected = lines_of(output)
    with fake_runners():
        failing = LLM(model, **SMALL)
    output.unlink()
    runner = failing._engine.loop.core.executor
    launch = runner.execute

    def launch_until_the_fault(plans):
        if failing.stats()["generated_tokens"] > 50:
            raise MemoryError("the device is full")
        return launch(plans)

    with monkeypatch.context() as patch:
        patch.setattr(runner, "execute", launch_until_the_fault)
        patch.setattr(command, "LLM", lambda **options: failing)
        code, err = batch()
    assert code == 1
    assert "the device is full" in err
    assert set() < set(lines_of(output)) < set(expected)
    assert (batch()[0], lines_of(output)) == (0, expected)


def test_the_window_is_bounded_and_a_slow_row_holds_up_no_other(batch, llm, output, monkeypatch):
    submit, add_result, opened, counts = llm._engine.submit, Output.add_result, [], []

    def counted_submit(request):
        opened.append(None)
        counts.append(len(opened))
        return submit(request)

    monkeypatch.setattr(llm._engine, "submit", counted_submit)
    monkeypatch.setattr(Output, "add_result", lambda *row: (opened.pop(), add_result(*row)))
    slow = {"prompt": "a", "max_tokens": 90, "ignore_eos": True}
    assert batch([slow] + [{"prompt": "b", "max_tokens": 1}] * 300)[0] == 0
    assert (len(counts), max(counts), llm.stats()["pages_in_use"]) == (301, 64, 0)
    assert json.loads(output.read_bytes().splitlines()[0])["custom_id"] != "row-1"


def test_an_output_that_is_deleted_under_the_job_is_no_success(batch, output, monkeypatch):
    begin = Output.begin
    monkeypatch.setattr(Output, "begin", lambda *own: (begin(*own), output.unlink()))
    code, err = batch(TEN)
    assert code == 1
    assert "deleted or replaced" in err


def test_an_output_of_format_1_still_resumes(batch, output, monkeypatch):
    """Never write these files again: users have outputs like them."""
    monkeypatch.setattr(command, "LLM", LLM)  # with the real runner
    stored = (STORED / "output.jsonl").read_bytes().splitlines(keepends=True)
    output.write_bytes(b"".join(stored[:3]) + stored[3][:70])
    assert batch(input=STORED / "input.jsonl", seed=3, top_k=40)[0] == 0
    assert output.read_bytes().startswith(b"".join(stored[:3]))
    now, then = (
        [(row["id"], row["custom_id"], row["response"] and text_of(row)) for row in rows_of(path)]
        for path in (output, STORED / "output.jsonl")
    )
    assert now == then
