"""Structured output: which tokens a request's grammar allows next, from llguidance."""

import json
import threading
from functools import lru_cache
from typing import Any

import numpy as np

from jaxbatch.engine.detokenizer import TokenBytes
from jaxbatch.engine.text import Tokenizer
from jaxbatch.engine.transcript import Transcript
from jaxbatch.errors import InputError
from jaxbatch.plan import Chunk, Request
from jaxbatch.trees import children

# Given free whitespace, a model can go on writing it for good. A schema's "x-guidance" wins.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_CACHED = 64


class Grammars:
    """Any thread may compile one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: frozenset[int]) -> None:
        self.eos, self.mask_size = eos, -(-vocab_size // 8)
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary: Any = None
        self._lock = threading.Lock()
        self._compiled = lru_cache(_MOST_CACHED)(self._compile)

    def check(self, structure: dict[str, Any]) -> None:
        self._compiled(json.dumps(structure))

    def matcher(self, structure: dict[str, Any]) -> Any:
        """At the start of an output."""
        return self._compiled(json.dumps(structure)).deep_copy()

    def _compile(self, structure: str) -> Any:
        from llguidance import LLMatcher

        ((kind, value),) = json.loads(structure).items()
        try:
            if kind == "json":
                grammar = LLMatcher.grammar_from_json_schema(value, defaults=_JSON_STYLE)
            elif kind == "regex":
                grammar = LLMatcher.grammar_from_regex(value)
            else:
                choices = (json.dumps(choice, ensure_ascii=False) for choice in value)
                grammar = LLMatcher.grammar_from_lark(f"start: {' | '.join(choices)}")
        except ValueError as error:
            raise _refusal(str(error)) from None
        matcher = LLMatcher(self._load_vocabulary(), grammar, log_level=0)
        matcher.compute_bitmask()  # which finds a grammar that allows nothing
        if matcher.is_error():
            raise _refusal(matcher.get_error())
        return matcher

    def _load_vocabulary(self) -> Any:
        """It takes about a second, so not before it is needed."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._vocabulary is None:
                if not self.eos:
                    raise _refusal("the model has no EOS token with which to end the output")
                tokenizer, eos = self._tokenizer, sorted(self.eos)
                size = max(self._vocab_size, len(tokenizer.inner))
                try:
                    read = LLTokenizer(tokenizer.as_json(), size, eos)
                except ValueError as error:
                    raise _refusal(f"llguidance cannot read the tokenizer: {error}") from None
                self._vocabulary = LLTokenizer(
                    TokenizerWrapper(_Spellings(read, tokenizer)), size, eos
                )
            return self._vocabulary


class _Spellings:
    """llguidance alone takes an added token such as <think> for a special one. And where a grammar
    spells a special token, it demands that token and then refuses it."""

    bos_token_id = None

    def __init__(self, read: Any, tokenizer: Tokenizer) -> None:
        self._read, self._special = read, tokenizer.special_ids
        self.eos_token_id, self.special_token_ids = read.eos_token, sorted(self._special)
        self.tokens = [read.decode_bytes([token]) for token in range(len(tokenizer.inner))]

    def __call__(self, text: bytes) -> list[int]:
        tokens: list[int] = []
        for token in self._read.tokenize_bytes(text):
            special = token in self._special
            tokens += (
                self._read.greedy_tokenize(self.tokens[token].decode()) if special else [token]
            )
        return tokens


class StructuredTranscript(Transcript):
    """Once its output is complete, a sample is allowed nothing but EOS."""

    def __init__(
        self, request: Request, text: str | None, token_bytes: TokenBytes | None, grammars: Grammars
    ) -> None:
        super().__init__(request, text, token_bytes)
        self._grammars = grammars
        self._matchers: dict[int, tuple[Any, int]] = {}  # by sample, with the tokens consumed

    def allowed(self, chunk: Chunk) -> np.ndarray:
        """See `Chunk.allowed`. Every earlier token of the chunk's sample has been recorded."""
        matcher, grammars = self._caught_up(chunk.sample_index), self._grammars
        masks = np.zeros((chunk.num_rows, grammars.mask_size), np.uint8)

        def fill(node: int) -> None:
            masks[node] = np.frombuffer(matcher.compute_bitmask(), np.uint8, grammars.mask_size)
            for child in children(chunk.tree)[node]:
                token = chunk.drafts[child - 1]
                if masks[node, token // 8] >> token % 8 & 1 and token not in grammars.eos:
                    matcher.consume_token(token)
                    fill(child)
                    matcher.rollback(1)

        fill(0)
        if matcher.is_error():
            raise _refusal(matcher.get_error())
        return masks

    def release(self) -> None:
        self._matchers.clear()

    def _caught_up(self, index: int) -> Any:
        if index not in self._matchers:
            structure = self.request.params.structured_outputs or {}
            self._matchers[index] = self._grammars.matcher(structure), 0
        (matcher, consumed), tokens = self._matchers[index], self.samples[index].tokens
        matcher.consume_tokens(tokens[consumed:])
        self._matchers[index] = matcher, len(tokens)
        return matcher


def _refusal(reason: str) -> InputError:
    # After the reason, llguidance lists its state and the whole grammar.
    return InputError(
        f"structured_outputs cannot be followed: {reason.split('<state>')[0].strip():.500}"
    )
