"""Puts an estimate together: what the compiled step does, its floors, its time, and the memory."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from jaxbatch.config import EngineConfig
from jaxbatch.errors import InputError
from jaxbatch.estimate.attention_cost import with_attention_costs
from jaxbatch.estimate.cards import CARDS, Card, absent_devices, free_when_idle
from jaxbatch.estimate.expert_cost import with_expert_costs
from jaxbatch.estimate.hlo import Module
from jaxbatch.estimate.hybrid_cost import with_hybrid_costs
from jaxbatch.estimate.launches import (
    CompiledProgram,
    Launch,
    compile_step,
    launches_of,
    unaligned_operands,
)
from jaxbatch.estimate.workload import Workload, floors_of, output_of
from jaxbatch.records import PoolSizes
from jaxbatch.runner import memory
from jaxbatch.runner.setup import Setup
from jaxbatch.sampling_params import SamplingParams

# What the estimated time assumes. None of it is fitted to a card.
BANDWIDTH_SHARE, ARITHMETIC_SHARE = 0.8, 0.7  # of the data sheet's
KERNEL_SECONDS, COLLECTIVE_SECONDS = 1.3e-6, 10e-6  # each, beside its work


def estimate(
    config: EngineConfig,
    params: SamplingParams,
    card_name: str,
    workload: Workload,
    dump: Path | None = None,
) -> dict[str, Any]:
    """The report, as JSON. Figures are for one card. Call it for one kind of card in a process."""
    _refuse_other_models_and_hosts(config)
    card = CARDS[card_name]
    own = {"load_format": "dummy", "compilation_cache": False}
    config = config.model_copy(update=own | {"devices": absent_devices(card, config.num_devices)})
    jax.config.update("jax_enable_compilation_cache", False)  # a hit would dump nothing
    setup = Setup.of(config, absent=True)
    room = _memory(setup, config, card, workload)
    sequence_pages = -(-workload.context // config.page_size)
    windows = (room["num_window_pages"] or sequence_pages) if setup.capacity.window else 0
    setup = setup.with_pools(PoolSizes(max(room["num_pages"], sequence_pages), windows))

    output = output_of(workload, setup, config, params)
    programs = compile_step(output, setup, config)
    if dump:
        for program in programs:
            (dump / f"{program.name}.hlo").write_text(program.hlo)
    stages, capacity, layout = setup.described[1], setup.capacity, (setup.dtype, setup.mesh.sizes)
    pools = [
        stages.pool_shapes(count, config.page_size, *layout, own)
        for count, own in zip(capacity.pool_sizes, (False, True))
    ]
    pools.append(stages.state_shapes(capacity.num_states, capacity.max_speculative, *layout))
    modules = [Module(program.hlo) for program in programs]
    launches = [launches_of(m, {pool.shape for pool in jax.tree.leaves(pools)}) for m in modules]
    launches[0] = with_attention_costs(launches[0], output, setup)  # the forward pass
    launches[0] = with_expert_costs(launches[0], output, setup)
    launches[0] = with_hybrid_costs(launches[0], output, setup)
    rows = {p.name: _program(p, own, card, setup) for p, own in zip(programs, launches)}

    total = {key: sum(row[key] for row in rows.values()) for key in rows["forward"]}
    floors = floors_of(output, setup)
    peak = card.float32_flops if setup.dtype == "float32" else card.bfloat16_flops
    least = max((floors.bytes_read + floors.bytes_written) / card.bandwidth, floors.flops / peak)
    all_tokens = output.num_tokens * config.data_parallel_size
    total["seconds"] = max(total["seconds"], least)
    sparse = getattr(setup.hybrid, "sparse_kernel", None)
    return {
        "model": config.model,
        "card": card_name,
        "num_cards": config.num_devices,
        "jax": jax.__version__,
        "dtype": setup.dtype.name,
        "attention": (sparse.attention if sparse else setup.attention).name,
        **workload._asdict(),
        "step_sequences": len(output.chunks),
        "step_tokens": output.num_tokens,
        "total": total,
        "floor": floors._asdict() | {"cuda_graphs": 1, "loops": 0, "seconds": least},
        "estimated_tokens_per_second": all_tokens / total["seconds"],
        "has_uncounted_loops": any(each.repeats is None for own in launches for each in own),
        "programs": rows,
        "layer": _mean_layer(launches[0]),
        "unaligned_operands": [found for m in modules for found in unaligned_operands(m)],
        "memory": room | {"temporary_bytes": max(p.temporary_bytes for p in programs)},
    }


def _refuse_other_models_and_hosts(config: EngineConfig) -> None:
    if config.workers or config.prefill_workers:
        raise InputError("estimate covers one mesh: leave out workers and prefill_workers")
    if config.speculative_config and config.speculative_config.model:
        raise InputError(
            "estimate covers one model: leave out speculative_config, and estimate the draft "
            "model apart"
        )


def _memory(setup: Setup, config: EngineConfig, card: Card, workload: Workload) -> dict[str, Any]:
    """The memory and the KV pool, as the engine would size them on an idle card."""
    free, footprint, refusal = free_when_idle(card), setup.footprint, None
    try:
        sizes = memory.choose_num_pages(config, setup.capacity, footprint, free, setup.platform)
    except InputError as error:
        sizes, refusal = PoolSizes(0), str(error)
    sequences = -(-workload.batch // config.data_parallel_size)
    pages = -(-workload.context // config.page_size)
    windows = min(pages, setup.capacity.window_span) if setup.capacity.window else 0
    return {
        "fits": refusal is None,
        "refusal": refusal,
        "free_bytes": free.total,
        "weight_bytes": footprint.weight_bytes,
        "working_bytes": footprint.working_bytes,
        **sizes._asdict(),
        "kv_tokens": sizes.num_pages * config.page_size,
        "batch_fits": all(sequences * own <= size for own, size in zip((pages, windows), sizes)),
    }


def _program(
    program: CompiledProgram, launches: list[Launch], card: Card, setup: Setup
) -> dict[str, float]:
    seconds = sum(_seconds(each, card, setup) * (each.repeats or 1) for each in launches)
    graphs = {"cuda_graphs": program.num_graphs, "outside_graphs": program.num_outside_graphs}
    row = _sums(launches) | graphs | {"seconds": seconds}
    return {key: value * program.num_launches for key, value in row.items()}


def _sums(launches: Iterable[Launch]) -> dict[str, float]:
    """A loop whose length the data decides is counted as one pass."""
    kinds = {
        "kernel": "kernels",
        "collective": "collectives",
        "loop": "loops",
        "branch": "branches",
    }
    amounts = "bytes_read", "bytes_written", "kv_bytes_written", "flops"
    sums: dict[str, float] = dict.fromkeys([*kinds.values(), *amounts], 0)
    for each in launches:
        sums[kinds[each.kind]] += (times := each.repeats or 1)
        work = each.read, each.written + each.kv_written, each.kv_written, each.flops
        for key, amount in zip(amounts, work):
            sums[key] += amount * times
    return sums


def _seconds(launch: Launch, card: Card, setup: Setup) -> float:
    if launch.kind == "collective":
        shards = setup.mesh.sizes.shard
        trips = 2 * max(1 - 1 / shards, 0.5) if launch.name == "all-reduce" else 1
        return COLLECTIVE_SECONDS + trips * launch.written / (BANDWIDTH_SHARE * card.link_bandwidth)
    moving = (launch.read + launch.written + launch.kv_written) / (BANDWIDTH_SHARE * card.bandwidth)
    peak = card.float32_flops if launch.is_float32 else card.bfloat16_flops
    return KERNEL_SECONDS + max(moving, launch.flops / (ARITHMETIC_SHARE * peak))


def _mean_layer(launches: list[Launch]) -> dict[str, Any] | None:
    """Of all that runs from the end of the first layer's MLP to the end of the last's, whatever
    its own scope. None unless there are several, unrolled."""
    scopes = (re.search(r"\blayer_(\d+)/.*\bmlp/", launch.scope) for launch in launches)
    ends = {int(found[1]): index + 1 for index, found in enumerate(scopes) if found}
    if (count := len(ends) - 1) < 1:
        return None
    among = launches[ends[min(ends)] : ends[max(ends)]]
    collectives = Counter(each.name for each in among if each.kind == "collective")
    mean: dict[str, Any] = {key: value / count for key, value in _sums(among).items()}
    mean["collective_bytes"] = sum(map(_bytes_exchanged, among)) / count
    return mean | {"collectives": {name: n / count for name, n in collectives.items()}}


def _bytes_exchanged(launch: Launch) -> int:
    """The array that a collective gathers or sums. An all-reduce does both, so it counts twice."""
    return launch.written * (1 + (launch.name == "all-reduce")) * (launch.kind == "collective")
