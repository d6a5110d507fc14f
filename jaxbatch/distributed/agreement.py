"""Refuses hosts that differ in what they must share."""

import json
from typing import Any

from jaxbatch.errors import InputError


def refuse_differences(first: dict[str, Any], second: dict[str, Any], one: str, other: str) -> None:
    """The values are compared as JSON, which is how one side's have come."""
    first, second = json.loads(json.dumps([first, second]))
    for name in first | second:
        if first.get(name) != second.get(name):
            raise InputError(
                f"{name} is {first.get(name)!r} on {one}, but {second.get(name)!r} on {other}: "
                "start both with the same model, options and versions"
            )
