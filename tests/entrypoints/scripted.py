"""A chat model without weights that says what a test tells it to, as far as a grammar lets it."""

import json
from unittest.mock import patch

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from jaxbatch import LLM, CompletionOutput
from jaxbatch.entrypoints.openai.call import Answer
from jaxbatch.entrypoints.openai.translation import CHAT, Translator
from tests.support import tiny_models
from tests.support.fake_runner import FakeRunner, fake_runners

EOS = "<eos>"


def write_model(folder, template, special=(), plain=()):
    """Its tokens are the bytes, and the tags that are `special` or `plain`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens([EOS, *special])
    inner.add_tokens([AddedToken(tag, normalized=False) for tag in plain])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token=EOS, eos_token=EOS, chat_template=template
    )
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    tiny_models.write_model(folder, "llama", eos_token_id=tokenizer.eos_token_id, **sizes)
    tokenizer.save_pretrained(folder)
    return folder


def open_model(folder):
    with fake_runners():
        return LLM(folder, max_num_seqs=1)


def reply_to(llm, body, script, **parsers):
    """The reasoning, content, calls and finish reason, which must be the same when streamed."""
    translator, tokenizer = Translator(llm, "m", **parsers), llm.get_tokenizer()
    call = translator.read(CHAT, body | {"temperature": 0, "max_tokens": 600})
    tokens = [*call.requests[0].prompt, *tokenizer.encode(script + EOS)]

    def logprobs(runner, position, token):
        return np.float32(np.arange(len(tokenizer)) == tokens[min(position + 1, len(tokens) - 1)])

    with patch.object(FakeRunner, "_logprobs", logprobs):
        (result,) = [handle.result() for handle in call.submit()]
    (choice,) = call.response([result])["choices"]
    whole = _joined([choice["message"]], choice["finish_reason"])

    answer = Answer(translator.read(CHAT, body | {"stream": True}), streamed=True)
    (output,) = result.outputs
    deltas = [CompletionOutput(0, letter, [], None, None) for letter in output.text]
    deltas.append(CompletionOutput(0, "", [], None, output.finish_reason))
    chunks = [answer.choice(0, delta) for delta in deltas]
    assert _joined([chunk["delta"] for chunk in chunks], chunks[-1]["finish_reason"]) == whole
    return whole


def _joined(messages, finish_reason):
    calls = {}
    for message in messages:
        for place, call in enumerate(message.get("tool_calls", ())):
            function = call["function"]
            parts = calls.setdefault(call.get("index", place), [function.get("name")])
            parts.append(function["arguments"])
    return (
        "".join(message.get("reasoning", "") for message in messages),
        "".join(message.get("content") or "" for message in messages),
        [(name, json.loads("".join(parts))) for name, *parts in calls.values()],
        finish_reason,
    )
