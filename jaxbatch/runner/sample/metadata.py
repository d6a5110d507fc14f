"""What the sampler knows of each token that it samples, within a program."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_NUM_INTEGERS = 10


class SamplingMetadata(NamedTuple):
    """Each field is [sampled]. The forward pass leaves them on the device, as one int32 array."""

    # From the step's upload.
    row: jax.Array  # of the persistent batch; past the last in padding
    token_index: jax.Array  # in the micro-batch: the token after which this one is sampled
    position: jax.Array  # of the token to sample
    ancestors: jax.Array  # bit d is set if the entry d + 1 places before is an ancestor in a tree
    draft: jax.Array  # the token at `token_index` if that is a draft, else -1
    # From the persistent batch: see `Request.sampling_columns`.
    key_low: jax.Array
    key_high: jax.Array
    top_k: jax.Array
    has_penalties: jax.Array
    stops_from: jax.Array  # the first position that may hold a stop token
    temperature: jax.Array
    top_p: jax.Array
    min_p: jax.Array
    repetition_penalty: jax.Array
    frequency_penalty: jax.Array
    presence_penalty: jax.Array

    @staticmethod
    def pack(
        sampled: jax.Array,  # [fields, some sampled] see `StepInputs`
        columns: jax.Array,  # [rows, sampling columns]
        size: int,
    ) -> jax.Array:  # [size, fields]
        own = jnp.pad(
            sampled.T, ((0, size - sampled.shape[1]), (0, 0)), constant_values=len(columns)
        )
        return jnp.concatenate([own, columns.at[own[:, 0]].get(mode="fill", fill_value=0)], axis=1)

    @classmethod
    def view(cls, packed: jax.Array) -> "SamplingMetadata":
        floats = lax.bitcast_convert_type(packed[:, _NUM_INTEGERS:], jnp.float32)
        return cls._make([*packed[:, :_NUM_INTEGERS].T, *floats.T])

    def on_path(self, values: jax.Array, max_drafts: int, fill: int) -> jax.Array:
        """[sampled, 1 + max_drafts]: each entry's own value, and those of its ancestors."""
        distances = jnp.arange(max_drafts)
        earlier = values[jnp.arange(len(values))[:, None] - distances - 1]
        is_ancestor = self.ancestors[:, None] >> distances & 1
        return jnp.column_stack([values, jnp.where(is_ancestor, earlier, fill)])

    def accepts(self, tokens: jax.Array, max_drafts: int) -> jax.Array:
        """This is all of verification. A draft is right if it is the model's own token after its
        parent, and accepted if all drafts on its path are right."""
        distance = lax.population_count(self.ancestors ^ (self.ancestors - 1))  # to the lowest bit
        is_right = (self.draft < 0) | (self.draft == tokens[jnp.arange(len(tokens)) - distance])
        return self.on_path(is_right, max_drafts, fill=True).all(1)
