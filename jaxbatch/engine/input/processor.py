"""Checks a caller's prompt and parameters against the model, and makes a `Request` of them."""

import hashlib
import json
import operator
import threading
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jaxbatch.engine.input.tokenizer import Tokenizer
from jaxbatch.engine.reply_form import PLAIN, ReplyForm
from jaxbatch.engine.structured_output.masks import Allowed, Constraints
from jaxbatch.errors import ContextOverflow, InputError
from jaxbatch.records import Adapter, Capacity, Request
from jaxbatch.sampling_params import BeamSearchParams, SamplingParams
from jaxbatch.scheduler.sequence import pages_needed
from jaxbatch.vllm_arguments import without_vllm_arguments

_PROMPT_KEYS = frozenset(("prompt", "prompt_token_ids", "cache_salt"))
_TEXT = str | None
_DEFAULTS = vars(SamplingParams())


@dataclass(slots=True)
class CheckedParams:
    """Sampling parameters that have been checked. Any number of prompts can share them."""

    params: SamplingParams
    stop_token_ids: frozenset[int]
    form: ReplyForm
    allowed: Allowed | None
    warnings: tuple[str, ...]


@dataclass(slots=True)
class CheckedRequest(CheckedParams):
    """Those parameters with a checked prompt. The request has no id yet."""

    text: str | None
    prompt: tuple[int, ...]
    max_tokens: int
    cache_salt: str
    wave_size: int | None
    length_penalty: float | None = None
    adapter: Adapter | None = None

    def numbered(self, number: int, engine_seed: int) -> Request:
        seed = self.params.seed
        if seed is None:
            digest = hashlib.sha256(f"{engine_seed:x} {number}".encode()).digest()
            seed = int.from_bytes(digest[:16])
        return Request(
            number,
            self.prompt,
            self.params,
            seed,
            self.max_tokens,
            self.stop_token_ids,
            length_penalty=self.length_penalty,
            cache_salt=self.cache_salt,
            wave_size=self.wave_size,
            adapter=self.adapter,
        )


def fingerprint(requests: list[CheckedRequest]) -> str:
    digest = hashlib.sha256()
    for request in requests:
        params = json.dumps([request.params.model_dump(), request.cache_salt], sort_keys=True)
        digest.update(f"{request.prompt} {params} {request.length_penalty}".encode())
        if adapter := request.adapter:  # its path may differ between hosts
            digest.update(f"{adapter.request.lora_name!r} {adapter.request.lora_int_id}".encode())
    return digest.hexdigest()


