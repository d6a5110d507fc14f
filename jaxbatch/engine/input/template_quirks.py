"""Rewrites a conversation for chat templates that would drop, or fail on, a part of OpenAI's form.

Each rule recognises its templates by their source. The messages are those that `conversations` has
read, so they are ours to change, and the content of each is text.
"""

import json
from collections.abc import Mapping
from itertools import count
from typing import Any

from jaxbatch.engine.input.tokenizer import WithTokens

Message = dict[str, Any]
# How to write earlier calls into the content if the template leaves them out: by a text in that
# template, the tags around the calls, and whether they are one JSON list.
_CALL_TAGS = {
    "<tool_call>": ("<tool_call>\n", "\n</tool_call>", False),  # SmolLM3
    "<|tool_call|>": ("<|tool_call|>", "", True),  # Granite 3
    "<|/tool|>": ("<|tool_call|>", "<|/tool_call|>", True),  # Phi-4-mini
}


def adapted(source: str, messages: list[Message], tools: Any) -> tuple[list[Message], Any]:
    """The messages and the tools to give the template with this source."""
    if "tool_calls" not in source:
        if sign := next((sign for sign in _CALL_TAGS if sign in source), None):
            _write_calls_as_content(messages, *_CALL_TAGS[sign])
    elif "<|tool_call_argument_begin|>" in source:
        _number_calls(messages)
    elif "[THINK]" in source and "reasoning_content" not in source:
        _write_reasoning_as_content(messages, "[THINK]", "[/THINK]")
    elif "<|channel|>analysis" in source:
        messages = _one_call_a_message(messages)
    if isinstance(tools, list) and tools and all(isinstance(tool, Mapping) for tool in tools):
        if "<|channel|>analysis" in source:  # gpt-oss's fails on a tool without a description
            tools = [{**tool, "function": {"description": ""} | _function(tool)} for tool in tools]
        elif "message['tools']" in source and "<|/tool|>" in source:
            return _with_tools_in_system_message(messages, tools), None
    return messages, tools


def _function(item: Mapping[str, Any]) -> dict[str, Any]:
    """Of a call or a tool. transformers also takes either without the wrapper."""
    return dict(function if isinstance(function := item.get("function"), Mapping) else item)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _write_calls_as_content(
    messages: list[Message], opening: str, closing: str, as_list: bool
) -> None:
    for message in messages:
        functions = map(_function, message.get("tool_calls", ()))
        if calls := [{key: each[key] for key in ("name", "arguments")} for each in functions]:
            parts = [message["content"]]
            for block in [calls] if as_list else calls:
                parts[-1] += "\n" if any(parts) else ""
                parts += [opening, _json(block), closing, ""]
            message["content"] = WithTokens(parts)


def _write_reasoning_as_content(messages: list[Message], opening: str, closing: str) -> None:
    """Mistral's templates have no field for it."""
    for message in messages:
        reasoning = message.get("reasoning_content")
        if message["role"] == "assistant" and reasoning and isinstance(reasoning, str):
            message["content"] = WithTokens(["", opening, reasoning, closing, message["content"]])


def _number_calls(messages: list[Message]) -> None:
    """Kimi-K2 sees a call's name only in its id, which must be functions.NAME:NUMBER."""
    numbers, new_ids = count(), {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            old, call["id"] = call.get("id"), f"functions.{_function(call)['name']}:{next(numbers)}"
            new_ids[str(old)] = call["id"]
        if (old := message.get("tool_call_id")) is not None:
            message["tool_call_id"] = new_ids.get(str(old), old)


def _one_call_a_message(messages: list[Message]) -> list[Message]:
    """gpt-oss's template shows only a message's first call, and credits every result to the
    latest call. So each call moves to just before its result."""
    result: list[Message] = []
    waiting: list[Message] = []  # messages of one call each, not yet in the result
    for message in messages:
        if message["role"] != "tool":
            result += waiting
            waiting = []
        elif waiting:
            ids = [each["tool_calls"][0].get("id") for each in waiting]
            own = message.get("tool_call_id")
            result.append(waiting.pop(ids.index(own) if own in ids else 0))
        if calls := message.get("tool_calls"):
            waiting += [{"role": "assistant", "content": "", "tool_calls": [c]} for c in calls]
            # Beside a call, the template shows the content as reasoning, and refuses both at once.
            thought = message.get("thinking") or message.get("reasoning_content")
            texts = filter(None, [thought, message["content"]])
            waiting[-len(calls)]["content"] = "\n".join(map(str, texts))
        else:
            result.append(message)
    return result + waiting


def _with_tools_in_system_message(messages: list[Message], tools: list[Any]) -> list[Message]:
    """Phi-4-mini's template reads them from there, as JSON text."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    return [messages[0] | {"tools": _json(list(map(_function, tools)))}, *messages[1:]]
