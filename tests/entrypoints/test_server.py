"""What the server answers, through OpenAI's own client."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from jaxbatch import SamplingParams
from tests.entrypoints import reciting
from tests.support.helpers import chosen, greedy, prompt_logprobs
from tests.support.servers import NAME, Server
from tests.support.tiny_models import SMOL

# The client deprecates /v1/completions, which evaluation harnesses still use.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ASK = {"model": NAME, "messages": QUESTION, "temperature": 0}
PROMPTS = ["The capital of France is", "One, two, three,"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["org/other-name", "--no-warmup", "--max-num-batched-tokens", 48, "--num-pages", 64]
    flags += ["--enable-prompt-tokens-details"]
    usual = {"runner": "usual", "environment": {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}}
    with Server(tmp_path_factory.mktemp("server"), SMOL, *flags, **usual) as server:
        yield server
        assert "Traceback" not in server.process.output


@pytest.fixture
def client(server):
    return server.client


def test_the_model_is_listed(client):
    listed = [(model.id, model.max_model_len) for model in client.models.list()]
    assert listed == [(NAME, 8192), ("org/other-name", 8192)]
    assert client.models.retrieve("org/other-name").id == "org/other-name"
    assert client.completions.create(model="org/other-name", prompt="a", max_tokens=1).model == NAME
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_the_tokenizers_routes(server, smol):
    def fetch(*request):
        return json.loads(server.fetch(*request)[1])

    tokenizer = smol.get_tokenizer()
    tokens = tokenizer.encode("Hé there")
    found = fetch("/tokenize", {"model": NAME, "prompt": "Hé there", "add_special_tokens": False})
    assert (found["tokens"], found["count"], found["max_model_len"]) == (tokens, len(tokens), 8192)
    assert fetch("/detokenize", {"tokens": tokens}) == {"prompt": "Hé there"}
    rendered = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert fetch("/tokenize", {"messages": QUESTION})["tokens"] == rendered
    info = fetch("/tokenizer_info")
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", tokenizer.chat_template)
    assert server.fetch("/detokenize", {"tokens": [10**9]})[0] == 400
    assert server.fetch("/tokenize", {"prompt": "a"}, key=None)[0] == 401


def test_only_requests_with_the_same_salt_share_the_prefix_cache(client):
    def cached(salt):
        request = {"prompt": [7] * 70, "max_tokens": 1, "extra_body": {"cache_salt": salt}}
        return client.completions.create(model=NAME, **request).usage.prompt_tokens_details

    assert [cached(salt).cached_tokens for salt in "aab"] == [0, 64, 0]


def test_a_context_overflow_has_openais_code_and_wording(client):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 8192") as caught:
        client.chat.completions.create(model=NAME, messages=QUESTION * 1000)
    assert caught.value.code == "context_length_exceeded"


def test_a_chat_is_answered_whole_and_streamed(client, smol):
    (expected,) = smol.chat(QUESTION, SamplingParams(temperature=0), use_tqdm=False)
    counts = len(expected.prompt_token_ids), len(expected.outputs[0].token_ids)
    whole = client.chat.completions.create(**ASK)
    (choice,) = whole.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert choice.message.content == "The capital of France is Paris."
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == counts

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**ASK, **options)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == choice.message.content
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert [chunk.choices[0].finish_reason for chunk in chunks if not chunk.usage][-1] == "stop"
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for response in (whole, *chunks[-1:], last):  # the client itself checks no types
        type(response).model_validate(response.to_dict())


def test_chat_logprobs_are_the_librarys(client, smol):
    (expected,) = smol.chat(QUESTION, greedy(3, logprobs=2), use_tqdm=False)[0].outputs
    response = client.chat.completions.create(**ASK, max_tokens=3, logprobs=True, top_logprobs=2)
    content = response.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content).decode() == expected.text
    assert [entry.logprob for entry in content] == pytest.approx(
        chosen(expected.token_ids, expected.logprobs), abs=1e-4
    )
    assert [[top.token for top in entry.top_logprobs] for entry in content] == [
        [each.decoded_token for each in entry.values()] for entry in expected.logprobs
    ]


def test_sampled_completions_are_the_librarys_in_every_form_of_prompt(client, smol):
    usual = {"n": 2, "seed": 5, "max_tokens": 6, "top_p": 0.9, "frequency_penalty": 0.5}
    extras = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.1, "min_tokens": 2}
    results = smol.generate(PROMPTS, SamplingParams(**usual, **extras), use_tqdm=False)
    expected = [output.text for result in results for output in result.outputs]
    ids = [result.prompt_token_ids for result in results]
    request = {"model": NAME, "extra_body": extras, **usual}
    for prompt, count in ((PROMPTS, 4), (ids, 4), (PROMPTS[0], 2), (ids[0], 2)):
        choices = client.completions.create(prompt=prompt, **request).choices
        assert [(c.index, c.text) for c in choices] == list(enumerate(expected[:count]))
    streamed = [""] * 4
    for chunk in client.completions.create(prompt=PROMPTS, stream=True, **request):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_stops_and_biases_apply(client, smol):
    request = {"model": NAME, "prompt": PROMPTS[1], "temperature": 0, "max_tokens": 6}
    chunks = list(client.completions.create(**request, stop=", fi", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " four"
    assert chunks[-1].choices[0].finish_reason == "stop"
    (cat,) = smol.get_tokenizer().encode(" cat")
    extra = {"return_token_ids": True}
    (choice,) = client.completions.create(
        **request, logit_bias={cat: 100}, extra_body=extra
    ).choices
    assert (choice.text, choice.token_ids, choice.finish_reason) == (
        " cat" * 6,
        [cat] * 6,
        "length",
    )


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompts_are_scored_as_an_evaluation_harness_asks(client, smol, max_tokens):
    texts = ["The capital of France is Paris", "The capital of France is cheese"]
    results = smol.generate(texts, greedy(1, prompt_logprobs=1), use_tqdm=False)
    response = client.completions.create(
        model=NAME,
        prompt=[result.prompt_token_ids for result in results],
        max_tokens=max_tokens,
        temperature=0,
        logprobs=1,
        seed=1234,
        echo=True,
    )
    assert response.usage.completion_tokens == 2 * max_tokens
    likeliest = []
    for choice, result, text in zip(response.choices, results, texts, strict=True):
        logprobs, length = choice.logprobs, len(result.prompt_token_ids)
        assert choice.text == text + result.outputs[0].text * max_tokens == "".join(logprobs.tokens)
        assert logprobs.text_offset == [
            len("".join(logprobs.tokens[:i])) for i in range(length + max_tokens)
        ]
        assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
        assert logprobs.token_logprobs[1:length] == pytest.approx(prompt_logprobs(result), abs=1e-4)
        top = max(logprobs.top_logprobs[length - 1].values())
        likeliest.append(logprobs.token_logprobs[length - 1] == top)
    assert likeliest == [True, False]


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


class Trip(pydantic.BaseModel):
    to: Place
    by_train: bool


def test_a_response_format_binds_the_answer(client):
    parsed = client.chat.completions.parse(**ASK, response_format=Trip, max_tokens=60)
    assert isinstance(parsed.choices[0].message.parsed, Trip)
    loose = client.chat.completions.create(
        **ASK, response_format={"type": "json_object"}, max_tokens=60
    )
    assert isinstance(json.loads(loose.choices[0].message.content), dict)
    extra = {"structured_outputs": {"regex": "[0-9]{3}"}}
    (choice,) = client.completions.create(model=NAME, prompt="Hello", extra_body=extra).choices
    assert choice.text.isdigit() and len(choice.text) == 3
    broken = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "colour"}}}
    with pytest.raises(openai.BadRequestError, match="colour"):
        client.chat.completions.create(**ASK, response_format=broken)


def test_a_tool_choice_forces_a_call(client):
    tools = [openai.pydantic_function_tool(Trip), {"type": "function", "function": {"name": "nap"}}]
    request = ASK | {"tools": tools, "max_tokens": 80, "parallel_tool_calls": False}

    def called(tool_choice):
        (choice,) = client.chat.completions.create(**request, tool_choice=tool_choice).choices
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        (call,) = choice.message.tool_calls
        return call.function

    trip, nap = (called({"type": "function", "function": {"name": n}}) for n in ("Trip", "nap"))
    assert trip.name == "Trip" and Trip.model_validate_json(trip.arguments)
    assert (nap.name, nap.arguments) == ("nap", "{}")
    assert called("required") in (trip, nap)
    with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        called("auto")


def test_tool_calls_and_reasoning_arrive_whole_and_streamed_and_can_be_sent_back(tmp_path):
    model = reciting.write_model(
        tmp_path / "model", reciting.GLM_TEMPLATE, reciting.GLM_REPLY, special_tags=True
    )
    request = ASK | {"tools": [reciting.WEATHER]}
    with Server(
        tmp_path, model, "--max-num-batched-tokens", 8, "--no-warmup", runner="quick"
    ) as server:
        whole = server.client.chat.completions.create(**request)
        *_, last = chunks = list(server.client.chat.completions.create(**request, stream=True))
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
        for (choice,) in (whole.choices, state.get_final_completion().choices):
            message, (call,) = choice.message, choice.message.tool_calls
            assert (message.reasoning_content, message.content) == ("Look it up.", "One moment.")
            assert (call.function.name, call.function.arguments) == ("weather", '{"zip": "10115"}')
            assert choice.finish_reason == last.choices[0].finish_reason == "tool_calls"
        result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
        request["messages"] = [*QUESTION, whole.choices[0].message, result]
        again = server.client.chat.completions.create(**request)
        assert again.usage.prompt_tokens > whole.usage.prompt_tokens
        assert again.choices[0].message.tool_calls[0].id != call.id


def test_others_are_answered_while_a_prompt_is_tokenised(server):
    server.slow.touch()
    try:
        waiting = server.send("/v1/completions", {"prompt": "a", "max_tokens": 1})
        server.process.wait_for("tokenising")
        assert server.fetch("/v1/completions", {"prompt": [5], "max_tokens": 1})[0] == 200
    finally:
        server.slow.unlink()
    assert waiting.getresponse().status == 200


def test_the_client_raises_its_own_errors(client):
    with pytest.raises(openai.BadRequestError, match="temperature=-1"):
        client.chat.completions.create(**ASK | {"temperature": -1}, stream=True)
    with pytest.raises(openai.NotFoundError, match=f"ask for .*{NAME}") as caught:
        client.chat.completions.create(**ASK | {"model": "other"})
    assert caught.value.code == "model_not_found"
    stranger = client.with_options(api_key="open")
    for call in (stranger.models.list, lambda: stranger.chat.completions.create(**ASK)):
        with pytest.raises(openai.AuthenticationError):
            call()


@pytest.mark.parametrize(
    ("path", "body", "options", "status", "message"),
    [
        ("/v1/embeddings", {}, {}, 404, "POST /v1/embeddings"),
        ("/docs", None, {}, 404, "GET /docs"),
        ("/v1/completions", None, {}, 405, "GET /v1/completions"),
        ("/health", {}, {}, 405, "POST /health"),
        ("/v1/completions", {"prompt": "a"}, {"key": None}, 401, "API key"),
        ("/v1/completions", {"prompt": "a"}, {"key": "é"}, 401, "API key"),
        ("/v1/completions", b"", {}, 400, "not JSON"),
        ("/v1/completions", b'{"prompt": "\xff"}', {}, 400, "not JSON"),
        pytest.param("/v1/completions", b"[" * 500_000, {}, 400, "not JSON", id="deep"),
        ("/v1/completions", b"[]", {}, 400, "JSON object"),
        ("/v1/completions", {"prompt": "\ud800"}, {}, 400, "Unicode"),
        ("/v1/completions", {"prompt": "a", "\ud800": 1}, {}, 400, "not supported"),
    ],
)
def test_every_error_has_the_shape_of_openais(server, path, body, options, status, message):
    got, text = server.fetch(path, body, **options)
    error = json.loads(text)["error"]
    assert (got, error.keys()) == (status, {"message", "type", "param", "code"})
    assert message in error["message"]


def test_the_metrics_count_tokens_and_responses(server):
    def read():
        names = ["prompt_tokens_total", "generated_tokens_total"]
        names += ["time_to_first_token_seconds_count", "request_duration_seconds_count"]
        return [server.metric(name) for name in names] + [
            server.metric("responses_total", route="/v1/completions", status=status)
            for status in ("200", "400")
        ]

    before = read()
    server.fetch("/v1/completions", {"prompt": [[5, 6], [7]], "max_tokens": 2, "ignore_eos": True})
    server.fetch("/v1/completions", {})
    assert [now - then for now, then in zip(read(), before)] == [3, 4, 2, 1, 1, 1]
    assert (server.metric("pages_in_use"), server.metric("num_pages")) == (0, 64)
