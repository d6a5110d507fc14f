"""Brings an engine up: alone, or in step with the other processes of its mesh."""

from dataclasses import replace
from typing import Any

from jaxbatch.config import EngineConfig
from jaxbatch.engine.cluster import Cluster
from jaxbatch.errors import InputError
from jaxbatch.runtime.setup import Setup

# The options that may differ between the processes of a mesh.
_LOCAL_OPTIONS = {
    "model",
    "devices",
    "process_id",
    "coordinator_address",
    "num_processes",
    "gpu_memory_utilization",
    "compilation_cache",
    "trace_file",
}


def agree(cluster: Cluster, config: EngineConfig, setup: Setup) -> Setup:
    """Refuse processes that differ, and take the smallest of their pools."""
    own = config.model_dump(exclude=_LOCAL_OPTIONS) | setup.fingerprint()
    first, *others = everyone = cluster.gather([own, setup.capacity.num_pages])
    for index, (theirs, _) in enumerate(others, 1):
        refuse_differences(first[0], theirs, "process 0", f"process {index}")
    num_pages = min(pages for _, pages in everyone)
    return replace(setup, capacity=replace(setup.capacity, num_pages=num_pages))


def refuse_differences(ours: dict[str, Any], theirs: dict[str, Any], us: str, them: str) -> None:
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise InputError(
                f"{name} is {ours.get(name)!r} on {us}, but {theirs.get(name)!r} on {them}: "
                "start both with the same model, options and versions"
            )
