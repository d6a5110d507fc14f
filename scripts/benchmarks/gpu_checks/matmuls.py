"""Checks the kernels for quantised linears and experts, and times each against its floor."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gpu_checks.common import QWEN3_30B_A3B, Run, median_seconds
from jaxbatch.estimate.cards import CARDS
from jaxbatch.kernels.gpu.experts import MosaicExperts
from jaxbatch.kernels.gpu.tiles import Encoding
from jaxbatch.kernels.quantized import MatrixArrays
from jaxbatch.layers.quantization.scaled import Scaled
from jaxbatch.runner.platforms import matmul_choice
from jaxbatch.runner.platforms.tiled_layers import Tiled

_SCALED = {
    "int4": Scaled("int4", (1, 128), has_zeros=True),
    "FP8": Scaled("fp8", (1, 128)),
    "NVFP4": Scaled("fp4", (1, 16), "e4m3", has_factors=True),
    "MXFP4": Scaled("fp4", (1, 32), "e8m0"),
}
METHODS = {n: Tiled(Encoding(m.number, m.block[1], m.scale_type), m) for n, m in _SCALED.items()}
BFLOAT16 = Tiled(Encoding())


def matmuls(run: Run) -> None:
    device, wrong = jax.devices()[0], False
    with ExitStack() as stack:
        if run.tiny and device.platform != "gpu":
            from tests.kernels import interpreter

            stack.enter_context(interpreter.stand_ins())
            kernel = interpreter.matmul("portable")
        else:
            kernel = matmul_choice.matmul_for(device)
        checks = [(name, own, matmul_choice.linear_error) for name, own in METHODS.items()]
        checks += [("bfloat16 experts", BFLOAT16, matmul_choice.experts_error)]
        for name, method, check in checks[: 1 if run.tiny else None]:
            run.record(f"matmul, {name}: error {(error := check(kernel, device, method)):.4f}")
            wrong |= not error <= matmul_choice.MATMUL_TOLERANCE
        for tokens in [8] if run.tiny else [8, 32, 256, 4096]:
            for name in list(METHODS)[: 1 if run.tiny else 3]:
                _time_linear(run, kernel, name, tokens)
            _time_experts(run, kernel, "bfloat16", tokens)
            if not run.tiny:
                _time_experts(run, kernel, "FP8", tokens)
    if wrong:
        sys.exit(f"a kernel's output is wrong; the limit is {matmul_choice.MATMUL_TOLERANCE}")


def _time_linear(run: Run, kernel: Any, name: str, tokens: int) -> None:
    """The MLP's down-projection, whose sum is split when tokens are few."""
    inputs, outputs = (128, 128) if run.tiny else (14336, 4096)
    x, matrix = _rows(tokens, inputs), _tiled(METHODS[name], inputs, outputs)
    product = partial(kernel.linear, encoding=METHODS[name].encoding, dtype=x.dtype)
    work = _bytes(matrix), 2 * tokens * inputs * outputs
    _report(run, f"{name} linear, {tokens} tokens", *work, product, x, matrix)
    if name == "int4":
        wide = _rows(outputs, inputs)
        plain = partial(jnp.einsum, "ti,oi->to")
        _report(run, f"bfloat16 by XLA, {tokens} tokens", wide.nbytes, work[1], plain, x, wide)


def _time_experts(run: Run, kernel: Any, name: str, tokens: int) -> None:
    """At Qwen3-30B-A3B's shape, with a random routing."""
    keys = "num_experts", "num_experts_per_tok", "hidden_size", "moe_intermediate_size"
    count, active, width, inner = (2, 1, 128, 128) if run.tiny else map(QWEN3_30B_A3B.get, keys)
    method, x = METHODS.get(name, BFLOAT16), _rows(tokens, width)
    choices = np.random.default_rng(0).random((tokens, count)).argsort()[:, :active]
    mix = MosaicExperts(kernel, count, kernel.most_rows(method.encoding))
    gather, pairs = partial(mix.gather, count=count), jnp.asarray(choices, jnp.int32)
    label = f"{name} experts, {tokens} tokens"
    _report(run, f"{label}, sort and gather", (1 + active) * x.nbytes, 0, gather, x, pairs)
    rows, _, owners, used = jax.jit(gather)(x, pairs)

    def product(rows: jax.Array, matrices: list[MatrixArrays]) -> jax.Array:
        return kernel.grouped(rows, matrices, method.encoding, owners, used)

    for part, number, shape in (("gate and up", 2, (width, inner)), ("down", 1, (inner, width))):
        matrices = [_tiled(method, count, *shape) for _ in range(number)]
        read = _bytes(matrices) * len(np.unique(choices)) / count
        flops = 2 * choices.size * width * inner * number
        _report(run, f"{label}, {part}", read, flops, product, _rows(len(rows), shape[0]), matrices)


def _report(
    run: Run, label: str, read: float, flops: float, call: Callable, *operands: Any
) -> None:
    """One program runs the kernel on several copies of its operands. So the launch from Python
    counts for little, and no weight stays in the cache."""
    copies = [jax.tree.map(jnp.copy, operands) for _ in range(1 if run.tiny else 16)]
    program = jax.jit(lambda copies: [call(*own) for own in copies])
    repeats = 1 if run.tiny else 3
    seconds = median_seconds(lambda: jax.block_until_ready(program(copies)), repeats) / len(copies)
    kind = jax.devices()[0].device_kind.lower()
    name = next((name for name in CARDS if name in kind), "h100")
    floor = max(read / CARDS[name].bandwidth, flops / CARDS[name].bfloat16_flops)
    text = f"{label}: {1e6 * seconds:,.1f} us; the floor on the {name} is {1e6 * floor:,.1f}"
    run.record(f"{text}, or {floor / seconds:.0%} of that", seconds=seconds, floor=floor)


def _rows(count: int, width: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), (count, width), jnp.bfloat16)


def _tiled(method: Tiled, *shape: int) -> MatrixArrays:
    """One random tile, repeated."""
    *stack, inputs, outputs = shape
    tile, _ = matmul_choice.random_matrix(method, (128, 128), np.random.default_rng(0))
    steps, pairs = inputs // 128, outputs // 128
    repeats = MatrixArrays((steps * pairs, 1), (pairs, steps, 1), (pairs, steps, 1), (pairs, 1))
    return MatrixArrays(
        *(None if a is None else jnp.tile(a, (*stack, *n)) for a, n in zip(tile, repeats))
    )


def _bytes(arrays: Any) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(arrays))
