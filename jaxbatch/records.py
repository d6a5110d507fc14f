"""The records that pass between the scheduler, the model runner and the output processor."""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxbatch.lora.request import LoRARequest
from jaxbatch.sampling_params import MAX_SAMPLES, SamplingParams
from jaxbatch.trees import Tree

REJECTED = -1
"""In place of the token that was sampled after a draft, if that draft was not accepted."""
NOT_FINITE = -2
"""In place of a sampled token, if the logits held NaN or overflowed."""
NUM_SAMPLING_COLUMNS = 11  # see `Request.sampling_columns`
ADAPTER_COLUMN = 2**30  # of the persistent batch, past any block table: a row's slot, or -1

_MAX_STEP_DRAFTS = 512  # each needs a row of logits, and a step of more is bound by arithmetic
_MIN_TEMPERATURE = 1e-20  # a smaller one would vanish in float32, and draw no differently


class PoolSizes(NamedTuple):
    """The pages of a replica's KV cache groups: see `Capacity`."""

    num_pages: int
    num_window_pages: int = 0

    @classmethod
    def smallest(cls, sizes: Iterable[Sequence[int]]) -> "PoolSizes":
        """What all these hosts have room for."""
        return cls(*map(min, zip(*sizes)))


@dataclass(frozen=True, slots=True)
class Capacity:
    """What the model runner has room for. Sequences and pages are those of one replica."""

    max_num_seqs: int  # the rows of the persistent batch
    num_pages: int
    page_size: int
    max_model_len: int
    buckets: tuple[int, ...]  # the micro-batch sizes that have programs, ascending
    num_stages: int = 1  # a micro-batch takes this many steps to pass through
    num_replicas: int = 1
    num_host_pages: int = 0
    samples_elsewhere: bool = False  # on a worker, so every token has to return to the host
    max_drafts: int = 0  # in a chunk
    branching: bool = False  # drafts may be a tree, and not only a chain
    is_recurrent: bool = False  # layers keep a recurrent state for each row
    num_snapshots: int = 0  # further recurrent states, which follow those of the rows
    window: int = 0  # the largest among the layers that keep only their window; 0 if none does
    num_window_pages: int = 0  # the pool of those layers, which have none of the `num_pages`
    max_loras: int = 0  # the slots for LoRA adapters
    routed_layers: int = 0  # the model's layers with experts, if their choices are reported
    routed_top_k: int = 0

    @property
    def pool_sizes(self) -> PoolSizes:
        return PoolSizes(self.num_pages, self.num_window_pages)

    @property
    def window_span(self) -> int:
        """The pages that the tokens of one page can see, their own included."""
        return -(-(self.window - 1) // self.page_size) + 1

    def window_start(self, position: int) -> int:
        """The index of the first of those pages, for the page that holds `position`."""
        return max(position // self.page_size + 1 - self.window_span, 0)

    @property
    def chunk_pages(self) -> int:
        return -(-self.buckets[-1] // self.page_size)

    @property
    def num_states(self) -> int:
        return self.max_num_seqs + self.num_snapshots

    @property
    def max_step_drafts(self) -> int:
        return min(self.max_num_seqs * self.max_drafts, _MAX_STEP_DRAFTS)

    @property
    def max_sampled(self) -> int:
        """The most tokens of a micro-batch after which a token is sampled."""
        return min(self.max_num_seqs + self.max_step_drafts, self.buckets[-1])

    @property
    def max_speculative(self) -> int:
        return max(self.max_drafts, 1)


class SamplingFlags(IntFlag):
    """The sampling ops that some row needs. The sampler's program leaves out the others."""

    RANDOM = 1
    TOP_P = 2
    TOP_K = 4
    ADJUST = 8  # penalties, biases, `min_tokens` and masks


class AdapterWeights(NamedTuple):
    """A LoRA adapter, for the linear layers that can take one, in the model's order."""

    ranks: np.ndarray  # [layers] int32; 0 for a layer that it leaves alone
    # float32, flat: each layer's A [rank, inputs] and then its scaled B [rank, outputs]
    values: np.ndarray

    def checksum(self) -> str:
        digest = hashlib.sha256(self.ranks.data)
        digest.update(self.values.data)
        return digest.hexdigest()[:16]


@dataclass(eq=False)
class Adapter:
    """What the requests for one adapter share. An update replaces its `weights`."""

    request: LoRARequest
    serial: int  # that no other adapter of this engine has had; it salts the prefix cache
    weights: AdapterWeights


@dataclass(eq=False, slots=True)
class Request:
    """A validated request, with nothing left to default. It never changes."""

    id: int
    prompt: tuple[int, ...]
    params: SamplingParams
    seed: int
    max_tokens: int  # within the model's length and the pool
    stop_token_ids: frozenset[int]  # the caller's, and EOS unless it is ignored
    length_penalty: float | None = None  # only in a beam search, whose beams are the n sequences
    cache_salt: str = ""  # only requests with the same salt share cached pages
    wave_size: int | None = None  # if the samples do not all fit at once: how many do
    first_sample: int = 0  # in a wave: the first of the caller's samples that it holds
    adapter: Adapter | None = None
    # These follow from the others.
    max_length: int = field(init=False)  # of a sequence, whose last token is never computed
    searches_beams: bool = field(init=False)
    # Its next step depends on the last token's value, so it cannot be scheduled ahead.
    needs_tokens_on_host: bool = field(init=False)
    num_logprobs: int = field(init=False)  # -1 if it asks for none
    has_penalties: bool = field(init=False)
    sampling_flags: int = field(init=False)

    def __post_init__(self) -> None:
        params, is_constrained = self.params, self.params.is_constrained
        self.max_length = len(self.prompt) + self.max_tokens
        self.searches_beams = self.length_penalty is not None
        self.needs_tokens_on_host = self.searches_beams or is_constrained
        self.num_logprobs = -1 if params.logprobs is None else params.logprobs
        penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        self.has_penalties = penalties != (1, 0, 0) or bool(params.logit_bias or params.min_tokens)
        self.sampling_flags = SamplingFlags.ADJUST * (self.has_penalties or is_constrained)
        if params.temperature > 0:
            self.sampling_flags += SamplingFlags.RANDOM + SamplingFlags.TOP_P * (params.top_p < 1)
            self.sampling_flags += SamplingFlags.TOP_K * (params.top_k > 0)

    def sampling_columns(self, index: int) -> tuple[int, ...]:
        """What the device holds for one of the n sequences, as int32: see `SamplingMetadata`."""
        params, random = self.params, self.params.temperature > 0
        key = hashlib.sha256(f"{self.seed:x} {self.first_sample + index}".encode()).digest()
        columns = struct.pack(
            "8s3i6f",
            key,
            min(params.top_k, 2**31 - 1) if random else 0,
            self.has_penalties,
            len(self.prompt) + min(params.min_tokens, self.max_tokens),
            max(params.temperature, _MIN_TEMPERATURE) if random else 0.0,
            params.top_p if random else 1.0,
            params.min_p if random else 0.0,
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
        )
        return struct.unpack(f"{NUM_SAMPLING_COLUMNS}i", columns)


def sequence_id(request_id: int, sample: int) -> int:
    return request_id * MAX_SAMPLES + sample


def split_sequence_id(number: int) -> tuple[int, int]:
    """The request's id, and the sample's index."""
    return divmod(number, MAX_SAMPLES)


class Decodes(NamedTuple):
    """The sequences that compute one token and sample the next. Each field is [decodes]."""

    rows: np.ndarray
    lengths: np.ndarray  # with the token that is computed
    tokens: np.ndarray  # ~row stands for the token that the device has sampled last in that row


class PenaltyState(NamedTuple):
    """What the device's penalty tables start from, when a sequence first samples in a row."""

    prompt: Sequence[int]
    output: Sequence[int]
    stop_token_ids: Sequence[int]
    bias: Sequence[tuple[int, float]]


class Chunk(NamedTuple):
    """A run of one sequence's tokens that is no plain decode: a part of its prompt, a token with
    drafts, or a token of a beam or under a grammar."""

    sequence_id: int
    row: int
    start: int  # the position of the first token; all before it are computed
    tokens: Sequence[int]
    samples: bool = True  # the chunk ends the known tokens, so the next one is sampled
    is_prefill: bool = False
    num_speculative: int = 0  # last tokens, from any of which the sequence's next chunk may start
    following: int = 0  # the sequence's next token, unless the chunk samples
    num_predicted: int = 0  # drafts that the model's MTP layer is to make for the next chunk
    tree: Tree = ()  # the chunk's last tokens are its last nodes, and each of them samples
    scored: range = range(0)  # the positions that report the logprob of the next prompt token
    penalties: PenaltyState | None = None
    # [num_sampled, vocabulary / 8] uint8: a bit for each token that may be sampled, the lowest
    # first. A row without any is that of a draft that cannot be accepted.
    allowed: np.ndarray | None = None

    @property
    def num_sampled(self) -> int:
        return min(len(self.tokens), len(self.tree) + 1) if self.samples else 0

    @property
    def drafts(self) -> Sequence[int]:
        return self.tokens[len(self.tokens) - len(self.tree) :]


# A page as it travels between hosts: NumPy arrays [layers, heads, tokens, dim] of all the state
# that the layers declare, whatever their mesh. A recurrent state travels as arrays [layers, ...].
PageData = tuple[Any, ...]
MoveKind = Literal[
    "copy",
    "import",
    "swap_in",
    "swap_out",
    "copy_token",
    "copy_state",
    "import_state",
    "load_adapter",
]


class PageMove(NamedTuple):
    """Fills a page from another, from `data` or from a host page; or copies it to a host page.

    "copy_token" copies one token's KV, whose place is `page * page_size + offset`. "copy_state"
    and "import_state" do the same to a recurrent state as "copy" and "import" do to a page.
    "load_adapter" fills an adapter's slot from `AdapterWeights`.
    """

    kind: MoveKind
    source: int
    target: int
    data: PageData = ()
    in_window: bool = False  # the pages are those of the sliding-window layers


NO_DECODES = Decodes(*np.zeros((3, 0), np.intp))
NO_UPDATES = np.zeros((0, 3), np.int32)


@dataclass(slots=True)
class SchedulerOutput:
    """One replica's micro-batch. Each stage runs them in the order in which they were made.

    Its tokens are the decodes', and then the chunks'. Its sampled tokens have the same order.
    """

    step: int = -1
    decodes: Decodes = NO_DECODES
    chunks: list[Chunk] = field(default_factory=list)
    # [changes, 3]: the row, column and new value of each cell of the persistent batch that has
    # changed. A row's columns are its sampling columns, and then its block table. Column ~i is
    # entry i of its second block table, that of the sliding-window layers.
    updates: np.ndarray = field(default_factory=lambda: NO_UPDATES)
    moves: Sequence[PageMove] = ()  # in order, before the forward pass
    sampling_flags: int = 0
    num_logprobs: int = -1  # the most that a sequence asks for; -1 if none asks
    num_prompt_logprobs: int = 0
    exports: Sequence[int] = ()  # pages to read for another host, after the forward pass
    window_exports: Sequence[int] = ()  # the same for window pages
    state_exports: Sequence[int] = ()  # and for recurrent states

    @property
    def num_sequences(self) -> int:
        return len(self.decodes.rows) + len(self.chunks)

    @property
    def num_tokens(self) -> int:
        count = len(self.decodes.rows)
        for chunk in self.chunks:
            count += len(chunk.tokens)
        return count

    @property
    def num_sampled(self) -> int:
        count = len(self.decodes.rows)
        for chunk in self.chunks:
            count += chunk.num_sampled
        return count


Step = tuple[SchedulerOutput, ...]  # what enters the pipelines together: one for each replica

# [tokens, 2 + 2 * k] int32: a token's logprob and rank, and then the id and the logprob of each of
# the k likeliest tokens at its position. A logprob is held as the bits of its float32.
LogprobRows = np.ndarray


class ModelRunnerOutput(NamedTuple):
    """The results of one `SchedulerOutput`. Arrays may go on past them, with padding."""

    tokens: np.ndarray | None = None  # [sampled]
    logprobs: LogprobRows | None = None  # of those tokens
    prompt_logprobs: LogprobRows | None = None  # of the chunks' `scored` positions
    predicted: np.ndarray | None = None  # [sequences, depth] the MTP layer's drafts
    routed_experts: np.ndarray | None = None  # [tokens, routed layers, top_k]


@dataclass(slots=True)
class EngineOutput:
    """What requests have gained."""

    tokens: list[tuple[int, list[int]]] = field(default_factory=list)  # by sequence id
    # Each row's sequence id, and the rows.
    logprobs: list[tuple[list[int], LogprobRows]] = field(default_factory=list)
    prompt_logprobs: list[tuple[int, LogprobRows]] = field(default_factory=list)  # by request id
    finished: list[int] = field(default_factory=list)  # sequence ids
    num_sampled: int = 0  # tokens, some of which will be in a later output's `tokens`
    # By sequence id: [tokens, routed layers, top_k] of its next tokens, from the prompt's first.
    routed_experts: tuple[tuple[int, np.ndarray], ...] = ()


class Draft(NamedTuple):
    tree: Tree = ()
    tokens: tuple[int, ...] = ()


class Fork(NamedTuple):
    """What a beam becomes: a copy of the beam `parent`, with one more token."""

    parent: int
    token: int
