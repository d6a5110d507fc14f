"""Splits a reply into reasoning, content and tool calls, alike for any cut into deltas."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxbatch.engine.reply_form import THINK, Reasoning, ThinkTags
from jaxbatch.entrypoints.openai.call_lists import CallList
from jaxbatch.entrypoints.openai.calls_json import ToolCall
from jaxbatch.entrypoints.openai.tool_formats import TaggedFormat, ToolFormat

GROWTH = 64  # an open call is read again once it has grown by one part in so many


@dataclass
class Reply:
    """A whole reply, or what a delta adds to one."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Trimmer:
    """Drops the white space at the ends of a text that arrives in pieces."""

    def __init__(self) -> None:
        self.held, self._begun = "", False  # held: white space that may turn out to be the end

    def add(self, text: str, trims_start: bool = True) -> str:
        text = self.held + text
        if trims_start and not self._begun:
            text = text.lstrip()
        visible = text.rstrip()
        self.held, self._begun = text[len(visible) :], self._begun or bool(visible)
        return visible


def next_tag(text: str, tags: Sequence[str], last: bool) -> tuple[str, str, str]:
    """The text before the first tag, that tag, and the rest. If there is none, the tag is empty,
    and the rest is what may still become one."""
    if found := [(at, tag) for tag in tags if (at := text.find(tag)) >= 0]:
        at, tag = min(found)
        return text[:at], tag, text[at + len(tag) :]
    near_end = () if last else range(len(text))[-max(map(len, tags), default=1) :]
    starts = (at for at in near_end if any(tag.startswith(text[at:]) for tag in tags))
    at = next(starts, len(text))
    return text[:at], "", text[at:]


class ReplyParser:
    """Holds back what may become a tag, a call until it is whole, and white space that may be
    next to either. A call that is malformed or cut off stays text."""

    def __init__(
        self, tool_format: ToolFormat | None, reasoning: Reasoning, think: ThinkTags = THINK
    ) -> None:
        self._think = think
        self._format = tool_format if isinstance(tool_format, TaggedFormat) else None
        self._list = tool_format if isinstance(tool_format, CallList) else None
        self._plain = tool_format is None and reasoning == "never"
        self._may_think = reasoning != "never"  # only at the start; a model may repeat the tag
        self._thinking = self._has_thought = self._marked_up = reasoning == "open"
        self._unread = ""
        self._call: str | None = None  # the text of the open call
        # In a `CallList`, the open call is all that is unread.
        self._listing = bool(self._list and self._list.untagged)
        self._listed = False  # this list has had a call
        self._num_unseen = 0  # characters since `begun` last looked
        self._trimmers = {"reasoning": Trimmer(), "content": Trimmer()}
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
            self._new.content += self._trimmers["content"].held
        return self._new

    def begun(self) -> ToolCall | None:
        """The open call, as far as its arguments are certain. None if there is no news of it."""
        tool_format = self._format or self._list
        text = self._unread if self._in_list else self._call
        if not (tool_format and text) or self._num_unseen * GROWTH < len(text):
            return None
        self._num_unseen = 0
        call = tool_format.begun(text)
        return call if call and call.name in tool_format.schemas else None

    @property
    def _in_list(self) -> bool:
        return self._listing and bool(self._list_openings)

    @property
    def _list_openings(self) -> tuple[str, ...]:
        """The tags that can begin a list of calls at this point. One may be empty."""
        if self._list is None or (self._thinking and not self._list.in_reasoning):
            return ()
        return self._list.opening, *self._list.other_openings

    def _read_list(self, last: bool) -> bool:
        """Reads one call, or leaves the list. False if it cannot yet tell which."""
        assert self._list is not None
        text = self._unread
        if self._list.may_be_call(text):
            if found := self._list.take(text):
                self._new.calls.append(found[0])
                self._unread, self._listed, self._marked_up = text[found[1] :], True, True
                return True
            if not last:
                return False
        if self._listed:
            self._unread = self._list.leftover(text)
        elif opening := next(filter(text.startswith, self._list_openings), ""):  # it was only text
            self._unread = text.removeprefix(opening)
            self._add(opening)
        self._listing = self._listed = False
        return True

    def _read_start(self, last: bool) -> bool:
        """Returns False until it is clear whether the reply begins with reasoning."""
        if self._may_think:
            start, opening = self._unread.lstrip(), self._think.opening
            if start.startswith(opening):
                self._unread = start.removeprefix(opening)
                self._thinking = self._has_thought = self._marked_up = True
            elif opening.startswith(start) and not last:
                return False
            self._may_think = False
        return True

    def _read_tag(self, last: bool) -> bool:
        """Reads up to the next tag. False if there is none yet."""
        tags = list(filter(None, self._list_openings))
        if self._thinking:
            tags.append(self._think.closing)
        elif self._has_thought and self._call is None:
            tags += self._think.answer_wrapper
        if self._format:
            tags += [self._format.opening] + [self._format.closing] * (self._call is not None)
        before, tag, self._unread = next_tag(self._unread, tags, last)
        self._add(before)
        if tag:
            self._on_tag(tag)
        elif last and self._call is not None:
            self._give_up_call("")
        else:
            return False
        return True

    def _on_tag(self, tag: str) -> None:
        if self._call is None or self._format is None:
            if self._format and tag == self._format.opening:
                self._call = ""
            elif tag == self._think.closing:
                self._thinking = False
            elif tag not in self._think.answer_wrapper:
                self._unread, self._listing = tag + self._unread, True
        elif self._format.ends_in_value(self._call):
            self._call += tag
        elif tag == self._format.closing and (call := self._format.read(self._call)):
            self._new.calls.append(call)
            self._call, self._marked_up = None, True
        else:
            self._give_up_call(tag)

    def _give_up_call(self, tag: str) -> None:
        """Its opening tag was only text, and what followed is read again."""
        assert self._format is not None and self._call is not None
        opening = self._format.opening
        text, self._call = opening + self._call, None
        end = len(text if self._format.raw_values else opening)  # a quoted call is no call
        if self._thinking and self._think.closing in text[:end]:
            reasoning, text = text.split(self._think.closing, 1)
            self._add(reasoning)
            self._thinking, end = False, len(text)
        self._unread = text[end:] + tag + self._unread
        self._add(text[:end])

    def _add(self, text: str) -> None:
        if self._call is not None:
            self._call += text
            return
        part = "reasoning" if self._thinking else "content"
        visible = self._trimmers[part].add(text, trims_start=self._marked_up)
        setattr(self._new, part, getattr(self._new, part) + visible)
