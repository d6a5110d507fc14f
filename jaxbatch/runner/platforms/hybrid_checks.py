"""Runs the GPU kernels of recurrent and sparse layers on small cases whose answers are known."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.kernels.attention import RaggedBatch
from jaxbatch.kernels.recurrent_state import LoopSizes, RecurrentMetadata
from jaxbatch.kernels.reference import kda
from jaxbatch.kernels.reference.sparse_attention import Probe, attend_to_pools
from jaxbatch.layers.delta_attention import DeltaRule
from jaxbatch.layers.hyper_connections import Sinkhorn
from jaxbatch.layers.latent_backends import PoolSelection, SparseMLA

DELTA_TOLERANCE = 0.02  # of the largest result. In tiles, operands are rounded to bfloat16.
SINKHORN_TOLERANCE = 1e-4


def delta_error(kernel: Any, device: Any, rule: DeltaRule) -> float:
    """Against XLA, in outputs and matrices: a decode, drafts after pending updates, a new prompt
    and a later chunk of one."""
    rng, dim, num_tokens = np.random.default_rng(0), rule.dim, 128
    heads = rule.heads.unit if rule.compact else 2
    key_heads, decays = (1, 1) if rule.compact else (heads, dim)
    starts, lens, speculative = np.array([[9, 20, 0, 50], [1, 3, 37, 82], [0, 2, 0, 1]], np.int32)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def updates(*shape: int) -> kda.Update:
        keys, values = normal(*shape, key_heads, dim) / dim**0.5, normal(*shape, heads, dim)
        log_decays = -np.exp(2 * normal(*shape, heads, decays) - 4)
        return kda.Update._make([keys, values, log_decays, rng.random((*shape, heads, 1), "f4")])

    stored = np.array([0, *(starts - [0, 1, 0, 0])], np.int32)[:, None]
    matrices, pending = normal(len(stored), heads, dim, dim) / 4, updates(len(stored), 2)
    ragged = _ragged(starts, lens, np.zeros((len(lens), 1), np.int32))
    queries, committed = normal(num_tokens, key_heads, dim), starts + lens - speculative
    inputs = queries, updates(num_tokens), (matrices, stored, pending), (ragged, committed)

    def run(rule: Any, queries: Any, update: Any, kept: Any, step: Any) -> Any:
        (matrices, stored, pending), (ragged, committed) = kept, step
        state = kda.DeltaState(matrices, stored, pending.joined())
        batch = RecurrentMetadata.of(ragged, committed, num_tokens)
        out, state = rule(queries, update, state, batch, 1)
        return out, state.matrices

    in_xla = partial(kda.delta_rule, loop_sizes=LoopSizes(16, len(lens), 1, 1, 1))
    inputs = jax.device_put(inputs, device)
    found, expected = (jax.device_get(jax.jit(partial(run, f))(*inputs)) for f in (kernel, in_xla))
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in zip(found, expected)]))


def indexer_errors(kernel: Any, device: Any, selection: PoolSelection, page_size: int) -> int:
    """The tokens whose choice differs from a stable sort's, in contexts that are shorter than the
    choice, about as long, and longer than a span. Small integers make scores exact, and tie."""
    rng, dim, size = np.random.default_rng(0), selection.dim, selection.pool_size
    count, heads, num_tokens = selection.count, selection.heads, 16
    starts = np.array([3, count * size - 2, (kernel.span + count // 2) * size], np.int32)
    lens = np.array([1, size + 3, 1], np.int32).clip(max=num_tokens - 3)
    num_pages = int(starts[-1]) // page_size + 1
    table = np.stack([rng.permutation(num_pages) for _ in lens]).astype(np.int32)
    keys, queries, weights = (
        rng.integers(-1, 2, shape).astype(np.float32)
        for shape in (
            (1 + num_pages, 1, page_size // size, dim),
            (num_tokens, heads, dim),
            (num_tokens, heads),
        )
    )

    def choose(probe: Probe, keys: jax.Array, ragged: RaggedBatch) -> jax.Array:
        batch = RecurrentMetadata.of(ragged, ragged.context_lens, num_tokens)
        return kernel(probe, keys, batch, 1, size, count)

    probe = Probe._make([queries.astype(jnp.bfloat16), weights])
    inputs = probe, keys.astype(jnp.bfloat16), _ragged(starts, lens, table)
    found = np.asarray(jax.jit(choose)(*jax.device_put(inputs, device)))
    expected = np.full(found.shape, -1)
    ends = [(row, start + n + 1) for row, start in enumerate(starts) for n in range(lens[row])]
    for token, (row, end) in enumerate(ends):
        seen = keys[1 + table[row]].reshape(-1, dim)[: end // size]
        scores = np.maximum(seen @ queries[token].T, 0) @ weights[token]
        best = np.sort(np.argsort(-scores, kind="stable")[:count])
        expected[token, : len(best)] = best
    return int((found != expected).any(1).sum())


def sparse_error(kernel: Any, device: Any, sparse: SparseMLA, page_size: int) -> float:
    """The largest difference from XLA: a first token, a short context, a chunk that has more pools
    than it can choose, and padding. `sparse` is a tensor shard's."""
    rng, spec, num_tokens = np.random.default_rng(0), sparse.spec, 8
    size, count = sparse.pool_size, sparse.count
    scale = spec.dim**-0.5  # as in `kernel_error`, the logits have a variance of 1
    starts, lens = np.array([[0, 37, 2 * count * size + 1], [1, 1, 4]], np.int32)
    num_pages = int((starts + lens).max()) // page_size + 1
    table = np.stack([rng.permutation(num_pages) for _ in lens]).astype(np.int32)
    queries, latents = (
        rng.standard_normal(shape, np.float32).astype(jnp.bfloat16)
        for shape in ((num_tokens, spec.heads, spec.dim), (1 + num_pages, 1, page_size, spec.dim))
    )
    chosen = np.full((num_tokens, count), -1, np.int32)
    ends = [start + n + 1 for start, length in zip(starts, lens) for n in range(length)]
    for token, end in enumerate(ends):
        pools = rng.permutation(end // size)[:count]
        chosen[token, : len(pools)] = pools

    def run(attend: Any, queries: Any, latents: Any, chosen: Any, ragged: RaggedBatch) -> Any:
        batch = RecurrentMetadata.of(ragged, ragged.context_lens, num_tokens)
        out = attend(queries, latents, chosen, batch, 1, size, scale, spec.value_dim)
        return out.astype(jnp.float32)

    in_xla = partial(attend_to_pools, loop_sizes=LoopSizes(1, 1, 1, 1, 1 << 24))
    inputs = jax.device_put((queries, latents, chosen, _ragged(starts, lens, table)), device)
    found, expected = (np.asarray(jax.jit(partial(run, f))(*inputs)) for f in (kernel, in_xla))
    return float(np.abs(found - expected).max())


def sinkhorn_error(kernel: Any, device: Any, sinkhorn: Sinkhorn) -> float:
    """The largest difference from XLA."""
    shape = 20, sinkhorn.streams, sinkhorn.streams
    logits = jax.device_put(3 * np.random.default_rng(0).standard_normal(shape, np.float32), device)
    difference = jax.jit(lambda x: kernel(x, sinkhorn.mixing) - sinkhorn.plain(x))(logits)
    return float(np.abs(np.asarray(difference)).max())


def _ragged(starts: np.ndarray, lens: np.ndarray, table: np.ndarray) -> RaggedBatch:
    return RaggedBatch._make([lens, starts + lens, table, None, np.arange(len(lens), dtype="i4")])
