"""Every format of calls and of reasoning, read by the parsers alone."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbatch.engine.reply_form import THINK
from jaxbatch.entrypoints.openai import parsers
from jaxbatch.entrypoints.openai.call_lists import ForcedCalls
from jaxbatch.entrypoints.openai.harmony import ANALYSIS
from jaxbatch.entrypoints.openai.reply_reading import ReplyReading
from tests.support.call_spellings import SPELLINGS

SCHEMAS = {"find.city": {"properties": {"text": {"type": "string"}}}, "now": {}}
TEXT = " a \"b\" 'c' \\n (d), {e: 1}, f=[é]\n<g> "
NESTED = {"list": [1.5, -2e-07, True, None, "x", []], "empty": {}}
CALLS = [("find.city", {"text": TEXT, "count": -12, "more": NESTED}), ("now", {})]
each_spelling = pytest.mark.parametrize("spelling", SPELLINGS)


def reading_of(spelling, reasoning="possible"):
    name = SPELLINGS[spelling][0]
    tool_format = parsers.FORMATS.get(name, ForcedCalls)(SCHEMAS)
    return ReplyReading(tool_format, reasoning, ANALYSIS if name == "harmony" else THINK)


def spelt(spelling, calls=CALLS):
    return SPELLINGS[spelling][1](calls)


def parse(reading, deltas):
    parser = reading.new_parser()
    parts = [parser.feed(text, i == len(deltas) - 1) for i, text in enumerate(deltas)]
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls],
    )


def parse_at_every_split(reading, text):
    whole = parse(reading, [text])
    assert parse(reading, [*text, ""]) == whole
    for at in range(len(text)):
        assert parse(reading, [text[:at], text[at:]]) == whole
    return whole


def test_every_parser_has_a_spelling_here():
    assert {name for name, _ in SPELLINGS.values()} == {*parsers.FORMATS, None}


@each_spelling
def test_calls_are_read_after_reasoning(spelling):
    reading = reading_of(spelling)
    text = f"{reading.think.opening}Hm.{reading.think.closing}{spelt(spelling)}"
    assert parse_at_every_split(reading, text) == ("Hm.", "", CALLS)


@pytest.mark.parametrize(
    "spelling", [s for s in SPELLINGS if not reading_of(s).think.answer_header]
)
def test_calls_are_read_beside_content(spelling):
    reading = reading_of(spelling)
    before = "" if getattr(reading.tool_format, "untagged", False) else "One moment."
    text = f"{before}\n{spelt(spelling, CALLS[1:])}\nDone."
    reasoning, content, calls = parse_at_every_split(reading, text)
    after = [] if spelling == "forced" else ["Done."]  # which its grammar rules out
    assert (reasoning, content.split(), calls) == ("", before.split() + after, CALLS[1:])


@each_spelling
def test_arguments_are_streamed_as_a_growing_start_of_the_whole_ones(spelling):
    text = spelt(spelling, CALLS[:1])
    parser, begun = reading_of(spelling).new_parser(), []
    for letter in text:
        parser.feed(letter, False)
        begun += filter(None, [parser.begun()])
    whole = json.dumps(CALLS[0][1], ensure_ascii=False)
    assert all(call.name == "find.city" and whole.startswith(call.arguments) for call in begun)
    assert whole not in [call.arguments for call in begun]
    assert any(10 < len(call.arguments) < whole.index("count") - 5 for call in begun)  # in a string


@each_spelling
def test_a_call_that_is_cut_off_stays_text(spelling):
    reading, text = reading_of(spelling), spelt(spelling, CALLS[:1])
    start = text.index("{") if reading.think == ANALYSIS else 0  # a bare header is dropped
    for end in range(start, text.index("empty")):
        _, content, calls = parse(reading, [text[:end]])
        assert (content.strip(), calls) == (text[:end].strip(), [])


@pytest.mark.parametrize(
    ("spelling", "good", "bad"),
    [
        ("deepseek r1", "-12", "twelve"),
        ("deepseek v3.1", "<｜tool▁sep｜>", " "),
        ("dsml", ' string="false"', ""),
        ("gemma4", "call:", ""),
        ("gemma4", "more:{", "more:"),
        ("granite", '"name"', '"tool"'),
        ("harmony", "-12", "NaN"),
        ("kimi", ":0", ""),
        ("kimi", "<|tool_call_end|>", ""),
        ("olmo", "text=", ""),
        ("olmo in python", "-12", "len('a')"),
        ("phi", "-12", "1e999"),
    ],
)
def test_a_malformed_call_stays_text(spelling, good, bad):
    text = spelt(spelling, CALLS[:1]).replace(good, bad)
    assert parse_at_every_split(reading_of(spelling), text) == ("", text, [])


@each_spelling
def test_a_value_may_spell_the_tags_of_its_format(spelling):
    reading = reading_of(spelling)
    closing = getattr(reading.tool_format, "closing", "")
    calls = [("find.city", {"text": f"{reading.tool_format.opening}</think>{closing}"})]
    assert parse_at_every_split(reading, spelt(spelling, calls)) == ("", "", calls)


keys = st.text("abc_", min_size=1, max_size=3)
letters = st.sampled_from([*"a1 \n\t\\\"'{}[](),:=<|é😀", "True", "null"])
texts = st.lists(letters, max_size=6).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e20, 1e20) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(SPELLINGS)), texts, values)
def test_any_arguments_come_back_as_they_were_written(spelling, text, value):
    calls = [("find.city", {"text": text, "more": [value]})]
    assert parse(reading_of(spelling), [*spelt(spelling, calls), ""]) == ("", "", calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma4", "<|channel>thought\nHm.\n<channel|>So."),
        ("granite", "Here is my thought process:\nHm.\nHere is my response:\nSo."),
        ("mistral", "[THINK]Hm.[/THINK]So."),
        ("think", "<think>\nHm.\n</think>\n\nSo."),
        ("think_response", "<think>Hm.</think><response>So.</response>"),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>final<|message|>So.",
        ),
    ],
)
def test_reasoning_is_set_apart(name, text):
    reading = ReplyReading(None, "possible", parsers.THINK_TAGS[name])
    assert parse_at_every_split(reading, text) == ("Hm.", "So.", [])
    assert parse(reading, [text[: text.index("m.")]]) == ("H", "", [])
    assert parse_at_every_split(reading, "Just so.") == ("", "Just so.", [])


def harmony(*messages):
    return "<|end|><|start|>assistant".join("<|message|>".join(each) for each in messages)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            harmony(("<|channel|>commentary", "Wait."), (" to=functions.now<|channel|>c", "{}")),
            ("", "Wait.", CALLS[1:]),
        ),
        (harmony(("<|channel|>analysis to=functions.now code", "{}")), ("", "", CALLS[1:])),
        (harmony(("<|channel|>analysis to=python code", "1 + 1")), ("1 + 1", "", [])),
        (harmony(("<|channel|>analysis", "A."), ("<|channel|>analysis", "B.")), ("A.\nB.", "", [])),
        (harmony(("<|channel|>final <|constrain|>json", "{}")) + "<|return|>", ("", "{}", [])),
        (harmony(("<|channel|>analysis", "Hm."), ("<|channel|>fin",)), ("Hm.", "", [])),
    ],
)
def test_harmonys_messages_go_by_their_channel_and_recipient(text, expected):
    assert parse_at_every_split(reading_of("harmony"), text) == expected


@pytest.mark.parametrize(
    ("template", "tool_parser", "reasoning_parser"),
    [
        ("<|channel|>analysis <|call|>", "harmony", "harmony"),
        ("<|tool_call> <|channel>", "gemma4", "gemma4"),
        ("<｜tool▁call▁begin｜> </think>", "deepseek_v3", "think"),
        ("｜DSML｜ function_calls> <functions> <think>", "deepseek_v32", "think"),
        ("<|tool_call_argument_begin|>", "kimi_k2", "none"),
        ("<|start_of_role|> <|tool_call|> Here is my thought process:", "granite", "granite"),
        ("<think></think> <response></response>", "none", "think_response"),
        ("<|start_of_role|> <tool_call>", "hermes", "none"),
        ("<|tool|> <|/tool|>", "phi4_mini_json", "none"),
        ("<functions> <function_calls>", "olmo3", "none"),
        ("[TOOL_CALLS] [THINK]", "mistral", "mistral"),
        ("<start_of_turn>", "none", "none"),
    ],
)
def test_the_chat_template_tells_the_parsers(template, tool_parser, reasoning_parser):
    assert parsers.format_of(template) == tool_parser
    assert parsers.reasoning_of(template) == reasoning_parser


def test_vllms_names_lead_to_our_parsers():
    names = map(parsers.tool_call_parser_name, ["openai", "deepseek_v31", "granite4"])
    assert list(names) == ["harmony", "deepseek_v3", "hermes"]
    assert parsers.reasoning_parser_name("openai_gptoss") == "harmony"
