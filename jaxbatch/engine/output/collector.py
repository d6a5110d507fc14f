"""What a request has produced so far, and the rules that end a sample."""

import math
from dataclasses import dataclass, field

from jaxbatch.engine.output.detokenizer import Detokenizer, TextRules
from jaxbatch.engine.structured_output.masks import Constraint
from jaxbatch.errors import RequestFailed
from jaxbatch.outputs import CompletionOutput, FinishReason, Logprob, RequestOutput
from jaxbatch.records import NOT_FINITE, ChunkResult, Request, Scores


@dataclass(slots=True)
class Sample:
    detokenizer: Detokenizer | None
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)  # by token; a result's text is at its first
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    tail: str = ""  # the text released at the end
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None

    def finish(self, reason: FinishReason, stop_reason: str | int | None = None) -> None:
        self.finish_reason, self.stop_reason = reason, stop_reason
        self.tail = self.detokenizer.flush() if self.detokenizer else ""


class Transcript:
    def __init__(
        self,
        request: Request,
        text: str | None = None,
        rules: TextRules | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        """Without `rules`, the samples have no text."""
        self.request, self._text, self._rules, self.constraint = request, text, rules, constraint
        n = request.params.n
        self.samples = [Sample(Detokenizer(rules) if rules else None) for _ in range(n)]
        self.num_cached_tokens: int | None = None  # known from the first result on
        self._prompt_logprobs: list[dict[int, Logprob] | None] = [None]

    def record(self, index: int, result: ChunkResult) -> bool:
        """Add a chunk's result to an unfinished sample. True if that ends the sample."""
        request, params = self.request, self.request.params
        for scores in result.prompt_scores:
            target = request.prompt[len(self._prompt_logprobs)]
            self._prompt_logprobs.append(self._entry(target, scores, params.prompt_logprobs or 0))
        sample, tokens = self.samples[index], result.tokens
        before, failed = len(sample.tokens), NOT_FINITE in tokens
        tokens = tokens[: tokens.index(NOT_FINITE)] if failed else tokens
        self._add(sample, tokens[: request.max_tokens - before])
        if failed and sample.finish_reason is None:
            raise not_finite()
        if params.logprobs is not None:
            for token, scores in zip(sample.tokens[before:], result.scores):
                sample.logprobs.append(self._entry(token, scores, params.logprobs))
        if self.constraint and sample.finish_reason:
            self.constraint.release(index)
        return sample.finish_reason is not None

    def release(self) -> None:
        """The request has ended. Drop what its results do not need."""
        if self.constraint:
            self.constraint.release()
        self.constraint = None

    def completion(self, index: int, start: int = 0) -> CompletionOutput:
        """A sample from its token `start` on."""
        sample = self.samples[index]
        return CompletionOutput(
            index,
            "".join(sample.pieces[start:]) + sample.tail,
            sample.tokens[start:],
            None if self.request.params.logprobs is None else sample.logprobs[start:],
            sample.finish_reason,
            sample.stop_reason,
        )

    def output(self) -> RequestOutput:
        request = self.request
        return RequestOutput(
            str(request.id),
            self._text,
            list(request.prompt),
            None if request.params.prompt_logprobs is None else list(self._prompt_logprobs),
            [self.completion(index) for index in range(len(self.samples))],
            num_cached_tokens=self.num_cached_tokens or 0,
        )

    def _add(self, sample: Sample, tokens: list[int]) -> None:
        """Up to the first that ends the sample."""
        request, params, stops = self.request, self.request.params, self.request.stop_token_ids
        end = len(tokens)
        if not stops.isdisjoint(tokens):
            end = next(index for index, token in enumerate(tokens) if token in stops)
        shown = tokens[: end + params.include_stop_str_in_output]
        if sample.detokenizer and shown:
            early = params.min_tokens - len(sample.tokens)
            text, count, stop = sample.detokenizer.add_all(shown, early)
            sample.pieces += [text] + [""] * (count - 1)
            if stop is not None:
                sample.tokens += tokens[:count]
                return sample.finish("stop", stop)
        sample.tokens += tokens[: end + 1]
        if end < len(tokens):
            sample.finish("stop", tokens[end] if tokens[end] in params.stop_token_ids else None)
        elif len(sample.tokens) == request.max_tokens:
            sample.finish("length")

    def _entry(self, token: int, scores: Scores, num_top: int) -> dict[int, Logprob]:
        if math.isnan(scores.logprob):
            raise not_finite()
        entry = {token: Logprob(scores.logprob, scores.rank, self._spell(token))}
        for rank, (other, logprob) in enumerate(zip(scores.top_ids[:num_top], scores.top_logprobs)):
            if other != token and logprob > -math.inf:
                entry[other] = Logprob(logprob, rank + 1, self._spell(other))
        return entry

    def _spell(self, token: int) -> str | None:
        if self._rules is None:
            return None
        return self._rules.token_bytes[token].decode(errors="replace")


def not_finite() -> RequestFailed:
    return RequestFailed(
        "the model's logits hold NaN or have overflowed for this request: "
        "check the weights and the config"
    )
