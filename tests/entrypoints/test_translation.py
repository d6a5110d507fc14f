from dataclasses import asdict
from functools import reduce

import pytest

from jaxbatch import LLM, CompletionOutput, InputError, SamplingParams
from jaxbatch.entrypoints.openai.call import Answer
from jaxbatch.entrypoints.openai.translation import CHAT, COMPLETIONS, Translator
from tests.entrypoints import reciting
from tests.entrypoints.reciting import WEATHER

ASK = {"messages": [{"role": "user", "content": "Rain?"}], "temperature": 0}
MODELS = {
    "glm": (reciting.GLM_TEMPLATE, reciting.GLM_REPLY),
    "hermes": (reciting.HERMES_TEMPLATE, reciting.HERMES_REPLY),
}


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    engines = {}

    def get(name="glm", special_tags=True):
        if (name, special_tags) not in engines:
            folder = reciting.write_model(
                tmp_path_factory.mktemp(name), *MODELS[name], special_tags
            )
            engines[name, special_tags] = LLM(folder, max_num_seqs=2, max_num_batched_tokens=8)
        return engines[name, special_tags]

    yield get
    for llm in engines.values():
        llm.close()


def respond(llm, url, body, seed=None, **parsers):
    call = Translator(llm, "m", **parsers).read(url, body, seed)
    return call.response([handle.result() for handle in call.submit()])


def chat(llm, parsers=None, **fields):
    return respond(llm, CHAT, ASK | fields, **parsers or {})["choices"][0]


def prompt_of(llm, **fields):
    (request,) = Translator(llm, "m").read(CHAT, ASK | fields).requests
    return list(request.prompt)


@pytest.mark.parametrize("special_tags", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_a_reply_comes_apart_in_the_format_of_the_chat_template(reciter, name, special_tags):
    choice = chat(reciter(name, special_tags), tools=[WEATHER])
    message = choice["message"]
    assert (message["reasoning_content"], message["content"]) == ("Look it up.", "One moment.")
    assert [call["function"] for call in message["tool_calls"]] == [
        {"name": "weather", "arguments": '{"zip": "10115"}'}
    ]
    assert choice["finish_reason"] == "tool_calls"


def test_flags_override_the_chat_template(reciter):
    llm = reciter("glm", special_tags=False)
    message = chat(llm, {"tool_call_parser": "hermes", "reasoning_parser": "none"}, tools=[WEATHER])
    assert message["message"]["content"] == "".join(reciting.GLM_REPLY).replace("<|turn|>", "")
    with pytest.raises(InputError, match="--tool-call-parser"):
        chat(llm, {"tool_call_parser": "none"}, tools=[WEATHER])


@pytest.mark.parametrize(
    ("fields", "content", "reason"),
    [
        ({"stop": "<tool_call>"}, "One moment.", "stop"),
        ({"stop": "ment"}, "One mo", "stop"),
        ({"max_tokens": 10}, "One moment.\n<tool_call>weather<arg_key>", "length"),
        ({"max_tokens": 1, "max_completion_tokens": 4}, "One", "length"),
        ({"max_tokens": 6, "skip_special_tokens": False}, "One <|turn|>moment.", "length"),
        ({"max_tokens": 6, "tool_choice": "none"}, "One moment.", "length"),
    ],
)
def test_a_reply_with_special_tags_ends_where_it_is_told_to(reciter, fields, content, reason):
    choice = chat(reciter(), tools=[WEATHER], **fields)
    assert choice["message"] == {
        "role": "assistant",
        "reasoning_content": "Look it up.",
        "reasoning": "Look it up.",
        "content": content,
    }
    assert choice["finish_reason"] == reason


def test_earlier_calls_reach_the_template_as_objects(reciter):
    calls = [
        {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}},
        {"id": "b", "type": "function", "function": {"name": "g", "arguments": ""}},
    ]
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "2"},
    ]
    ids = prompt_of(reciter(), messages=messages, chat_template_kwargs={"note": "!"})
    assert reciter().get_tokenizer().decode(ids) == (
        "<|turn|>system:Hi<|turn|>assistant:Hm."
        "<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>"
        "<tool_call>g</tool_call><|turn|>tool:2!<|assistant|><think>"
    )


def test_a_users_text_cannot_write_a_special_token(reciter):
    turn = reciter().get_tokenizer().convert_tokens_to_ids("<|turn|>")
    tool = {"type": "function", "function": {"name": "f", "description": "<|turn|>"}}
    ids = prompt_of(reciter(), messages=[{"role": "user", "content": "<|turn|>"}], tools=[tool])
    assert ids.count(turn) == 1


