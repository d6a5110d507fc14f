"""The cards' data sheets, and devices that XLA can compile for in their absence."""

from typing import Any, NamedTuple

from jax.experimental import topologies
from jaxlib import xla_client

from jaxbatch.errors import InputError
from jaxbatch.runner.platforms.free_memory import FreeMemory

_KIB, _MIB = 2**10, 2**20
_CONTEXT_BYTES = 600 * _MIB  # about what CUDA takes for a process


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    num_sms: int
    memory: int  # bytes, as the driver reports them
    bandwidth: float  # bytes a second
    bfloat16_flops: float  # dense, on the tensor cores
    float32_flops: float
    link_bandwidth: float  # bytes a second to other cards, one way
    clock_ghz: float
    l2_cache: int
    shared_memory: int  # of an SM


CARDS = {
    "a100": Card(
        "NVIDIA A100-SXM4-80GB", (8, 0), 108, 81_050 * _MIB, 2.039e12, 312e12, 19.5e12, 300e9,
        1.41, 40 * _MIB, 164 * _KIB,
    ),
    "l40s": Card(
        "NVIDIA L40S", (8, 9), 142, 45_450 * _MIB, 0.864e12, 362e12, 91.6e12, 32e9,
        2.52, 96 * _MIB, 100 * _KIB,
    ),
    "h100": Card(
        "NVIDIA H100 80GB HBM3", (9, 0), 132, 81_000 * _MIB, 3.35e12, 989e12, 67e12, 450e9,
        1.98, 50 * _MIB, 228 * _KIB,
    ),
    "h200": Card(
        "NVIDIA H200", (9, 0), 132, 143_000 * _MIB, 4.8e12, 989e12, 67e12, 450e9,
        1.98, 50 * _MIB, 228 * _KIB,
    ),
    "b200": Card(
        "NVIDIA B200", (10, 0), 148, 182_500 * _MIB, 7.7e12, 2250e12, 75e12, 900e9,
        1.965, 126 * _MIB, 228 * _KIB,
    ),
}  # fmt: skip


def absent_devices(card: Card, count: int) -> list[Any]:
    """Devices that programs can be compiled for, but not run on.

    A process can compile for one kind of card only, since Mosaic keeps its first ptxas target.
    """
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=_target_config(card), topology=f"1x1x{count}"
        )
    except NotImplementedError:
        raise InputError(
            "estimate compiles with JAX's CUDA plugin, which is not installed. It needs no card: "
            "install jaxbatch's cuda12 extra, as in pip install '.[cuda12]'"
        ) from None
    lower_kernels_for(card.capability)
    return topology.devices


def free_when_idle(card: Card) -> FreeMemory:
    """An idle card's free memory, with this JAX and the environment's memory fraction."""
    options: Any = xla_client.generate_pjrt_gpu_plugin_options()
    most = card.memory - _CONTEXT_BYTES
    reserved = min(int(card.memory * options.get("memory_fraction", 0.75)), most)
    may_grow = "memory_fraction_policy" in options
    return FreeMemory(f"an {card.name}", most if may_grow else reserved, reserved, card.memory)


def lower_kernels_for(capability: tuple[int, int]) -> None:
    """Mosaic chooses its instructions by the card that is present, or else assumes a Hopper."""
    from jax.experimental.mosaic.gpu import utils

    utils._infer_arch = lambda: capability


def _target_config(card: Card) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    major, minor = card.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return f"""
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          driver_version: "12.9.0"  # older ones cannot capture cuBLAS or Mosaic in a CUDA graph
          core_count: {card.num_sms}
          fpus_per_core: {64 if card.capability == (8, 0) else 128}
          clock_rate_ghz: {card.clock_ghz}
          device_memory_size: {card.memory}
          memory_bandwidth: {int(card.bandwidth)}
          l2_cache_size: {card.l2_cache}
          shared_memory_per_core: {card.shared_memory}
          shared_memory_per_block: {48 * _KIB}
          shared_memory_per_block_optin: {card.shared_memory - _KIB}
          registers_per_core_limit: 65536
          registers_per_block_limit: 65536
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: {1536 if card.capability == (8, 9) else 2048}
          block_dim_limit_x: 2147483647
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
        }}
        platform_name: "CUDA"
        runtime_version {{ major: 12 minor: 9 }}
        device_description_str: "{card.name}"
    """
