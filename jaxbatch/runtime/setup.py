"""Settles what the config leaves open, before any weight is read."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxbatch.config import EngineConfig
from jaxbatch.errors import InputError
from jaxbatch.kernels.attention import PagedAttention
from jaxbatch.models.layers import head_dim
from jaxbatch.models.loading import ModelSource
from jaxbatch.plan import Capacity
from jaxbatch.runtime import memory
from jaxbatch.runtime.attention_choice import HeadShape, choose_attention
from jaxbatch.runtime.devices import candidate_devices, choose_mesh
from jaxbatch.runtime.loader import Loader, leaf_shape
from jaxbatch.runtime.mesh import Mesh, Place
from jaxbatch.runtime.packing import bucket_sizes
from jaxbatch.runtime.sampler import SCORE_ROWS
from jaxbatch.runtime.stage import Stages


@dataclass(frozen=True)
class Setup:
    source: ModelSource
    mesh: Mesh
    dtype: jnp.dtype
    attention: PagedAttention
    capacity: Capacity
    described: tuple[Any, Stages]  # the model's ends and layers, with tensors in place of arrays
    loader: Loader

    @classmethod
    def of(cls, config: EngineConfig) -> "Setup":
        source = ModelSource.open(config.model, config.revision, config.hf_overrides)
        candidates, shape = candidate_devices(config), source.config
        on_cpu = candidates[0].platform == "cpu"
        auto = "float32" if on_cpu or "float32" in str(shape.dtype) else "bfloat16"
        dtype = jnp.dtype(auto if config.dtype == "auto" else config.dtype)
        model = source.describe(dtype)
        mesh = choose_mesh(config, candidates, model)
        sizes = mesh.sizes

        limit = model.ends.rope.max_positions
        max_model_len = config.max_model_len or limit
        if max_model_len > limit:
            raise InputError(
                f"max_model_len={max_model_len} exceeds the model's {limit} positions: lower it"
            )
        num_seats = config.max_num_seqs or (64 if on_cpu else 256)
        max_tokens = config.max_num_batched_tokens or (512 if on_cpu else 4096)
        page_size = config.page_size
        kv_heads = max(shape.num_key_value_heads // sizes.shard, 1)
        heads = HeadShape(shape.num_attention_heads // sizes.shard, kv_heads, head_dim(shape))
        attention = choose_attention(config.attention_backend, mesh.device, dtype, heads, page_size)
        unroll = (
            attention.name == "hopper" if config.unroll_layers is None else config.unroll_layers
        )
        stages = Stages.of(model.layers, sizes.stage, unroll)
        described = model.ends, stages

        def pages_that_fit(weight_bytes: int) -> int:
            working = _working_bytes(shape, sizes, num_seats, max_tokens)
            footprint = memory.Footprint(weight_bytes, working, page_bytes)
            devices, share = list(mesh.local.values()), config.gpu_memory_utilization
            return memory.pages_that_fit(devices, share, footprint, config.num_pages or 1)

        pools = jax.tree.leaves(stages.pool_shapes(1, page_size, dtype, sizes))
        page_bytes = sum(pool.size * dtype.itemsize for pool in pools)
        memory.check_host_pages(config.num_host_pages, page_bytes * len(mesh.local))
        shapes = (leaf_shape(leaf, sizes) for leaf in jax.tree.leaves(described))
        pages_that_fit(2 * sum(map(math.prod, shapes)))  # before any download
        weights = source.weights(model, config.seed if config.load_format == "dummy" else None)
        loader = Loader(weights, mesh, dtype)
        fitting = pages_that_fit(loader.device_bytes(described))
        num_pages = config.num_pages or memory.default_num_pages(
            mesh.device,
            fitting,
            page_bytes,
            -(-max_model_len // page_size),
            num_seats,
            config.max_model_len is not None,
        )
        capacity = Capacity(
            num_seats,
            num_pages,
            page_size,
            max_model_len,
            bucket_sizes(max_tokens),
            sizes.stage,
            sizes.replica,
            config.num_host_pages,
        )
        return cls(source, mesh, dtype, attention, capacity, described, loader)

    def fingerprint(self) -> dict[str, Any]:
        """What must be equal on hosts that work together, as JSON."""
        shape = self.source.config.to_dict()
        ignored = ("_", "transformers_version", "id2label", "label2id")
        return {f"the model's {k}": v for k, v in shape.items() if not k.startswith(ignored)} | {
            "the type of activations": self.dtype.name,
            "the attention": self.attention.name,
            "JAX's version": jax.__version__,
        }


def _working_bytes(shape: Any, sizes: Place, num_seats: int, max_tokens: int) -> int:
    """An upper estimate, in float32: seat tables, logits for two steps, a step's activations."""
    vocabulary = shape.vocab_size // (sizes.stage * sizes.shard)
    tables = 10 * num_seats * vocabulary
    logits = 8 * 4 * max(num_seats, SCORE_ROWS) * vocabulary
    widths = 3 * shape.intermediate_size // sizes.shard + 16 * shape.hidden_size
    return tables + logits + 4 * max_tokens * widths
