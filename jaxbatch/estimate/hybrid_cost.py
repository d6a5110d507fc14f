"""What the kernels of the delta rule and the indexer read, write and compute. The HLO shows their
operands, which hold every sequence's state and room for the longest context."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxbatch.estimate.launches import Launch
from jaxbatch.kernels.gpu.delta_kernels import TILE_TOKENS
from jaxbatch.kernels.gpu.delta_rule import PREPARE_KERNEL, TILES_KERNEL, TOKENS_KERNEL
from jaxbatch.kernels.gpu.indexer import KEEP_KERNEL, SCORE_KERNEL, tile_tokens
from jaxbatch.layers.latent_backends import PoolSelection
from jaxbatch.records import SchedulerOutput
from jaxbatch.runner.buckets import bucket_for
from jaxbatch.runner.setup import Setup


def with_hybrid_costs(
    launches: list[Launch], output: SchedulerOutput, setup: Setup
) -> list[Launch]:
    kernels: Any = setup.hybrid
    bucket = bucket_for(output.num_tokens, setup.capacity.buckets)
    if kernels.delta_kernel:
        lengths = np.array([len(chunk.tokens) for chunk in output.chunks])
        tiled = kernels.delta_kernel.num_tiles(lengths, bucket) * TILE_TOKENS
        launches = [_of_delta_rule(each, lengths, tiled, bucket) for each in launches]
    if kernels.indexer_kernel:
        selection = next(b for b in setup.described[1].backends if isinstance(b, PoolSelection))
        ends = np.concatenate([c.start + 1 + np.arange(len(c.tokens)) for c in output.chunks])
        pools = ends // selection.pool_size
        pools[pools <= selection.count] = 0
        sizes = len(output.chunks[0].tokens), bucket, selection.count, kernels.indexer_kernel.span
        launches = list(_of_indexer(launches, pools, *sizes))
    return launches


def _of_delta_rule(launch: Launch, lengths: np.ndarray, tiled: np.ndarray, bucket: int) -> Launch:
    """`lengths` are the chunks' tokens, and `tiled` those of them that go in tiles."""
    if launch.name not in (PREPARE_KERNEL, TILES_KERNEL, TOKENS_KERNEL):
        return launch
    own = lengths - tiled if launch.name == TOKENS_KERNEL else tiled
    tokens = int(own.sum())
    if launch.name == PREPARE_KERNEL:
        read, written = (amount * tokens // bucket for amount in (launch.read, launch.written))
        return launch._replace(read=read, written=written)
    *_, heads, dim = next(a.shape for a in reversed(launch.operands) if len(a.shape) == 3)
    states = np.count_nonzero(own) * heads * dim * dim * 4
    # What it changes in place is an operand too, as are all the pending updates.
    pending = sum(array.nbytes for array in launch.operands if array.shape[-1] == 3 * dim + 1)
    inputs = launch.read - launch.written - pending
    products = 3 * dim + 2 * TILE_TOKENS if launch.name == TILES_KERNEL else 0
    return launch._replace(
        read=inputs * tokens // bucket + int(states),
        written=tokens * heads * dim * 4,
        kv_written=int(states),
        flops=2 * tokens * heads * dim * products,
    )


def _of_indexer(
    launches: list[Launch], pools: np.ndarray, chunk_tokens: int, bucket: int, count: int, span: int
) -> Iterator[Launch]:
    """`pools` are those that each token scores. Each slab is taken to do its share of the whole."""
    left, share = pools, 1.0
    for launch in launches:
        if launch.name == SCORE_KERNEL:
            queries = next(array for array in launch.operands if len(array.shape) == 3)
            (tokens, heads, dim), left = queries.shape, pools
            share = tokens / bucket
            scores, readers = int(pools.sum() * share), min(chunk_tokens, tile_tokens(heads))
            read = queries.nbytes + 2 * dim * scores // readers
            launch = launch._replace(read=read, written=4 * scores, flops=2 * heads * dim * scores)
        elif launch.name == KEEP_KERNEL:
            arrays = len(launch.operands) - 1  # the first round reads no pools
            read = int(4 * arrays * left.sum() * share)
            left = left // span * count + np.minimum(left % span, count)
            launch = launch._replace(read=read, written=int(8 * left.sum() * share))
        yield launch
