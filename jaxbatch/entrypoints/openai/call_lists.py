"""Formats of tool calls in which one opening tag, or none, is followed by a list of calls."""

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
    typed,
)
from jaxbatch.entrypoints.openai.literals import json_of_keywords
from jaxbatch.entrypoints.openai.tool_formats import ToolFormat

_DECODER = json.JSONDecoder(strict=False)


class CallList(ToolFormat):
    """Each method gets the text from the opening tag on, or from the end of the last call."""

    other_openings: tuple[str, ...] = ()
    closing = ""  # a tag that may follow the last call
    untagged = False  # the content may begin with a call
    in_reasoning = False  # a call counts even before the reasoning has ended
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
        return re.sub(r"^[\s,;\]]+", "", text).removeprefix(self.closing)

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


class Granite(CallList):
    """A tag and a JSON list of calls. Granite 3.1 spells the tag without bars, as plain text."""

    opening, other_openings = "<|tool_call|>", ("<tool_call>",)
    tags = (opening, *other_openings)
    _GAP = re.compile(r"[\s\]]*<(\|tool_call\||tool_call)>\s*\[?\s*|\s*,\s*")


class Phi4Mini(CallList):
    """A JSON list of calls between two tags or, as vLLM's template teaches, after "functools"."""

    opening, other_openings, closing = "<|tool_call|>", ("functools[",), "<|/tool_call|>"
    tags = (opening, closing)
    _GAP = re.compile(r"(<\|tool_call\|>\s*\[?|functools\[|\s*,)\s*")


class _Section(CallList):
    """Between the opening and the closing tag, each call is a head, its arguments and a tail."""

    in_reasoning = True
    _HEAD: re.Pattern[str]  # the last group that matches is the tool's name
    _TAIL: re.Pattern[str]

    def begun(self, text: str) -> ToolCall | None:
        if not (head := self._HEAD.match(text, self._start(text))):
            return None
        arguments = self._begun_arguments(text[head.end() :])
        return begun_call({"name": head[head.lastindex or 0], "arguments": arguments})

    def leftover(self, text: str) -> str:
        return text.lstrip().removeprefix(self.closing)

    def _start(self, text: str) -> int:
        return len(text) - len(text.removeprefix(self.opening).lstrip())

    def _read(self, text: str, start: int) -> tuple[Any, int]:
        if not (head := self._HEAD.match(text, start)):
            raise ValueError("no call begins here")
        arguments, end = self._arguments(text, head.end())
        if not (tail := self._TAIL.match(text, end)):
            raise ValueError("the call does not end")
        return {"name": head[head.lastindex or 0], "arguments": arguments}, tail.end()

    def _arguments(self, text: str, start: int) -> tuple[Any, int]:
        """They are JSON, unless a subclass says otherwise. Also returns where they end."""
        return ({}, start) if self._TAIL.match(text, start) else super()._read(text, start)

    def _begun_arguments(self, text: str) -> Any:
        return read_partial_json(text)


class DeepSeek(_Section):
    """V3.1 writes NAME<sep>{...}. V3 and R1 write function<sep>NAME, and a fenced block of JSON."""

    opening, closing = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    _BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
    tags = (opening, closing, _BEGIN, _SEP, _END)
    _HEAD = re.compile(rf"{_BEGIN}\s*(?:function{_SEP}([^\s<`{{]+)\s*```json|([^\s<]+){_SEP})\s*")
    _TAIL = re.compile(rf"\s*(?:```\s*)?{_END}")


class Kimi(_Section):
    """functions.NAME:NUMBER, a tag, and the arguments as JSON."""

    opening, closing = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    _BEGIN, _SEP, _END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
    tags = (opening, closing, _BEGIN, _SEP, _END)
    _HEAD = re.compile(
        rf"{re.escape(_BEGIN)}\s*(?:functions\.)?([^\s<]+):\d+\s*{re.escape(_SEP)}\s*"
    )
    _TAIL = re.compile(rf"\s*{re.escape(_END)}")


class Dsml(_Section):
    """DeepSeek-V3.2's markup, in which each parameter says whether it is a raw string or JSON."""

    opening, closing = "<｜DSML｜function_calls>", "</｜DSML｜function_calls>"
    tags = (opening, closing)
    _HEAD = re.compile(r'<｜DSML｜invoke\s+name="([^"]+)"\s*>')
    _TAIL = re.compile(r"\s*</｜DSML｜invoke>")
    _KEY = re.compile(r'\s*<｜DSML｜parameter\s+name="([^"]*)"\s+string="(true|false)"\s*>')
    _VALUE_END = "</｜DSML｜parameter>"

    def _arguments(self, text: str, start: int) -> tuple[Any, int]:
        arguments = {}
        while (key := self._KEY.match(text, start)) and (
            (end := text.find(self._VALUE_END, key.end())) >= 0
        ):
            value = text[key.end() : end]
            arguments[key[1]] = value if key[2] == "true" else typed(value, set())
            start = end + len(self._VALUE_END)
        return arguments, start

    def _begun_arguments(self, text: str) -> Any:
        arguments, end = self._arguments(text, 0)
        if (key := self._KEY.match(text, end)) and key[2] == "true":
            # The text may end in a part of the closing tag.
            arguments[key[1]] = text[key.end() : -len(self._VALUE_END)]
        return arguments


class Olmo3(_Section):
    """NAME(KEY=VALUE, ...) on a line each."""

    in_reasoning = False  # its tags are ordinary words, which reasoning may quote
    opening, closing = "<function_calls>", "</function_calls>"
    tags = (opening, closing)
    _HEAD = re.compile(r"([\w.-]+)\(")
    _TAIL = re.compile(r"\)")
    _KEYWORDS = re.compile(r"""(?:[^"')]+|"(?:[^"\\]+|\\.)*+"|'(?:[^'\\]+|\\.)*+')*+""", re.DOTALL)

    def _arguments(self, text: str, start: int) -> tuple[Any, int]:
        end = found.end() if (found := self._KEYWORDS.match(text, start)) else start
        if not self._TAIL.match(text, end):
            raise ValueError("the call does not end")
        return read_json(f"{{{json_of_keywords(text[start:end])}}}"), end

    def _begun_arguments(self, text: str) -> Any:
        return read_partial_json("{" + json_of_keywords(text))
