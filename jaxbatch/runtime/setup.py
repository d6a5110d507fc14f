"""Settles what the config leaves open, before the weights are loaded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxbatch.config import EngineConfig
from jaxbatch.errors import InputError
from jaxbatch.kernels.attention import PagedAttention
from jaxbatch.models.causal_lm import CausalLM
from jaxbatch.models.layers import head_dim
from jaxbatch.models.loading import ModelSource
from jaxbatch.models.weights import corner_hash
from jaxbatch.plan import Capacity
from jaxbatch.runtime import memory
from jaxbatch.runtime.attention_choice import HeadShape, choose_attention
from jaxbatch.runtime.devices import candidate_devices, choose_mesh
from jaxbatch.runtime.loader import Loader, narrowest_blocks, size_of
from jaxbatch.runtime.mesh import Mesh, Place
from jaxbatch.runtime.packing import bucket_sizes
from jaxbatch.runtime.page_layout import PageLayout
from jaxbatch.runtime.sampler import SCORE_ROWS
from jaxbatch.runtime.stage import Stages


@dataclass(frozen=True)
class Setup:
    source: ModelSource
    model: CausalLM  # all of it, with tensors in place of arrays
    layers: range  # those that this mesh holds
    described: tuple[Any, Stages]  # what it holds of the model's ends, and its layers
    mesh: Mesh
    dtype: jnp.dtype
    attention: PagedAttention
    capacity: Capacity
    loader: Loader
    moves_pages: bool  # between the pool and the host
    footprint: memory.Footprint

    @classmethod
    def of(
        cls,
        config: EngineConfig,
        choose_layers: Callable[[CausalLM], range] | None = None,
        drafter: memory.Footprint = memory.NOTHING,
    ) -> "Setup":
        """`drafter`: what each replica's drafter takes on one of this process's devices."""
        source = open_model(config)
        candidates, shape = candidate_devices(config), source.config
        on_cpu = candidates[0].platform == "cpu"
        auto = "float32" if on_cpu or "float32" in str(shape.dtype) else "bfloat16"
        dtype = jnp.dtype(auto if config.dtype == "auto" else config.dtype)
        model = source.describe(dtype, config.enable_expert_parallel)
        layers = choose_layers(model) if choose_layers else range(len(model.layers))
        mesh = choose_mesh(config, candidates, model, len(layers))
        capacity = _capacity(config, model, mesh)

        shards = mesh.sizes.shard
        kv_heads = max(shape.num_key_value_heads // shards, 1)
        heads = HeadShape(shape.num_attention_heads // shards, kv_heads, head_dim(shape))
        backend, unroll = config.attention_backend, config.unroll_layers
        attention = choose_attention(backend, mesh.device, dtype, heads, config.page_size)
        unroll = attention.name == "hopper" if unroll is None else unroll
        stages = Stages.of([model.layers[i] for i in layers], mesh.sizes.stage, unroll)
        described = model.ends.part(layers.start == 0, layers.stop == len(model.layers)), stages

        pools = jax.tree.leaves(stages.pool_shapes(1, config.page_size, dtype, mesh.sizes))
        page_bytes = sum(pool.size * dtype.itemsize for pool in pools)
        memory.check_host_pages(config.num_host_pages, page_bytes * len(mesh.local))

        working = _working_bytes(shape, mesh.sizes, capacity)
        working += memory.expert_bytes(model, mesh, capacity.buckets[-1], dtype.itemsize)
        copies = -(-mesh.sizes.replica // len(mesh.local))

        def pages_that_fit(weight_bytes: int) -> int:
            own = weight_bytes, working, page_bytes
            footprint = memory.Footprint(*(a + copies * b for a, b in zip(own, drafter)))
            devices, share = list(mesh.local.values()), config.gpu_memory_utilization
            return memory.pages_that_fit(devices, share, footprint, config.num_pages or 1)

        pages_that_fit(size_of(narrowest_blocks(described, mesh.sizes)))  # before any download
        weights = source.weights(model, config.seed if config.load_format == "dummy" else None)
        loader = Loader(weights, mesh, dtype)
        footprint = memory.Footprint(loader.device_bytes(described), working, page_bytes)
        fitting = pages_that_fit(footprint.weight_bytes)
        num_pages = config.num_pages or memory.default_num_pages(
            mesh.device,
            fitting,
            page_bytes,
            -(-capacity.max_model_len // config.page_size),
            capacity.num_seats,
            config.max_model_len is not None,
        )
        capacity = replace(capacity, num_pages=num_pages)
        moves = bool(config.num_host_pages or config.prefill_workers)
        return cls(
            source,
            model,
            layers,
            described,
            mesh,
            dtype,
            attention,
            capacity,
            loader,
            moves,
            footprint,
        )

    @property
    def embeds(self) -> bool:
        return self.layers.start == 0

    @property
    def samples(self) -> bool:
        return self.layers.stop == len(self.model.layers)

    @property
    def boundary(self) -> tuple[int, ...]:
        """The shape of what passes between layers for each token."""
        return self.model.ends.boundary

    @property
    def page_layout(self) -> PageLayout:
        return PageLayout(self.model.layers, self.layers, self.described[1], self.mesh.sizes)

    def with_num_pages(self, num_pages: int) -> "Setup":
        return replace(self, capacity=replace(self.capacity, num_pages=num_pages))

    def fingerprint(self) -> dict[str, Any]:
        """What must be equal on hosts that work together, as JSON."""
        weights = corner_hash(self.model, self.loader.weights)
        return self.source.fingerprint() | {"the weights' hash": weights, "dtype": self.dtype.name}


def open_model(config: EngineConfig) -> ModelSource:
    return ModelSource.open(config.model, config.revision, config.hf_overrides)


def _capacity(config: EngineConfig, model: CausalLM, mesh: Mesh) -> Capacity:
    """With no pages yet."""
    limit, on_cpu = model.ends.rope.max_positions, mesh.device.platform == "cpu"
    if (max_model_len := config.max_model_len or limit) > limit:
        raise InputError(
            f"max_model_len={max_model_len} exceeds the model's {limit} positions: lower it"
        )
    tree = config.speculative_config.full_tree if config.speculative_config else ()
    return Capacity(
        num_seats=config.max_num_seqs or (64 if on_cpu else 256),
        num_pages=0,
        page_size=config.page_size,
        max_model_len=max_model_len,
        buckets=bucket_sizes(config.max_num_batched_tokens or (512 if on_cpu else 4096)),
        num_stages=mesh.sizes.stage,
        num_replicas=mesh.sizes.replica,
        num_host_pages=config.num_host_pages,
        max_drafts=len(tree),
        branching=len(set(tree)) < len(tree),
    )


def _working_bytes(shape: Any, sizes: Place, capacity: Capacity) -> int:
    """An upper estimate, in float32: seat tables, logits for two steps, a step's activations."""
    vocabulary = shape.vocab_size // (sizes.stage * sizes.shard)
    tables = 10 * capacity.num_seats * vocabulary
    logits = 8 * 4 * max(capacity.max_rows, SCORE_ROWS) * vocabulary
    widths = 3 * shape.intermediate_size // sizes.shard + 16 * shape.hidden_size
    return tables + logits + 4 * capacity.buckets[-1] * widths
