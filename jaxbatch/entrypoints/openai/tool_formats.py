"""The formats of tool calls: each between two tags, or one after another as JSON."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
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

CALL, END_CALL = "<tool_call>", "</tool_call>"
_DECODER = json.JSONDecoder(strict=False)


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
        in_python = {"True": "true", "False": "false", "None": "null"}  # as its template writes
        return typed(text if "string" in types else in_python.get(text, text), types)


class CallList(ToolFormat):
    """Each method gets the text from the opening tag on, or from the end of the last call."""

    untagged = False  # the content may begin with a call
    _GAP: re.Pattern[str]  # before a call

    def may_be_call(self, text: str) -> bool:
        """Whether the text could still grow into a call."""
        return True

    def take(self, text: str) -> tuple[ToolCall, int] | None:
        """The first call, and where it ends. None if it is not whole."""
        try:
            value, end = self._read(text, self._start(text))
            return call_of(value), end
        except (ValueError, RecursionError):
            return None

    def begun(self, text: str) -> ToolCall | None:
        return begun_json_call(text[self._start(text) :])

    def leftover(self, text: str) -> str:
        """The part of the text after the last call that counts as content."""
        return re.sub(r"^[\s,;\]]+", "", text)

    def _start(self, text: str) -> int:
        return gap.end() if (gap := self._GAP.match(text)) else 0

    def _read(self, text: str, start: int) -> tuple[Any, int]:
        end = _DECODER.raw_decode(text, start)[1]
        return read_json(text[start:end]), end


class ForcedCalls(CallList):
    """The JSON list that a grammar makes of the reply, if `tool_choice` demands a call."""

    opening, untagged = "", True
    _GAP = re.compile(r"\s*[\[,]\s*")

    def leftover(self, text: str) -> str:
        try:
            json.loads(f"[0{text}")
        except (ValueError, RecursionError):
            return ""  # max_tokens has cut a call off
        return super().leftover(text.removesuffix("]"))  # such as a call with an infinite number


class Llama3(CallList):
    """{"name": NAME, "parameters": {...}}, perhaps after a tag, with semicolons between calls."""

    opening, untagged = "<|python_tag|>", True
    tags = (opening,)
    _GAP = re.compile(r"[\s;,]*(<\|python_tag\|>\s*)?")
    _STARTS = ('{"name":', '{"type":"function"', '{"parameters":')

    def may_be_call(self, text: str) -> bool:
        start = re.sub(r"\s", "", text[self._start(text) :][:200])
        starts = (self.opening, *self._STARTS)
        return any(start.startswith(each) or each.startswith(start) for each in starts)

    def untagged_schema(self) -> dict[str, Any]:
        fields = {"name": {"enum": list(self.schemas)}, "parameters": {"type": "object"}}
        closed = {"required": list(fields), "additionalProperties": False}
        return {"type": "object", "properties": fields} | closed

    def _read(self, text: str, start: int) -> tuple[Any, int]:
        """An answer in JSON may have a name too."""
        value, end = super()._read(text, start)
        offered = call_of(value).name in self.schemas
        if not (offered and value.keys() & {"parameters", "arguments"}):
            raise ValueError("it calls no tool")
        return value, end


class Mistral(CallList):
    """[TOOL_CALLS] and a list of calls or, in newer models, [TOOL_CALLS]NAME[ARGS]{...} each."""

    opening = "[TOOL_CALLS]"
    tags = (opening, "[ARGS]", "[CALL_ID]")
    _GAP = re.compile(r"[\s\]]*\[TOOL_CALLS\]\s*\[?\s*|\s*,\s*")
    _NAME = re.compile(r"([\w.:/-]+)\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{)")

    def begun(self, text: str) -> ToolCall | None:
        if not (name := self._name(text, self._start(text))):
            return super().begun(text)
        return begun_call({"name": name[1], "arguments": read_partial_json(text[name.end() :])})

    def _read(self, text: str, start: int) -> tuple[Any, int]:
        if not (name := self._name(text, start)):
            return super()._read(text, start)
        arguments, end = super()._read(text, name.end())
        return {"name": name[1], "arguments": arguments}, end

    def _name(self, text: str, start: int) -> re.Match[str] | None:
        return self._NAME.match(text, start) if self.opening in text[:start] else None
