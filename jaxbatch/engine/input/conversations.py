"""From a conversation, as any client spells it, to a prompt, for library and server alike."""

import hashlib
import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import BaseModel

from jaxbatch.engine.input.template_quirks import Message, adapted
from jaxbatch.engine.input.tokenizer import TemplateRefusal, Tokenizer
from jaxbatch.errors import InputError

_ROLES = ("system", "developer", "user", "assistant", "tool")
_WANTS_SHORT_IDS = re.compile(r"length\s*!=\s*9")  # as Mistral's templates do
_MEDIA = re.compile("image|audio|video|file")
_UNSEEN = "the chat template ignores tools, so the model is not shown them"


class ChatPrompt(NamedTuple):
    text: str
    token_ids: list[int]
    warnings: tuple[str, ...]


def render_chat(
    tokenizer: Tokenizer,
    messages: Any,
    options: dict[str, Any],
    *,
    strict: bool = False,
    truncated: bool = False,
    forces_call: bool = False,
) -> ChatPrompt:
    """`options` are those of transformers' `apply_chat_template`. `strict` refuses the unknown
    roles and malformed arguments that transformers would pass on to the template."""
    if not isinstance(messages := _plain(messages), list | tuple) or not messages:
        raise InputError(f"a conversation must be a list of messages, not {reprlib.repr(messages)}")
    source = options.get("chat_template") or tokenizer.template_source()
    if not isinstance(source, str) or not source:
        raise InputError("the model has no chat template: give chat_template, or a plain prompt")
    reader = _Reader(source, strict)
    read = [reader.message(message, f"messages.{i}") for i, message in enumerate(messages)]
    read, tools = adapted(source, read, options.get("tools"))
    options = options | {"tools": tools}
    try:
        text, ids = tokenizer.encode_chat(read, truncated, **options)
    except TemplateRefusal as refusal:
        try:  # DeepSeek's templates want arguments as text
            read = [_with_text_arguments(message) for message in read]
            text, ids = tokenizer.encode_chat(read, truncated, **options)
        except TemplateRefusal:
            raise refusal from None
    if not (options.get("tools") and _ignores_tools(tokenizer, read, options, text)):
        return ChatPrompt(text, ids, ())
    if not (forces_call or _described_by_hand(read, options["tools"])):
        raise InputError(f"{_UNSEEN}: give a chat_template that has them, or leave tools out")
    return ChatPrompt(text, ids, (_UNSEEN,))


class _Reader:
    def __init__(self, source: str, strict: bool) -> None:
        self._source, self._strict = source, strict
        self._short_ids = bool(_WANTS_SHORT_IDS.search(source))

    def message(self, given: Any, where: str) -> Message:
        if not isinstance(given := _plain(given), Mapping):
            raise InputError(f"{where} must be a dict with a role and content, not {given!r:.80}")
        message = {name: _plain(value) for name, value in given.items() if value is not None}
        role = message["role"] = self._role(message.get("role"), where)
        _refuse_media(message, where)
        if role == "assistant" or "tool_calls" in message:
            message.setdefault("content", "")
        message["content"] = _text(message.get("content"), role, where)
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        if "tool_call_id" in message:
            message["tool_call_id"] = self._id(message["tool_call_id"])
        if calls := message.pop("tool_calls", None):
            if not isinstance(calls, list | tuple):
                raise InputError(f"{where}.tool_calls must be a list, not {reprlib.repr(calls)}")
            places = (f"{where}.tool_calls.{index}" for index in range(len(calls)))
            message["tool_calls"] = list(map(self._call, calls, places))
        return message

    def _role(self, role: Any, where: str) -> str:
        in_template = any(f"{quote}{role}{quote}" in self._source for quote in "'\"")
        if not isinstance(role, str) or (self._strict and role not in _ROLES and not in_template):
            raise InputError(f"{where}.role={role!r:.80}: should be one of {', '.join(_ROLES)}")
        return "system" if role == "developer" and role not in self._source else role

    def _call(self, given: Any, where: str) -> Message:
        """transformers also takes a function without a call around it."""
        call = dict(given) if isinstance(given := _plain(given), Mapping) else {}
        function = call.get("function") or call
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise InputError(f"{where} must have a function, with a name and arguments")
        arguments: Any = function.get("arguments") or {}
        with suppress(ValueError, TypeError, RecursionError):
            arguments = json.loads(arguments, strict=False) or {}
        if self._strict and not isinstance(arguments, Mapping):
            raise InputError(f"{where}.function needs a JSON object as arguments")
        if "id" in call:
            call["id"] = self._id(call["id"])
        function = {**function, "arguments": arguments}
        return call | {"function": function} if call.get("function") else function

    def _id(self, given: Any) -> Any:
        if not self._short_ids or not isinstance(given, str):
            return given
        if re.fullmatch("[a-zA-Z0-9]{9}", given[-9:]):
            return given[-9:]
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _plain(value: Any) -> Any:
    """Converts the objects of OpenAI's client, and pandas' arrays, to dicts and lists."""
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_none=True)
    return value.tolist() if hasattr(value, "tolist") else value


