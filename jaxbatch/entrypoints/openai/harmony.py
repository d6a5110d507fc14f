"""gpt-oss's Harmony format, in which a reply is a series of messages.

A message is HEADER<|message|>BODY<|end|>. Its header names a channel, and a recipient if it is a
call. The prompt has begun the first header, and EOS ends the last body.
"""

import re
from contextlib import suppress

from jaxbatch.engine.reply_form import ThinkTags
from jaxbatch.entrypoints.openai.calls_json import (
    ToolCall,
    begun_call,
    call_of,
    read_partial_json,
)
from jaxbatch.entrypoints.openai.replies import GROWTH, Reply, ReplyParser, Trimmer, next_tag
from jaxbatch.entrypoints.openai.tool_formats import ToolFormat

ANALYSIS = ThinkTags(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)
_BODY = "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>")
_FUNCTION = re.compile(r"to=functions\.([^\s<]+)")


class Harmony(ToolFormat):
    """A message to functions.NAME, whose body is the arguments."""

    opening = "<|channel|>commentary to=functions."
    tags = (opening, "<|constrain|>")

    def read(self, text: str) -> ToolCall | None:
        """Parses a whole message. None if it is malformed."""
        name, arguments = self._parts(text)
        with suppress(ValueError):
            return call_of({"name": name, "arguments": arguments})
        return None

    def begun(self, text: str) -> ToolCall | None:
        name, arguments = self._parts(text)
        return begun_call({"name": name, "arguments": read_partial_json(arguments)})

    def _parts(self, text: str) -> tuple[str | None, str]:
        header, _, body = text.partition(_BODY)
        function = _FUNCTION.search(header)
        return function and function[1], body


class HarmonyParser:
    """As `ReplyParser`. The analysis channel is the reasoning, and the others are the content."""

    def __init__(self, tool_format: ToolFormat | None) -> None:
        self._format = tool_format if isinstance(tool_format, Harmony) else None
        # Calls that `tool_choice` forces are a list in the content.
        self._content = ReplyParser(None if self._format else tool_format, "never")
        self._part = "header"  # what is being read: that, "reasoning", "content" or "call"
        self._unread = self._held = ""  # held: the open header, or the open call with its header
        self._num_unseen = 0  # characters since `begun` last looked
        self._trimmers = {"reasoning": Trimmer(), "content": Trimmer()}
        self._new = Reply()

    def feed(self, text: str, last: bool) -> Reply:
        self._new = new = Reply()
        self._unread += text
        self._num_unseen += len(text)
        while True:
            tags = [*_ENDS, _BODY] if self._part == "header" else _ENDS
            before, tag, self._unread = next_tag(self._unread, tags, last)
            self._add(before)
            if tag == _BODY:
                self._begin_body()
            elif tag or last:
                self._end_message(tag)
            if not tag:
                break
        inner = self._content.feed(new.content, last)
        return Reply(new.reasoning, inner.content, new.calls + inner.calls)

    def begun(self) -> ToolCall | None:
        if not (self._format and self._part == "call"):
            return self._content.begun()
        if self._num_unseen * GROWTH < len(self._held):
            return None
        self._num_unseen = 0
        call = self._format.begun(self._held)
        return call if call and call.name in self._format.schemas else None

    def _begin_body(self) -> None:
        if self._format and _FUNCTION.search(self._held):
            self._part, self._held = "call", self._held + _BODY
        else:
            self._begin_text("reasoning" if "<|channel|>analysis" in self._held else "content")

    def _begin_text(self, part: str) -> None:
        self._part, self._held = part, ""
        self._add("\n")  # between the messages of one part; it is trimmed from the ends

    def _end_message(self, tag: str) -> None:
        text = self._held
        if self._format and self._part == "call" and (call := self._format.read(text)):
            self._new.calls.append(call)
        elif self._part == "call" or not _is_header(text):
            self._begin_text("content")
            self._add(text)
        self._part, self._held = "header", tag if tag == "<|start|>" else ""

    def _add(self, text: str) -> None:
        if trimmer := self._trimmers.get(self._part):
            setattr(self._new, self._part, getattr(self._new, self._part) + trimmer.add(text))
        else:
            self._held += text


def _is_header(text: str) -> bool:
    """Whether a text without a body is a header that was cut off, and not a bare answer."""
    return text.strip() in ("", "to") or text.lstrip().startswith(("<|", "to="))
