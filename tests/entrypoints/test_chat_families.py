"""A chat from request to response, with each family's special tokens, grammars and EOS."""

from functools import cache
from typing import NamedTuple

import pytest

from jaxbatch import InputError
from jaxbatch.entrypoints.openai import parsers
from jaxbatch.entrypoints.openai.translation import CHAT, Translator
from tests.entrypoints import scripted
from tests.entrypoints.reciting import WEATHER
from tests.entrypoints.scripted import reply_to
from tests.support.call_spellings import SPELLINGS

ASK = {"messages": [{"role": "user", "content": "Rain?"}]}
CALL = ("weather", {"zip": "10115"})
HARMONY = "<|start|> <|channel|> <|message|> <|end|> <|constrain|> <|call|> <|return|>"


class Family(NamedTuple):
    spelling: str
    special: str  # its special tokens, with spaces between them
    thought: str = ""  # "Hm." as reasoning
    signs: str = ""  # what else its template mentions
    header: str = ""  # before an answer
    end: str = ""  # a token other than EOS that ends a call


FAMILIES = {
    "deepseek v3.1": Family("deepseek v3.1", "", "<think>Hm.</think>", "<｜tool▁call▁begin｜>"),
    "deepseek v3.2": Family("dsml", "", "<think>Hm.</think>", "｜DSML｜function_calls>"),
    "gemma 4": Family(
        "gemma4",
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>',
        "<|channel>thought\nHm.<channel|>",
        end="<|tool_response>",
    ),
    "gpt-oss": Family(
        "harmony",
        HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        header="<|channel|>final<|message|>",
        end="<|call|>",
    ),
    "granite 3.2": Family(
        "granite",
        "<|start_of_role|> <|tool_call|>",
        "Here is my thought process: Hm. Here is my response:",
    ),
    "kimi": Family("kimi", " ".join(parsers.FORMATS["kimi_k2"].tags), "<think>Hm.</think>"),
    "ministral": Family("mistral", "[THINK] [/THINK] [TOOL_CALLS] [ARGS]", "[THINK]Hm.[/THINK]"),
    "olmo 3": Family("olmo", "<functions> <function_calls> </function_calls>"),
    "phi-4-mini": Family("phi", "<|/tool|> <|tool_call|> <|/tool_call|>"),
    "qwen3.5": Family("qwen3.5", "", "<think>\nHm.\n</think>\n\n", "<tool_call><function="),
}
each_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    opened = []

    @cache
    def get(name):
        family = FAMILIES[name]
        template = f"{{# {family.special} {family.thought} {family.signs} #}}"
        template += "{{ tools | length if tools }}{{ reasoning_effort }}{{ messages[-1].content }}"
        folder = tmp_path_factory.mktemp("family")
        scripted.write_model(folder, template, family.special.split())
        opened.append(scripted.open_model(folder))
        return opened[-1]

    yield get
    for llm in opened:
        llm.close()


def reasoning_of(name):
    return "Hm." if FAMILIES[name].thought else ""


@each_family
@pytest.mark.parametrize("fields", [{}, {"guided_choice": ["no"]}], ids=["free", "or structured"])
def test_the_model_reasons_and_calls(model, name, fields):
    family = FAMILIES[name]
    script = family.thought + SPELLINGS[family.spelling][1]([CALL])
    script += family.end and f"{family.end}More."
    reply = reply_to(model(name), ASK | {"tools": [WEATHER]} | fields, script)
    assert reply == (reasoning_of(name), "", [CALL], "tool_calls")


@each_family
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=str
)
def test_a_call_is_forced_after_free_reasoning(model, name, choice):
    schema = {"properties": {"zip": {"const": "10115"}}, "required": ["zip"]}
    function = {"name": "weather", "parameters": schema | {"additionalProperties": False}}
    fields = {"tools": [WEATHER | {"function": function}], "tool_choice": choice}
    script = f"{FAMILIES[name].thought}{FAMILIES[name].header}[I would rather not."
    reply = reply_to(model(name), ASK | fields | {"parallel_tool_calls": False}, script)
    assert reply == (reasoning_of(name), "", [CALL], "tool_calls")


@each_family
def test_a_structure_binds_the_answer_after_free_reasoning(model, name):
    script = f"{FAMILIES[name].thought}{FAMILIES[name].header}never"
    reply = reply_to(model(name), ASK | {"guided_choice": ["no"]}, script)
    assert reply == (reasoning_of(name), "no", [], "stop")


@each_family
def test_stop_strings_apply_to_the_content_alone(model, name):
    script = f"{FAMILIES[name].thought}{FAMILIES[name].header}So. More"
    reply = reply_to(model(name), ASK | {"stop": [".", "n"]}, script)
    assert reply == (reasoning_of(name), "So", [], "stop")


def test_reasoning_that_gemmas_prompt_opens_is_set_apart(tmp_path):
    tags = ["<|channel>", "<channel|>"]
    folder = scripted.write_model(tmp_path, "<|channel>thought{{ '\n' }}", tags)
    with scripted.open_model(folder) as llm:
        assert reply_to(llm, ASK, "Hm.<channel|>So.") == ("Hm.", "So.", [], "stop")


def test_a_continued_message_of_gpt_oss_has_no_header(model):
    body = {"messages": [{"role": "assistant", "content": "Go"}], "continue_final_message": True}
    assert reply_to(model("gpt-oss"), body, " to") == ("", " to", [], "stop")


def test_gpt_oss_takes_three_efforts(model):
    translator = Translator(llm := model("gpt-oss"), "m")
    (request,) = translator.read(CHAT, ASK | {"reasoning_effort": "low"}).requests
    assert llm.get_tokenizer().decode(list(request.prompt)) == "lowRain?"
    with pytest.raises(InputError, match="always reasons, and takes low, medium, high"):
        translator.read(CHAT, ASK | {"reasoning_effort": "none"})


def test_enable_thinking_reaches_a_template_that_calls_it_thinking(tmp_path):
    template = "{% if thinking %}on{% else %}off{% endif %}"
    with scripted.open_model(scripted.write_model(tmp_path, template)) as llm:
        translator = Translator(llm, "m", template_variables={"thinking": True})
        for fields, expected in [
            ({}, "on"),
            ({"reasoning_effort": "none"}, "off"),
            ({"chat_template_kwargs": {"enable_thinking": False}}, "off"),
        ]:
            (request,) = translator.read(CHAT, ASK | fields).requests
            assert llm.get_tokenizer().decode(list(request.prompt)) == expected


def test_a_templates_variable_cannot_hold_a_token_with_a_quote(model):
    with pytest.raises(InputError, match="cannot hold the special token"):
        Translator(model("gemma 4"), "m").read(CHAT, ASK | {"chat_template_kwargs": {"a": '<|"|>'}})
