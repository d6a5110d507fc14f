"""All that the runner does differently on a CPU and on a GPU."""

from typing import Any

from jaxbatch.runner.platforms.cpu import CpuPlatform
from jaxbatch.runner.platforms.gpu import GpuPlatform
from jaxbatch.runner.platforms.interface import Platform

CPU, GPU = CpuPlatform(), GpuPlatform()


def platform_of(device: Any) -> Platform:
    return CPU if device.platform == "cpu" else GPU
