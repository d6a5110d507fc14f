"""The small programs that lead from the last layer's output to tokens and their scores.

The host leaves out the links of this chain that no row needs, so options add programs rather than
multiply them, and the device never branches on data.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.kernels import sampling
from jaxbatch.kernels.sampling import CutSearch
from jaxbatch.layers.embedding import EmbeddingAndHead as Ends
from jaxbatch.records import NOT_FINITE, Chunk
from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.forward import vocabulary
from jaxbatch.runner.mesh import from_all_replicas
from jaxbatch.runner.sample.metadata import Rows

DeviceScores = tuple[jax.Array, jax.Array, jax.Array, jax.Array]  # see `sampling.score`
_LAST_RESORT = -1e30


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


def narrow(
    programs: Programs, logits: jax.Array, rows: jax.Array, links: Links, search: CutSearch | None
) -> jax.Array:
    """Queue the temperature and the cuts."""
    if links.random:
        logits = programs.run(_temper, logits, rows)
    if links.top_k:
        logits = programs.run(_top_k, logits, rows, donate=(0,), search=search)
    if links.top_p:
        logits = programs.run(_top_p, logits, rows, donate=(0,), search=search)
    return logits


def head(ends: Ends, activations: jax.Array, packed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The logits, and `packed` again: it is now on the device, for the rest of the chain."""
    return vocabulary.logits(ends, activations, Rows.view(packed).token_index), packed


def constrain(logits: jax.Array, masks: jax.Array, *, vocab_size: int) -> jax.Array:
    """`masks` is from `pack_masks`."""
    shards, size = vocabulary.shards(), logits.shape[1]
    bits = jnp.unpackbits(masks, axis=1, count=vocab_size, bitorder="little")
    bits = jnp.pad(bits, ((0, 0), (0, size * shards.number - vocab_size)))
    allowed = lax.dynamic_slice_in_dim(bits, shards.first(size), size, axis=1)
    # If the grammar allows only an EOS that `min_tokens` bans, the grammar wins.
    constrained = jnp.where(allowed, jnp.maximum(logits, _LAST_RESORT), -jnp.inf)
    return jnp.where(masks.any(1, keepdims=True), constrained, logits)


def _temper(logits: jax.Array, packed: jax.Array) -> jax.Array:
    rows = Rows.view(packed)
    temperature = jnp.where(rows.temperature > 0, rows.temperature, 1)
    return sampling.temper(logits, temperature, rows.min_p, vocabulary.shards())


def _top_k(logits: jax.Array, packed: jax.Array, *, search: CutSearch | None) -> jax.Array:
    return sampling.keep_top_k(logits, Rows.view(packed).top_k, vocabulary.shards(), search)


def _top_p(logits: jax.Array, packed: jax.Array, *, search: CutSearch | None) -> jax.Array:
    return sampling.keep_top_p(logits, Rows.view(packed).top_p, vocabulary.shards(), search)


def with_noise(logits: jax.Array, rows: Rows) -> jax.Array:
    """The largest of a row is its sample."""
    keys = jnp.stack([rows.key_low, rows.key_high], axis=1).astype(jnp.uint32)
    noise = sampling.gumbel_noise(keys, rows.position, vocabulary.shards().ids(logits.shape[1]))
    return logits + jnp.where(rows.temperature[:, None] > 0, noise, 0)


def draw(
    logits: jax.Array, packed: jax.Array, last_tokens: jax.Array, *, random: bool
) -> tuple[jax.Array, jax.Array]:
    rows = Rows.view(packed)
    logits = with_noise(logits, rows) if random else logits
    tokens, peaks = sampling.argmax_and_peak(logits, vocabulary.shards())
    reported = jnp.where(jnp.isfinite(peaks), tokens, NOT_FINITE)
    return from_all_replicas(reported), last_tokens.at[rows.seat].set(tokens, mode="drop")


def score(logits: jax.Array, tokens: jax.Array, *, num_top: int) -> DeviceScores:
    own = tokens[lax.axis_index("data")]
    return from_all_replicas(sampling.score(logits, own, num_top, vocabulary.shards()))


def score_prompt(
    ends: Ends, activations: jax.Array, pairs: jax.Array, *, num_top: int
) -> DeviceScores:
    logits = vocabulary.logits(ends, activations, pairs[:, 0])
    return from_all_replicas(sampling.score(logits, pairs[:, 1], num_top, vocabulary.shards()))
