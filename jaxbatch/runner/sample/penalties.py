"""Penalties, biases and banned stop tokens, from tables that the device keeps for each row."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.kernels.sampling import penalize
from jaxbatch.records import PenaltyState
from jaxbatch.runner.forward import vocabulary
from jaxbatch.runner.sample.metadata import SamplingMetadata


class PenaltyTables(NamedTuple):
    """Each is [rows, a device's part of the vocabulary]. A row without penalties is stale."""

    counts: Any  # occurrences in the output
    bias: Any
    in_prompt: Any
    is_stop: Any

    @classmethod
    def empty(cls, num_rows: int, vocab_size: int) -> "PenaltyTables":
        types = (np.int32, np.float32, np.bool_, np.bool_)
        return cls(*(np.zeros((num_rows, vocab_size), dtype) for dtype in types))

    @classmethod
    def one_row(cls, state: PenaltyState, vocab_size: int) -> "PenaltyTables":
        own = cls.empty(1, vocab_size)
        np.add.at(own.counts[0], list(state.output), 1)
        own.bias[0, [token for token, _ in state.bias]] = [bias for _, bias in state.bias]
        own.in_prompt[0, list(state.prompt)] = own.is_stop[0, list(state.stop_token_ids)] = True
        return own

    def with_row(self, row: jax.Array, new: "PenaltyTables") -> "PenaltyTables":
        """Within a program. `row` is [1], and `new` spans the whole vocabulary."""
        ids = vocabulary.shards().ids(self.counts.shape[1])
        return jax.tree.map(lambda old, own: old.at[row].set(own[:, ids], mode="drop"), self, new)

    def apply(self, logits: jax.Array, metadata: SamplingMetadata, max_drafts: int) -> jax.Array:
        """To [sampled, vocabulary]. After a draft, the drafts on its path count as output."""
        counts, bias, in_prompt, is_stop = (table[metadata.row] for table in self)
        if max_drafts:
            path = self._columns(metadata.on_path(metadata.draft, max_drafts, fill=-1))
            counts = counts.at[jnp.arange(len(logits))[:, None], path].add(1, mode="drop")
        adjusted = penalize(
            logits + bias,
            counts,
            in_prompt,
            metadata.repetition_penalty,
            metadata.frequency_penalty,
            metadata.presence_penalty,
        )
        too_early = metadata.position < metadata.stops_from
        adjusted = jnp.where(is_stop & too_early[:, None], -jnp.inf, adjusted)
        return jnp.where(metadata.has_penalties[:, None] > 0, adjusted, logits)

    def counted(self, rows: jax.Array, tokens: jax.Array) -> "PenaltyTables":
        """With these tokens as output. Negative ones are left out."""
        return self._replace(counts=self.counts.at[rows, self._columns(tokens)].add(1, mode="drop"))

    def _columns(self, tokens: jax.Array) -> jax.Array:
        return vocabulary.shards().local(tokens, self.counts.shape[1])
