"""Text out: tokens to text, a token at a time, up to a stop string."""

import codecs
import re

from jaxbatch.engine.input.tokenizer import Tokenizer
from jaxbatch.engine.output.stop_strings import StopFinder, Stops
from jaxbatch.engine.reply_form import PLAIN, ReplyForm
from jaxbatch.sampling_params import SamplingParams


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest from U+0100 up."""
    printable = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
    others = [b for b in range(256) if b not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_ALPHABET = _byte_level_alphabet()
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenBytes(dict[int, bytes]):
    """The bytes that each token adds to a text, worked out on first use."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.special_ids, self.tokenizer = tokenizer.special_ids, tokenizer
        # Decoded after another token, since some decoders strip a text's leading space.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)

    def __missing__(self, token: int) -> bytes:
        spelling, decode = self.tokenizer.spelling(token), self.tokenizer.decode
        if spelling is None:  # the model's vocabulary is padded beyond the tokenizer's
            spelling = text = ""
        else:
            text = decode([*self._anchor, token])[len(decode(self._anchor)) :]
        self[token] = text.encode()
        if "\ufffd" in text:  # part of a character
            if byte := _BYTE_TOKEN.fullmatch(spelling):
                self[token] = bytes.fromhex(byte[1])
            elif all(letter in _ALPHABET for letter in spelling):
                self[token] = bytes(_ALPHABET[letter] for letter in spelling)
        return self[token]

    def at_start(self, token: int) -> bytes:
        """As a text's first token."""
        keeps_space = self.tokenizer.decode([token]).startswith(" ")
        return self[token] if keeps_space else self[token].removeprefix(b" ")


class TextRules:
    """What the samples of a request have in common."""

    def __init__(
        self, token_bytes: TokenBytes, params: SamplingParams, form: ReplyForm = PLAIN
    ) -> None:
        tokenizer, self.token_bytes = token_bytes.tokenizer, token_bytes
        self.skipped = token_bytes.special_ids if params.skip_special_tokens else set()
        if form.tags:
            self.skipped = self.skipped - {tokenizer.special_by_text.get(t) for t in form.tags}
        self.stops = Stops(params, form, tokenizer, self.skipped) if params.stop else None
        # A grammar has matched the first space too.
        self.starts_text = form.starts_text and not params.structured_outputs
        spaced = params.skip_special_tokens or params.spaces_between_special_tokens
        self.unspaced = {} if spaced else tokenizer.added_texts


class Detokenizer:
    """One sequence's text. It holds back half a character, and what may become a stop string."""

    def __init__(self, rules: TextRules) -> None:
        self._rules, self._at_start, self._last = rules, rules.starts_text, -1
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._finder = rules.stops and StopFinder(rules.stops)

    def add_all(self, tokens: list[int], early: int) -> tuple[str, int, str | None]:
        """As `add`, up to a stop string, which the `early` first tokens cannot complete. Also
        returns how many tokens that takes."""
        rules = self._rules
        if not (self._finder or self._at_start or rules.unspaced):
            spelt = [rules.token_bytes[token] for token in tokens if token not in rules.skipped]
            return self._utf8.decode(b"".join(spelt)), len(tokens), None
        text = ""
        for count, token in enumerate(tokens, 1):
            piece, stop = self.add(token, count > early)
            text += piece
            if stop is not None:
                return text, count, stop
        return text, len(tokens), None

    def add(self, token: int, may_stop: bool) -> tuple[str, str | None]:
        """The text that the token releases, and the stop string that it completes, if any."""
        rules = self._rules
        if token not in rules.skipped:
            new = self._utf8.decode(self._spell(token))
        elif not (new := rules.stops.stand_ins.get(token, "") if rules.stops else ""):
            return "", None
        if not self._finder:
            return new, None
        text, stop = self._finder.add(new, may_stop)
        if stop is not None:
            self._utf8.reset()
        return text, stop

    def flush(self) -> str:
        """What is still held, at the sequence's end."""
        held = self._finder.flush() if self._finder else ""
        return held + self._utf8.decode(b"", final=True)

    def _spell(self, token: int) -> bytes:
        rules, last, self._last = self._rules, self._last, token
        if self._at_start:
            self._at_start = False
            return rules.token_bytes.at_start(token)
        if token in rules.unspaced and last in rules.unspaced:
            return rules.unspaced[token].encode()
        return rules.token_bytes[token]
