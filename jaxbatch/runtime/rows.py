"""Packs the options of the rows that sample into one array, and reads them back on the device."""

import hashlib
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbatch.plan import Chunk

_NUM_INTEGERS = 9
_MIN_TEMPERATURE = 1e-20  # a smaller one would vanish in float32, and draw no differently


class Rows(NamedTuple):
    """Each is [rows]: first the integers, then the floats."""

    seat: jax.Array  # past the last seat in a padding row
    token_index: jax.Array  # in the micro-batch
    position: jax.Array  # of the token to sample
    key_low: jax.Array
    key_high: jax.Array
    top_k: jax.Array
    uses_tables: jax.Array
    has_sampled: jax.Array  # so the seat's last token is its own, and not yet counted
    bans_stops: jax.Array
    temperature: jax.Array
    top_p: jax.Array
    min_p: jax.Array
    repetition_penalty: jax.Array
    frequency_penalty: jax.Array
    presence_penalty: jax.Array

    @classmethod
    def view(cls, packed: jax.Array) -> "Rows":
        floats = lax.bitcast_convert_type(packed[:, _NUM_INTEGERS:], jnp.float32)
        return cls(*packed[:, :_NUM_INTEGERS].T, *floats.T)


def pack_rows(
    chunks: tuple[Chunk, ...], size: int, num_seats: int, vocab_size: int
) -> np.ndarray:  # [size, fields of Rows] int32
    packed = np.zeros((size, len(Rows._fields)), np.int32)
    packed[:, 0] = num_seats
    integers, floats = [], []
    for chunk, end in zip(chunks, accumulate(len(chunk.tokens) for chunk in chunks)):
        if not chunk.samples:
            continue
        request, params = chunk.request, chunk.request.params
        position = chunk.start + len(chunk.tokens)
        random = params.temperature > 0
        integers.append(
            (
                chunk.seat,
                end - 1,
                position,
                *_noise_key(request.seed, chunk.sample_index),
                min(params.top_k, vocab_size) if random else 0,
                request.adjusts_logits,
                chunk.history is None,
                position - len(request.prompt) < params.min_tokens,
            )
        )
        floats.append(
            (
                max(params.temperature, _MIN_TEMPERATURE) if random else 0.0,
                params.top_p if random else 1.0,
                params.min_p if random else 0.0,
                params.repetition_penalty,
                params.frequency_penalty,
                params.presence_penalty,
            )
        )
    if integers:
        packed[: len(integers), :_NUM_INTEGERS] = integers
        packed.view(np.float32)[: len(floats), _NUM_INTEGERS:] = floats
    return packed


def scored_rows(chunks: tuple[Chunk, ...]) -> list[tuple[int, int]]:
    """For each position that is scored: its index in the micro-batch, and the token after it."""
    starts = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
    return [
        (first + position - chunk.start, chunk.request.prompt[position + 1])
        for chunk, first in zip(chunks, starts)
        for position in chunk.scored
    ]


@lru_cache(maxsize=1 << 14)
def _noise_key(seed: int, sample_index: int) -> tuple[int, ...]:
    digest = hashlib.sha256(f"{seed:x} {sample_index}".encode()).digest()
    return tuple(np.frombuffer(digest[:8], "<i4").tolist())
