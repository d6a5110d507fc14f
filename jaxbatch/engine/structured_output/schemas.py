"""Rewrites what pydantic, zod and others put in a JSON schema into what llguidance can follow."""

from collections.abc import Callable
from typing import Any

_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_TABLES = ("$defs", "definitions", "properties", "patternProperties")
_SCHEMA_VALUES = ("items", "additionalItems", "additionalProperties")
_ANNOTATIONS = {"type", "title", "description"}


def rewrite_schema(root: Any, knows_format: Callable[[str], bool]) -> list[str]:
    """In place. Returns the keywords that were dropped, and so are not enforced."""
    dropped, pending = set(), [root]
    while pending:
        if not isinstance(node := pending.pop(), dict):
            continue
        if node.pop("uniqueItems", False):
            dropped.add("uniqueItems")
        if isinstance(name := node.get("format"), str) and not knows_format(name):
            dropped.add(f"format {node.pop('format')!r:.40}")
        if "propertyNames" in node and not _list_names(node, root):
            dropped.add("propertyNames")
        _require_tag(node)
        _drop_lookaheads(node)
        pending += [node.get(key) for key in _SCHEMA_VALUES]
        for key in (*_SCHEMA_LISTS, "items"):
            pending += inner if isinstance(inner := node.get(key), list) else ()
        for key in _SCHEMA_TABLES:
            pending += inner.values() if isinstance(inner := node.get(key), dict) else ()
    return sorted(dropped)


def follow_reference(reference: str, root: Any) -> Any:
    """What a `$ref` within the schema leads to. None if there is nothing."""
    target = root
    for key in reference.split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _require_tag(node: dict[str, Any]) -> None:
    """A tagged union cannot be read without its tag, even if each member has a default for it."""
    match node.pop("discriminator", None), node.keys() & {"oneOf", "anyOf"}:
        case {"propertyName": str(tag)}, keys if len(keys) == 1:
            if isinstance(members := node[key := keys.pop()], list):
                del node[key]
                node["anyOf"] = [{"allOf": [member, {"required": [tag]}]} for member in members]


def _list_names(node: dict[str, Any], root: Any) -> bool:
    """Rewrites `propertyNames` as properties. Returns False if it cannot."""
    names = node.pop("propertyNames")
    if isinstance(names, dict) and isinstance(names.get("$ref"), str):
        names = follow_reference(names["$ref"], root)
    if not isinstance(names, dict):
        return names is True
    rule = {key: value for key, value in names.items() if key not in _ANNOTATIONS}
    if not rule or node.keys() & {"properties", "patternProperties"}:
        return not rule
    values = node.get("additionalProperties", True)
    match rule:
        case {"enum": [*listed]} if len(rule) == 1:
            node["properties"] = {str(name): values for name in listed}
        case {"const": name} if len(rule) == 1:
            node["properties"] = {str(name): values}
        case {"pattern": str(pattern)} if len(rule) == 1:
            node["patternProperties"] = {pattern: values}
        case _:
            return False
    node["additionalProperties"] = False
    return True


def _drop_lookaheads(node: dict[str, Any]) -> None:
    """llguidance's patterns cannot look ahead. A `Decimal` can be written as a number instead."""

    def looks_ahead(member: Any) -> bool:
        pattern = member.get("pattern") if isinstance(member, dict) else None
        return isinstance(pattern, str) and pattern.startswith(("^(?!", "^(?="))

    if isinstance(members := node.get("anyOf"), list):
        node["anyOf"] = [member for member in members if not looks_ahead(member)] or members
