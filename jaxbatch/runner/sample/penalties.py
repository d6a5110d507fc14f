"""Penalties, biases and banned stop tokens, from tables that the device keeps for each seat."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.kernels.sampling import penalize
from jaxbatch.records import Chunk
from jaxbatch.runner.forward import vocabulary
from jaxbatch.runner.sample.metadata import Rows


class PenaltyTables(NamedTuple):
    """Each is [seats, a device's part of the vocabulary]. A row is stale unless it is used."""

    counts: Any  # occurrences in the output
    bias: Any
    in_prompt: Any
    is_stop: Any

    @classmethod
    def empty(cls, seats: int, vocab_size: int) -> "PenaltyTables":
        types = (np.int32, np.float32, np.bool_, np.bool_)
        return cls(*(np.zeros((seats, vocab_size), dtype) for dtype in types))


def seat_rows(chunk: Chunk, vocab_size: int) -> PenaltyTables:
    """The tables of one seat, for the first chunk that samples in it."""
    rows, request = PenaltyTables.empty(1, vocab_size), chunk.request
    np.add.at(rows.counts[0], list(chunk.history or ()), 1)
    bias = request.params.logit_bias or {}
    rows.bias[0, list(bias)] = list(bias.values())
    rows.in_prompt[0, list(request.prompt)] = True
    rows.is_stop[0, list(request.stop_token_ids)] = True
    return rows


def set_seat(tables: PenaltyTables, seat: jax.Array, rows: PenaltyTables) -> PenaltyTables:
    """`seat` is [1], and `rows` span the whole vocabulary."""
    ids = vocabulary.shards().ids(tables.counts.shape[1])
    return jax.tree.map(lambda t, row: t.at[seat].set(row[:, ids], mode="drop"), tables, rows)


def adjust(
    logits: jax.Array,  # [rows, vocabulary]
    packed: jax.Array,
    tables: PenaltyTables,
    last_tokens: jax.Array,  # [seats]
) -> tuple[jax.Array, PenaltyTables]:
    rows = Rows.view(packed)
    last = vocabulary.shards().local(last_tokens[rows.seat], logits.shape[1])
    counts = tables.counts.at[rows.seat, last].add(rows.has_sampled, mode="drop")
    more = vocabulary.shards().local(rows.uncounted, logits.shape[1])
    is_draft = rows.is_draft[:, None]  # its path counts in its own row alone
    counts = counts.at[rows.seat[:, None], more].add(1 - is_draft, mode="drop")
    tables = tables._replace(counts=counts)
    own = jax.tree.map(lambda table: table[rows.seat], tables)
    counts = own.counts.at[jnp.arange(len(logits))[:, None], more].add(is_draft, mode="drop")
    adjusted = penalize(
        logits + own.bias,
        counts,
        own.in_prompt,
        rows.repetition_penalty,
        rows.frequency_penalty,
        rows.presence_penalty,
    )
    adjusted = jnp.where(own.is_stop & (rows.bans_stops[:, None] > 0), -jnp.inf, adjusted)
    return jnp.where(rows.uses_tables[:, None] > 0, adjusted, logits), tables