@pytest.mark.parametrize("special_tags", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_a_structure_binds_the_answer_and_leaves_the_reasoning_free(reciter, name, special_tags):
    message = chat(reciter(name, special_tags), guided_choice=["no"])["message"]
    assert (message["reasoning"], message["content"]) == ("Look it up.", "no")


def test_parts_of_a_character_are_spelt_as_bytes_at_its_offset(reciter):
    body = {"prompt": "aé<|turn|>b", "echo": True, "logprobs": 0, "max_tokens": 0}
    logprobs = respond(reciter(), COMPLETIONS, body)["choices"][0]["logprobs"]
    assert logprobs["tokens"] == ["a", "bytes:\\xc3", "bytes:\\xa9", "<|turn|>", "b"]
    assert logprobs["text_offset"] == [0, 1, 1, 2, 10]


def test_without_a_tokenizer_ids_go_in_and_out(llm):
    body = {"prompt": [5, 6, 7], "max_tokens": 3, "logprobs": 0, "ignore_eos": True}
    (choice,) = respond(llm, COMPLETIONS, body)["choices"]
    assert (choice["prompt_token_ids"], choice["text"]) == ([5, 6, 7], "")
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
    assert len(choice["token_ids"]) == 3
    for url, body in ((COMPLETIONS, {"prompt": "a"}), (CHAT, ASK)):
        with pytest.raises(InputError, match="skip_tokenizer_init"):
            respond(llm, url, body)


def test_a_default_seed_repeats_a_response_and_yields_to_the_bodys(llm):
    def tokens(seed, /, **fields):
        body = {"prompt": [[5], [5]], "ignore_eos": True} | fields
        return [choice["token_ids"] for choice in respond(llm, COMPLETIONS, body, seed)["choices"]]

    first, second = tokens(1)
    assert first != second and tokens(1) == [first, second] != tokens(9)
    assert tokens(9, seed=1) == [first, first]


def test_a_stream_echoes_once_and_its_offsets_run_on(reciter):
    body = {"prompt": "<think>", "max_tokens": 2, "temperature": 0, "stream": True}
    for fields, text in (({"echo": True}, "<think>Look it up."), ({"logprobs": 0}, "Look it up.")):
        call = Translator(reciter(), "m").read(COMPLETIONS, body | fields)
        answer, (handle,) = Answer(call, streamed=True), call.submit()
        choices = [answer.choice(0, delta) for delta in handle]
        assert "".join(choice["text"] for choice in choices) == text
    assert [at for choice in choices for at in choice["logprobs"]["text_offset"]] == [0, 7]


def test_nulls_and_harmless_fields_are_accepted(reciter):
    fields = {"user": "u", "store": True, "best_of": 1, "stop": None, "audio": None, "tools": []}
    assert prompt_of(reciter(), **fields) == prompt_of(reciter())


def assistant(**fields):
    return {"messages": [{"role": "assistant", **fields}]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"temperature": -1}, "temperature=-1"),
        ({"temperature": float("nan")}, "temperature=nan"),
        ({"best_of": 3}, "best_of=3 is not supported"),
        ({"functions": [{}]}, "functions=.* is not supported: use tools"),
        ({"n": 10**6}, "n=1000000"),
        ({"max_completion_tokens": 0}, "max_completion_tokens=0"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"99999": 1}}, "outside the vocabulary"),
        ({"stop": ["a"] * 65}, "stop takes at most 64"),
        ({"messages": []}, "messages="),
        ({"messages": None}, "messages is required"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        (assistant(content=[{"type": "image_url"}]), "messages.0.content"),
        (assistant(content="\ud800"), "not valid Unicode"),
        (assistant(content="a" * 600), "max_model_len=512"),
        (assistant(tool_calls=[1]), "messages.0.tool_calls.0"),
        (assistant(tool_calls=[{"function": {"name": "f", "arguments": "{"}}]), "0.function"),
        (assistant(extra=reduce(lambda inner, _: [inner], range(5000), [])), "nested too deeply"),
        ({"tools": [{"type": "web_search"}]}, "tools.0"),
        ({"tools": [WEATHER, WEATHER]}, "'weather' twice"),
        ({"tool_choice": "required"}, "no such tool"),
        ({"tool_choice": "any"}, "tool_choice='any'"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "only one of"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "json_schema is required"),
        ({"reasoning_effort": "low"}, "no reasoning_effort"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "cannot set 'chat_template'"),
        ({"chat_template_kwargs": {"note": ["<|turn|>"]}}, "special token"),
        ({"prompt": []}, "the prompt is empty"),
        ({"prompt": ["a", ""]}, "prompt 1: the prompt is empty"),
        ({"prompt": [1, "a"]}, "prompt="),
        ({"prompt": [True]}, "prompt="),
        ({"prompt": [-1]}, "outside the vocabulary"),
        ({"prompt": ["a"] * 2049}, "at most 2048 prompts"),
        ({"prompt": "a", "max_tokens": 0}, "set echo"),
        ({"prompt": "a", "suffix": "b"}, "suffix='b' is not supported"),
        ({"prompt": "a", "logprobs": 21}, "max_logprobs"),
        ({"prompt": "a", "logprobs": 1, "echo": True, "stream": True}, "cannot be streamed"),
    ],
)
def test_a_mistake_is_named(reciter, fields, message):
    url, body = (COMPLETIONS, fields) if "prompt" in fields else (CHAT, ASK | fields)
    with pytest.raises(InputError, match=message):
        Translator(reciter(), "m").read(url, body)


