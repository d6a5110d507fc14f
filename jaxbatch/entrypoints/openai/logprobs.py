"""Logprobs in OpenAI's two shapes, and in vLLM's for prompts."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from jaxbatch.engine.output.detokenizer import TokenBytes
from jaxbatch.outputs import Logprob

Entry = dict[int, Logprob]
_LOWEST = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class Speller:
    token_bytes: TokenBytes | None
    as_ids: bool

    def bytes_of(self, token: int) -> bytes:
        return b"" if self.token_bytes is None else self.token_bytes[token]

    def is_special(self, token: int) -> bool:
        return self.token_bytes is not None and token in self.token_bytes.special_ids

    def spell(self, token: int) -> str:
        if self.as_ids or self.token_bytes is None:
            return f"token_id:{token}"
        try:
            return self.token_bytes[token].decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.token_bytes[token])


def chat_logprobs(
    speller: Speller, tokens: list[int], entries: list[Entry], num_top: int | None
) -> dict[str, Any]:
    def describe(token: int, entry: Entry) -> dict[str, Any]:
        return {
            "token": speller.spell(token),
            "logprob": _finite(entry[token]),
            "bytes": list(speller.bytes_of(token)),
        }

    content = [
        describe(token, entry)
        | {"top_logprobs": [describe(other, entry) for other in _ranked(entry)[:num_top]]}
        for token, entry in zip(tokens, entries)
    ]
    return {"content": content}


def completion_logprobs(
    speller: Speller, tokens: list[int], entries: Sequence[Entry | None], offsets: list[int]
) -> dict[str, Any]:
    def top(entry: Entry) -> dict[str, float]:
        spelt: dict[str, float] = {}
        for token in _ranked(entry):  # of two tokens with one spelling, the likelier counts
            spelt.setdefault(speller.spell(token), _finite(entry[token]))
        return spelt

    return {
        "tokens": [speller.spell(token) for token in tokens],
        "token_logprobs": [entry and _finite(entry[t]) for t, entry in zip(tokens, entries)],
        "top_logprobs": [entry and top(entry) for entry in entries],
        "text_offset": offsets,
    }


def prompt_logprobs(
    tokens: Sequence[int], entries: Sequence[Entry | None], num_top: int
) -> list[dict[str, Any] | None]:
    """The field `prompt_logprobs` of a response, in vLLM's shape."""

    def describe(token: int, entry: Entry) -> dict[str, Any]:
        return {
            str(other): asdict(logprob) | {"logprob": _finite(logprob)}
            for other, logprob in trimmed(entry, token, num_top).items()
        }

    return [describe(token, entry) if entry else None for token, entry in zip(tokens, entries)]


def trimmed(entry: Entry, token: int, num_top: int) -> Entry:
    """Keeps the token itself and the `num_top` likeliest tokens, or all of them for -1."""
    return {t: x for t, x in entry.items() if t == token or num_top < 0 or x.rank <= num_top}


class Offsets:
    """Where each token begins in a choice's text, in characters."""

    def __init__(self, speller: Speller, skip_special: bool) -> None:
        self._speller, self._skip_special = speller, skip_special
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at = 0

    def of_prompt(self, tokens: Iterable[int], text: str) -> list[int]:
        """A tokenizer may have added a first token, or a first space, that the text lacks."""
        offsets, at = [], 0
        for token in tokens:
            offsets.append(at)
            piece = self._utf8.decode(self._speller.bytes_of(token))
            if not text.startswith(piece, at):
                piece = "" if self._speller.is_special(token) else piece.removeprefix(" ")
            at = min(at + len(piece), len(text))
        self._utf8.reset()
        self._at = len(text)
        return offsets

    def of_output(self, tokens: Iterable[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._at)
            if not (self._skip_special and self._speller.is_special(token)):
                self._at += len(self._utf8.decode(self._speller.bytes_of(token)))
        return offsets


def _ranked(entry: Entry) -> list[int]:
    return sorted(entry, key=lambda token: -entry[token].logprob)


def _finite(logprob: Logprob) -> float:
    return max(_LOWEST, logprob.logprob)
