"""Traces the runner's programs on shapes alone, for models too large to load."""

from functools import partial

import jax
import numpy as np

from jaxbatch.records import NUM_SAMPLING_COLUMNS, SchedulerOutput
from jaxbatch.runner.compilation import on_blocks
from jaxbatch.runner.forward.step import forward
from jaxbatch.runner.input_batch import Packer, Tables
from jaxbatch.runner.weights.placement import narrowest_blocks


def forward_blocks(setup, shape):
    """A device's arguments of `forward`."""
    capacity, sizes, dtype = shape.capacity, setup.mesh.sizes, setup.dtype
    ends, stages = narrowest_blocks(setup.described, sizes)
    pages = stages.pool_shapes(capacity.num_pages, capacity.page_size, dtype, sizes)
    windows = stages.pool_shapes(capacity.num_window_pages, capacity.page_size, dtype, sizes, True)
    states = stages.state_shapes(capacity.num_states, capacity.max_speculative, dtype, sizes)
    columns = capacity.max_model_len // capacity.page_size
    widths = [NUM_SAMPLING_COLUMNS, columns] + [columns] * (capacity.window > 0)
    return (
        ends,
        stages,
        [paged | window | state for paged, window, state in zip(pages, windows, states)],
        jax.ShapeDtypeStruct((capacity.buckets[-1], *setup.boundary), dtype),
        Tables(*(jax.ShapeDtypeStruct((capacity.max_num_seqs, n), np.int32) for n in widths)),
        np.zeros(capacity.max_num_seqs, np.int32),
        None,
        Packer(shape, 1, 1).pack([(SchedulerOutput(),)])[0, 0],
    )


def trace(setup, shape, sharding, function=forward, blocks=None, **backends):
    count = sharding.num_devices
    arrays = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((count * x.shape[0], *x.shape[1:]), x.dtype),
        blocks or forward_blocks(setup, shape),
    )
    backends = {"attention": setup.attention, "hybrid": setup.hybrid} | backends
    function = partial(function, shape=shape, **backends)
    return on_blocks(function, sharding, donate=(2,)).trace(*arrays)
