"""Packs the options of the rows that sample into one array, and reads them back on the device."""

import hashlib
import struct
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbatch.records import Capacity, Chunk, Request
from jaxbatch.trees import paths

_SEAT, _TOKEN_INDEX, _POSITION, _HAS_SAMPLED, _IS_DRAFT, _OPTIONS, _TOP_K = 0, 1, 2, 3, 4, 5, 7
_NUM_INTEGERS, _NUM_NUMBERS = 10, 16
_MIN_TEMPERATURE = 1e-20  # a smaller one would vanish in float32, and draw no differently
_KNOWN_OPTIONS = WeakKeyDictionary[Request, list[bytes]]()  # by sample


class Rows(NamedTuple):
    """First the integers and then the floats, each [rows]."""

    seat: jax.Array  # past the last seat in a padding row
    token_index: jax.Array  # in the micro-batch
    position: jax.Array  # of the token to sample
    has_sampled: jax.Array  # so the seat's last token is its own, and not yet counted
    is_draft: jax.Array
    # The options, which are the same in all rows of a sequence.
    key_low: jax.Array
    key_high: jax.Array
    top_k: jax.Array
    uses_tables: jax.Array
    stops_from: jax.Array  # the first position that may hold a stop token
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

    @property
    def bans_stops(self) -> jax.Array:
        return self.position < self.stops_from


def pack_rows(
    chunks: tuple[Chunk, ...], size: int, capacity: Capacity, vocab_size: int
) -> np.ndarray:  # [size, fields of Rows] int32
    packed = _padding(size, capacity)
    if not chunks:
        return packed
    lengths, counts = [len(c.tokens) for c in chunks], [c.num_rows for c in chunks]
    each = np.zeros((len(chunks), _NUM_NUMBERS), np.int32)  # as for a chunk's last token
    each[:, _SEAT] = [chunk.seat for chunk in chunks]
    each[:, _TOKEN_INDEX] = list(accumulate(lengths, initial=-1))[1:]
    each[:, _POSITION] = [chunk.start + len(chunk.tokens) for chunk in chunks]
    each[:, _HAS_SAMPLED] = [chunk.history is None for chunk in chunks]
    options = b"".join([_options(chunk.request)[chunk.sample_index] for chunk in chunks])
    each[:, _OPTIONS:] = np.frombuffer(options, np.int32).reshape(len(chunks), -1)
    each[:, _TOP_K] = np.minimum(each[:, _TOP_K], vocab_size)
    packed[: sum(counts), :_NUM_NUMBERS] = each.repeat(counts, axis=0)
    for chunk, end in zip(chunks, accumulate(counts)):
        if (chunk.tree or chunk.accepted) and chunk.samples:
            _place_drafts(packed[end - chunk.num_rows : end], chunk)
    return packed


def select_rows(rows: np.ndarray, chosen: np.ndarray, size: int, capacity: Capacity) -> np.ndarray:
    """For a micro-batch in which the `chosen` rows' sequences have one token each."""
    packed = _padding(size, capacity)
    own = packed[: len(chosen)]
    own[:] = rows[chosen]
    own[:, _TOKEN_INDEX], own[:, _HAS_SAMPLED] = np.arange(len(chosen)), 1
    return packed


def next_rows(packed: jax.Array, going: jax.Array, max_num_seqs: int) -> jax.Array:
    """Within a program: one position on. The rows that are not `going` become padding."""
    seats = jnp.where(going, packed[:, _SEAT], max_num_seqs)
    return packed.at[:, _SEAT].set(seats).at[:, _POSITION].add(1)


def _padding(size: int, capacity: Capacity) -> np.ndarray:
    packed = np.zeros((size, _NUM_NUMBERS + capacity.max_drafts + 1), np.int32)
    packed[:, _SEAT], packed[:, _NUM_NUMBERS:] = capacity.max_num_seqs, -1
    return packed


def _place_drafts(rows: np.ndarray, chunk: Chunk) -> None:
    """Each of the chunk's `rows` is that of its last token, so far."""
    own = paths(chunk.tree)[-len(rows) :]
    rows[:, _TOKEN_INDEX] += np.arange(1 - len(rows), 1)
    rows[:, _POSITION] += [len(path) - len(chunk.tree) for path in own]
    rows[:, _HAS_SAMPLED] &= [not (path or chunk.accepted) for path in own]
    rows[:, _IS_DRAFT] = list(map(bool, own))
    # A draft model's chunks hold one depth of a tree, and it applies no penalties.
    if chunk.request.adjusts_logits and len(chunk.tokens) > len(chunk.tree):
        for row, path in zip(rows, own):
            tokens = [chunk.drafts[node - 1] for node in path] or chunk.accepted
            row[_NUM_NUMBERS:][: len(tokens)] = tokens


def _options(request: Request) -> list[bytes]:
    if known := _KNOWN_OPTIONS.get(request):
        return known
    params, random = request.params, request.params.temperature > 0
    shared = struct.pack(
        "3i6f",
        min(params.top_k, 2**31 - 1) if random else 0,
        request.adjusts_logits,
        len(request.prompt) + min(params.min_tokens, request.max_tokens),
        max(params.temperature, _MIN_TEMPERATURE) if random else 0.0,
        params.top_p if random else 1.0,
        params.min_p if random else 0.0,
        params.repetition_penalty,
        params.frequency_penalty,
        params.presence_penalty,
    )
    samples = range(request.first_sample, request.first_sample + params.n)
    keys = (hashlib.sha256(f"{request.seed:x} {i}".encode()).digest()[:8] for i in samples)
    known = _KNOWN_OPTIONS[request] = [key + shared for key in keys]
    return known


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