def _refuse_media(message: Message, where: str) -> None:
    """A multimodal checkpoint's template would take them, and write tokens that mean nothing."""
    for place, kind in _kinds_of_parts(message):
        if _MEDIA.search(kind):
            raise InputError(
                f"{where}.{place}: {kind!r:.80} is not supported: a message holds text alone, and "
                "a multimodal checkpoint loads as its text model"
            )


def _kinds_of_parts(message: Message) -> Iterator[tuple[str, str]]:
    """Each with its place in the message."""
    yield from ((name, name) for name in ("images", "audio", "videos") if message.get(name))
    content = message.get("content")
    for index, part in enumerate(content if isinstance(content, list | tuple) else ()):
        if isinstance(part, Mapping) and part.get("type"):
            yield f"content.{index}", str(part["type"])
        elif isinstance(part, Mapping) and message["role"] != "tool":  # a result has any keys
            yield from ((f"content.{index}", str(key)) for key in part if part[key] is not None)


def _text(content: Any, role: str, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple):
        texts = [
            part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
            for part in content
        ]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    if role == "tool" and content is not None and not _has_parts(content):  # a tool's own result
        with suppress(TypeError, ValueError):
            return json.dumps(content, ensure_ascii=False)
    raise InputError(
        f"{where}.content must be text, or a list of text parts, not {reprlib.repr(content)}"
    )


def _has_parts(content: Any) -> bool:
    parts = content if isinstance(content, list | tuple) else ()
    kinds = (str(part.get("type")) for part in parts if isinstance(part, Mapping))
    return any("text" in kind for kind in kinds)


def _with_text_arguments(message: Message) -> Message:
    def spelt(call: Message) -> Message:
        if "function" in call:
            return call | {"function": spelt(call["function"])}
        if isinstance(arguments := call["arguments"], str):
            return call
        return call | {"arguments": json.dumps(arguments, ensure_ascii=False, default=str)}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(spelt, calls))} if calls else message


def _ignores_tools(
    tokenizer: Tokenizer, messages: list[Message], options: dict[str, Any], text: str
) -> bool:
    with suppress(Exception):  # if it fails without them, it reads them
        without = options | {"tools": None, "tokenize": False}
        return tokenizer.inner.apply_chat_template(messages, **without) == text
    return False


def _described_by_hand(messages: list[Message], tools: Any) -> bool:
    """Whether a system message names every tool."""
    system = "".join(m["content"] for m in messages if m["role"] in ("system", "developer"))
    functions = [tool.get("function", tool) for tool in tools if isinstance(tool, Mapping)]
    return len(functions) == len(tools) and all(str(f.get("name")) in system for f in functions)
