"""Sizes the pool from free memory, and refuses what cannot fit."""

import math
from typing import Any, NamedTuple

from jaxbatch.config import EngineConfig
from jaxbatch.errors import InputError
from jaxbatch.kernels.recurrent_state import LoopSizes
from jaxbatch.kernels.reference.experts import RAGGED_ROWS
from jaxbatch.layers.backend import Recurrent
from jaxbatch.layers.moe import SparseMLP, sparse_mlps
from jaxbatch.loader.sharding import Place, block_shape
from jaxbatch.models.causal_lm import CausalLM
from jaxbatch.records import Capacity
from jaxbatch.runner.forward.stages import Stages
from jaxbatch.runner.mesh import Mesh
from jaxbatch.runner.platforms.free_memory import FreeMemory, free_host_bytes
from jaxbatch.runner.weights.placement import size_of

# On a CPU the pool shares memory with everything else, so the default does not take it all.
_CPU_POOL_BYTES = 1 << 30
# If a program's arrays pass 80% of the card, XLA logs an error, and leaves its scheduler no memory
# to overlap work in. The default pool stays below that, unless it would lose half its pages.
_XLA_SHARE = 0.79


class Footprint(NamedTuple):
    """On one device."""

    weight_bytes: int
    working_bytes: int  # the sampler's tables and the temporaries of the largest step
    page_bytes: int  # one page, in all layers


NOTHING = Footprint(0, 0, 0)


def expert_bytes(model: CausalLM, mesh: Mesh, num_tokens: int, itemsize: int) -> int:
    """An upper estimate of the temporaries of one layer's routed experts."""

    def of(mlp: SparseMLP) -> int:
        count, width, inner = block_shape(mlp.experts.gate_proj.weight.dimensions, mesh.sizes)
        pairs = num_tokens * mlp.gate.active * (mesh.sizes.replica if mlp.experts.is_spread else 1)
        rows = 4 * pairs * 3 * (width + inner)
        if mesh.device.platform == "cpu":
            return rows
        # The layer's matrices, sliced or widened, and XLA's copy of the rows for every expert.
        copied = min(pairs, RAGGED_ROWS) * max(width, inner)
        return rows + itemsize * count * (3 * width * inner + copied)

    return max(map(of, sparse_mlps(model)), default=0)


def slot_bytes(
    stages: Stages, capacity: Capacity, loop_sizes: LoopSizes, dtype: Any, sizes: Place
) -> int:
    """The slots and the page tables, and an upper estimate of the temporaries of hybrid layers."""
    if not capacity.has_slots:
        return 0
    held = size_of(stages.slot_shapes(capacity.num_slots, capacity.max_speculative, dtype, sizes))
    tables = 4 * capacity.max_num_seqs * -(-capacity.max_model_len // capacity.page_size)
    tokens, sequences = capacity.buckets[-1], min(loop_sizes.sequences, capacity.max_num_seqs)

    def copies(state: Recurrent) -> int:
        return 3 * sequences if state.history is None else tokens * (state.history + 3)

    in_use = max(
        sum(copies(s) * math.prod(block_shape(s.dimensions, sizes)) for _, s in store.slot_state)
        for store in stages.stores
    )
    return held + tables + 4 * (in_use + 2 * loop_sizes.gathered)


def pages_that_fit(free: FreeMemory, utilization: float, footprint: Footprint, wanted: int) -> int:
    """How many pages fit beside the weights on a device. Raises if fewer than `wanted` do."""
    room = int(free.total * utilization) - footprint.weight_bytes - footprint.working_bytes
    room = min(room, free.in_one_piece)
    if room < wanted * footprint.page_bytes:
        remedy = (
            "lower num_pages"
            if room >= footprint.page_bytes
            else "use a smaller model or more devices"
        )
        pieces = f" ({_size(free.in_one_piece)} in one piece)" * (free.in_one_piece < free.total)
        raise InputError(
            f"the model does not fit in the memory of {free.where}: it needs "
            f"{_size(footprint.weight_bytes)} for weights, {_size(footprint.working_bytes)} to "
            f"work in and {_size(wanted * footprint.page_bytes)} for num_pages={wanted}, but may "
            f"use gpu_memory_utilization={utilization} of the {_size(free.total)} that are "
            f"free{pieces}; {remedy}, lower max_num_seqs or max_num_batched_tokens, or use "
            "dtype='bfloat16'"
        )
    return room // footprint.page_bytes


def check_host_pages(num_host_pages: int, page_bytes: int) -> None:
    if num_host_pages and num_host_pages * page_bytes > (free := free_host_bytes()):
        raise InputError(
            f"num_host_pages={num_host_pages} needs {_size(num_host_pages * page_bytes)} of host "
            f"memory, but {_size(free)} are free: lower it to {free // page_bytes} at most"
        )


def choose_num_pages(
    config: EngineConfig, capacity: Capacity, footprint: Footprint, free: FreeMemory
) -> int:
    """Raises if the model does not fit."""
    fitting = pages_that_fit(free, config.gpu_memory_utilization, footprint, config.num_pages or 1)
    if config.num_pages:
        return config.num_pages
    sequence_pages = -(-capacity.max_model_len // capacity.page_size)
    limits = [sequence_pages * capacity.max_num_seqs]
    if free.card is None:
        least = sequence_pages if config.max_model_len else 1
        limits.append(max(_CPU_POOL_BYTES // footprint.page_bytes, least))
    else:
        within = (int(free.card * _XLA_SHARE) - footprint.weight_bytes) // footprint.page_bytes
        fitting = min(fitting, within) if 2 * within > fitting else fitting
    # Free memory wavers from run to run. Rounding keeps the programs' shapes, and so their cache.
    step = 1 << max(fitting.bit_length() - 5, 0)
    return min(fitting // step * step, *limits)


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
