"""A tool call, and its arguments as JSON text, whole or as far as they are known."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pydantic_core

from jaxbatch.engine.structured_output.schemas import follow_reference

Schema = Mapping[str, Any]
_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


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
    """Reads a call from an object with a name and arguments, or raises ValueError."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str) or not value["name"]:
        raise ValueError("a call needs a name")
    arguments = value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):
        arguments = read_json(arguments)
    if not isinstance(arguments, dict | None):
        raise ValueError("a call's arguments must be an object")
    return ToolCall(value["name"], _write_json(arguments or {}))


def begun_call(value: Any) -> ToolCall | None:
    """The certain part of an unfinished call, whose last string or number may still grow."""
    try:
        call = call_of(value)
    except ValueError:
        return None
    if isinstance(value.get("arguments"), str) or call.arguments == "{}":
        return None
    text = call.arguments.rstrip("]}")  # so a call that is never finished is never valid JSON
    return ToolCall(call.name, text[:-1] if text.endswith('"') else text.rstrip("0123456789.e+-"))


def read_partial_json(text: str) -> Any:
    """Parses the beginning of a JSON value. None if the text cannot begin one."""
    try:
        return pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return None


def begun_json_call(text: str) -> ToolCall | None:
    """Reads an unfinished {"name": ..., "arguments": ...}, once the name is complete."""
    value = read_partial_json(text)
    return begun_call(value) if isinstance(value, dict) and list(value)[-1:] != ["name"] else None


def typed(text: str, types: set[str]) -> Any:
    """Some formats write strings without quotes. The schema's `types` tell them from the rest."""
    try:
        value = read_json(text)
    except ValueError:
        return text
    if isinstance(value, str):  # its quotes are part of it, since strings are raw
        return text
    return value if "string" not in types or types & _JSON_TYPES[type(value)] else text


def argument_types(parameters: Schema, key: str) -> set[str]:
    """The types that a tool's schema names for one argument."""
    objects = list(_alternatives([parameters], parameters))
    tables = [table for node in objects if isinstance(table := node.get("properties"), dict)]
    own = [table[key] for table in tables if key in table]
    types: set[str] = set()
    for node in _alternatives(own or [o.get("additionalProperties") for o in objects], parameters):
        types |= {name for name in _listed(node, "type") if isinstance(name, str)}
        for value in _listed(node, "enum") + ([node["const"]] if "const" in node else []):
            types |= _JSON_TYPES.get(type(value), set())
    return types


def _alternatives(pending: list[Any], root: Schema) -> Iterator[Schema]:
    """These schemas, and those that they combine or refer to. They are the client's, so they may
    hold anything, even cycles."""
    seen = set()
    while pending:
        if not isinstance(node := pending.pop(), dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        pending += _listed(node, "anyOf") + _listed(node, "oneOf") + _listed(node, "allOf")
        if isinstance(reference := node.get("$ref"), str):
            pending.append(follow_reference(reference, root))


def _listed(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]
