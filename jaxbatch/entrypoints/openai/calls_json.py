"""A tool call, and its arguments as JSON text, whole or as far as they are known."""

import json
from dataclasses import dataclass
from typing import Any

import pydantic_core


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object or, in a call that has only begun, the start of one


def read_json(text: str) -> Any:
    """Raises ValueError also for what Python reads but cannot write as JSON in UTF-8."""
    try:
        value = json.loads(text, strict=False)  # models leave line breaks in strings
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    _write_json(value).encode()
    return value


def _write_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def call_of(value: Any) -> ToolCall:
    """From an object with a name and arguments. Raises ValueError."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str) or not value["name"]:
        raise ValueError("a call needs a name")
    arguments = value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):
        arguments = read_json(arguments)
    if not isinstance(arguments, dict | None):
        raise ValueError("a call's arguments must be an object")
    return ToolCall(value["name"], _write_json(arguments or {}))


def begun_call(value: Any) -> ToolCall | None:
    """From what has been read of a call. Its last string or number may yet grow."""
    try:
        call = call_of(value)
    except ValueError:
        return None
    if isinstance(value.get("arguments"), str) or call.arguments == "{}":
        return None
    text = call.arguments.rstrip("]}")  # so a call that is never finished is never valid JSON
    return ToolCall(call.name, text[:-1] if text.endswith('"') else text.rstrip("0123456789.e+-"))


def read_partial_json(text: str) -> Any:
    """None if no JSON begins so."""
    try:
        return pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return None


def begun_json_call(text: str) -> ToolCall | None:
    """Of {"name": ..., "arguments": ...}, once the name is whole."""
    value = read_partial_json(text)
    return begun_call(value) if isinstance(value, dict) and list(value)[-1:] != ["name"] else None
