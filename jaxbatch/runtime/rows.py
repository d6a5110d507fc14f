"""Packs the options of the rows that sample into one array, and reads them back on the device."""

import hashlib
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbatch.plan import Capacity, Chunk
from jaxbatch.trees import paths

_NUM_INTEGERS, _NUM_NUMBERS = 10, 16
_MIN_TEMPERATURE = 1e-20  # a smaller one would vanish in float32, and draw no differently


class Rows(NamedTuple):
    """First the integers and then the floats, each [rows]."""

    seat: jax.Array  # past the last seat in a padding row
    token_index: jax.Array  # in the micro-batch
    position: jax.Array  # of the token to sample
    key_low: jax.Array
    key_high: jax.Array
    top_k: jax.Array
    uses_tables: jax.Array
    has_sampled: jax.Array  # so the seat's last token is its own, and not yet counted
    bans_stops: jax.Array
    is_draft: jax.Array
    temperature: jax.Array
    top_p: jax.Array
    min_p: jax.Array
    repetition_penalty: jax.Array
    frequency_penalty: jax.Array
    presence_penalty: jax.Array
    # [rows, drafts + 1], padded with -1. Output that the seat's tables lack: the path of a draft,
    # or else the chunk's `accepted`.
    uncounted: jax.Array

    @classmethod
    def view(cls, packed: jax.Array) -> "Rows":
        floats = lax.bitcast_convert_type(packed[:, _NUM_INTEGERS:_NUM_NUMBERS], jnp.float32)
        return cls._make([*packed[:, :_NUM_INTEGERS].T, *floats.T, packed[:, _NUM_NUMBERS:]])


def pack_rows(
    chunks: tuple[Chunk, ...], size: int, capacity: Capacity, vocab_size: int
) -> np.ndarray:  # [size, fields of Rows] int32
    packed = np.zeros((size, _NUM_NUMBERS + capacity.max_drafts + 1), np.int32)
    packed[:, 0], packed[:, _NUM_NUMBERS:] = capacity.num_seats, -1
    integers: list[tuple[int, ...]] = []
    floats: list[tuple[float, ...]] = []
    for chunk, end in zip(chunks, accumulate(len(chunk.tokens) for chunk in chunks)):
        if not (num_rows := chunk.num_rows):
            continue
        request, params = chunk.request, chunk.request.params
        known, random = chunk.start + len(chunk.tokens) - len(chunk.tree), params.temperature > 0
        # A draft model's chunks hold one depth of a tree, and it applies no penalties.
        counted = request.adjusts_logits and len(chunk.tokens) > len(chunk.tree)
        for index, path in enumerate(paths(chunk.tree)[-num_rows:], end - num_rows):
            if counted and (path or chunk.accepted):
                tokens = [chunk.drafts[node - 1] for node in path] or chunk.accepted
                packed[len(integers), _NUM_NUMBERS:][: len(tokens)] = tokens
            integers.append(
                (
                    chunk.seat,
                    index,
                    known + len(path),
                    *_noise_key(request.seed, chunk.sample_index),
                    min(params.top_k, vocab_size) if random else 0,
                    request.adjusts_logits,
                    chunk.history is None and not (path or chunk.accepted),
                    known + len(path) - len(request.prompt) < params.min_tokens,
                    bool(path),
                )
            )
        floats += num_rows * [
            (
                max(params.temperature, _MIN_TEMPERATURE) if random else 0.0,
                params.top_p if random else 1.0,
                params.min_p if random else 0.0,
                params.repetition_penalty,
                params.frequency_penalty,
                params.presence_penalty,
            )
        ]
    if integers:
        packed[: len(integers), :_NUM_INTEGERS] = integers
        packed.view(np.float32)[: len(floats), _NUM_INTEGERS:_NUM_NUMBERS] = floats
    return packed


def pack_masks(chunks: tuple[Chunk, ...], size: int, vocab_size: int) -> np.ndarray:
    """The chunks' `allowed`, row for row with `pack_rows`. Other rows have no bit set."""
    masks = np.zeros((size, -(-vocab_size // 8)), np.uint8)
    for chunk, end in zip(chunks, accumulate(chunk.num_rows for chunk in chunks)):
        if chunk.allowed is not None:
            masks[end - chunk.num_rows : end] = chunk.allowed
    return masks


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
