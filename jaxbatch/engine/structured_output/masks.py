"""The masks of a step: for each token that is sampled, a bit for each token that it may be."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from jaxbatch.engine.input.tokenizer import Tokenizer
from jaxbatch.engine.reply_form import ReplyForm
from jaxbatch.engine.structured_output.grammars import Grammar, Grammars, spec_of
from jaxbatch.engine.structured_output.sandbox import Query
from jaxbatch.errors import InputError
from jaxbatch.records import Chunk
from jaxbatch.sampling_params import SamplingParams
from jaxbatch.trees import paths

_SAMPLE_NUMBERS = count()


class TokenRules:
    """`allowed_token_ids`, and `bad_words` as lists of tokens, whose last may not be sampled."""

    def __init__(
        self, vocab_size: int, allowed: Sequence[int] | None, words: Iterable[list[int]]
    ) -> None:
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *before, last in words:
            if last < vocab_size:
                self._banned_after[tuple(before)].append(last)
        always = np.full(vocab_size, allowed is None)
        always[list(allowed or ())] = True
        always[self._banned_after.pop((), [])] = False
        self._mask = np.packbits(always, bitorder="little")
        self._lengths = sorted({len(before) for before in self._banned_after})

    def masks(self, output: list[int], chunk: Chunk) -> np.ndarray:
        masks = np.tile(self._mask, (chunk.num_sampled, 1))
        if not self._lengths:
            return masks
        for mask, path in zip(masks, paths(chunk.tree)):
            recent = (*output[-self._lengths[-1] :], *(chunk.drafts[node - 1] for node in path))
            for length in self._lengths:
                for token in self._banned_after.get(recent[-length:], ()):
                    mask[token // 8] &= 255 ^ 1 << token % 8
        return masks


class Allowed(NamedTuple):
    """What the requests with the same parameters share."""

    rules: TokenRules | None
    spec: str  # of the grammar, or empty
    kept: Grammar | None = None  # one that would hold up a step, if it had to be compiled again


@dataclass
class _Matcher:
    """A sample's place in a grammar. The matcher itself is in the grammar's process."""

    grammar: Grammar
    number: int
    num_consumed: int = 0


class Constraint:
    """What one request allows. Once a grammar's text is complete, that is nothing but EOS."""

    def __init__(self, allowed: Allowed, grammars: Grammars | None) -> None:
        self.rules, self._spec, self._kept = allowed
        self.has_grammar, self._grammars = bool(self._spec), grammars
        self._matchers: dict[int, _Matcher] = {}  # by sample

    def query(self, index: int, output: list[int], chunk: Chunk) -> tuple[Grammar, Query]:
        matcher = self._matchers.get(index)
        if matcher is None or not matcher.grammar.alive:
            assert self._grammars is not None
            if (grammar := self._grammars.get(self._spec, urgent=True)).has_died():  # while idle
                grammar = self._grammars.get(self._spec, urgent=True)
            matcher = self._matchers[index] = _Matcher(grammar, next(_SAMPLE_NUMBERS))
        new, matcher.num_consumed = output[matcher.num_consumed :], len(output)
        return matcher.grammar, Query(matcher.number, new, chunk.tree, tuple(chunk.drafts))

    def release(self, index: int | None = None) -> None:
        """Frees the matcher of a sample that has ended or, without an index, of all samples."""
        for each in list(self._matchers) if index is None else [index]:
            if matcher := self._matchers.pop(each, None):
                matcher.grammar.ended.append(matcher.number)


class Constraints:
    """Makes the constraints of an engine's requests."""

    def __init__(self, vocab_size: int, tokenizer: Tokenizer | None, eos: frozenset[int]) -> None:
        self.grammars = Grammars(tokenizer, vocab_size, eos) if tokenizer else None

        @lru_cache(16)  # many requests have the same
        def rules(allowed: tuple[int, ...], words: tuple[str, ...]) -> TokenRules:
            texts = (space + (word.lstrip() or word) for word in words for space in ("", " "))
            spelt = [tokenizer.encode(text, False) for text in texts] if tokenizer else []
            return TokenRules(vocab_size, allowed or None, filter(None, spelt))

        self._rules = rules

    def allowed(self, params: SamplingParams, form: ReplyForm) -> Allowed | None:
        if not params.is_constrained:
            return None
        tokens, words = tuple(params.allowed_token_ids or ()), tuple(params.bad_words)
        spec = spec_of(params.structured_outputs, form) if params.structured_outputs else ""
        return Allowed(self._rules(tokens, words) if tokens or words else None, spec)


class Masked(NamedTuple):
    """A chunk that samples under a constraint."""

    constraint: Constraint
    sample_index: int
    output: list[int]  # all of the sample's tokens so far
    chunk: Chunk


def make_masks(wanted: list[Masked]) -> list[np.ndarray | Exception]:
    """Gives each chunk's `Chunk.allowed`, or the error with which its request must end."""
    by_grammar = _grammar_masks({i: w for i, w in enumerate(wanted) if w.constraint.has_grammar})
    return [_with_rules(each, by_grammar.get(place)) for place, each in enumerate(wanted)]


def _with_rules(wanted: Masked, found: np.ndarray | Exception | None) -> np.ndarray | Exception:
    if isinstance(found, Exception):
        return found
    masks = found
    if rules := wanted.constraint.rules:
        masks = rules.masks(wanted.output, wanted.chunk) & (255 if found is None else found)
    assert masks is not None
    if not masks[0].any():
        return InputError(
            "structured_outputs, allowed_token_ids and bad_words together allow no next token"
        )
    return masks


def _grammar_masks(pending: dict[int, Masked]) -> dict[int, np.ndarray | Exception]:
    """All grammars work at once. If a process dies, its other samples go on in a new one."""
    found: dict[int, np.ndarray | Exception] = {}
    while pending:
        queries: dict[Grammar, dict[int, Query]] = defaultdict(dict)
        for place, (constraint, index, output, chunk) in pending.items():
            try:
                grammar, query = constraint.query(index, output, chunk)
                queries[grammar][place] = query
            except Exception as error:
                found[place] = error
        for grammar, own in queries.items():
            grammar.ask(list(own.values()))
        for grammar, own in queries.items():
            for place, query in own.items():
                if not grammar.alive:
                    break
                try:
                    masks = np.frombuffer(grammar.answer(), np.uint8)
                    found[place] = masks.reshape(len(query.tree) + 1, -1)
                except InputError as error:
                    found[place] = error
        pending = {place: each for place, each in pending.items() if place not in found}
    return found
