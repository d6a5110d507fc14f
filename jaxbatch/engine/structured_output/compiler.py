"""Calls llguidance. Only the processes of `sandbox` do so, since it can crash."""

import json
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper, grammar_from

from jaxbatch.engine.reply_form import ThinkTags
from jaxbatch.engine.structured_output.sandbox import Query, Vocabulary
from jaxbatch.engine.structured_output.schemas import rewrite_schema
from jaxbatch.trees import children

# Given free whitespace, a model can go on writing it for good. A schema's "x-guidance" wins.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}
_MANY_CHOICES = 256  # more than so many are one terminal, since the parser's rows are limited


class Compiler:
    """Each method raises ValueError for what llguidance refuses."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        text, count, self._size, self._eos, special_ids = vocabulary
        size = max(self._size, count)
        spellings = _Spellings(LLTokenizer(text, size, self._eos), count, special_ids)
        self._tokenizer = LLTokenizer(TokenizerWrapper(spellings), size, self._eos)
        self._special = {spellings.tokens[i].decode(errors="replace"): i for i in special_ids}

    def compile(self, spec: dict[str, Any]) -> tuple[LLMatcher, list[str]]:
        """A matcher at the start of an output, and the keywords that it does not enforce."""
        grammar, unenforced = _answer(spec["structure"])
        if spec["reasoning"] != "never" or spec["call_opening"] or spec["call_schema"]:
            grammar = self._framed(grammar, spec)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        self._mask(matcher)
        if any("oneOf" in warning for warning in matcher.get_grammar_warnings()):
            unenforced.append("oneOf (more than one may fit)")
        return matcher, unenforced

    def masks(self, matcher: LLMatcher, query: Query) -> bytes:
        """See `Chunk.allowed`. The matcher is left after the query's new tokens."""
        rows = [bytes(-(-self._size // 8))] * (len(query.tree) + 1)

        def fill(node: int) -> None:
            rows[node] = self._mask(matcher)
            for child in children(query.tree)[node]:
                token = query.drafts[child - 1]
                if rows[node][token // 8] >> token % 8 & 1 and token not in self._eos:
                    matcher.consume_token(token)
                    fill(child)
                    matcher.rollback(1)

        matcher.consume_tokens(query.new_tokens)
        fill(0)
        return b"".join(rows)

    def _mask(self, matcher: LLMatcher) -> bytes:
        """As wide as the model's vocabulary, which may be padded beyond the tokenizer's."""
        mask, width = matcher.compute_bitmask(), -(-self._size // 8)
        if matcher.is_error():  # after the reason, it lists its state and the whole grammar
            raise ValueError(matcher.get_error().split("<state>")[0].strip())
        return mask[:width].ljust(width, b"\0")

    def _framed(self, answer: str, spec: dict[str, Any]) -> str:
        """Free reasoning, and then the answer or, if the model may call tools, free calls."""
        think, parts = ThinkTags(*spec["think"]), {"answer": answer}
        special = [tag for tag in spec["tags"] if tag in self._special]

        def spelt(tag: str) -> str:
            """A tag in the grammar's notation, where a special token goes by its id."""
            pieces = re.split(f"({'|'.join(map(re.escape, special)) or '(?!)'})", tag)
            return " ".join(
                f"<[{self._special[piece]}]>" if piece in special else json.dumps(piece)
                for piece in filter(None, pieces)
            )

        header = "" if spec["reasoning"] == "never" else think.answer_header
        ends = [f"{spelt(header)} @answer"]
        if opening := spec["call_opening"]:
            ends.append(f"{spelt(opening)} ({' | '.join(['/(?s:.+)/', *map(spelt, special)])})*")
        if spec["call_schema"]:
            parts["call"] = _answer({"json": spec["call_schema"]})[0]
            ends.append(f"{spelt(header)} @call")
        ends_at_token = think.closing.startswith(tuple(special))
        thought = f"/(?s:.*)/ {spelt(think.closing)}" if ends_at_token else "thought"
        thought += "" if header else r" /\n{1,2}/?"
        before = {"never": "", "open": thought, "possible": f"({spelt(think.opening)} {thought})?"}
        rules = [
            f"start: {before[spec['reasoning']]} ({' | '.join(ends)})",
            f"thought[lazy]: /(?s:.*)/ {json.dumps(think.closing)}",
        ]
        named = [json.loads(text)["grammars"][0] | {"name": name} for name, text in parts.items()]
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *named]})


def _answer(structure: dict[Any, Any]) -> tuple[str, list[str]]:
    ((kind, value),) = structure.items()
    if kind == "json":
        unenforced = rewrite_schema(value, _knows_format)
        return LLMatcher.grammar_from_json_schema(value, defaults=_JSON_STYLE), unenforced
    if kind == "choice":
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
        many = len(value) > _MANY_CHOICES
        kind, value = "lark", f"start: CHOICE\nCHOICE: {choices}" if many else f"start: {choices}"
    text = grammar_from(kind, value)
    return text if text[:1] == "{" else json.dumps({"grammars": [{"lark_grammar": text}]}), []


@cache
def _knows_format(name: str) -> bool:
    schema = {"type": "string", "format": name}
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))


class _Spellings:
    """llguidance alone takes an added token such as <think> for a special one. And where a grammar
    spells a special token, it demands that token and then refuses it."""

    bos_token_id = None

    def __init__(self, read: LLTokenizer, count: int, special_ids: Iterable[int]) -> None:
        self._read, self._special = read, set(special_ids)
        self.eos_token_id, self.special_token_ids = read.eos_token, sorted(self._special)
        self.tokens = [read.decode_bytes([token]) for token in range(count)]

    def __call__(self, text: bytes) -> list[int]:
        tokens: list[int] = []
        for token in self._read.tokenize_bytes(text):
            special = token in self._special
            tokens += (
                self._read.greedy_tokenize(self.tokens[token].decode()) if special else [token]
            )
        return tokens
