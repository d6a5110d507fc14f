"""The records that pass between the scheduler and the runtime."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from jaxbatch.sampling_params import SamplingParams

ON_DEVICE = -1
"""Stands for the token that a seat sampled last, while the host has not read it."""


@dataclass(frozen=True, slots=True)
class Capacity:
    """What the runtime has room for. Seats and pages are those of one replica."""

    num_seats: int
    num_pages: int
    page_size: int
    max_model_len: int
    buckets: tuple[int, ...]  # the micro-batch sizes that have programs, ascending
    num_stages: int = 1  # a plan takes this many steps to pass through
    num_replicas: int = 1
    num_host_pages: int = 0
    samples_elsewhere: bool = False  # so no token can stay on the device for the next plan


@dataclass(frozen=True)
class Request:
    """A validated request, with nothing left to default."""

    id: int
    prompt: tuple[int, ...]
    params: SamplingParams
    seed: int
    max_tokens: int  # within the model's length and the pool
    stop_token_ids: frozenset[int]  # the caller's, and EOS unless it is ignored
    # The next step depends on the last token's value, so it cannot be planned ahead.
    needs_tokens_on_host: bool = False

    @cached_property
    def adjusts_logits(self) -> bool:
        params = self.params
        penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        return penalties != (1, 0, 0) or bool(params.logit_bias) or params.min_tokens > 0


class Chunk(NamedTuple):
    """A run of one sequence's tokens to compute. A decode is a chunk of one token."""

    request: Request
    sample_index: int  # which of the request's n sequences
    seat: int
    start: int  # the position of the first token; all before it are computed
    tokens: tuple[int, ...]
    pages: tuple[int, ...]  # the sequence's pages, from position 0
    samples: bool  # the chunk ends the known tokens, so the next one is sampled
    # The output so far, on the first chunk that samples in this seat. None after that.
    history: tuple[int, ...] | None
    scored: range  # the positions that report the logprob of the next prompt token

    @property
    def is_prefill(self) -> bool:
        return len(self.tokens) > 1 or self.start < len(self.request.prompt)


# A page as it travels between hosts: NumPy arrays [layers, heads, tokens, dim] of all the state
# that the layers declare, whatever their mesh.
PageData = tuple[Any, ...]


class PageMove(NamedTuple):
    """Fills a page from another, from a host page or from `data`; or copies it to a host page."""

    way: Literal["within", "in", "import", "out"]
    source: int
    target: int
    data: PageData = ()


@dataclass(frozen=True, slots=True)
class Plan:
    """One micro-batch. At each stage, plans take effect in the order in which they were made."""

    chunks: tuple[Chunk, ...] = ()
    moves: tuple[PageMove, ...] = ()  # in order, before the chunks
    exports: tuple[int, ...] = ()  # pages to read for another host, after the chunks

    @property
    def num_tokens(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks)


Plans = tuple[Plan, ...]  # what enters the pipelines in one step: a plan for each replica


class Scores(NamedTuple):
    """One token's logprob and rank, and the likeliest tokens at its position."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class ChunkResult(NamedTuple):
    tokens: list[int]  # what the sequence has gained: nothing unless the chunk samples
    scores: list[Scores]  # one for each token, if the request asks for logprobs
    prompt_scores: list[Scores]  # one for each of the chunk's `scored`
