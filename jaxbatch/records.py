"""The records that pass between the scheduler and the runner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from jaxbatch.sampling_params import SamplingParams
from jaxbatch.trees import Tree

ON_DEVICE = -1
"""Stands for the token that a seat sampled last, while the host has not read it."""
NOT_FINITE = -2
"""Stands for a sampled token, if the logits held NaN or overflowed."""

_MAX_PLAN_DRAFTS = 512  # each needs a row of logits, and a step of more is bound by arithmetic
# A plan may stand for several steps, until they take the devices this long for each of its decodes.
# That is several times what the host spends on a chunk.
SECONDS_PER_DECODE = 80e-6
DECODES_PER_REPEAT = 8  # with fewer, a step costs the host its launches, however it is planned
LEAST_DECODES = 32  # fewer cost the host little, and their readers want each token at once
MOST_REPEATS = 31  # an arrival, an abort or a reader waits for up to two plans


@dataclass(frozen=True, slots=True)
class Capacity:
    """What the runner has room for. Seats and pages are those of one replica."""

    max_num_seqs: int
    num_pages: int
    page_size: int
    max_model_len: int
    buckets: tuple[int, ...]  # the micro-batch sizes that have programs, ascending
    num_stages: int = 1  # a plan takes this many steps to pass through
    num_replicas: int = 1
    num_host_pages: int = 0
    samples_elsewhere: bool = False  # so no token can stay on the device for the next plan
    max_drafts: int = 0  # in a chunk
    branching: bool = False  # so drafts need not be a chain
    has_slots: bool = False  # layers keep state for each sequence; its slot is its seat
    num_snapshots: int = 0  # further slots, which follow the seats
    step_seconds: float = 1.0  # a guess for many decodes, from sizes alone

    @property
    def num_slots(self) -> int:
        return self.max_num_seqs + self.num_snapshots

    @property
    def max_plan_drafts(self) -> int:
        return min(self.max_num_seqs * self.max_drafts, _MAX_PLAN_DRAFTS)

    @property
    def max_rows(self) -> int:
        """The tokens of a plan that sample."""
        return max(
            self.max_num_seqs, min(self.max_num_seqs + self.max_plan_drafts, self.buckets[-1])
        )

    @property
    def max_speculative(self) -> int:
        return max(self.max_drafts, 1)

    def max_repeats(self, num_decodes: int) -> int:
        """See `Plan.repeats`. No clock has a say, so the same requests make the same steps."""
        if self.num_stages > 1 or self.samples_elsewhere or self.max_drafts or self.num_host_pages:
            return 0
        steps = int(num_decodes * SECONDS_PER_DECODE / self.step_seconds)
        if steps < 2 or num_decodes < LEAST_DECODES:
            return 0
        return min(steps - 1, num_decodes // DECODES_PER_REPEAT, MOST_REPEATS)


@dataclass(frozen=True, eq=False)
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
    length_penalty: float | None = None  # only in a beam search, whose beams are the n sequences
    cache_salt: str = ""  # only requests with the same salt share cached pages
    wave_size: int | None = None  # if the samples do not all fit at once: how many do
    first_sample: int = 0  # in a wave: the first of the caller's samples that it holds

    @property
    def searches_beams(self) -> bool:
        return self.length_penalty is not None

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
    tree: Tree = ()  # the chunk's last tokens are its last nodes, and each of them samples
    # The tokens that the last chunk yielded, if that had drafts: the device does not know them.
    accepted: tuple[int, ...] = ()
    num_speculative: int = 0  # last tokens, from any of which the sequence's next chunk may start
    following: int = 0  # the sequence's next token, unless the chunk samples
    ahead: int = 0  # drafts that the model's predictor is to make for the next chunk
    # [num_rows, vocabulary / 8] uint8: a bit for each token that a grammar allows, the lowest
    # first. A row without any is that of a draft that cannot be accepted.
    allowed: Any = None

    @property
    def num_rows(self) -> int:
        """Its last tokens that sample."""
        if not self.samples:
            return 0
        return min(len(self.tokens), len(self.tree) + 1) if self.tree else 1

    @property
    def drafts(self) -> tuple[int, ...]:
        return self.tokens[len(self.tokens) - len(self.tree) :]

    @property
    def is_prefill(self) -> bool:
        return not self.tree and (len(self.tokens) > 1 or self.start < len(self.request.prompt))


# A page as it travels between hosts: NumPy arrays [layers, heads, tokens, dim] of all the state
# that the layers declare, whatever their mesh. A slot travels likewise, as arrays [layers, ...].
PageData = tuple[Any, ...]


class PageMove(NamedTuple):
    """Fills a page from another, from a host page or from `data`; or copies it to a host page.

    A "row" is one token's place, numbered `page * page_size + offset`. The last two ways do
    to a slot what the first two do to a page.
    """

    way: Literal["within", "import", "in", "out", "row", "slot", "import_slot"]
    source: int
    target: int
    data: PageData = ()


@dataclass(frozen=True, slots=True)
class Plan:
    """One micro-batch. At each stage, plans take effect in the order in which they were made."""

    chunks: tuple[Chunk, ...] = ()
    moves: tuple[PageMove, ...] = ()  # in order, before the chunks
    exports: tuple[int, ...] = ()  # pages to read for another host, after the chunks
    slot_exports: tuple[int, ...] = ()  # the same for slots
    # For each chunk: the further steps in which its sequence decodes the token that it sampled
    # last. Empty, unless there is one stage and every chunk samples one token.
    repeats: tuple[int, ...] = ()

    @property
    def num_tokens(self) -> int:
        return sum([len(chunk.tokens) for chunk in self.chunks])


Plans = tuple[Plan, ...]  # what enters the pipelines in one step: a plan for each replica


def num_repeats(plans: Plans) -> int:
    """The steps that follow their first."""
    return max(max(plan.repeats, default=0) for plan in plans)


class Prefix(NamedTuple):
    """A sequence to draft for. Its pages have room for the drafts."""

    request: Request
    sample_index: int
    replica: int
    seat: int
    tokens: list[int]  # the sequence's own list, which grows
    pages: tuple[int, ...]
    digest: Callable[[int, int], bytes]  # of a full page and all before it, given the page size


class Draft(NamedTuple):
    tree: Tree
    tokens: tuple[int, ...]


class Fork(NamedTuple):
    """What a beam becomes: a copy of the beam `parent`, with one more token."""

    parent: int
    token: int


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
    predicted: Sequence[tuple[int, float]] = ()  # the chunk's `ahead` drafts, and their confidences
