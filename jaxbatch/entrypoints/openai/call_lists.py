"""The formats in which tool calls follow each other as JSON, with no closing tag."""

import json
import re
from typing import Any

from jaxbatch.entrypoints.openai.calls_json import (
    ToolCall,
    begun_call,
    begun_json_call,
    call_of,
    read_json,
    read_partial_json,
)
from jaxbatch.entrypoints.openai.tool_formats import ToolFormat

_DECODER = json.JSONDecoder(strict=False)


class CallList(ToolFormat):
    """Each method gets the text from the opening tag on, or from the end of the last call."""

    untagged = False  # the content may begin with a call
    _GAP: re.Pattern[str]  # before a call

    def may_be_call(self, text: str) -> bool:
        """If not, then neither is any text that begins so."""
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
        """What is content of the text after the last call."""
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
