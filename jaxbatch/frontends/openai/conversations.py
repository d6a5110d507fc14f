"""A chat request's messages, put through the model's chat template."""

import inspect
import json
import reprlib
from typing import Any

from jaxbatch.engine.text import Tokenizer
from jaxbatch.errors import InputError
from jaxbatch.frontends.openai.bodies import ChatBody
from jaxbatch.frontends.openai.tool_formats import call_of

_ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, inner = tokenizer, tokenizer.inner
        named = inner.chat_template or ""
        self.source: str = "".join(named.values()) if isinstance(named, dict) else named
        self.special_ids = {tokenizer.spelling(i) or "": i for i in tokenizer.special_ids}
        # These would steer transformers, and one of them would run a template of the client's.
        self._reserved = {"messages", *inspect.signature(inner.apply_chat_template).parameters}

    def render(self, body: ChatBody, with_tools: bool) -> tuple[str, list[int]]:
        if not self.source:
            raise InputError("the model has no chat template for messages: send a prompt")
        return self._tokenizer.encode_chat(
            [self._message(message, f"messages.{i}") for i, message in enumerate(body.messages)],
            tools=body.tools if with_tools else None,
            add_generation_prompt=body.add_generation_prompt and not body.continue_final_message,
            continue_final_message=body.continue_final_message,
            **self._variables(body),
        )

    def _variables(self, body: ChatBody) -> dict[str, Any]:
        variables = dict(body.chat_template_kwargs)
        if reserved := variables.keys() & (self._reserved | {"self"}):
            raise InputError(f"chat_template_kwargs cannot set {min(reserved)!r}: leave it out")
        if body.reasoning_effort is not None:
            if "reasoning_effort" not in self.source:
                raise InputError("the model's chat template has no reasoning_effort: leave it out")
            variables["reasoning_effort"] = body.reasoning_effort
        text = json.dumps(variables, ensure_ascii=False) if variables else ""
        if special := next((spelling for spelling in self.special_ids if spelling in text), None):
            raise InputError(f"chat_template_kwargs cannot hold the special token {special}")
        return variables

    def _message(self, message: dict[str, Any], where: str) -> dict[str, Any]:
        message = {name: value for name, value in message.items() if value is not None}
        role = message.get("role")
        if role not in _ROLES:
            raise InputError(f"{where}.role={role!r:.80}: should be one of {', '.join(_ROLES)}")
        if role == "developer" and "developer" not in self.source:
            message["role"] = "system"
        if role == "assistant":
            message.setdefault("content", "")
        if not _is_text(content := message.get("content")):
            raise InputError(
                f"{where}.content must be text, or a list of text parts, "
                f"not {reprlib.repr(content)}"
            )
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _with_object_arguments(calls, f"{where}.tool_calls")
        return message


def _is_text(content: Any) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str)


def _with_object_arguments(calls: Any, where: str) -> list[dict[str, Any]]:
    """Arguments arrive as JSON text, and templates want objects."""
    if not isinstance(calls, list):
        raise InputError(f"{where} must be a list, not {reprlib.repr(calls)}")
    converted = []
    for index, call in enumerate(calls):
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict):
            raise InputError(f"{where}.{index} must have a function, with a name and arguments")
        try:
            read = call_of(function | {"arguments": function.get("arguments") or None})
        except ValueError as error:
            raise InputError(
                f"{where}.{index}.function needs a name, and a JSON object as arguments: {error}"
            ) from None
        function = {"name": read.name, "arguments": json.loads(read.arguments)}
        converted.append(call | {"function": function})
    return converted
