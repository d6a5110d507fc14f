"""Decides how the reply to one chat request is read."""

from dataclasses import dataclass

from jaxbatch.engine.input.tokenizer import Tokenizer
from jaxbatch.engine.reply_form import THINK, Reasoning, ReplyForm, ThinkTags
from jaxbatch.entrypoints.openai.bodies import ChatBody
from jaxbatch.entrypoints.openai.harmony import ANALYSIS, Harmony, HarmonyParser
from jaxbatch.entrypoints.openai.replies import ReplyParser
from jaxbatch.entrypoints.openai.tool_formats import ToolFormat


@dataclass(frozen=True)
class ReplyReading:
    tool_format: ToolFormat | None
    reasoning: Reasoning
    think: ThinkTags

    @classmethod
    def after(
        cls,
        prompt: str,
        body: ChatBody,
        tool_format: ToolFormat | None,
        think: ThinkTags | None,
        structured: bool,
    ) -> "ReplyReading":
        if isinstance(tool_format, Harmony):
            think = ANALYSIS  # its calls cannot be told apart without its channels
        if think is None:
            return cls(tool_format, "never", THINK)
        reasoning: Reasoning = "possible"
        if think == ANALYSIS:  # a continued message has its header in the prompt
            reasoning = "never" if body.continue_final_message else "possible"
        elif prompt.rstrip().endswith(think.opening):
            reasoning = "open"
        elif structured and prompt.rstrip().endswith(think.closing):
            reasoning = "never"  # the template has turned it off
        elif body.continue_final_message:
            begun = str(body.messages[-1].get("content"))
            is_open = begun.rfind(think.opening) > begun.rfind(think.closing)
            reasoning = "open" if is_open else "never"
        # A structured answer has no wrapper, so such a tag in it is a part of it.
        return cls(
            tool_format, reasoning, think._replace(answer_wrapper=()) if structured else think
        )

    def form(self, tokenizer: Tokenizer, starts_text: bool) -> ReplyForm:
        think, tags = self.think, []
        if self.reasoning != "never":
            tags += [think.opening, think.closing, *think.answer_wrapper]
        if think == ANALYSIS and tags:
            tags += Harmony.tags  # a header may hold these even if no tool is offered
        opening = untagged = None
        if self.tool_format:
            opening, untagged = self.tool_format.opening, self.tool_format.untagged_schema()
            tags += self.tool_format.tags
        # The special tokens within a tag must reach the parser too.
        tags += [token for tag in tags for token in tokenizer.split_special(tag)[1::2]]
        unique = tuple(dict.fromkeys(tags))
        return ReplyForm(starts_text, self.reasoning, unique, opening, untagged, think)

    def new_parser(self) -> ReplyParser | HarmonyParser:
        if self.think == ANALYSIS and self.reasoning != "never":
            return HarmonyParser(self.tool_format)
        return ReplyParser(self.tool_format, self.reasoning, self.think)
