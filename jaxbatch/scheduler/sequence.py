"""The scheduler's view of a request: a group of sequences."""

import hashlib
from array import array
from dataclasses import dataclass, field

from jaxbatch.records import ChunkResult, Draft, Request


@dataclass(eq=False, slots=True)
class Sequence:
    """One sample. Its tokens are `tokens`, then `num_pending` more that only the device knows.

    The first `num_computed` of them are in `pages`, or will be once the plans in flight have run.
    """

    index: int
    tokens: list[int]
    salt: bytes = b""  # begins its digests
    num_pending: int = 0
    num_computed: int = 0
    num_computed_before: int = 0  # the most that it had computed when it was preempted
    pages: tuple[int, ...] = ()  # empty until the sequence starts or forks
    host_pages: tuple[int, ...] = ()  # copies of `pages` as they were at the end of its last turn
    num_cached_pages: int = 0  # leading pages already offered to the prefix cache
    seat: int | None = None
    has_sampled: bool = False  # in this seat
    chunks_in_flight: int = 0
    ready_at: int = 0  # the step by which its last token has been sampled
    finished: bool = False
    draft: Draft | None = None  # from when it is planned until its chunk is committed
    accepted: tuple[int, ...] = ()  # for its next chunk that samples
    stops: tuple[int, ...] = ()  # ends of pages, at which its slot is to be copied to a snapshot
    candidates: ChunkResult | None = None  # of a beam that waits for the others
    _digests: list[bytes] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.num_pending

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) + self.num_pending - self.num_computed

    def become(self, other: "Sequence") -> None:
        """The same tokens, in the same pages. The caller counts their holders."""
        self.tokens, self._digests = list(other.tokens), list(other._digests)
        self.pages, self.host_pages = other.pages, other.host_pages
        self.num_computed, self.num_cached_pages = other.num_computed, other.num_cached_pages

    def digest(self, page: int, page_size: int) -> bytes:
        """Names all tokens up to the end of a full page."""
        digests = self._digests
        for index in range(len(digests), page + 1):
            tokens = array("i", self.tokens[index * page_size : (index + 1) * page_size])
            digests.append(hashlib.sha256((digests[-1] if index else self.salt) + tokens).digest())
        return digests[page]


@dataclass(eq=False, slots=True)
class Group:
    """A request's sequences, which are admitted and preempted together.

    The first unfinished sequence computes the prompt. The others fork from it one token before
    the prompt's end, so that each has a token of its own to sample from.
    """

    request: Request
    sequences: list[Sequence]
    spare_pages: list[int] = field(default_factory=list)  # reserved, and in no sequence yet
    num_scored: int = 0  # prompt positions whose logprobs are planned
    num_reported: int = 0  # those of them that have been committed
    away: bool = False  # another host is computing the prompt
    replica: int = 0  # the one that admitted it last
    num_cached_tokens: int | None = None  # of the prompt, when it was first admitted
    turn_end: int = 0  # the length that its sequences may reach in the present turn

    @classmethod
    def of(cls, request: Request) -> "Group":
        salt = request.cache_salt.encode(errors="surrogatepass")
        salt = salt and hashlib.sha512(salt).digest() + b"."  # of a length that no tokens have
        samples = range(request.params.n)
        return cls(request, [Sequence(i, list(request.prompt), salt) for i in samples])

    def afresh(self) -> "Group":
        """With only what has been committed, and holding nothing."""
        sequences = [
            Sequence(
                s.index,
                s.tokens,
                s.salt,
                num_computed_before=max(s.num_computed_before, s.num_computed),
                finished=s.finished,
            )
            for s in self.sequences
        ]
        return Group(self.request, sequences, [], self.num_reported, self.num_reported)

    @property
    def unfinished(self) -> list[Sequence]:
        return [sequence for sequence in self.sequences if not sequence.finished]

    @property
    def max_length(self) -> int:
        """Of a sequence. The last token is sampled, but never computed."""
        return len(self.request.prompt) + self.request.max_tokens

    @property
    def num_unscored(self) -> int:
        if self.request.params.prompt_logprobs is None:
            return 0
        return len(self.request.prompt) - 1 - self.num_scored


def pages_needed(prompt_length: int, lengths: list[int], page_size: int) -> int:
    """The pages of a group whose sequences have computed `lengths` tokens."""
    shared = (prompt_length - 1) // page_size
    return shared + sum(-(-length // page_size) - shared for length in lengths)
