"""Splits a reply into reasoning, content and tool calls, alike for any cut into deltas."""

from dataclasses import dataclass, field

from jaxbatch.engine.reply_form import END_THINK, THINK, Reasoning
from jaxbatch.entrypoints.openai.calls_json import ToolCall
from jaxbatch.entrypoints.openai.tool_formats import (
    CALL,
    END_CALL,
    CallList,
    TaggedFormat,
    ToolFormat,
)

_LONGEST_TAG = 16
_GROWTH = 64  # an open call is read again once it has grown by one part in so many


@dataclass
class Reply:
    """A whole reply, or what a delta adds to one."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Holds back what may become a tag, a call until it is whole, and white space that may be
    next to either. A call that is malformed or cut off stays text."""

    def __init__(self, tool_format: ToolFormat | None, reasoning: Reasoning) -> None:
        self._format = tool_format if isinstance(tool_format, TaggedFormat) else None
        self._list = tool_format if isinstance(tool_format, CallList) else None
        self._plain = tool_format is None and reasoning == "never"
        self._may_think = reasoning != "never"  # only at the start; a model may repeat the tag
        self._thinking = self._marked_up = reasoning == "open"
        self._unread = ""
        self._call: str | None = None  # the text of the open call
        # In a `CallList`, the open call is all that is unread.
        self._listing = bool(self._list and self._list.untagged)
        self._listed = False  # this list has had a call
        self._num_unseen = 0  # characters since `begun` last looked
        self._spaces = {"reasoning": "", "content": ""}
        self._begun: set[str] = set()
        self._new = Reply()

    def feed(self, text: str, last: bool) -> Reply:
        if self._plain:
            return Reply(content=text)
        self._new = Reply()
        self._unread += text
        self._num_unseen += len(text)
        if self._read_start(last):
            while (self._read_list if self._in_list else self._read_tag)(last):
                pass
        if last and not self._marked_up:
            self._new.content += self._spaces["content"]
        return self._new

    def begun(self) -> ToolCall | None:
        """The open call, as far as its arguments are certain. None if there is no news of it."""
        tool_format = self._format or self._list
        text = self._unread if self._in_list else self._call
        if not (tool_format and text) or self._num_unseen * _GROWTH < len(text):
            return None
        self._num_unseen = 0
        call = tool_format.begun(text)
        return call if call and call.name in tool_format.schemas else None

    @property
    def _in_list(self) -> bool:
        return self._listing and not self._thinking

    def _read_list(self, last: bool) -> bool:
        """Reads one call, or leaves the list. False if it cannot yet tell which."""
        assert self._list is not None
        text, opening = self._unread, self._list.opening
        if self._list.may_be_call(text):
            if found := self._list.take(text):
                self._new.calls.append(found[0])
                self._unread, self._listed, self._marked_up = text[found[1] :], True, True
                return True
            if not last:
                return False
        if self._listed:
            self._unread = self._list.leftover(text)
        elif text.startswith(opening):  # which was only text
            self._unread = text.removeprefix(opening)
            self._add(opening)
        self._listing = self._listed = False
        return True

    def _read_start(self, last: bool) -> bool:
        """Returns False until it is clear whether the reply begins with THINK."""
        if self._may_think:
            start = self._unread.lstrip()
            if start.startswith(THINK):
                self._unread, self._thinking, self._marked_up = start[len(THINK) :], True, True
            elif THINK.startswith(start) and not last:
                return False
            self._may_think = False
        return True

    def _read_tag(self, last: bool) -> bool:
        """Reads up to the next tag. False if there is none yet."""
        tags = [END_THINK] * self._thinking + [CALL] * (self._format is not None)
        tags += [END_CALL] * (self._call is not None)
        if self._list and self._list.opening and not self._thinking:
            tags.append(self._list.opening)
        text = self._unread
        if found := [(at, tag) for tag in tags if (at := text.find(tag)) >= 0]:
            at, tag = min(found)
            self._unread = text[at + len(tag) :]
            self._add(text[:at])
            self._on_tag(tag)
            return True
        near_end = () if last else range(len(text))[-_LONGEST_TAG:]
        starts = (at for at in near_end if any(tag.startswith(text[at:]) for tag in tags))
        at = next(starts, len(text))
        self._unread = text[at:]
        self._add(text[:at])
        if last and self._call is not None:
            self._give_up_call("")
            return True
        return False

    def _on_tag(self, tag: str) -> None:
        if self._call is None or self._format is None:
            if tag == CALL:
                self._call = ""
            elif tag == END_THINK:
                self._thinking = False
            else:
                self._unread, self._listing = tag + self._unread, True
        elif self._format.ends_in_value(self._call):
            self._call += tag
        elif tag == END_CALL and (call := self._format.read(self._call)):
            self._new.calls.append(call)
            self._call, self._marked_up = None, True
        else:
            self._give_up_call(tag)

    def _give_up_call(self, tag: str) -> None:
        """Its opening tag was only text, and what followed is read again."""
        assert self._format is not None and self._call is not None
        text, self._call = CALL + self._call, None
        end = len(text) if self._format.raw_values else len(CALL)  # a quoted call is no call
        if self._thinking and END_THINK in text[:end]:
            reasoning, text = text.split(END_THINK, 1)
            self._add(reasoning)
            self._thinking, end = False, len(text)
        self._unread = text[end:] + tag + self._unread
        self._add(text[:end])

    def _add(self, text: str) -> None:
        if self._call is not None:
            self._call += text
            return
        part = "reasoning" if self._thinking else "content"
        text = self._spaces[part] + text
        if self._marked_up and part not in self._begun:
            text = text.lstrip()
        visible = text.rstrip()
        self._spaces[part] = text[len(visible) :]
        if visible:
            self._begun.add(part)
            setattr(self._new, part, getattr(self._new, part) + visible)
