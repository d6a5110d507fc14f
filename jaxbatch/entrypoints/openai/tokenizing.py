"""vLLM's routes to the tokenizer, which lm-evaluation-harness and RL trainers call."""

from typing import Any

from pydantic import Field

from jaxbatch.entrypoints.openai.bodies import ChatBody
from jaxbatch.entrypoints.openai.chat import offered_tools
from jaxbatch.entrypoints.openai.translation import Translator
from jaxbatch.errors import InputError
from jaxbatch.sampling_params import RequestOptions, TokenId

_PURPOSE = "the tokenizer's routes"
_MAX_TOKENS = 1 << 22


class _Text(RequestOptions):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class _Tokens(RequestOptions):
    model: str | None = None
    tokens: list[TokenId] = Field(max_length=_MAX_TOKENS, fail_fast=True)


def tokenize(translator: Translator, body: dict[str, Any]) -> dict[str, Any]:
    """A text or a conversation, as a request would have it. It need not fit the model."""
    checker = translator.checker
    tokenizer = checker.require_tokenizer(_PURPOSE)
    fields = {name: value for name, value in body.items() if value is not None}
    spelt = fields.pop("return_token_strs", False)
    if "messages" in fields:
        chat = ChatBody.read(fields)[0]
        try:
            ids = translator.template.render(chat, bool(offered_tools(chat))).token_ids
        except RecursionError:
            raise InputError("the body is nested too deeply") from None
    else:
        text = _Text(**fields)
        ids = tokenizer.encode(text.prompt, text.add_special_tokens)
    return {
        "count": len(ids),
        "max_model_len": checker.capacity.max_model_len,
        "tokens": ids,
        "token_strs": tokenizer.inner.convert_ids_to_tokens(ids) if spelt else None,
    }


def detokenize(translator: Translator, body: dict[str, Any]) -> dict[str, Any]:
    tokenizer, tokens = translator.checker.require_tokenizer(_PURPOSE), _Tokens(**body).tokens
    translator.checker.check_ids("tokens", tokens)
    return {"prompt": tokenizer.decode(tokens)}


def tokenizer_info(translator: Translator) -> dict[str, Any]:
    inner = translator.checker.require_tokenizer(_PURPOSE).inner
    tokens = {name: getattr(inner, name) for name in ("bos_token", "eos_token", "pad_token")}
    return tokens | {
        "tokenizer_class": type(inner).__name__,
        "chat_template": inner.chat_template,
        "model_max_length": translator.checker.capacity.max_model_len,
    }
