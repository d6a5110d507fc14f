"""Settles what the config leaves open, and puts the weights on the device."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.config import EngineConfig
from jaxbatch.errors import InputError
from jaxbatch.kernels.attention import PagedAttention
from jaxbatch.models.layers import head_dim
from jaxbatch.models.loading import ModelSource
from jaxbatch.models.weights import Tensor, Weights
from jaxbatch.plan import Capacity
from jaxbatch.runtime import memory
from jaxbatch.runtime.attention_choice import HeadShape, choose_attention
from jaxbatch.runtime.packing import bucket_sizes
from jaxbatch.runtime.sampler import SCORE_ROWS
from jaxbatch.runtime.stage import Stacked, Stage


@dataclass(frozen=True)
class Setup:
    """Everything about a runtime that is known before a weight is read."""

    source: ModelSource
    device: Any
    dtype: jnp.dtype
    attention: PagedAttention
    capacity: Capacity
    described: tuple[Any, Stage]  # the model's ends and layers, with tensors in place of arrays
    weights: Weights

    @classmethod
    def of(cls, config: EngineConfig) -> "Setup":
        source = ModelSource.open(config.model, config.revision, config.hf_overrides)
        device, shape = _first_device(config.devices), source.config
        on_cpu = device.platform == "cpu"
        wide = on_cpu or "float32" in str(shape.dtype)
        auto = "float32" if wide else "bfloat16"
        dtype = jnp.dtype(auto if config.dtype == "auto" else config.dtype)
        model = source.describe(dtype)

        limit = model.ends.rope.max_positions
        max_model_len = config.max_model_len or limit
        if max_model_len > limit:
            raise InputError(
                f"max_model_len={max_model_len} exceeds the model's {limit} positions: lower it"
            )
        num_seats = config.max_num_seqs or (64 if on_cpu else 256)
        max_tokens = config.max_num_batched_tokens or (512 if on_cpu else 4096)
        page_size = config.page_size
        heads = HeadShape(shape.num_attention_heads, shape.num_key_value_heads, head_dim(shape))
        attention = choose_attention(config.attention_backend, device, dtype, heads, page_size)
        unrolled = config.unroll_layers
        stage = Stage.of(model.layers, attention.name == "hopper" if unrolled is None else unrolled)

        def pages_that_fit(weight_bytes: int) -> int:
            working = _working_bytes(shape, num_seats, max_tokens)
            footprint = memory.Footprint(weight_bytes, working, page_bytes)
            wanted = config.num_pages or 1
            return memory.pages_that_fit(device, config.gpu_memory_utilization, footprint, wanted)

        pools = jax.tree.leaves(stage.pool_shapes(1, page_size, dtype))
        page_bytes = sum(pool.size * dtype.itemsize for pool in pools)
        leaves = jax.tree.leaves((model.ends, stage))
        pages_that_fit(sum(2 * math.prod(leaf.shape) for leaf in leaves))  # before any download
        weights = source.weights(model, config.seed if config.load_format == "dummy" else None)
        sizes = (
            math.prod(x.shape) * _held_type(x, weights, dtype, device).itemsize for x in leaves
        )
        fitting = pages_that_fit(sum(sizes))
        num_pages = config.num_pages or memory.default_num_pages(
            device,
            fitting,
            page_bytes,
            -(-max_model_len // page_size),
            num_seats,
            config.max_model_len is not None,
        )
        capacity = Capacity(
            num_seats, num_pages, page_size, max_model_len, bucket_sizes(max_tokens)
        )
        return cls(source, device, dtype, attention, capacity, (model.ends, stage), weights)

    def load(self, described: Any) -> Any:
        """Read a tree's weights, one leaf at a time so that the host never holds them all."""

        def load_leaf(leaf: Tensor | Stacked) -> jax.Array:
            array = np.empty(leaf.shape, _held_type(leaf, self.weights, self.dtype, self.device))
            for part, tensor in zip(
                array if isinstance(leaf, Stacked) else [array], _tensors(leaf)
            ):
                part[...] = self.weights.read(tensor, tensor.whole)
            return jax.device_put(array, self.device).block_until_ready()

        return jax.tree.map(load_leaf, described)


def _tensors(leaf: Tensor | Stacked) -> tuple[Tensor, ...]:
    return leaf.tensors if isinstance(leaf, Stacked) else (leaf,)


def _held_type(leaf: Tensor | Stacked, weights: Weights, dtype: jnp.dtype, device: Any) -> np.dtype:
    """A CPU keeps bfloat16 weights narrow and widens them at each use: it reads half the bytes."""
    narrow = all(weights.dtype(tensor) == jnp.bfloat16 for tensor in _tensors(leaf))
    return np.dtype(jnp.bfloat16 if narrow and device.platform == "cpu" else dtype)


def _working_bytes(shape: Any, num_seats: int, max_tokens: int) -> int:
    """An upper estimate, in float32: seat tables, logits for two steps, a step's activations."""
    tables = 10 * num_seats * shape.vocab_size
    logits = 8 * 4 * max(num_seats, SCORE_ROWS) * shape.vocab_size
    return tables + logits + 4 * max_tokens * (3 * shape.intermediate_size + 16 * shape.hidden_size)


def _first_device(devices: list[Any] | None) -> Any:
    local = jax.local_devices()
    for device in devices or ():
        if not (isinstance(device, jax.Device) or device in range(len(local))):
            raise InputError(
                f"devices holds {device!r}: give JAX devices, or indices below {len(local)}"
            )
    first = devices[0] if devices else 0
    return first if isinstance(first, jax.Device) else local[int(first)]
