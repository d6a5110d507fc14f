"""What a chat's reply may hold beside its content. Stop strings and grammars allow for it."""

from dataclasses import dataclass
from typing import Any, Literal

THINK, END_THINK = "<think>", "</think>"
Reasoning = Literal["never", "possible", "open"]  # open: the prompt has ended with THINK


@dataclass(frozen=True)
class ReplyForm:
    starts_text: bool = False  # it continues no text, so the tokenizer may drop its first space
    reasoning: Reasoning = "never"
    tags: tuple[str, ...] = ()  # stay in the text even if they are special tokens
    # In place of a structured answer the model may call tools: after this tag, or in this form.
    call_opening: str | None = None
    call_schema: dict[str, Any] | None = None


PLAIN = ReplyForm()
