"""The sampler's programs, which lead from the last layer's output to tokens and logprobs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.kernels import sampling
from jaxbatch.kernels.sampling import CutSearch
from jaxbatch.layers.embedding import EmbeddingAndHead
from jaxbatch.records import NOT_FINITE, REJECTED, SamplingFlags
from jaxbatch.runner.forward import vocabulary
from jaxbatch.runner.mesh import from_all_replicas
from jaxbatch.runner.sample.metadata import SamplingMetadata
from jaxbatch.runner.sample.penalties import PenaltyTables

_LAST_RESORT = -1e30


class SamplerOptions(NamedTuple):
    """What all of an engine's sampling programs have in common."""

    vocab_size: int
    max_drafts: int
    processed_logprobs: bool
    cut_search: CutSearch | None  # for top-k and top-p; None: in XLA


def sample(
    ends: EmbeddingAndHead,
    activations: jax.Array,  # [largest bucket, *boundary]
    packed: jax.Array,  # [most sampled, fields of SamplingMetadata]
    last_tokens: jax.Array,  # [rows]
    penalties: PenaltyTables | None,  # None unless the flags have ADJUST
    masks: jax.Array | None,  # [size, vocabulary / 8] likewise; see `Chunk.allowed`
    *,
    size: int,
    flags: int,
    options: SamplerOptions,
) -> tuple[jax.Array, jax.Array, PenaltyTables | None, jax.Array]:
    """The tokens [replicas, most sampled], the new `last_tokens` and `penalties`, and the logits
    for `logprobs`. Ops that no row needs are compiled out, so the device never branches."""
    metadata = SamplingMetadata.view(packed[:size])
    logits = raw = vocabulary.logits(ends, activations, metadata.token_index)
    if penalties is not None and masks is not None:
        logits = penalties.apply(logits, metadata, options.max_drafts)
        logits = _constrain(logits, masks, options.vocab_size)
    logits = narrow(logits, metadata, flags, options.cut_search)
    noisy = with_noise(logits, metadata) if flags & SamplingFlags.RANDOM else logits
    tokens, peaks = sampling.argmax_and_peak(noisy, vocabulary.shards())

    reported, rows = jnp.where(jnp.isfinite(peaks), tokens, NOT_FINITE), metadata.row
    if options.max_drafts:
        reported = jnp.where(metadata.accepts(reported, options.max_drafts), reported, REJECTED)
        order = jnp.where(reported == REJECTED, -1, jnp.arange(size))
        is_last = jnp.zeros_like(last_tokens).at[rows].max(order, mode="drop")[rows] == order
        rows = jnp.where(is_last, rows, len(last_tokens))
    return (
        from_all_replicas(jnp.pad(reported, (0, len(packed) - size))),
        last_tokens.at[rows].set(tokens, mode="drop"),
        penalties and penalties.counted(metadata.row, reported),
        logits if options.processed_logprobs else raw,
    )


def narrow(
    logits: jax.Array, metadata: SamplingMetadata, flags: int, search: CutSearch | None
) -> jax.Array:
    """The temperature, min-p, top-k and top-p."""
    shards = vocabulary.shards()
    if flags & SamplingFlags.RANDOM:
        temperature = jnp.where(metadata.temperature > 0, metadata.temperature, 1)
        logits = sampling.temper(logits, temperature, metadata.min_p, shards)
    # A cut compares the logits with values that it has found among them. Without a barrier, XLA
    # may compute them twice, and round them differently.
    if flags & SamplingFlags.TOP_K:
        top_k = jnp.minimum(metadata.top_k, logits.shape[1] * shards.number)
        logits = sampling.keep_top_k(lax.optimization_barrier(logits), top_k, shards, search)
    if flags & SamplingFlags.TOP_P:
        logits = lax.optimization_barrier(logits)
        logits = sampling.keep_top_p(logits, metadata.top_p, shards, search)
    return logits


def with_noise(logits: jax.Array, metadata: SamplingMetadata) -> jax.Array:
    """The largest of a row is its sample."""
    keys = jnp.stack([metadata.key_low, metadata.key_high], axis=1).astype(jnp.uint32)
    ids = vocabulary.shards().ids(logits.shape[1])
    noise = sampling.gumbel_noise(keys, metadata.position, ids)
    return logits + jnp.where(metadata.temperature[:, None] > 0, noise, 0)


def logprobs(logits: jax.Array, tokens: jax.Array, *, size: int, num_top: int) -> jax.Array:
    """Of what `sample` has returned: [replicas, *LogprobRows]."""
    return _logprob_rows(logits, tokens[lax.axis_index("data"), :size], num_top)


def prompt_logprobs(
    ends: EmbeddingAndHead,
    activations: jax.Array,  # [largest bucket, *boundary]
    pairs: jax.Array,  # [tokens, 2] an index in the micro-batch, and the token that follows there
    *,
    num_top: int,
) -> jax.Array:  # [replicas, *LogprobRows]
    return _logprob_rows(vocabulary.logits(ends, activations, pairs[:, 0]), pairs[:, 1], num_top)


def _logprob_rows(logits: jax.Array, tokens: jax.Array, num_top: int) -> jax.Array:
    own, rank, top_ids, top = sampling.score(logits, tokens, num_top, vocabulary.shards())
    own, top = (lax.bitcast_convert_type(x, jnp.int32) for x in (own, top))
    pairs = jnp.stack([top_ids, top], axis=2).reshape(len(top), -1)
    return from_all_replicas(jnp.column_stack([own, rank, pairs]).astype(jnp.int32))


def _constrain(logits: jax.Array, masks: jax.Array, vocab_size: int) -> jax.Array:
    shards, size = vocabulary.shards(), logits.shape[1]
    bits = jnp.unpackbits(masks, axis=1, count=vocab_size, bitorder="little")
    bits = jnp.pad(bits, ((0, 0), (0, size * shards.number - vocab_size)))
    allowed = lax.dynamic_slice_in_dim(bits, shards.first(size), size, axis=1)
    # If the grammar allows only an EOS that `min_tokens` bans, the grammar wins.
    constrained = jnp.where(allowed, jnp.maximum(logits, _LAST_RESORT), -jnp.inf)
    return jnp.where(masks.any(1, keepdims=True), constrained, logits)
