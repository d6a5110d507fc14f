"""A chat request's tools, and the constraint that makes the model call one."""

import reprlib
from typing import Any

from jaxbatch.entrypoints.openai.argument_types import Schema
from jaxbatch.entrypoints.openai.bodies import ChatBody
from jaxbatch.errors import InputError

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def offered_tools(body: ChatBody) -> dict[str, Schema]:
    """The parameters of each tool that the model may call, by its name."""
    schemas: dict[str, Schema] = {}
    for index, tool in enumerate(body.tools):
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if name:
                schemas[name] = function.get("parameters") or _NO_PARAMETERS
            case _:
                raise InputError(
                    f"tools.{index} must be {{'type': 'function', 'function': {{'name': ...}}}}, "
                    f"not {reprlib.repr(tool)}"
                )
        if not isinstance(schemas[name], dict):
            raise InputError(f"tools.{index}.function.parameters must be a JSON schema")
        if len(schemas) <= index:
            raise InputError(f"tools names {name!r:.80} twice: give each tool its own name")
    return {} if body.tool_choice == "none" else schemas


def forced_calls_schema(body: ChatBody, schemas: dict[str, Schema]) -> dict[str, Any] | None:
    """Of a list of the calls that `tool_choice` demands. None if it demands none."""
    match body.tool_choice:
        case "auto" | "none":
            return None
        case "required":
            names, several = list(schemas), body.parallel_tool_calls
        case {"type": "function", "function": {"name": str(name)}}:
            names, several = [name], False
        case other:
            raise InputError(
                f"tool_choice={reprlib.repr(other)}: should be 'none', 'auto', 'required' or "
                "{'type': 'function', 'function': {'name': ...}}"
            )
    if not names or names[0] not in schemas:
        raise InputError(f"tool_choice={reprlib.repr(body.tool_choice)}: tools has no such tool")
    definitions, calls = {}, []
    for index, name in enumerate(names):
        place = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = {"type": "object"} | _moved(schemas[name], place)
        properties = {"name": {"const": name}, "arguments": {"$ref": place}}
        calls.append(_NO_PARAMETERS | {"properties": properties, "required": list(properties)})
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    return schema if several else schema | {"maxItems": 1}


def _moved(schema: Any, place: str) -> Any:
    """The schema, with its references to itself leading to `place`."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = place + target[1:]
    return moved
