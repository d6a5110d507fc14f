"""All that the runner does differently on a CPU and on a GPU."""

from typing import Any

from jaxbatch.runner.platforms.cpu import CpuPlatform
from jaxbatch.runner.platforms.gpu import GpuPlatform

Platform = CpuPlatform | GpuPlatform  # they have the same members; `GpuPlatform` describes them
CPU, GPU = CpuPlatform(), GpuPlatform()


def platform_of(device: Any) -> Platform:
    return CPU if device.platform == "cpu" else GPU
