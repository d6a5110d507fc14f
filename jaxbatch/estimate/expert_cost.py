"""What the experts' kernels read, write and compute. The HLO shows their operands, which hold all
experts and tiles for any routing, so this counts the share that a random routing uses."""

from typing import Any

import numpy as np

from jaxbatch.estimate.launches import Launch
from jaxbatch.kernels.gpu.experts import GATHER_KERNEL
from jaxbatch.kernels.gpu.matmul import GROUPED_KERNEL
from jaxbatch.layers.moe import sparse_mlps
from jaxbatch.loader.sharding import block_shape
from jaxbatch.records import SchedulerOutput
from jaxbatch.runner.buckets import bucket_for
from jaxbatch.runner.setup import Setup

_DRAWS = 16


def with_expert_costs(
    launches: list[Launch], output: SchedulerOutput, setup: Setup
) -> list[Launch]:
    """Every layer is taken to route as the first that has experts does."""
    if not any(launch.name == GROUPED_KERNEL for launch in launches):
        return launches
    kinds = (kind.structure for kind in setup.described[1].kinds)
    layers = (kind.unflatten([None] * kind.num_leaves) for kind in kinds)  # as devices hold them
    mlp = next(m for layer in layers for m in sparse_mlps(layer) if m.experts.mix is not None)
    rows, tiles, experts = _shares_in_use(mlp, output, setup)
    stacked = 1 if setup.described[1].unrolled else len(setup.layers) / setup.mesh.sizes.stage

    def corrected(launch: Launch) -> Launch:
        if launch.name == GATHER_KERNEL:
            return launch._replace(written=int(launch.written * rows))
        if launch.name != GROUPED_KERNEL:
            return launch
        read = launch.rows_read * tiles + (launch.read - launch.rows_read) * experts / stacked
        written, flops = launch.written * tiles, launch.flops * tiles
        return launch._replace(read=int(read), written=int(written), flops=int(flops))

    return list(map(corrected, launches))


def _shares_in_use(mlp: Any, output: SchedulerOutput, setup: Setup) -> np.ndarray:
    """Of a device's gathered rows, of its tiles, and of its experts."""
    sizes, total, active = setup.mesh.sizes, mlp.experts.sizes[0], mlp.gate.active
    count = block_shape(mlp.experts.gate_proj.dimensions, sizes)[0]
    replicas = sizes.replica if mlp.experts.is_spread else 1
    bucket = bucket_for(output.num_tokens, setup.capacity.buckets)
    num_tiles, tile_rows = mlp.experts.mix.tiles(bucket * replicas * active, count)
    rng = np.random.default_rng(0)
    chosen = rng.binomial(output.num_tokens * replicas, active / total, (_DRAWS, count))
    used = chosen / tile_rows / num_tiles, -(-chosen // tile_rows) / num_tiles, (chosen > 0) / count
    return np.sum(used, axis=2).mean(1)
