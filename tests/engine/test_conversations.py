"""The library and the server make the same prompt of a conversation, however it is spelt."""

import base64
import json

import numpy as np
import pytest
import sentencepiece
from openai.types.chat import ChatCompletionMessage

from jaxbatch import InputError
from jaxbatch.entrypoints.openai.translation import CHAT, Translator
from tests.entrypoints import reciting
from tests.entrypoints.reciting import WEATHER
from tests.support import tiny_models
from tests.support.helpers import greedy

ASK = {"role": "user", "content": "Rain?"}
# As Mistral's, it wants ids of nine characters, and as DeepSeek's, arguments as text.
PICKY = """{% for m in messages %}{% for call in m.tool_calls %}
{%- if call.id | length != 9 %}{{ raise_exception("nine") }}{% endif %}
{{- call.id + " " + call.function.arguments }}{% endfor %} {{ m.tool_call_id }}{% endfor %}"""


@pytest.fixture(scope="module")
def llm(make_spelt):
    return make_spelt(chat_template=reciting.HERMES_TEMPLATE)


def prompt_of(llm, messages, **options):
    return llm.chat(messages, greedy(1), use_tqdm=False, **options)[0]


def turn(arguments, **fields):
    function = {"name": "weather", "arguments": arguments}
    call = {"id": "call_0123456789abcdef_0_0", "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [call], **fields}


def test_every_spelling_of_a_past_call_gives_the_servers_prompt(llm):
    as_text = turn('{"zip": "1"}', content=None, refusal=None)
    body = {"messages": [ASK, as_text], "tools": [WEATHER]}
    (request,) = Translator(llm, "m").read(CHAT, body).requests
    for spelt in (as_text, turn({"zip": "1"}), ChatCompletionMessage(**as_text)):
        result = prompt_of(llm, [ASK, spelt], tools=[WEATHER])
        assert result.prompt_token_ids == list(request.prompt)
    assert '{"name": "weather", "arguments": {"zip": "1"}}' in result.prompt


def test_empty_fields_and_other_containers_make_no_difference(llm):
    said = {"role": "assistant", "content": "No."}
    parts = said | {"content": [{"type": "text", "text": "No."}]}
    spellings = [said | {"tool_calls": calls} for calls in ([], None, np.array([]))]
    conversations = [[ASK, said], (ASK, parts), np.array([ASK, said])]
    conversations += [[ASK, each] for each in spellings]
    assert len({prompt_of(llm, each).prompt for each in conversations}) == 1


def test_a_template_gets_ids_and_arguments_in_the_form_that_it_wants(llm):
    asked = turn({"zip": "1"})
    answer = {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": "Rain"}
    call_id, *arguments, answer_id = prompt_of(
        llm, [asked, answer], chat_template=PICKY
    ).prompt.split()
    assert call_id == answer_id and call_id.isalnum() and len(call_id) == 9
    assert json.loads(" ".join(arguments)) == {"zip": "1"}


def test_tools_that_the_template_ignores_are_not_dropped_in_silence(spelt):
    translator, body = Translator(spelt, "m", "hermes"), {"messages": [ASK], "tools": [WEATHER]}
    for call in (
        lambda: prompt_of(spelt, [ASK], tools=[WEATHER]),
        lambda: translator.read(CHAT, body),
    ):
        with pytest.raises(InputError, match="the chat template ignores tools"):
            call()
    (warning,) = translator.read(CHAT, body | {"tool_choice": "required"}).warnings
    with pytest.warns(UserWarning, match=warning):
        prompt_of(spelt, [{"role": "system", "content": "Call weather."}, ASK], tools=[WEATHER])


@pytest.fixture(scope="module")
def pieces(make_spelt, tmp_path_factory):
    """Its only file of a vocabulary is SentencePiece's tokenizer.model."""
    folder = tiny_models.write_model(tmp_path_factory.mktemp("pieces"), "llama")
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["user: the rain in the hills? Rain!"] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=40,
            minloglevel=2,
        )
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": tiny_models.TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return make_spelt(folder)


def test_a_reply_begins_without_sentencepieces_space_and_a_continuation_with_it(pieces):
    (word,) = pieces.get_tokenizer().encode("the", add_special_tokens=False)
    params = greedy(2, logit_bias={word: 100})
    assert pieces.chat([ASK], params, use_tqdm=False)[0].outputs[0].text == "the the"
    assert pieces.generate("in", params, use_tqdm=False)[0].outputs[0].text == " the the"
    body = {"messages": [ASK], "max_tokens": 2, "logit_bias": {word: 100}}
    call = Translator(pieces, "m").read(CHAT, body)
    (choice,) = call.response([handle.result() for handle in call.submit()])["choices"]
    assert choice["message"]["content"] == "the the"


def test_the_space_between_special_tokens_can_be_left_out(make_spelt, tmp_path):
    from tokenizers import Tokenizer

    folder = tiny_models.write_tokenizer(tiny_models.write_model(tmp_path, "llama"))
    tokenizer = Tokenizer.from_file(file := str(folder / "tokenizer.json"))
    tokenizer.decoder = None  # which leaves a space between all tokens
    tokenizer.save(file)
    shown = {"logit_bias": {1: 100}, "skip_special_tokens": False}
    params = [greedy(2, spaces_between_special_tokens=spaced, **shown) for spaced in (True, False)]
    results = make_spelt(folder).generate(["a", "a"], params, use_tqdm=False)
    assert [result.outputs[0].text for result in results] == [" <s> <s>", " <s><s>"]


def test_a_tokenizer_may_be_tekken_json_alone(make_spelt, tmp_path):
    folder = tiny_models.write_model(tmp_path, "llama", vocab_size=300)
    spellings = [*(bytes([byte]) for byte in range(256)), b"ab"]
    special = ["<unk>", "<s>", "</s>", "<pad>"]
    sizes = {"default_vocab_size": 261, "default_num_special_tokens": 4, "num_vocab_tokens": 257}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "version": "v7"} | sizes,
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(text).decode(), "token_str": None}
            for rank, text in enumerate(spellings)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(special)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    (result,) = make_spelt(folder).generate("abc", greedy(1), use_tqdm=False)
    assert result.prompt_token_ids[-2:] == [4 + 256, 4 + ord("c")]
