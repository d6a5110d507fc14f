import json
from bisect import bisect_left
from contextlib import suppress
from itertools import pairwise
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbatch.entrypoints.openai.call_lists import ForcedCalls, Llama3, Mistral
from jaxbatch.entrypoints.openai.calls_json import read_json
from jaxbatch.entrypoints.openai.parsers import format_of
from jaxbatch.entrypoints.openai.replies import ReplyParser
from jaxbatch.entrypoints.openai.tool_formats import Glm, Hermes, Qwen3Coder

seeded = settings(max_examples=1000, derandomize=True, deadline=None, database=None)
SCHEMAS = {
    "f": {
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "code": {"$ref": "#/$defs/Code"},
            "loop": {"$ref": "#/properties/loop"},
        },
        "$defs": {"Code": {"enum": ["1", "2"]}},
    }
}
GLM, HERMES, CODER = Glm(SCHEMAS), Hermes(SCHEMAS), Qwen3Coder(SCHEMAS)
LLAMA, MISTRAL, FORCED = Llama3(SCHEMAS), Mistral(SCHEMAS), ForcedCalls(SCHEMAS)


def glm(name, /, **arguments):
    pairs = (f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n" for k, v in arguments.items())
    return f"<tool_call>{name}\n{''.join(pairs)}</tool_call>"


def hermes(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def coder(name, /, **arguments):
    pairs = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>"


def parse(deltas, tool_format, reasoning="possible"):
    parser = ReplyParser(tool_format, reasoning)
    parts = [parser.feed(text, i == len(deltas) - 1) for i, text in enumerate(deltas)]
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls],
    )


both = pytest.mark.parametrize(
    ("tool_format", "call"), [(GLM, glm), (HERMES, hermes), (CODER, coder)]
)


@both
def test_reasoning_content_and_calls_come_apart(tool_format, call):
    text = f"<think>\nHm.\n</think>\n\nSure.\n{call('f', text='a b', count=2)}\n{call('g')}\n"
    expected = ("Hm.", "Sure.", [("f", {"text": "a b", "count": 2}), ("g", {})])
    assert parse([text], tool_format) == parse([*text, ""], tool_format) == expected


@both
def test_a_call_may_come_before_the_end_of_reasoning_that_the_prompt_opened(tool_format, call):
    assert parse([f"Hm.{call('g')}</think>So."], tool_format, "open") == ("Hm.", "So.", [("g", {})])
    assert parse([f"Hm.{call('g')}"], tool_format, "open") == ("Hm.", "", [("g", {})])


@both
def test_tags_within_an_argument_belong_to_it(tool_format, call):
    value = ' say "</tool_call>", <tool_call> or </think>\\\n'
    assert parse([call("f", text=value)], tool_format, "open") == ("", "", [("f", {"text": value})])


@both
def test_a_tag_that_is_only_mentioned_swallows_nothing(tool_format, call):
    text = f"Use <tool_call> here.</think>A <think> or <tool_call> tag. {call('g')}"
    expected = ("Use <tool_call> here.", "A <think> or <tool_call> tag.", [("g", {})])
    assert parse([text], tool_format, "open") == expected


@pytest.mark.parametrize("end", ["", "</arg_value> junk</tool_call>"])
def test_a_call_that_is_quoted_in_a_broken_one_is_not_made(end):
    text = f"<tool_call>f<arg_key>text</arg_key><arg_value>As in {glm('g')}, say{end}"
    assert parse([text], GLM) == parse([*text, ""], GLM) == ("", text, [])
    assert parse([f"{text}</think>So."], GLM, "open") == (text, "So.", [])


def test_a_good_call_is_found_after_a_mention_of_a_value_or_an_open_quote():
    for tool_format, before, call in [
        (GLM, "Write <tool_call>, then <arg_value>.", glm("g")),
        (HERMES, '<tool_call>{"name": "f}</tool_call>', hermes("g")),
    ]:
        assert parse([before + call], tool_format) == ("", before, [("g", {})])


def test_a_model_that_opens_calls_in_a_loop_has_each_tag_read_once():
    text = "<tool_call>f<arg_key>k</arg_key><arg_value>" * 50
    with patch.object(GLM, "ends_in_value", wraps=GLM.ends_in_value) as ends_in_value:
        assert parse([text], GLM) == ("", text, [])
    assert ends_in_value.call_count == 49


