"""Rewrites a conversation for chat templates that would drop, or fail on, a part of OpenAI's form.

Each rule recognises its templates by their source. The messages are those that `conversations` has
read, so they are ours to change, and the content of each is text.
"""

import json
import re
from collections.abc import Mapping
from itertools import count
from typing import Any

from jaxbatch.engine.input.tokenizer import WithTokens

Message = dict[str, Any]
_NAMES_ROLES = re.compile("""['"]user['"]""")
# DeepSeek's first templates show calls only on this condition, which transformers never lets hold.
_WITHOUT_CONTENT = "'assistant' and message['content'] is none"


def adapted(source: str, messages: list[Message], tools: Any) -> tuple[list[Message], Any]:
    """The messages and the tools to give the template with this source."""
    if "tool_calls" not in source or _WITHOUT_CONTENT in source:
        _write_calls_as_content(messages, source)
    if "tool" not in source and _NAMES_ROLES.search(source):  # Gemma 3, Phi-3 and Phi-4
        messages = _results_as_user_messages(messages)
    if "<|tool_call_argument_begin|>" in source:  # Kimi-K2
        _number_calls(messages)
    if "[THINK]" in source and "reasoning_content" not in source:  # Mistral's reasoning models
        _write_reasoning_as_content(messages, "[THINK]", "[/THINK]")
    if "<|tool_response>" in source:  # Gemma 4
        _keep_turn_open(messages)
    has_tools = isinstance(tools, list) and tools and all(isinstance(t, Mapping) for t in tools)
    if "<|channel|>analysis" in source:  # gpt-oss
        messages = _one_call_a_message(_one_system_message(messages))
        tools = list(map(_with_description, tools)) if has_tools else tools
    if has_tools and "message['tools']" in source and "<|/tool|>" in source:  # Phi-4-mini
        return _with_tools_in_system_message(messages, tools), None
    return messages, tools


def _function(item: Mapping[str, Any]) -> dict[str, Any]:
    """Of a call or a tool. transformers also takes either without the wrapper."""
    inner = item.get("function")
    return dict(inner if isinstance(inner, Mapping) else item)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _reasoning_and_content(message: Message) -> str:
    reasoning = message.get("thinking") or message.get("reasoning_content")
    return "\n".join(str(text) for text in (reasoning, message["content"]) if text)


def _write_calls_as_content(messages: list[Message], source: str) -> None:
    """The template would leave them out."""
    for message in messages:
        functions = map(_function, message.get("tool_calls", ()))
        if calls := [{key: each[key] for key in ("name", "arguments")} for each in functions]:
            before = message["content"] and message["content"] + "\n"
            message["content"] = WithTokens([before, *_spelt(calls, source)])


def _spelt(calls: list[dict[str, Any]], source: str) -> list[str]:
    """The calls as the template's model writes them: tags and text in turns, tags first."""
    if "<tool_call>" in source:  # SmolLM3
        parts = [part for c in calls for part in ("\n</tool_call>\n<tool_call>\n", _json(c))]
        return ["<tool_call>\n", *parts[1:], "\n</tool_call>"]
    if "<｜tool▁sep｜>" in source:  # DeepSeek-V3, and the models distilled from R1
        begin, end = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
        texts = [f"{call['name']}\n```json\n{_json(call['arguments'])}\n```" for call in calls]
        parts = [part for text in texts for part in (f"{end}\n{begin}", text)]
        return [f"<｜tool▁calls▁begin｜>{begin}", *parts[1:], f"{end}<｜tool▁calls▁end｜>"]
    if "<function_calls>" in source:  # OLMo 3 Think
        return ["<function_calls>", "\n".join(map(_as_python, calls)), "</function_calls>"]
    if "<|/tool|>" in source:  # Phi-4-mini
        return ["<|tool_call|>", _json(calls), "<|/tool_call|>"]
    # Granite 3 has a tag. A model without a format writes this list if a call is forced.
    return ["<|tool_call|>" if "<|tool_call|>" in source else "", _json(calls)]


def _as_python(call: dict[str, Any]) -> str:
    if isinstance(arguments := call["arguments"], Mapping):  # the library lets others through
        arguments = ", ".join(f"{key}={_json(value)}" for key, value in arguments.items())
    return f"{call['name']}({arguments})"


def _results_as_user_messages(messages: list[Message]) -> list[Message]:
    """The template would drop or refuse the role "tool". It may also demand that roles alternate,
    so a result is joined with the results and the user's message that follow it."""
    result: list[Message] = []
    for before, message in zip([None, *messages], messages):
        if before and before["role"] == "tool" and message["role"] in ("tool", "user"):
            result[-1]["content"] += f"\n\n{message['content']}"
        else:
            result.append(message | {"role": "user"} if message["role"] == "tool" else message)
    return result


def _write_reasoning_as_content(messages: list[Message], opening: str, closing: str) -> None:
    """The template has no field for it."""
    for message in messages:
        reasoning, content = message.get("reasoning_content"), message["content"]
        if message["role"] == "assistant" and reasoning and isinstance(reasoning, str):
            rest = content.parts if isinstance(content, WithTokens) else [content]
            message["content"] = WithTokens(["", opening, reasoning, closing, *rest])


def _number_calls(messages: list[Message]) -> None:
    """The model sees a call's name only in its id, which must be functions.NAME:NUMBER."""
    numbers, new_ids = count(), {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            old, call["id"] = call.get("id"), f"functions.{_function(call)['name']}:{next(numbers)}"
            new_ids[str(old)] = call["id"]
        if (old := message.get("tool_call_id")) is not None:
            message["tool_call_id"] = new_ids.get(str(old), old)


def _keep_turn_open(messages: list[Message]) -> None:
    """The template takes content beside a call for the answer to its result. It ends the model's
    turn there, and opens no other. So in the current turn, such content becomes reasoning."""
    for message in reversed(messages):
        if message["role"] == "user":
            break
        if "tool_calls" in message and "tool_responses" not in message and message["content"]:
            text = _reasoning_and_content(message)
            message.update(content="", reasoning=text, reasoning_content=text)


def _one_system_message(messages: list[Message]) -> list[Message]:
    """The template drops instructions that are not in the first message."""
    roles = ("system", "developer")
    if not (texts := [message["content"] for message in messages if message["role"] in roles]):
        return messages
    others = [message for message in messages if message["role"] not in roles]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def _one_call_a_message(messages: list[Message]) -> list[Message]:
    """The template shows only a message's first call, and credits every result to the latest
    call. So each call moves to just before its result."""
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
            waiting[-len(calls)]["content"] = _reasoning_and_content(message)
        else:
            result.append(message)
    return result + waiting


def _with_description(tool: Mapping[str, Any]) -> dict[str, Any]:
    """The template fails on a tool that has none."""
    function = _function(tool)
    return {**tool, "function": function | {"description": function.get("description") or ""}}


def _with_tools_in_system_message(messages: list[Message], tools: list[Any]) -> list[Message]:
    """The template reads them from there, as JSON text."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    return [messages[0] | {"tools": _json(list(map(_function, tools)))}, *messages[1:]]
