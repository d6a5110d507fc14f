"""Random weights, for `load_format="dummy"`."""

import math
import zlib
from functools import cache

import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxbatch.kernels.quantized import FP8
from jaxbatch.loader.weights import Part, SplitWeights, Tensor

_PERIOD = 1_000_003
# By the type of a quantised matrix's scales. With its codes, weights then have about the same size.
_SCALES = {"float32": 0.02, FP8: 0.5, "uint8": 120}


class DummyWeights(SplitWeights):
    """Cut from one block of noise, so that billions come quickly."""

    def __init__(self, seed: int) -> None:
        normal = np.random.default_rng(seed % 2**64).standard_normal(_PERIOD, np.float32)

        @cache
        def noise(dtype: np.dtype) -> np.ndarray:
            if dtype.kind in "iu":
                bits = np.random.default_rng(seed % 2**64).bytes(_PERIOD * dtype.itemsize)
                return np.frombuffer(bits, dtype)
            return (normal if dtype == FP8 else 0.02 * normal).astype(dtype)

        self._noise = noise

    def _stored_type(self, tensor: Tensor) -> np.dtype:
        return jnp.dtype(
            "bfloat16" if tensor.fixed_type in (None, "float32") else tensor.fixed_type
        )

    def _read_stored(self, tensor: Tensor, part: Part) -> np.ndarray:
        dtype = self._stored_type(tensor)
        if (constant := _constant(tensor)) is not None:
            return np.broadcast_to(constant, tensor.shape)[part].astype(dtype)
        # The noise repeats through the tensor as it is stored. Only the part's rows are made.
        shape, part = tensor.stored_shape, part[::-1] if tensor.transposed else part
        width = shape[-1]
        rows = np.arange(math.prod(shape[:-1])).reshape(shape[:-1])[part[:-1]]
        starts = (rows * width - zlib.crc32(tensor.name.encode())) % _PERIOD
        windows = sliding_window_view(np.resize(self._noise(dtype), _PERIOD + width), width)
        array = np.require(windows[starts, part[-1]], requirements="W")
        return array.T if tensor.transposed else array


def _constant(tensor: Tensor) -> float | np.ndarray | None:
    """The values of a tensor that must not be noise."""
    if tensor.matrix is None:
        return 1.0 if tensor.name.endswith("norm.weight") else tensor.default
    if tensor.field == "order":
        return np.arange(tensor.matrix.inputs)[::-1] // tensor.matrix.block[0]
    if tensor.field == "factors":
        return 64 if tensor.matrix.spelling("factors").decode else 1 / 64
    if tensor.field == "scales":
        return _SCALES[tensor.fixed_type or ""] / (
            6 if tensor.matrix.method.number == "int4" else 1
        )
    return None
