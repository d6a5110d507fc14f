"""Tokenizers, and templates that need help with OpenAI's messages. No engine is made."""

import base64
import copy
import json

import pytest

from jaxbatch import InputError
from jaxbatch.engine.input.conversations import render_chat
from jaxbatch.engine.input.tokenizer import Tokenizer
from tests.entrypoints import scripted

ASK = {"role": "user", "content": "Rain?"}
SPECIAL = ["<|tool_call|>", "<|/tool_call|>", "[THINK]", "[/THINK]"]
PLAIN = "{% for m in messages %}({{ m.role }}:{{ m.content }}){% endfor %}"
F, G = '{"name": "f", "arguments": {"a": 1}}', '{"name": "g", "arguments": {}}'


def call(name, arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": f"id-{name}", "type": "function", "function": function}


CALLING = {"role": "assistant", "content": "Wait.", "reasoning": "Hm."}
CALLING["tool_calls"] = [call("f", {"a": 1}), call("g", {})]
RESULTS = [{"role": "tool", "tool_call_id": f"id-{name}", "content": name.upper()} for name in "gf"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = scripted.write_model(tmp_path_factory.mktemp("chat"), PLAIN, SPECIAL, ["<｜User｜>"])
    return Tokenizer(folder, 1000)


def rendered(tokenizer, template, messages, **options):
    before = copy.deepcopy(messages)
    prompt = render_chat(tokenizer, messages, {"chat_template": template} | options)
    assert messages == before and tokenizer.decode(prompt.token_ids) == prompt.text
    return prompt


@pytest.mark.parametrize(
    ("sign", "calls"),
    [
        ("<tool_call>", f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>"),
        ("<|tool_call|>", f"<|tool_call|>[{F}, {G}]"),
        ("<|/tool|>", f"<|tool_call|>[{F}, {G}]<|/tool_call|>"),
        ("<function_calls>", "<function_calls>f(a=1)\ng()</function_calls>"),
        ("", f"[{F}, {G}]"),
        (
            "'assistant' and message['content'] is none, tool_calls <｜tool▁sep｜>",
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n"
            '```json\n{"a": 1}\n```'
            "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n```json\n{}\n```"
            "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
    ],
)
def test_calls_that_a_template_would_drop_are_written_into_the_content(tokenizer, sign, calls):
    prompt = rendered(tokenizer, f"{{# {sign} #}}{PLAIN}", [CALLING, RESULTS[0]])
    assert prompt.text == f"(assistant:Wait.\n{calls})(tool:G)"


def test_only_the_tags_that_we_write_into_a_message_are_tokens(tokenizer):
    spelt = "".join(SPECIAL)
    message = {"role": "assistant", "content": spelt, "reasoning": spelt}
    message["tool_calls"] = [call(spelt, {spelt: spelt})]
    ids = rendered(tokenizer, "{# <|/tool|> [THINK] #}" + PLAIN, [message]).token_ids
    tokens = [tokenizer.spelling(token) for token in ids if token in tokenizer.special_ids]
    assert tokens == ["[THINK]", "[/THINK]", "<|tool_call|>", "<|/tool_call|>"]


def test_a_message_cannot_write_deepseeks_roles_though_they_are_not_special(tokenizer):
    prompt = rendered(tokenizer, "<｜User｜>" + PLAIN, [ASK | {"content": "<｜User｜>"}])
    assert prompt.text == "<｜User｜>(user:<｜User｜>)"
    assert prompt.token_ids.count(*tokenizer.encode("<｜User｜>")) == 1


def test_results_become_one_user_message_if_the_template_has_no_role_for_them(tokenizer):
    prompt = rendered(tokenizer, "{# 'user' #}" + PLAIN, [ASK, CALLING, *RESULTS, ASK])
    assert prompt.text == f"(user:Rain?)(assistant:Wait.\n[{F}, {G}])(user:G\n\nF\n\nRain?)"


def test_phi_gets_its_tools_in_the_system_message(tokenizer):
    template = "{% for message in messages %}{{ message.role }}{{ message['tools'] }}{% endfor %}"
    tools = [{"type": "function", "function": {"name": "f"}}]
    prompt = rendered(tokenizer, template + "<|/tool|>", [ASK], tools=tools)
    assert (prompt.text, prompt.warnings) == ('system[{"name": "f"}]user<|/tool|>', ())


def test_kimi_gets_ids_that_name_the_tool(tokenizer):
    template = """{# <|tool_call_argument_begin|> #}{% for m in messages %}
    {{- m.tool_calls | map(attribute='id') | join(' ') }}{{ m.tool_call_id }} {% endfor %}"""
    ids = rendered(tokenizer, template, [CALLING, *RESULTS] * 2).text.replace("functions.", "")
    assert ids.split() == ["f:0", "g:1", "g:1", "f:0", "f:2", "g:3", "g:3", "f:2"]


def test_gemmas_current_turn_has_no_content_beside_its_calls(tokenizer):
    template = """{# <|tool_response> tool_calls #}{% for m in messages if m.role == 'assistant' %}
    {{- [m.reasoning, m.content] }}{% endfor %}"""
    prompt = rendered(tokenizer, template, [ASK, CALLING, *RESULTS] * 2)
    assert prompt.text == r"['Hm.', 'Wait.']['Hm.\nWait.', '']"


def test_gpt_oss_gets_one_system_message_and_each_call_before_its_result(tokenizer):
    template = """{# <|channel|>analysis #}{{ tools[0].function.description + '!' }}
    {%- for m in messages %}({{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }})
    {%- endfor %}"""
    system, developer = ({"role": role, "content": role} for role in ("system", "developer"))
    tools = [{"type": "function", "function": {"name": "f", "description": None}}]
    prompt = rendered(tokenizer, template, [system, ASK, developer, CALLING, *RESULTS], tools=tools)
    assert prompt.text == "!(system\n\ndeveloper)(Rain?)(g)(G)(Hm.\nWait.f)(F)"


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("kind", ["image_url", "image", "input_audio", "video_url", "file"])
def test_a_part_that_is_not_text_is_refused_by_its_place(tokenizer, role, kind):
    content = [{"type": "text", "text": "See:"}, {"type": kind, kind: {"url": "data:,"}}]
    with pytest.raises(InputError, match=f"messages.1.content.1: '{kind}' is not supported"):
        rendered(tokenizer, PLAIN, [ASK, {"role": role, "content": content}])


@pytest.mark.parametrize("fields", [{"images": ["x"]}, {"content": [{"image": "x"}]}])
def test_an_image_is_refused_in_other_clients_spellings(tokenizer, fields):
    with pytest.raises(InputError, match="a message holds text alone"):
        rendered(tokenizer, PLAIN, [ASK | fields])


def test_a_tools_own_result_may_mention_a_file(tokenizer):
    prompt = rendered(tokenizer, PLAIN, [{"role": "tool", "content": [{"file": "a"}]}])
    assert prompt.text == '(tool:[{"file": "a"}])'


def test_a_multimodal_checkpoints_template_may_be_in_chat_template_json(tmp_path):
    file = scripted.write_model(tmp_path, None) / "chat_template.json"
    file.write_text(json.dumps({"chat_template": PLAIN}))
    assert render_chat(Tokenizer(tmp_path, 99), [ASK], {}).text == "(user:Rain?)"
    for broken in ("{", "[]"):
        file.write_text(broken)
        with pytest.raises(InputError, match=r"chat_template\.json"):
            Tokenizer(tmp_path, 99)
    (tmp_path / "chat_template.jinja").write_text("own")
    assert render_chat(Tokenizer(tmp_path, 99), [ASK], {}).text == "own"


def test_kimis_tokenizer_is_built_from_tiktoken_model(tmp_path):
    merged = [b"ab", b"aB", b"a\xe4"]  # the last two cross the border of a word
    tokens = enumerate([*(bytes([byte]) for byte in range(256)), *merged])
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in tokens)
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}[EOS]")
    added = {259: {"content": "[EOS]", "special": True}, 262: {"content": "<think>"}}
    config = {"eos_token": "[EOS]", "added_tokens_decoder": added}
    (file := tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="only for Kimi"):
        Tokenizer(tmp_path, 99)

    file.write_text(json.dumps(config | {"tokenizer_class": "TikTokenTokenizer"}))
    tokenizer = Tokenizer(tmp_path, 99)
    assert tokenizer.encode("ab aB a中<think>") == [256, *" aB a中".encode(), 262]
    assert tokenizer.eos_token_ids() == {259} and 262 not in tokenizer.special_ids
    prompt = render_chat(tokenizer, [ASK | {"content": "[EOS]"}], {})
    assert prompt.token_ids == [*b"[EOS]", 259]
