"""The scheduler's view of a request: a group of sequences."""

import hashlib
import struct
from dataclasses import dataclass, field, replace

from jaxbatch.records import Draft, LogprobRows, Request, sequence_id
from jaxbatch.scheduler.request_table import RequestTable
from jaxbatch.scheduler.routed_experts import RoutedExpertsLog


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """One sample. From its admission on, what changes at every step is in its row of `table`."""

    request: Request
    index: int
    collected: list[int]  # `tokens`, but for the latest, which may still be in the table
    salt: bytes = b""  # begins its digests
    id: int = -1  # see `sequence_id`
    epoch: int = 0  # the `KVCacheManager`'s when it got its first pages; also in its digests
    table: RequestTable | None = None
    row: int = -1
    num_published: int = 0  # of its output tokens, those that the output processor has
    num_computed_before: int = 0  # the most that it had computed when it was preempted
    pages: list[int] = field(default_factory=list)  # empty until the sequence starts or forks
    host_pages: tuple[int, ...] = ()  # copies of `pages` as they were when it was last swapped out
    window_pages: dict[int, int] = field(default_factory=dict)  # by index in the block table
    host_window_pages: dict[int, int] = field(default_factory=dict)  # replaced, never changed
    num_cached_pages: int = 0  # leading pages already offered to the prefix cache
    has_sampled: bool = False  # in this row
    finished: bool = False
    draft: Draft | None = None  # from when it is scheduled until its chunk is committed
    predicted: tuple[int, list[int]] = (0, [])  # a length, and the MTP layer's drafts after that
    snapshot_at: tuple[int, ...] = ()  # ends of pages, at which its recurrent state is to be saved
    candidates: LogprobRows | None = None  # of a beam that waits for the others
    digests: list[bytes] = field(default_factory=list)
    routed: RoutedExpertsLog | None = None  # if they are reported, from its first pages on

    @property
    def tokens(self) -> list[int]:
        """The prompt, and the output that has been committed."""
        if self.table:
            self.table.collect(self)
        return self.collected

    @property
    def num_computed(self) -> int:
        return self.table.num_computed.item(self.row) if self.table else 0

    @num_computed.setter
    def num_computed(self, count: int) -> None:
        assert self.table is not None
        self.table.num_computed[self.row] = count

    @property
    def is_in_flight(self) -> bool:
        table = self.table
        return table is not None and table.last_step.item(self.row) > table.last_committed

    @property
    def length(self) -> int:
        """With the tokens that are being sampled: the last token is never a computed one."""
        return max(len(self.collected), self.num_computed + 1)

    @property
    def num_routed(self) -> int:
        """The leading tokens whose experts are final: those before the last that was sampled."""
        if self.request.searches_beams:  # a beam reports none, and may yet take another's tokens
            return 0
        return len(tokens) - 1 if len(tokens := self.tokens) > len(self.request.prompt) else 0

    def digest(self, page: int, page_size: int) -> bytes:
        """Names all tokens up to the end of a full page."""
        if page >= len(digests := self.digests):
            tokens = self.tokens[len(digests) * page_size : (page + 1) * page_size]
            data, size = struct.Struct(f"{len(tokens)}i").pack(*tokens), 4 * page_size
            digest = digests[-1] if digests else self.epoch.to_bytes(8) + self.salt
            for start in range(0, len(data), size):
                digest = hashlib.sha256(digest + data[start : start + size]).digest()
                digests.append(digest)
        return digests[page]


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """A request's sequences, which are admitted and preempted together.

    The first unfinished sequence computes the prompt. The others fork from it one token before
    the prompt's end, so that each has a token of its own to sample from. If the samples do not all
    fit at once, they run as *waves*: one group after another, under the same request id.
    """

    request: Request
    sequences: list[Sequence]
    whole: Request | None = None  # if another wave is to follow: the caller's request
    spare_pages: list[int] = field(default_factory=list)  # reserved, and in no sequence yet
    spare_window_pages: list[int] = field(default_factory=list)
    num_scored: int = 0  # prompt positions whose logprobs are scheduled
    num_reported: int = 0  # those of them that have been committed
    is_remote: bool = False  # a prefill worker is computing the prompt
    replica: int = 0  # the one that admitted it last
    num_cached_tokens: int | None = None  # of the prompt, when it was first admitted
    slice_end: int = 0  # with swapping: the length for which its pages are reserved
    unfinished: list[Sequence] = field(init=False)  # replaced, never changed

    def __post_init__(self) -> None:
        self.unfinished = [sequence for sequence in self.sequences if not sequence.finished]

    @classmethod
    def of(cls, whole: Request, first_sample: int = 0) -> "SequenceGroup":
        request, goes_on = whole, False
        if whole.wave_size:
            samples = range(first_sample, whole.params.n)[: whole.wave_size]
            changes = {"n": len(samples)} | ({"prompt_logprobs": None} if first_sample else {})
            params, goes_on = whole.params.model_copy(update=changes), samples.stop < whole.params.n
            request = replace(whole, params=params, first_sample=first_sample, wave_size=None)
        salt = request.cache_salt.encode(errors="surrogatepass")
        salt = salt and hashlib.sha512(salt).digest() + b"."  # of a length that no tokens have
        salt += request.adapter.serial.to_bytes(9) if request.adapter else b""  # nor any other salt
        first, samples = sequence_id(request.id, request.first_sample), range(request.params.n)
        own = [Sequence(request, i, list(request.prompt), salt, first + i) for i in samples]
        return cls(request, own, whole if goes_on else None)

    def next_wave(self) -> "SequenceGroup | None":
        if self.whole is None:
            return None
        wave = SequenceGroup.of(self.whole, self.request.first_sample + len(self.sequences))
        wave.num_cached_tokens = self.num_cached_tokens
        return wave

    def afresh(self) -> "SequenceGroup":
        """With only what has been committed, and holding nothing."""
        sequences = [Sequence(s.request, s.index, s.tokens, s.salt, s.id) for s in self.sequences]
        for new, old in zip(sequences, self.sequences):
            new.finished, new.num_published = old.finished, old.num_published
            new.routed = old.routed
            new.num_computed_before = max(old.num_computed_before, old.num_computed)
        group = replace(self, sequences=sequences, num_scored=self.num_reported)
        group.spare_pages, group.spare_window_pages = [], []
        return group

    def finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        self.unfinished = [other for other in self.unfinished if other is not sequence]

    @property
    def num_unscored(self) -> int:
        if self.request.params.prompt_logprobs is None:
            return 0
        return len(self.request.prompt) - 1 - self.num_scored


Work = tuple[SequenceGroup, Sequence]


def pages_needed(prompt_length: int, lengths: list[int], page_size: int) -> int:
    """The pages of a group whose sequences have computed `lengths` tokens."""
    shared = (prompt_length - 1) // page_size
    return shared + sum([-(-length // page_size) - shared for length in lengths])