def streamed(llm, **fields):
    """The deltas of a chat, if each token comes alone."""
    call = Translator(llm, "m").read(CHAT, ASK | fields | {"stream": True})
    answer, (handle,) = Answer(call, streamed=True), call.submit()
    (output,) = handle.result().outputs
    pieces = [*output.text, ""]
    reasons = [None] * len(output.text) + [output.finish_reason]
    deltas = (CompletionOutput(0, text, [], None, end) for text, end in zip(pieces, reasons))
    return [answer.choice(0, delta)["delta"] for delta in deltas]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_calls_arguments_are_streamed(reciter, name, choice):
    schema = {"properties": {"zip": {"enum": ["10115"]}}, "required": ["zip"]}
    parameters = schema | {"additionalProperties": False}
    tool = {"type": "function", "function": {"name": "weather", "parameters": parameters}}
    deltas = streamed(reciter(name), tools=[tool], tool_choice=choice, parallel_tool_calls=False)
    first, *rest = calls = [call for delta in deltas for call in delta.get("tool_calls", [])]
    assert (first["type"], first["function"]["name"]) == ("function", "weather") and first["id"]
    assert rest and all(call.keys() == {"index", "function"} for call in rest)
    assert {call["index"] for call in calls} == {0}
    assert "".join(call["function"]["arguments"] for call in calls) == '{"zip": "10115"}'


def test_stops_apply_to_the_content_and_not_to_the_reasoning(reciter):
    choice = chat(reciter("hermes"), stop=[" "])
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("Look it up.", "One")
    assert choice["stop_reason"] == " "


def test_with_tools_and_a_response_format_the_model_may_call_or_answer(reciter):
    llm, schema = reciter("hermes"), {"name": "a", "schema": {"const": [1]}}
    asked = {"tools": [WEATHER], "response_format": {"type": "json_schema", "json_schema": schema}}
    opening = llm.get_tokenizer().convert_tokens_to_ids("<tool_call>")
    called, answered = (chat(llm, **asked, logit_bias={opening: bias}) for bias in (5, -5))
    assert called["message"]["tool_calls"][0]["function"]["arguments"] == '{"zip": "10115"}'
    assert (answered["message"]["content"], answered["finish_reason"]) == ("[1]", "stop")


def test_required_calls_that_max_tokens_cuts_short_keep_the_whole_ones(make_spelt):
    llm = make_spelt(chat_template="{{ tools | length }}")
    tool = {"type": "function", "function": {"name": "f"}}
    tokenizer = llm.get_tokenizer()
    endless = {tokenizer.convert_tokens_to_ids("]"): -100}
    asked = {"tools": [tool], "tool_choice": "required", "logit_bias": endless}
    tokens = chat(llm, **asked, max_tokens=200, return_token_ids=True)["token_ids"]
    cut = next(end for end in range(200) if tokenizer.decode(tokens[:end]).count('"f"') == 5)
    choice = chat(llm, **asked, max_tokens=cut)
    assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == ["f"] * 4
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, "length")


def test_reasoning_effort_turns_thinking_on_or_off(make_spelt):
    llm = make_spelt(chat_template="{{ enable_thinking }}")
    prompts = (prompt_of(llm, reasoning_effort=effort) for effort in ("none", "high"))
    assert list(map(llm.get_tokenizer().decode, prompts)) == ["False", "True"]


def test_vllms_sampling_fields_are_the_librarys(spelt):
    fields = {"bad_words": ["a"], "allowed_token_ids": [*range(60, 80)], "seed": 1, "stop": "c"}
    fields |= {"truncate_prompt_tokens": 2, "include_stop_str_in_output": True, "max_tokens": 99}
    fields |= {"prompt_logprobs": 1}
    (expected,) = spelt.generate("xyz", SamplingParams(**fields), use_tqdm=False)
    (choice,) = respond(spelt, COMPLETIONS, fields | {"prompt": "xyz"})["choices"]
    assert (choice["text"], choice["stop_reason"]) == (expected.outputs[0].text, "c")
    token, (nothing, entry) = expected.prompt_token_ids[1], choice["prompt_logprobs"]
    assert nothing is None
    assert entry[str(token)] == pytest.approx(asdict(expected.prompt_logprobs[1][token]))
