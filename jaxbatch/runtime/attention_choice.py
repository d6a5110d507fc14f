"""Chooses the attention implementation, and checks the Hopper kernel before trusting it."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.errors import InputError
from jaxbatch.kernels.attention import BatchBounds, PagedAttention, RaggedBatch
from jaxbatch.kernels.attention_xla import StaticXlaAttention, XlaAttention

# Both paths round weights and results to bfloat16, which alone moves outputs near 1 by 0.008.
KERNEL_TOLERANCE = 0.03


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int


def choose_attention(
    backend: str, device: Any, dtype: jnp.dtype, shape: HeadShape, page_size: int
) -> PagedAttention:
    xla = XlaAttention() if device.platform == "cpu" else StaticXlaAttention()
    if backend == "xla" or (backend == "auto" and device.platform != "gpu"):
        return xla
    try:
        return _checked_kernel(device, dtype, shape, page_size)
    except Exception as error:  # the kernel can fail in the compiler or the driver too
        reason = f"the Hopper attention kernel cannot be used: {error}"
        if backend == "hopper":
            raise InputError(f"{reason}; use attention_backend='xla'") from error
        warnings.warn(f"{reason}; falling back to XLA attention", stacklevel=2)
        return xla


def _checked_kernel(
    device: Any, dtype: jnp.dtype, shape: HeadShape, page_size: int
) -> PagedAttention:
    if getattr(device, "compute_capability", None) != "9.0":
        raise ValueError(f"it needs compute capability 9.0, and the device is {device.device_kind}")
    from jaxbatch.kernels.attention_hopper import HopperAttention, unsupported

    if reason := unsupported(dtype, shape.heads // shape.kv_heads, shape.dim, page_size):
        raise ValueError(reason)
    kernel = HopperAttention()
    if not (error := kernel_error(kernel, device, shape, page_size)) <= KERNEL_TOLERANCE:
        raise ValueError(f"its output differs from XLA's by {error:.3g}")
    return kernel


def kernel_error(kernel: PagedAttention, device: Any, shape: HeadShape, page_size: int) -> float:
    """The largest difference from XLA, on decodes, prefill chunks and a context that is split."""
    query_lens, context_lens = np.array([[1, 1, 37, 20, 0], [1, 700, 37, 150, 0]], np.int32)
    bounds = BatchBounds(64, len(query_lens), page_size, int(context_lens.max()))
    rng = np.random.default_rng(0)
    num_pages = bounds.sequences * -(-bounds.max_context // page_size)
    table: Any = rng.permutation(num_pages).astype(np.int32).reshape(bounds.sequences, -1)
    pool = (num_pages, shape.kv_heads, page_size, shape.dim)
    arrays = [
        rng.standard_normal(size, np.float32).astype(jnp.bfloat16)
        for size in ((bounds.tokens, shape.heads, shape.dim), pool, pool)
    ]
    operands = jax.device_put((*arrays, RaggedBatch(query_lens, context_lens, table)), device)

    def run(attention: PagedAttention) -> np.ndarray:
        work = attention.work_size(bounds, query_lens, context_lens)
        out = jax.jit(lambda q, k, v, batch: attention(q, k, v, batch, 0, None, work))(*operands)
        return np.asarray(out, np.float32)

    return float(np.abs(run(kernel) - run(StaticXlaAttention())).max())
