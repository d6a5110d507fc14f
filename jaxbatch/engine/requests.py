"""Checks a caller's prompt and parameters against the model, and makes a `Request` of them."""

import hashlib
import json
import operator
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxbatch.engine.grammars import Grammars
from jaxbatch.engine.text import Tokenizer
from jaxbatch.errors import InputError
from jaxbatch.plan import Capacity, Request
from jaxbatch.sampling_params import BeamSearchParams, SamplingParams
from jaxbatch.scheduler.groups import pages_needed


@dataclass(frozen=True)
class CheckedRequest:
    """A checked request that has no number yet."""

    text: str | None
    prompt: tuple[int, ...]
    params: SamplingParams
    max_tokens: int
    stop_token_ids: frozenset[int]
    length_penalty: float | None = None

    def numbered(self, number: int, engine_seed: int) -> Request:
        seed = self.params.seed
        if seed is None:
            seed = int.from_bytes(
                hashlib.sha256(f"{engine_seed:x} {number}".encode()).digest()[:16]
            )
        ends, penalty = (self.max_tokens, self.stop_token_ids), self.length_penalty
        on_host = penalty is not None or self.params.structured_outputs is not None
        return Request(number, self.prompt, self.params, seed, *ends, on_host, penalty)


def fingerprint(requests: list[CheckedRequest]) -> str:
    digest = hashlib.sha256()
    for request in requests:
        params = json.dumps(request.params.model_dump(), sort_keys=True)
        digest.update(f"{request.prompt} {params} {request.length_penalty}".encode())
    return digest.hexdigest()


@dataclass(frozen=True)
class RequestChecker:
    capacity: Capacity
    vocab_size: int
    max_logprobs: int
    eos_token_ids: frozenset[int]
    tokenizer: Tokenizer | None
    grammars: Grammars | None = None

    def check(self, prompt: Any, params: Any) -> CheckedRequest:
        if not isinstance(params, SamplingParams):
            raise InputError(f"expected SamplingParams, not {params!r:.80}")
        params = SamplingParams(**dict(params))  # the caller may go on to change theirs
        text, tokens = self._read_prompt(prompt)
        self._check_ids("stop_token_ids", params.stop_token_ids)
        self._check_ids("logit_bias", params.logit_bias or ())
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > self.max_logprobs:
                raise InputError(
                    f"{name}={count} exceeds max_logprobs={self.max_logprobs}: raise the latter"
                )
        if params.n > self.capacity.num_seats:
            raise InputError(
                f"n={params.n} exceeds max_num_seqs={self.capacity.num_seats}: raise the latter, "
                "or submit the prompt several times"
            )
        if params.stop:
            self.require_tokenizer("stop strings")
        if params.structured_outputs:
            self.require_tokenizer("structured_outputs")
            assert self.grammars is not None
            self.grammars.check(params.structured_outputs)
        stops = frozenset(params.stop_token_ids)
        if not params.ignore_eos:
            stops |= self.eos_token_ids
        if params.min_tokens and len(stops) == self.vocab_size:
            raise InputError("min_tokens bans the stop tokens, which are every token: list fewer")
        return CheckedRequest(text, tokens, params, self._max_tokens(len(tokens), params), stops)

    def check_search(self, prompt: Any, params: Any) -> CheckedRequest:
        if not isinstance(params, BeamSearchParams):
            raise InputError(f"expected BeamSearchParams, not {params!r:.80}")
        width, seats = params.beam_width, self.capacity.num_seats
        if width > seats:
            raise InputError(f"beam_width={width} exceeds max_num_seqs={seats}: raise the latter")
        # All the next beams may be one beam's children, and its EOS tokens may come before them.
        needed = width + (0 if params.ignore_eos else len(self.eos_token_ids))
        if needed > (limit := min(self.max_logprobs, self.vocab_size)):
            raise InputError(
                f"beam_width={width} needs the {needed} likeliest tokens of each beam, but only "
                f"{limit} are reported: raise max_logprobs, or lower beam_width"
            )
        sampling = SamplingParams(
            n=width,
            max_tokens=params.max_tokens,
            temperature=0,
            ignore_eos=params.ignore_eos,
            logprobs=needed,
        )
        return replace(self.check(prompt, sampling), length_penalty=params.length_penalty)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(f"{purpose} need a tokenizer, but skip_tokenizer_init=True")
        return self.tokenizer

    def _read_prompt(self, prompt: Any) -> tuple[str | None, tuple[int, ...]]:
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        if (
            not isinstance(prompt, Mapping)
            or not prompt
            or prompt.keys() - {"prompt", "prompt_token_ids"}
            or not isinstance(prompt.get("prompt", ""), str)
        ):
            raise InputError(
                f"a prompt must be a string or {{'prompt_token_ids': [...]}}, not {prompt!r:.80}"
            )
        text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        if ids is None:
            ids = self.require_tokenizer("text prompts").encode(text) if text else ()
        try:
            tokens = tuple(map(operator.index, ids.tolist() if hasattr(ids, "tolist") else ids))
        except TypeError:
            raise InputError(f"prompt_token_ids must be integers, not {ids!r:.80}") from None
        if not tokens:
            raise InputError("the prompt is empty: give at least one token")
        if len(tokens) >= self.capacity.max_model_len:
            raise InputError(
                f"a prompt of {len(tokens)} tokens leaves no room for output in "
                f"max_model_len={self.capacity.max_model_len}: shorten it"
            )
        self._check_ids("the prompt", tokens)
        return text, tokens

    def _check_ids(self, where: str, ids: Any) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise InputError(
                    f"token id {token} in {where} is outside the vocabulary: "
                    f"ids run from 0 to {self.vocab_size - 1}"
                )

    def _max_tokens(self, prompt_length: int, params: SamplingParams) -> int:
        capacity = self.capacity

        def pages(max_tokens: int) -> int:  # the last token is sampled but never computed
            lengths = [prompt_length + max_tokens - 1] * params.n
            return pages_needed(prompt_length, lengths, capacity.page_size)

        room = capacity.max_model_len - prompt_length
        if params.max_tokens is None:
            fitting = bisect_right(range(1, room + 1), capacity.num_pages, key=pages)
            max_tokens = min(max(fitting, params.min_tokens, 1), room)
        else:
            max_tokens = min(params.max_tokens, room)
        if pages(max_tokens) > capacity.num_pages:
            raise InputError(
                f"the request needs {pages(max_tokens)} pages of {capacity.page_size} tokens, but "
                f"the pool has {capacity.num_pages}: shorten the prompt, lower max_tokens or n, "
                "or raise num_pages"
            )
        return max_tokens
