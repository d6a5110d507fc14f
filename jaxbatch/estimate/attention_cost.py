"""What our attention kernels read, write and compute. The HLO shows only their operands, which
are whole pools, so this follows the work list that they would be given."""

from collections import Counter

import jax
import numpy as np

from jaxbatch.estimate.launches import Launch
from jaxbatch.estimate.workload import attention_specs
from jaxbatch.kernels.attention import AttentionSpec, RaggedBatch
from jaxbatch.kernels.gpu.attention import ATTENTION_KERNEL, MERGE_KERNEL, MosaicAttention
from jaxbatch.kernels.gpu.attention_kernels import NARROW_ROWS
from jaxbatch.kernels.gpu.work_list import NOT_SPLIT, Item
from jaxbatch.records import SchedulerOutput
from jaxbatch.runner.buckets import bucket_for
from jaxbatch.runner.setup import Setup


def with_attention_costs(
    launches: list[Launch], output: SchedulerOutput, setup: Setup
) -> list[Launch]:
    """Each launch of those kernels gets the mean over the layers."""
    if not isinstance(setup.attention, MosaicAttention):
        return launches
    specs = Counter(attention_specs(setup))
    costs = np.sum([_costs(setup.attention, s, output, setup) * n for s, n in specs.items()], 0)
    calls = sum((launch.name == ATTENTION_KERNEL and launch.repeats) or 0 for launch in launches)
    layers = -(-specs.total() // setup.mesh.sizes.stage)  # two halves make two calls in each
    by_name = dict(zip((ATTENTION_KERNEL, MERGE_KERNEL), costs / specs.total() * layers / calls))

    def corrected(launch: Launch) -> Launch:
        read, written, flops = map(int, by_name[launch.name])
        return launch._replace(read=read, written=written, flops=flops)

    return [corrected(launch) if launch.name in by_name else launch for launch in launches]


def _costs(
    attention: MosaicAttention, spec: AttentionSpec, output: SchedulerOutput, setup: Setup
) -> np.ndarray:
    """[2, 3]: for attention and for the merge, the bytes read and written, and the arithmetic."""
    capacity, geometry = setup.capacity, attention.geometry(spec)
    bucket = bucket_for(output.num_tokens, capacity.buckets)
    lens = np.array([(len(c.tokens), c.start + len(c.tokens)) for c in output.chunks], np.int32)
    pages = np.zeros((len(lens), -(-lens[:, 1].max() // capacity.page_size)), np.int32)
    batch = RaggedBatch._make([*lens.T, pages, None, np.arange(len(lens))])
    table = jax.jit(lambda batch: attention.plan(batch, bucket, capacity.page_size, spec).items)
    items = [item for item in map(Item._make, table(batch).tolist()) if item.num_tokens]

    # Tiles of one sequence read the same blocks, and all but the first find them in the L2 cache.
    blocks = {(i.sequence, i.first_block + n) for i in items for n in range(i.num_blocks)}
    block_entries = 2 * geometry.block_keys * spec.kv_heads * spec.dim
    rows = [
        NARROW_ROWS if item.num_tokens * spec.group <= NARROW_ROWS else geometry.tile_rows
        for item in items
    ]
    flops = 2 * block_entries * sum(n * item.num_blocks for n, item in zip(rows, items))
    split = [item for item in items if item.first_slot != NOT_SPLIT]
    width, narrow = spec.heads * spec.dim, setup.dtype.itemsize
    partials = 4 * width * sum(item.num_tokens for item in split)
    merged = narrow * width * sum(item.num_tokens for item in split if item.split == 0)
    queries = narrow * width * bucket
    kv = (1 if spec.fp8_kv else narrow) * block_entries * len(blocks)
    return np.array([[queries + kv, queries - merged + partials, flops], [partials, merged, 0]])
