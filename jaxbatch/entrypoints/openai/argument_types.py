"""Some formats write strings without quotes. The tool's schema tells them from other values."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxbatch.engine.structured_output.schemas import follow_reference
from jaxbatch.entrypoints.openai.calls_json import read_json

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


def typed(text: str, types: set[str]) -> Any:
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