def test_a_value_of_any_depth_gives_a_call_or_text():
    def is_read(depth):
        with suppress(ValueError):
            return read_json("[" * depth + "]" * depth)

    limit = bisect_left(range(1, 1 << 20), True, key=lambda depth: not is_read(depth))
    for depth in range(limit - 20, limit + 20):
        text = glm("f", unlisted="[" * depth + "]" * depth)
        reply = ReplyParser(GLM, "never").feed(text, True)
        assert (reply.content, len(reply.calls)) in [(text, 0), ("", 1)]


@both
def test_a_call_that_is_cut_off_anywhere_stays_text(tool_format, call):
    text = " Well: " + call("f", text="a", count=1)
    for end in range(len(text)):
        assert parse([text[:end]], tool_format) == ("", text[:end], [])


@pytest.mark.parametrize(
    ("tool_format", "body"),
    [
        (GLM, ""),
        (GLM, "two words"),
        (GLM, "f<arg_key>text</arg_key>"),
        (HERMES, '{"name": "f", "arguments": {"count": }}'),
        (HERMES, '{"name": "f", "arguments": [1]}'),
        (HERMES, '{"name": "f", "arguments": {"count": NaN}}'),
        (HERMES, '{"name": "f", "arguments": {"text": "\\ud800"}}'),
        (HERMES, '{"arguments": {}}'),
        pytest.param(HERMES, "[" * 100_000, id="deep"),
    ],
)
def test_a_malformed_call_stays_text(tool_format, body):
    text = f"a <tool_call>{body}</tool_call> b\n"
    assert parse([text], tool_format) == ("", text, [])


def test_calls_without_arguments_in_their_other_spellings():
    assert parse(["<tool_call>g</tool_call>"], GLM)[2] == [("g", {})]
    for rest in ("", ', "arguments": null', ', "arguments": "{}"'):
        assert parse([f'<tool_call>{{"name": "g"{rest}}}</tool_call>'], HERMES)[2] == [("g", {})]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("text", "007", "007"),
        ("text", "12", "12"),
        ("text", '{"a": 1}', '{"a": 1}'),
        ("text", '"quoted"', '"quoted"'),
        ("count", "12", 12),
        ("count", "many", "many"),
        ("maybe", "null", None),
        ("maybe", "12", "12"),
        ("code", "1", "1"),
        ("loop", "1", 1),
        ("unlisted", "[1, true]", [1, True]),
    ],
)
def test_the_schema_gives_a_glm_value_its_type(key, text, value):
    assert parse([glm("f", **{key: text})], GLM)[2] == [("f", {key: value})]


@pytest.mark.parametrize(
    "schema",
    [
        {"additionalProperties": {"type": "string"}},
        {"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": {"type": "string"}}}}},
        {"allOf": [{"properties": {"a": {"type": "string"}}}]},
        {"properties": {"a": {"$ref": "#/x/1"}}, "x": [{}, {"type": "string"}]},
        {"properties": {"a": {"anyOf": [{"const": [12]}, {"type": "string"}]}}},
    ],
)
def test_a_string_is_known_as_one_however_the_schema_says_so(schema):
    assert parse([glm("f", a=12)], Glm({"f": schema}))[2] == [("f", {"a": "12"})]


def test_what_is_not_parsed_is_left_as_it_is():
    text = f" <think>a</think> {glm('g')}\n"
    assert parse([text], None, "never") == ("", text, [])
    assert parse([text], None) == ("a", glm("g"), [])


def test_text_is_passed_on_as_soon_as_it_can_be_no_tag():
    parser = ReplyParser(GLM, "possible")
    released = [parser.feed(text, False).content for text in ("<t", "able> a", " <tool", "s>")]
    assert released == ["", "<table> a", "", " <tools>"]


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", *Glm.tags),
    *("<", "</t", "<tool_", "call>", " ", "\n", "f", "text", "é", '"', "{", "}", "\\"),
    *('{"name": "f"}', glm("f", text="1"), glm("g"), hermes("f", text="</think>")),
    *(coder("f", text="1"), "<function=f>", "<parameter=text>", "</parameter>", "</function>"),
    *(*Llama3.tags, *Mistral.tags, '{"name": "f", "parameters": {}}', "[", "]", ",", ";"),
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)
formats = st.sampled_from([GLM, HERMES, CODER, LLAMA, MISTRAL, FORCED, None])