@dataclass(frozen=True)
class InputProcessor:
    capacity: Capacity
    vocab_size: int
    max_logprobs: int
    eos_token_ids: frozenset[int]
    tokenizer: Tokenizer | None
    constraints: Constraints

    def check(self, prompt: Any, params: Any) -> CheckedRequest:
        return self.check_prompt(prompt, self.check_params(params))

    def check_params(
        self, params: Any, form: ReplyForm = PLAIN, abandoned: threading.Event | None = None
    ) -> CheckedParams:
        """A grammar can take seconds to compile. Setting `abandoned` stops that."""
        if not isinstance(params, SamplingParams):
            raise InputError(f"expected SamplingParams, not {params!r:.80}")
        # A copy, since the caller may go on to change theirs. Defaults need no second check.
        values = {k: v for k, v in vars(params).items() if v is not _DEFAULTS.get(k, ...)}
        for name in ("logprobs", "prompt_logprobs"):
            if values.get(name):
                values[name] = self._count(name, values[name])
        params = SamplingParams(**values)
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            if ids := getattr(params, name):
                self.check_ids(name, ids)
        if params.stop or params.bad_words:
            self.require_tokenizer("stop strings" if params.stop else "bad_words")
        if params.structured_outputs:
            self.require_tokenizer("structured_outputs")
        allowed = self.constraints.allowed(params, form)
        warnings: tuple[str, ...] = ()
        if allowed and allowed.spec:
            assert self.constraints.grammars is not None
            grammar = self.constraints.grammars.get(allowed.spec, abandoned)
            allowed = allowed._replace(kept=grammar if grammar.slow else None)
            if keywords := ", ".join(grammar.unenforced):
                warnings = (f"these keywords of the schema are not enforced: {keywords:.500}",)
        stops = frozenset(params.stop_token_ids)
        if not params.ignore_eos:
            stops |= self.eos_token_ids
        if params.min_tokens and len(stops) == self.vocab_size:
            raise InputError("min_tokens bans the stop tokens, which are every token: list fewer")
        return CheckedParams(params, stops, form, allowed, warnings)

    def check_prompt(self, prompt: Any, checked: CheckedParams) -> CheckedRequest:
        params, prompt = checked.params, _as_mapping(prompt)
        tokens = self._tokens(prompt, params)
        max_tokens = self._max_tokens(len(tokens), params)
        wave_size = self._wave_size(len(tokens), max_tokens, params.n)
        return CheckedRequest(
            params,
            checked.stop_token_ids,
            checked.form,
            checked.allowed,
            checked.warnings,
            prompt.get("prompt"),
            tokens,
            max_tokens,
            prompt.get("cache_salt") or "",
            wave_size if wave_size < params.n else None,
        )

    def check_search(self, prompt: Any, params: Any) -> CheckedRequest:
        if not isinstance(params, BeamSearchParams):
            raise InputError(f"expected BeamSearchParams, not {params!r:.80}")
        width, most = params.beam_width, self.capacity.max_num_seqs
        if width > most:
            raise InputError(f"beam_width={width} exceeds max_num_seqs={most}: raise the latter")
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
        request = self.check(prompt, sampling)
        if request.wave_size:  # beams cannot run as waves
            raise self._too_large(len(request.prompt), request.max_tokens, width)
        return replace(request, length_penalty=params.length_penalty)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(f"{purpose} need a tokenizer, but skip_tokenizer_init=True")
        return self.tokenizer

    def check_ids(self, where: str, ids: Any) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise InputError(
                    f"token id {token} in {where} is outside the vocabulary: "
                    f"ids run from 0 to {self.vocab_size - 1}"
                )

    def _count(self, name: str, asked: int) -> int:
        """How many logprobs the option `name` asks for, of those that there are."""
        if (count := self.vocab_size if asked == -1 else asked) > self.max_logprobs:
            remedy = "set the latter to -1" if asked == -1 else "raise the latter"
            raise InputError(f"{name}={asked} exceeds max_logprobs={self.max_logprobs}: {remedy}")
        return min(count, self.vocab_size)

    def _tokens(self, prompt: Mapping[str, Any], params: SamplingParams) -> tuple[int, ...]:
        text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        kept, limit = params.truncate_prompt_tokens, self.capacity.max_model_len
        if ids is None and text:
            ids = self.require_tokenizer("text prompts").encode(text, truncated=bool(kept))
        try:
            ids = ids.tolist() if hasattr(ids, "tolist") else ids  # type: ignore[union-attr]
            tokens = tuple(map(operator.index, () if ids is None else ids))
        except TypeError:
            raise InputError(f"prompt_token_ids must be integers, not {ids!r:.80}") from None
        if not tokens:
            raise InputError("the prompt is empty: give at least one token")
        if kept == -1 and (kept := limit - (params.max_tokens or 1)) < 1:
            raise InputError(
                f"truncate_prompt_tokens=-1 leaves no prompt beside max_tokens={params.max_tokens} "
                f"in max_model_len={limit}: lower max_tokens"
            )
        if kept:
            tokens = tokens[-kept:]
        # A prompt that is scored may fill the context. Its one output token is never computed.
        if len(tokens) > limit - (params.prompt_logprobs is None):
            raise ContextOverflow.of(limit, f"{len(tokens)} tokens")
        self.check_ids("the prompt", tokens)
        return tokens

    def _max_tokens(self, length: int, params: SamplingParams) -> int:
        room = max(self.capacity.max_model_len - length, 1)
        if params.max_tokens is not None:
            return min(params.max_tokens, room)
        at_once = params.n if params.n <= self.capacity.max_num_seqs else 1
        fitting = bisect_right(
            range(1, room + 1),
            self.capacity.num_pages,
            key=lambda max_tokens: self._pages(length, max_tokens, at_once),
        )
        return min(max(fitting, params.min_tokens, 1), room)

    def _wave_size(self, length: int, max_tokens: int, n: int) -> int:
        """The most samples for which there are rows and pages at the same time."""
        capacity, pages = self.capacity, partial(self._pages, length, max_tokens)
        fitting = min(n, capacity.max_num_seqs)
        if pages(fitting) > capacity.num_pages:
            fitting = bisect_right(range(1, fitting), capacity.num_pages, key=pages)
        if not fitting:
            raise self._too_large(length, max_tokens, 1)
        # A sequence holds no more window pages than ordinary ones, nor than span its window.
        if capacity.window and pages(fitting) > capacity.num_window_pages:
            return min(fitting, capacity.num_window_pages // capacity.window_span)
        return fitting

    def _pages(self, length: int, max_tokens: int, count: int) -> int:
        """The last token is sampled but never computed."""
        return pages_needed(length, [length + max_tokens - 1] * count, self.capacity.page_size)

    def _too_large(self, length: int, max_tokens: int, count: int) -> InputError:
        if self._pages(length, max_tokens, count) <= self.capacity.num_pages:
            return InputError(
                f"the windows of {count} beams need {count * self.capacity.window_span} pages, but "
                f"their pool has {self.capacity.num_window_pages}: lower beam_width"
            )
        return InputError(
            f"the request needs {self._pages(length, max_tokens, count)} pages of "
            f"{self.capacity.page_size} tokens, but the pool has {self.capacity.num_pages}: "
            "shorten the prompt, lower max_tokens, or raise num_pages"
        )


def _as_mapping(prompt: Any) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list | tuple) or hasattr(prompt, "tolist"):
        return {"prompt_token_ids": prompt}
    own = prompt if isinstance(prompt, Mapping) else {}
    if not _PROMPT_KEYS.issuperset(own):
        own = without_vllm_arguments("request", own)
    has_texts = isinstance(own.get("prompt"), _TEXT) and isinstance(own.get("cache_salt"), _TEXT)
    if not (own and has_texts and _PROMPT_KEYS.issuperset(own)):
        raise InputError(
            f"a prompt must be a string or {{'prompt_token_ids': [...]}}, not {prompt!r:.80}"
        )
    return own
