"""How much memory a device has free."""

import ctypes
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from jaxlib import xla_client

from jaxbatch.errors import EngineError


class FreeMemory(NamedTuple):
    """The memory that one device has free, in bytes."""

    where: str
    total: int
    in_one_piece: int  # the KV pool is a few large arrays, which cannot span JAX's regions
    card: int = 0  # all of a GPU's memory, free or not


def steady(num_pages: int) -> int:
    """Free memory wavers from run to run. Rounding keeps the programs' shapes, and their cache."""
    step = 1 << max(num_pages.bit_length() - 5, 0)
    return num_pages // step * step


def free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def free_on_card(device: Any) -> FreeMemory:
    """What JAX has reserved and does not use, and what it can still take from the driver.

    JAX's limit alone does not tell: it counts what other processes and libraries hold.
    """
    jax.device_put(np.int32(0), device).block_until_ready()  # JAX reserves at its first array
    stats, (from_driver, card) = device.memory_stats() or {}, driver_memory(device)
    in_use = stats.get("bytes_in_use", 0)
    limit = stats.get("bytes_limit", 0)  # an allocator with no pool has none
    reserved = max(stats.get("pool_bytes", _unreported_pool(limit)), in_use)
    if limit:
        from_driver = min(from_driver, max(limit - reserved, 0))
    spare = reserved - in_use
    largest = min(stats.get("largest_free_block_bytes") or spare, spare)
    return FreeMemory(str(device), spare + from_driver, max(largest, from_driver), card)


def _unreported_pool(limit: int) -> int:
    """The `cuda_async` allocator reports no pool. If it preallocates, it holds its limit."""
    return limit if xla_client.generate_pjrt_gpu_plugin_options().get("preallocate", True) else 0


def driver_memory(device: Any) -> tuple[int, int]:
    """The free bytes and all bytes, by CUDA's driver. Unlike NVML, it numbers cards as JAX does."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(cuda, name)(*arguments):
            raise EngineError(f"cannot read the free memory of {device}: {name} gave {status}")

    card, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    call("cuDeviceGet", ctypes.pointer(card), device.local_hardware_id)
    call("cuDevicePrimaryCtxRetain", ctypes.pointer(context), card)  # the one that JAX uses
    call("cuCtxPushCurrent_v2", context)
    try:
        call("cuMemGetInfo_v2", ctypes.pointer(free), ctypes.pointer(total))
    finally:
        call("cuCtxPopCurrent_v2", ctypes.pointer(context))
        call("cuDevicePrimaryCtxRelease_v2", card)
    return free.value, total.value
