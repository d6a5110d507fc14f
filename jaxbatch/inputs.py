"""The forms of a prompt, beside plain text and a list of token ids."""

from typing import NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]  # only prompts with the same salt share the prefix cache


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # comes back in the result
    cache_salt: NotRequired[str]
