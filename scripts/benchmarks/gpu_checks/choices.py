"""Times the choices that compiling cannot settle. In each, the first is the engine's default."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np

from gpu_checks.common import LLAMA_8B, TINY, Run, Workload, median_seconds
from gpu_checks.engine import dummy_engine, generate_with
from gpu_checks.kernels import LLAMA_HEADS, our_kernels
from jaxbatch.kernels import sampling
from jaxbatch.kernels.attention import AttentionSpec, LayerCache, RaggedBatch
from jaxbatch.kernels.reference.attention import GpuXlaAttention
from jaxbatch.runner.platforms import cpu, gpu

_PAGE_SIZE = 64
# As a compiler option, this replaces XLA's list. So it repeats what our step uses of that.
_IN_GRAPHS = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,COLLECTIVES"}


def _announce(run: Run, question: str, seconds: dict[str, float], floor: str = "") -> None:
    times = ", ".join(f"{name} {1e6 * each:,.0f} us" for name, each in seconds.items())
    winner = min(seconds, key=seconds.__getitem__)
    run.record(f"{question}: {times}{floor}. Fastest: {winner}", seconds=seconds, winner=winner)


def _seconds(run: Run, function: Callable[..., Any], *operands: Any, **options: Any) -> float:
    """Of one call among many that are queued together."""
    jitted, count = jax.jit(function, compiler_options=options), 1 if run.tiny else 10

    def calls() -> None:
        jax.block_until_ready([jitted(*operands) for _ in range(count)])

    return median_seconds(calls, 1 if run.tiny else 3) / count


def _noise(*shape: int) -> jax.Array:
    if math.prod(shape) < 2**16:  # not worth compiling a generator for
        return jnp.asarray(np.random.default_rng(0).standard_normal(shape).astype(jnp.bfloat16))
    return jax.random.normal(jax.random.key(len(shape)), shape, jnp.bfloat16)


def choices(run: Run) -> None:
    _products(run)
    with our_kernels(run) as (forms, search):
        _attention(run, forms)
        _cuts(run, search)


def _products(run: Run) -> None:
    """Of the MLP, through enough layers that no weight stays in the cache."""
    width, inner, layers = run.model["hidden_size"], run.model["intermediate_size"], 4

    def mlps(x: jax.Array, weights: Any, subscripts: str) -> jax.Array:
        for gate_up, down in weights:
            gate, up = jnp.split(jnp.einsum(subscripts, x, gate_up), 2, axis=1)
            x += jnp.einsum(subscripts, jax.nn.silu(gate) * up, down)
        return x

    by_output = [(_noise(2 * inner, width) / 64, _noise(width, inner) / 64) for _ in range(layers)]
    ways = {
        "cuBLAS": ("ti,oi->to", by_output, False),
        "cuBLAS on [inputs, outputs]": ("ti,io->to", jax.tree.map(jnp.transpose, by_output), False),
        "Triton": ("ti,oi->to", by_output, True),
    }
    for rows in (8,) if run.tiny else (8, 32):
        seconds = {}
        for name, (subscripts, weights, triton) in ways.items():
            options = gpu.GPU_OPTIONS | {"xla_gpu_enable_triton_gemm": triton}
            function = partial(mlps, subscripts=subscripts)
            seconds[name] = (
                _seconds(run, function, _noise(rows, width), weights, **options) / layers
            )
        _announce(run, f"an MLP for {rows} rows", seconds)


def _attention(run: Run, forms: dict[str, Any]) -> None:
    name, default = next(iter(forms.items()))
    splits = {
        f"{name}, {factor} x the splits": replace(
            default, target_blocks=int(factor * default.target_blocks)
        )
        for factor in (0.5, 2)
    }
    cases = {  # (new tokens, context) for each sequence, and what differs there
        "a chunk of 2,048 at 4,096": ([(2048, 4096)], forms),
        "256 decodes at 1,024": ([(1, 1024)] * 256, {name: default, "XLA": GpuXlaAttention()}),
        "8 decodes at 4,096": ([(1, 4096)] * 8, {name: default} | splits),
    }
    if run.tiny:
        cases = {"2 decodes at 64": ([(1, 64)] * 2, {name: default, "XLA": GpuXlaAttention()})}
    spec, layers = (AttentionSpec(2, 1, 64), 1) if run.tiny else (LLAMA_HEADS, 8)
    for case, (lengths, ways) in cases.items():
        new, context = np.array(lengths, np.int32).T
        pages = int(context.sum()) // _PAGE_SIZE
        table = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(len(new), -1)
        pools = [_noise(layers * pages, spec.kv_heads, _PAGE_SIZE, spec.dim) for _ in range(2)]
        batch = jax.device_put(RaggedBatch(new, context, table, None, np.arange(len(new))))
        operands = _noise(int(new.sum()), spec.heads, spec.dim), *pools, batch
        seconds = {
            way: _seconds(run, partial(_attend, attention, spec, layers), *operands) / layers
            for way, attention in ways.items()
        }
        rate = 2 * pools[0].nbytes / layers / seconds[name] / 1e9
        _announce(run, f"attention for {case}", seconds, f"; {name} reads KV at {rate:,.0f} GB/s")


def _attend(
    attention: Any,
    spec: AttentionSpec,
    layers: int,
    queries: Any,
    keys: Any,
    values: Any,
    batch: Any,
) -> jax.Array:
    work = attention.plan(batch, len(queries), _PAGE_SIZE, spec)

    @jax.jit  # so that it is lowered once
    def layer(queries: jax.Array, first_page: jax.Array) -> jax.Array:
        return attention(queries, LayerCache(keys, values, first_page), work, spec)

    for first_page in range(0, len(keys), len(keys) // layers):
        queries = layer(queries, first_page)
    return queries


def _cuts(run: Run, search: Any) -> None:
    def both(search: Any, logits: jax.Array) -> jax.Array:
        each = jnp.ones(len(logits))
        kept = sampling.keep_top_k(logits, 50 * each, search=search)
        return kept if run.tiny else sampling.keep_top_p(kept, 0.9 * each, search=search)

    for rows in (1,) if run.tiny else (8, 256):
        logits = jax.random.normal(jax.random.key(0), (rows, run.model["vocab_size"])) * 3
        logits -= logits.max(1, keepdims=True)
        ways = {"our kernel": search, "XLA": None}
        seconds = {name: _seconds(run, partial(both, way), logits) for name, way in ways.items()}
        _announce(run, f"top-k and top-p for {rows} rows", seconds)


def cards(run: Run) -> None:
    """Under tensor parallelism, on eight layers."""
    if run.tiny:
        jax.config.update("jax_num_cpu_devices", 2)
    if (count := min(1 << (jax.device_count().bit_length() - 1), 2 if run.tiny else 8)) == 1:
        return run.record("there is one card, so tensor parallelism is not timed")
    model, length = (TINY, 4) if run.tiny else (LLAMA_8B | {"num_hidden_layers": 8}, 2048)

    def seconds(workload: Workload, **options: Any) -> float:
        options |= {"tensor_parallel_size": count, "prefill_overlap_tokens": length}
        with dummy_engine(run, model, **options) as llm:
            call = partial(generate_with, llm, workload.prompts, workload.output_tokens)
            return median_seconds(call)

    prefill, decode = Workload(2, length, 1), run.workloads[0]
    halves = {"two halves": True, "whole": False}
    times = {name: seconds(prefill, enable_prefill_overlap=on) for name, on in halves.items()}
    _announce(run, f"{prefill.name} on {count} cards", times)
    times = {"all-reduces outside CUDA graphs": seconds(decode)}
    # A CPU only parses the option, which lets the tiny run check its spelling.
    with (
        patch.dict(gpu.GPU_OPTIONS, _IN_GRAPHS),
        patch.dict(cpu.CPU_OPTIONS, _IN_GRAPHS),
    ):
        times["inside them"] = seconds(decode)
    _announce(run, f"{decode.name} on {count} cards", times)
