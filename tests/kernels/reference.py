"""Ragged batches, and their attention in float64 NumPy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.kernels.attention import BatchBounds, RaggedBatch

# Each node's parent, for a draft tree whose root is the sequence's last token.
TREE = [None, 0, 0, 0, 1, 1, 2, 4, 4, 7, 3]


class Case(NamedTuple):
    lengths: list  # (new tokens, context) for each sequence
    tokens: int
    page_size: int
    heads: int = 6
    kv_heads: int = 2
    dim: int = 64
    window: int | None = None
    trees: tuple = ()  # the sequences whose new tokens are TREE


def error_against_reference(attention, case, dtype):
    rng = np.random.default_rng(0)
    lengths = np.int32([*case.lengths, (0, 0)][: case.tokens])
    bounds = BatchBounds(case.tokens, len(lengths), case.page_size, int(lengths.max()))
    columns = -(-bounds.max_context // case.page_size)
    first_page = 3
    table = rng.permutation(len(lengths) * columns).reshape(-1, columns).astype(np.int32)
    pool = (first_page + table.size, case.kv_heads, case.page_size, case.dim)
    queries, keys, values = (
        np.asarray(rng.standard_normal(shape), dtype)
        for shape in ((case.tokens, case.heads, case.dim), pool, pool)
    )

    expected, tree_mask = np.zeros(queries.shape), np.zeros(case.tokens, np.int32)
    token = 0
    for sequence, (new, context) in enumerate(case.lengths):
        k, v = (
            np.concatenate(a[first_page + table[sequence]], axis=1)
            .repeat(case.heads // case.kv_heads, axis=0)
            .astype(np.float64)
            for a in (keys, values)
        )
        for node in range(new):
            path = list(range(node + 1))
            if sequence in case.trees:
                path = [node]
                while TREE[path[0]] is not None:
                    path.insert(0, TREE[path[0]])
                tree_mask[token] = sum(1 << (node - n) for n in range(node) if n not in path)
            seen = [*range(context - new), *(context - new + n for n in path)]
            seen = seen[-(case.window or context) :]
            scores = np.einsum("hd,hkd->hk", queries[token].astype(np.float64), k[:, seen])
            weights = np.exp(scores / case.dim**0.5)
            weights /= weights.sum(1, keepdims=True)
            expected[token] = np.einsum("hk,hkd->hd", weights, v[:, seen])
            token += 1

    batch = RaggedBatch(lengths[:, 0], lengths[:, 1], table, tree_mask if case.trees else None)
    work = attention.work_size(bounds, batch.query_lens, batch.context_lens)
    assert work in attention.work_sizes(bounds)
    run = jax.jit(lambda *a: attention(*a, jnp.int32(first_page), case.window, work))
    return np.abs(np.asarray(run(queries, keys, values, batch), np.float64) - expected).max()
