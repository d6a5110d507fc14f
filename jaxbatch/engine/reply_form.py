"""What a chat's reply may hold beside its content. Stop strings and grammars allow for it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Reasoning = Literal["never", "possible", "open"]  # open: the prompt has ended with the opening tag


class ThinkTags(NamedTuple):
    """The tags around a model's reasoning. Each may mix special tokens and text."""

    opening: str
    closing: str
    answer_header: str = ""  # always comes before the answer, even if there is no reasoning
    answer_wrapper: tuple[str, ...] = ()  # may enclose the answer that follows reasoning


THINK = ThinkTags("<think>", "</think>")


@dataclass(frozen=True)
class ReplyForm:
    starts_text: bool = False  # it continues no text, so the tokenizer may drop its first space
    reasoning: Reasoning = "never"
    tags: tuple[str, ...] = ()  # stay in the text even if they are special tokens
    # In place of a structured answer the model may call tools: after this tag, or in this form.
    call_opening: str | None = None
    call_schema: dict[str, Any] | None = None
    think: ThinkTags = THINK


PLAIN = ReplyForm()
