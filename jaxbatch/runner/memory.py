"""Sizes the pool from free memory, and refuses what cannot fit."""

import math
from typing import Any, NamedTuple

from jaxbatch.config import EngineConfig
from jaxbatch.errors import InputError
from jaxbatch.kernels.recurrent_state import LoopSizes
from jaxbatch.layers.backend import Recurrent
from jaxbatch.layers.moe import SparseMLP, sparse_mlps
from jaxbatch.loader.sharding import Place, block_shape
from jaxbatch.records import Capacity
from jaxbatch.runner.forward.stages import Stages
from jaxbatch.runner.platforms import Platform
from jaxbatch.runner.platforms.free_memory import FreeMemory, free_host_bytes
from jaxbatch.runner.weights.placement import size_of


class Footprint(NamedTuple):
    """The memory that a model takes on one device."""

    weight_bytes: int
    working_bytes: int  # the sampler's tables and the temporaries of the largest step
    page_bytes: int  # one page, in all layers


NOTHING = Footprint(0, 0, 0)


def expert_bytes(
    layers: list[Any], platform: Platform, sizes: Place, tokens: int, dtype: Any
) -> int:
    """An upper estimate of the temporaries of one laid-out layer's routed experts."""

    def of(mlp: SparseMLP) -> int:
        shape = block_shape(mlp.experts.gate_proj.dimensions, sizes)
        pairs = tokens * mlp.gate.active * (sizes.replica if mlp.experts.is_spread else 1)
        return platform.expert_bytes(shape, pairs, dtype, mlp.experts.mix)

    return max((of(mlp) for layer in layers for mlp in sparse_mlps(layer)), default=0)


def recurrent_bytes(
    stages: Stages, capacity: Capacity, loops: LoopSizes, dtype: Any, sizes: Place
) -> int:
    """Recurrent state and block tables, and an upper estimate of hybrid layers' temporaries."""
    if not capacity.is_recurrent:
        return 0
    kept = size_of(stages.state_shapes(capacity.num_states, capacity.max_speculative, dtype, sizes))
    tables = 4 * capacity.max_num_seqs * -(-capacity.max_model_len // capacity.page_size)
    tokens, sequences = capacity.buckets[-1], min(loops.sequences, capacity.max_num_seqs)

    def copies(state: Recurrent) -> int:
        return 3 * sequences if state.history is None else tokens * (state.history + 3)

    in_use = max(
        sum(copies(s) * math.prod(block_shape(s.dimensions, sizes)) for _, s in store.slot_state)
        for store in stages.stores
    )
    return kept + tables + 4 * (in_use + 2 * loops.gathered)


def choose_num_pages(
    config: EngineConfig,
    capacity: Capacity,
    footprint: Footprint,
    free: FreeMemory,
    platform: Platform,
) -> int:
    """The size of the KV pool, which lies beside the weights. Raises if they do not fit."""
    utilization, wanted = config.gpu_memory_utilization, config.num_pages or 1
    room = int(free.total * utilization) - footprint.weight_bytes - footprint.working_bytes
    room = min(room, free.in_one_piece)
    if room < wanted * footprint.page_bytes:
        any_fit = room >= footprint.page_bytes
        remedy = "lower num_pages" if any_fit else "use a smaller model or more devices"
        pieces = f" ({_size(free.in_one_piece)} in one piece)" * (free.in_one_piece < free.total)
        raise InputError(
            f"the model does not fit in the memory of {free.where}: it needs "
            f"{_size(footprint.weight_bytes)} for weights, {_size(footprint.working_bytes)} to "
            f"work in and {_size(wanted * footprint.page_bytes)} for num_pages={wanted}, but may "
            f"use gpu_memory_utilization={utilization} of the {_size(free.total)} that are "
            f"free{pieces}; {remedy}, lower max_num_seqs or max_num_batched_tokens, or use "
            "dtype='bfloat16'"
        )
    if config.num_pages:
        return config.num_pages
    sequence_pages = -(-capacity.max_model_len // capacity.page_size)
    least = sequence_pages if config.max_model_len else 1
    default = platform.default_pages(room // footprint.page_bytes, least, footprint, free)
    return min(default, sequence_pages * capacity.max_num_seqs)


def check_host_pages(num_host_pages: int, page_bytes: int) -> None:
    if num_host_pages and num_host_pages * page_bytes > (free := free_host_bytes()):
        raise InputError(
            f"num_host_pages={num_host_pages} needs {_size(num_host_pages * page_bytes)} of host "
            f"memory, but {_size(free)} are free: lower it to {free // page_bytes} at most"
        )


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
