"""Turns the last layer's output into tokens, on the device.

Sampling is a chain of small programs. The host leaves out the links that no row needs, so options
add programs rather than multiply them, and the device never branches on data.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.kernels import sampling
from jaxbatch.models.causal_lm import Ends
from jaxbatch.plan import Chunk
from jaxbatch.runtime.packing import bucket_for, bucket_sizes
from jaxbatch.runtime.penalties import SeatTables, adjust, seat_rows, set_seat
from jaxbatch.runtime.programs import Flat, Programs
from jaxbatch.runtime.rows import Rows, pack_rows

SCORE_ROWS = 64  # prompt tokens scored at a time, which bounds the memory of their logits

DeviceScores = tuple[jax.Array, jax.Array, jax.Array, jax.Array]  # see `sampling.score`


class Links(NamedTuple):
    """Which parts of the chain a micro-batch needs."""

    adjust: bool
    random: bool
    top_k: bool
    top_p: bool
    num_top: int | None  # logprobs to report beside the token's; None: not even that

    @classmethod
    def for_chunks(cls, chunks: list[Chunk]) -> "Links":
        params = [chunk.request.params for chunk in chunks]
        random = [p for p in params if p.temperature > 0]
        return cls(
            adjust=any(chunk.request.adjusts_logits for chunk in chunks),
            random=bool(random),
            top_k=any(p.top_k > 0 for p in random),
            top_p=any(p.top_p < 1 for p in random),
            num_top=max((p.logprobs for p in params if p.logprobs is not None), default=None),
        )


class Sampler:
    def __init__(
        self,
        programs: Programs,
        num_seats: int,
        vocab_size: int,
        max_logprobs: int,
        processed_logprobs: bool,
    ) -> None:
        self._run = programs.run
        self._sharding = programs.sharding
        self._buckets = bucket_sizes(num_seats)
        self._num_seats, self._vocab_size = num_seats, vocab_size
        self._top_sizes = (1, min(max_logprobs, vocab_size))
        self._processed_logprobs = processed_logprobs
        self.last_tokens = jax.device_put(np.zeros(num_seats, np.int32), self._sharding)
        self.tables = jax.device_put(SeatTables.empty(num_seats, vocab_size), self._sharding)

    def sample(
        self,
        ends: Flat,
        activations: jax.Array,  # [largest bucket, width]
        chunks: list[Chunk],  # those that sample
        indices: list[int],  # where each one's last token is in `activations`
    ) -> tuple[jax.Array, DeviceScores | None]:
        """A token for each chunk, then padding; and their scores, if any chunk asks."""
        for chunk in chunks:
            if chunk.history is not None and chunk.request.adjusts_logits:
                self._set_seat(chunk.seat, seat_rows(chunk, self._vocab_size))
        size = bucket_for(len(chunks), self._buckets)
        rows = pack_rows(chunks, indices, size, self._num_seats, self._vocab_size)
        return self._sample(ends, activations, rows, Links.for_chunks(chunks))

    def score_prompts(
        self,
        ends: Flat,
        activations: jax.Array,  # [largest bucket, width]
        indices: list[int],  # rows of `activations`
        targets: list[int],  # the token that follows each
        num_top: int,
    ) -> list[DeviceScores]:
        """The scores of `SCORE_ROWS` targets at a time; the last are padded."""
        pairs = np.zeros((2, -(-len(indices) // SCORE_ROWS) * SCORE_ROWS), np.int32)
        pairs[:, : len(indices)] = indices, targets
        num_top = self._top_size(num_top)
        return [
            self._run(_score_prompt, ends, activations, block, num_top=num_top)
            for block in np.split(pairs, pairs.shape[1] // SCORE_ROWS, axis=1)
        ]

    def warmup(self, ends: Flat, activations: jax.Array) -> Iterator[None]:
        """Run every program on padding alone, which changes no seat."""
        self._set_seat(self._num_seats, SeatTables.empty(1, self._vocab_size))
        for num_top in self._top_sizes:
            self.score_prompts(ends, activations, [0], [0], num_top)
        for size in self._buckets:
            rows = pack_rows([], [], size, self._num_seats, self._vocab_size)
            for everything, num_top in zip((False, True), self._top_sizes):
                links = Links(everything, everything, everything, everything, num_top)
                jax.block_until_ready(self._sample(ends, activations, rows, links))
                yield

    def _top_size(self, num_top: int) -> int:
        return bucket_for(min(num_top, self._vocab_size), self._top_sizes)

    def _set_seat(self, seat: int, rows: SeatTables) -> None:
        self.tables = self._run(set_seat, self.tables, np.int32(seat), rows, donate=(0,))

    def _sample(
        self, ends: Flat, activations: jax.Array, packed: np.ndarray, links: Links
    ) -> tuple[jax.Array, DeviceScores | None]:
        rows = jax.device_put(packed, self._sharding)
        logits = raw = self._run(_head, ends, activations, rows)
        if links.adjust:
            logits, self.tables = self._run(
                adjust, logits, rows, self.tables, self.last_tokens, donate=(2,)
            )
        if links.random:
            logits = self._run(_temper, logits, rows)
        if links.top_k:
            logits = self._run(_top_k, logits, rows, donate=(0,))
        if links.top_p:
            logits = self._run(_top_p, logits, rows, donate=(0,))
        tokens, self.last_tokens = self._run(
            _draw, logits, rows, self.last_tokens, random=links.random
        )
        if links.num_top is None:
            return tokens, None
        num_top = self._top_size(links.num_top)
        reported = logits if self._processed_logprobs else raw
        return tokens, self._run(sampling.score, reported, tokens, num_top=num_top)


def _head(ends: Ends, activations: jax.Array, packed: jax.Array) -> jax.Array:
    return ends.logits(activations[Rows.view(packed).token_index])


def _temper(logits: jax.Array, packed: jax.Array) -> jax.Array:
    rows = Rows.view(packed)
    return sampling.temper(logits, jnp.where(rows.temperature > 0, rows.temperature, 1), rows.min_p)


def _top_k(logits: jax.Array, packed: jax.Array) -> jax.Array:
    return sampling.keep_top_k(logits, Rows.view(packed).top_k)


def _top_p(logits: jax.Array, packed: jax.Array) -> jax.Array:
    return sampling.keep_top_p(logits, Rows.view(packed).top_p)


def _draw(
    logits: jax.Array, packed: jax.Array, last_tokens: jax.Array, *, random: bool
) -> tuple[jax.Array, jax.Array]:
    rows = Rows.view(packed)
    if random:
        keys = jnp.stack([rows.key_low, rows.key_high], axis=1).astype(jnp.uint32)
        noise = sampling.gumbel_noise(keys, rows.position, jnp.arange(logits.shape[1]))
        logits += jnp.where(rows.temperature[:, None] > 0, noise, 0)
    tokens = sampling.argmax(logits)
    return tokens, last_tokens.at[rows.seat].set(tokens, mode="drop")


def _score_prompt(
    ends: Ends, activations: jax.Array, pairs: jax.Array, *, num_top: int
) -> DeviceScores:
    return sampling.score(ends.logits(activations[pairs[0]]), pairs[1], num_top)