@seeded
@given(texts, formats, st.sampled_from(["never", "possible", "open"]), st.data())
def test_any_split_into_deltas_gives_the_same_reply(text, tool_format, reasoning, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    whole = parse([text], tool_format, reasoning)
    for deltas in ([text[a:b] for a, b in pairwise([0, *cuts, len(text)])], [*text, ""]):
        assert parse(deltas, tool_format, reasoning) == whole


@seeded
@given(texts, formats)
def test_a_reply_without_a_call_loses_no_character(text, tool_format):
    _, content, calls = parse([*text, ""], tool_format, "never")
    assert calls or content == text


ONE, TWO = ("f", {"text": 'a"}] <tool_call>'}), ("f", {"count": 2})


def as_json(call, key="arguments"):
    return json.dumps({"name": call[0], key: call[1]})


@pytest.mark.parametrize(
    ("tool_format", "text", "content"),
    [
        (FORCED, f"[{as_json(ONE)}, {as_json(TWO)}]", ""),
        (LLAMA, f"{as_json(ONE, 'parameters')}; {as_json(TWO, 'parameters')}", ""),
        (LLAMA, f"So:<|python_tag|>{as_json(ONE, 'parameters')}\n{as_json(TWO)}", "So:"),
        (MISTRAL, f"So: [TOOL_CALLS] [{as_json(ONE)}, {as_json(TWO)}]", "So:"),
        (MISTRAL, "".join(f"[TOOL_CALLS]{n}[ARGS]{json.dumps(a)}" for n, a in (ONE, TWO)), ""),
        (MISTRAL, "".join(f"[TOOL_CALLS]{n}{json.dumps(a)}" for n, a in (ONE, TWO)), ""),
    ],
)
def test_calls_that_follow_each_other_as_json(tool_format, text, content):
    assert parse([text], tool_format) == ("", content, [ONE, TWO])
    assert parse([*text, ""], tool_format) == ("", content, [ONE, TWO])


@pytest.mark.parametrize("text", ['{"name": "Ada", "parameters": {}}', '{"name": "f"}', "{ no"])
def test_an_answer_in_json_is_no_call_of_llamas(text):
    assert parse([*text, ""], LLAMA) == ("", text, [])


def test_forced_calls_that_are_cut_off_keep_the_whole_ones():
    text = f"[{', '.join([as_json(ONE)] * 5)}]"
    assert parse([text[:-9]], FORCED) == ("", "", [ONE] * 4)
    assert parse([text[:20]], FORCED) == ("", text[:20], [])


def test_qwen3_coder_spells_values_as_python_does():
    text = coder("f", text="True\n", count=3, flag=True, maybe="null")
    arguments = {"text": "True\n", "count": 3, "flag": True, "maybe": None}
    assert parse([text], CODER)[2] == [("f", arguments)]


def test_the_chat_template_tells_the_format():
    templates = {
        glm("f", a=1): "glm",
        hermes("f"): "hermes",
        coder("f"): "qwen3_coder",
        "[AVAILABLE_TOOLS][TOOL_CALLS]": "mistral",
        '<|start_header_id|>{"name": function name, "parameters": dictionary}': "llama3_json",
        "<|start_header_id|>{{ messages }}": "none",
    }
    assert {template: format_of(template) for template in templates} == templates


def test_a_value_of_qwen3_coders_may_lack_its_closing_tag():
    text = (coder("f", text="x", count=1) + coder("g")).replace("\n</parameter>", "")
    calls = [("f", {"text": "x", "count": 1}), ("g", {})]
    assert parse([text], CODER) == parse([*text, ""], CODER) == ("", "", calls)


def test_what_follows_a_list_or_cannot_be_a_call_stays_text():
    person, infinite = '{"name": "Ada"}', '{"name": "f", "arguments": {"count": 1e999}}'
    assert parse([f"[TOOL_CALLS][{as_json(ONE)}]\n{person}"], MISTRAL) == ("", person, [ONE])
    assert parse([f"[{as_json(ONE)}, {infinite}]"], FORCED) == ("", infinite, [ONE])
