"""Decides whether an engine spans processes, and starts `jax.distributed` if it must."""

import os

import jax

from jaxbatch.config import EngineConfig
from jaxbatch.distributed.cluster import Cluster
from jaxbatch.distributed.transport.link import is_loopback, parse_address
from jaxbatch.errors import InputError
from jaxbatch.runner.devices import spans_processes

HEARTBEAT_SECONDS = 15  # after which JAX ends the processes that have outlived another


def join_cluster(config: EngineConfig) -> Cluster | None:
    """None if the engine is this process's alone."""
    _start_distributed(config)
    if config.workers != ["auto"]:
        return Cluster() if spans_processes(config) else None
    if jax.process_count() == 1:
        raise InputError(
            "workers='auto' needs several processes under jax.distributed: start more, "
            "or give the addresses of workers"
        )
    return Cluster()


def _start_distributed(config: EngineConfig) -> None:
    """Start `jax.distributed` if the config or the environment asks, and the caller has not."""
    if jax.distributed.is_initialized():
        return
    address, count, index = config.coordinator_address, config.num_processes, config.process_id
    if (address, count, index) == (None, None, None):
        launched = "SLURM_STEP_NODELIST" in os.environ and os.environ.get("SLURM_NTASKS") != "1"
        launched = launched or "JAX_COORDINATOR_ADDRESS" in os.environ
        mesh = config.num_devices > 1 and config.devices is None and not config.workers
        if not (launched and (mesh or config.workers == ["auto"])):
            return
    if address := address or os.environ.get("JAX_COORDINATOR_ADDRESS"):
        host, _ = parse_address(address)
    if "JAX_ENABLE_PREEMPTION_SERVICE" not in os.environ:  # it would swallow SIGTERM
        jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            address,
            _from_environment("JAX_NUM_PROCESSES") if count is None else count,
            _from_environment("JAX_PROCESS_ID") if index is None else index,
            coordinator_bind_address=address if address and is_loopback(host) else None,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"cannot start jax.distributed ({error}): give coordinator_address, num_processes and "
            "process_id, and build the LLM before any other use of JAX's devices"
        ) from error


def _from_environment(name: str) -> int | None:
    return int(os.environ[name]) if name in os.environ else None
