"""Formats of tool calls, and those of them that put each call between two tags."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jaxbatch.entrypoints.openai.calls_json import (
    Schema,
    ToolCall,
    argument_types,
    begun_call,
    begun_json_call,
    call_of,
    read_json,
    read_partial_json,
    typed,
)
from jaxbatch.entrypoints.openai.literals import GEMMA_QUOTE, PYTHON_CONSTANTS, json_of_gemma

CALL, END_CALL = "<tool_call>", "</tool_call>"


class ToolFormat(ABC):
    opening: str = CALL
    tags: tuple[str, ...] = ()  # all that it reads

    def __init__(self, schemas: Mapping[str, Schema]) -> None:
        """`schemas`: of each tool's parameters, by its name."""
        self.schemas = schemas

    @abstractmethod
    def begun(self, text: str) -> ToolCall | None:
        """The part of an unfinished call that is certain, if the call turns out well formed."""

    def untagged_schema(self) -> dict[str, Any] | None:
        """The JSON schema of a call without an opening tag, if the format allows one."""
        return None


class TaggedFormat(ToolFormat):
    closing: str = END_CALL
    tags: tuple[str, ...] = (CALL, END_CALL)
    raw_values = False  # whether a value can spell a whole call

    @abstractmethod
    def read(self, text: str) -> ToolCall | None:
        """Parses the text between a call's tags. None if it is malformed."""

    @abstractmethod
    def ends_in_value(self, text: str) -> bool:
        """Whether a tag after this beginning of a call is only part of an argument."""


class Hermes(TaggedFormat):
    """{"name": NAME, "arguments": {...}}, as Qwen writes it too."""

    def read(self, text: str) -> ToolCall | None:
        try:
            return call_of(read_json(text))
        except ValueError:
            return None

    def begun(self, text: str) -> ToolCall | None:
        return begun_json_call(text)

    def ends_in_value(self, text: str) -> bool:
        unescaped = re.sub(r"\\.", "", text)
        return text.lstrip().startswith("{") and unescaped.count('"') % 2 == 1


class _RawValues(TaggedFormat):
    """A name, and then a key and a value for each argument. Strings are raw, and the rest JSON."""

    raw_values = True
    _NAME: re.Pattern[str]
    _KEY: re.Pattern[str]  # up to where the value begins
    _END = re.compile(r"\s*")
    _VALUE_TAGS: tuple[str, str]
    _VALUE_END: re.Pattern[str]

    def read(self, text: str) -> ToolCall | None:
        call, at = self._read_whole_arguments(text)
        try:
            return call_of(call) if self._END.fullmatch(text, at) else None
        except ValueError:
            return None

    def begun(self, text: str) -> ToolCall | None:
        call, at = self._read_whole_arguments(text)
        if call and (key := self._KEY.match(text, at)):
            types = argument_types(self.schemas.get(call["name"], {}), key[1].strip())
            # The text may end in a part of the closing tag.
            value = text[key.end() : -len(self._VALUE_TAGS[1]) - 1]
            if types == {"string"} and value:
                call["arguments"][key[1].strip()] = self._value(value, types)
        return begun_call(call)

    def ends_in_value(self, text: str) -> bool:
        name = self._NAME.match(text)
        begun = name and self._KEY.match(text, name.end())  # or its tags are only mentioned
        return bool(begun) and not self._VALUE_END.search(text, text.rfind(self._VALUE_TAGS[0]))

    def _read_whole_arguments(self, text: str) -> tuple[dict[str, Any], int]:
        """The call so far, and where the rest of the text begins."""
        if not (name := self._NAME.match(text)):
            return {}, 0
        schema, arguments, at = self.schemas.get(name[1], {}), {}, name.end()
        while (key := self._KEY.match(text, at)) and (
            end := self._VALUE_END.search(text, key.end())
        ):
            types = argument_types(schema, key[1].strip())
            arguments[key[1].strip()] = self._value(text[key.end() : end.start()], types)
            at = end.end()
        return {"name": name[1], "arguments": arguments}, at

    def _value(self, text: str, types: set[str]) -> Any:
        return typed(text, types)


class Glm(_RawValues):
    """NAME<arg_key>K</arg_key><arg_value>V</arg_value>..."""

    _VALUE_TAGS = "<arg_value>", "</arg_value>"
    _VALUE_END = re.compile("</arg_value>")
    tags = (CALL, END_CALL, "<arg_key>", "</arg_key>", *_VALUE_TAGS)
    _NAME = re.compile(r"\s*([\w.:/-]+)")
    _KEY = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>")


class Qwen3Coder(_RawValues):
    """<function=NAME><parameter=K>V</parameter>...</function>, with each on a line of its own."""

    _VALUE_TAGS = "<parameter=", "</parameter>"
    # The model may omit the closing tag.
    _VALUE_END = re.compile(r"</parameter>|(?=\n<parameter=|\n</function>)")
    _NAME = re.compile(r"\s*<function=([^<>\n]+)>")
    _KEY = re.compile(r"\s*<parameter=([^<>\n]*)>")
    _END = re.compile(r"\s*</function>\s*")

    def _value(self, text: str, types: set[str]) -> Any:
        text = text.removeprefix("\n").removesuffix("\n")
        # Its template writes constants as Python does.
        return typed(text if "string" in types else PYTHON_CONSTANTS.get(text, text), types)


class Gemma4(TaggedFormat):
    """call:NAME{KEY:VALUE,...}, with a token of its own as the quote around strings."""

    opening, closing = "<|tool_call>", "<tool_call|>"
    tags = (opening, closing, GEMMA_QUOTE)
    raw_values = True
    _NAME = re.compile(r"\s*call:([^\s<{]+)\s*(?=\{)")

    def read(self, text: str) -> ToolCall | None:
        if name := self._NAME.match(text):
            with suppress(ValueError):
                arguments = read_json(json_of_gemma(text[name.end() :]))
                return call_of({"name": name[1], "arguments": arguments})
        return None

    def begun(self, text: str) -> ToolCall | None:
        if not (name := self._NAME.match(text)):
            return None
        arguments = read_partial_json(json_of_gemma(text[name.end() :]))
        return begun_call({"name": name[1], "arguments": arguments})

    def ends_in_value(self, text: str) -> bool:
        return bool(self._NAME.match(text)) and text.count(GEMMA_QUOTE) % 2 == 1
