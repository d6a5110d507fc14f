"""Brings up this process's part of an engine, whatever other hosts it has.

Each way has two phases, so that whatever will be refused is refused before any weight is loaded.
"""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any, NamedTuple

import jax

from jaxbatch.config import EngineConfig
from jaxbatch.distributed.agreement import refuse_differences
from jaxbatch.distributed.cluster import Cluster
from jaxbatch.distributed.executor import Executor
from jaxbatch.distributed.kv_transfer.connector import KVConnector
from jaxbatch.distributed.pipeline.executor import PipelineExecutor, PipelineSetup
from jaxbatch.distributed.spmd_executor import SpmdExecutor, SpmdWorker
from jaxbatch.distributed.workers.remote import Dialer, Remote
from jaxbatch.distributed.workers.worker import Worker
from jaxbatch.engine.cluster.follower import Follower
from jaxbatch.engine.cluster.leader import CollectorOf, Leader
from jaxbatch.engine.core import EngineCore
from jaxbatch.engine.input.tokenizer import read_vocabulary
from jaxbatch.engine.loop import EngineLoop
from jaxbatch.engine.prefill_server import serve_prefills
from jaxbatch.engine.trace import Trace
from jaxbatch.engine.weight_manager import Replace, Sleeper
from jaxbatch.records import Capacity
from jaxbatch.runner.memory import NOTHING, Footprint
from jaxbatch.runner.model_runner import ModelRunner
from jaxbatch.runner.setup import Setup
from jaxbatch.scheduler.scheduler import Scheduler
from jaxbatch.spec_decode.setup import SpeculationSetup

# The options that may differ between the processes of a mesh.
_LOCAL_OPTIONS = {
    "chat_template",
    "compilation_cache",
    "coordinator_address",
    "devices",
    "download_dir",
    "generation_config",
    "gpu_memory_utilization",
    "hf_token",
    "link_secret",
    "model",
    "num_processes",
    "process_id",
    "step_timeout",
    "tokenizer",
    "trace_file",
}


class Loaded(NamedTuple):
    loop: EngineLoop | Follower
    sleepers: list[Sleeper]
    replacers: list[Replace]


class Settled(NamedTuple):
    source: Any  # the model's folder and config
    capacity: Capacity
    load: Callable[[CollectorOf], Loaded]
    weights_hash: Callable[[], str] = str  # only process 0 has one


class Layers(NamedTuple):
    """Where the model's layers run."""

    setup: Setup  # of this process's mesh
    capacity: Capacity  # for the scheduler
    # What runs steps through all of them, and what replaces the weights of other hosts.
    start: Callable[[ModelRunner], tuple[Executor, list[Replace]]]


def settle(config: EngineConfig, cluster: Cluster | None, on_failure: ExitStack) -> Settled:
    if cluster and cluster.index:
        return (_work if config.workers else _share_mesh)(config, cluster, on_failure)
    return _lead(config, cluster, on_failure)


def _lead(config: EngineConfig, cluster: Cluster | None, on_failure: ExitStack) -> Settled:
    """This process schedules."""
    speculation = SpeculationSetup.of(config, read_vocabulary)
    drafter = speculation.footprint if speculation else NOTHING
    if config.workers:
        setup, capacity, start = _over_links(config, cluster, drafter, on_failure)
    else:
        setup, capacity, start = _on_one_mesh(config, cluster, drafter)
    connector = trace = None
    if config.prefill_workers:
        dialed = _dial(config, config.secret, config.prefill_workers, on_failure)
        connector = KVConnector(config, setup, *dialed)
    if config.trace_file:
        trace = Trace(config.trace_file, capacity.num_replicas, capacity.num_stages)
        on_failure.callback(trace.close)

    def load(collector_of: CollectorOf) -> Loaded:
        runner = ModelRunner(setup, config)
        executor, elsewhere = start(runner)
        on_failure.callback(executor.close)
        sleepers: list[Sleeper] = [runner]
        replacers = [_replacer(runner), *elsewhere]
        transfers = speculator = None
        if connector:
            connector.start()
            transfers = connector.transfers
            replacers += connector.replacers()
        if speculation:
            speculator = speculation.load(setup, capacity)
            on_failure.callback(speculator.close)
            sleepers.append(speculator.drafter)
        scheduler = Scheduler(capacity, config.enable_prefix_caching, transfers, speculator)
        # Over links each host watches its own steps, and so its error names it.
        timeout = config.step_timeout * (len(config.workers) + 2 if config.workers else 1)
        if not (cluster or config.workers):
            timeout = math.inf
        core = EngineCore(scheduler, executor, connector, speculator, trace)
        loop = (
            Leader(core, timeout, cluster, collector_of) if cluster else EngineLoop(core, timeout)
        )
        return Loaded(loop, sleepers, replacers)

    return Settled(setup.source, capacity, load, setup.weights_hash)


def _on_one_mesh(config: EngineConfig, cluster: Cluster | None, drafter: Footprint) -> Layers:
    setup = Setup.of(config, drafter=drafter)
    if cluster is None:
        return Layers(setup, setup.capacity, lambda runner: (runner, []))
    setup = _agreed_setup(config, cluster, setup)
    return Layers(setup, setup.capacity, lambda runner: (SpmdExecutor(runner, cluster), []))


def _over_links(
    config: EngineConfig, cluster: Cluster | None, drafter: Footprint, on_failure: ExitStack
) -> Layers:
    """In a cluster the workers are its other processes, which are in `_work`."""
    secret = cluster.secret if cluster else config.secret
    addresses = cluster.addresses() if cluster else config.workers
    dialer, remotes = _dial(config, secret, addresses, on_failure)
    hosts = PipelineSetup.of(config, dialer, remotes, drafter)
    if cluster:
        cluster.gather(asdict(hosts.capacity))

    def start(runner: ModelRunner) -> tuple[Executor, list[Replace]]:
        pipeline = PipelineExecutor(runner, hosts.group, remotes, config)
        return pipeline, [pipeline.replacing]

    return Layers(hosts.setup, hosts.capacity, start)


def _dial(
    config: EngineConfig, secret: bytes | None, addresses: list[str], on_failure: ExitStack
) -> tuple[Dialer, list[Remote]]:
    dialer = Dialer(config, secret)
    remotes = dialer.dial(addresses, config.worker_timeout)
    for remote in remotes:
        on_failure.callback(remote.link.close, 0)
    return dialer, remotes


def _share_mesh(config: EngineConfig, cluster: Cluster, on_failure: ExitStack) -> Settled:
    """This process holds a part of process 0's mesh."""
    setup = _agreed_setup(config, cluster, Setup.of(config))

    def load(_: CollectorOf) -> Loaded:
        worker = SpmdWorker(runner := ModelRunner(setup, config))
        on_failure.callback(worker.close)
        follower = Follower(cluster, worker, worker.close, config.step_timeout)
        return Loaded(follower, [runner], [_replacer(runner)])

    return Settled(setup.source, setup.capacity, load)


def _work(config: EngineConfig, cluster: Cluster, on_failure: ExitStack) -> Settled:
    """This process is one of process 0's workers."""
    worker = Worker(config, cluster.listen_address, cluster.secret, serve_prefills)
    on_failure.callback(worker.close)
    threading.Thread(target=worker.serve, daemon=True).start()
    cluster.gather(worker.port)
    capacity = Capacity(**cluster.gather(None)[0])

    def load(_: CollectorOf) -> Loaded:  # new weights come over its link
        follower = Follower(cluster, None, worker.close, config.step_timeout)
        return Loaded(follower, [worker.loaded_runner], [])

    return Settled(worker.source, capacity, load)


def _replacer(runner: ModelRunner) -> Replace:
    return lambda new: runner.replacing(new.weights)


def _agreed_setup(config: EngineConfig, cluster: Cluster, setup: Setup) -> Setup:
    """Refuses processes that differ, and takes the smallest of their pools."""
    commits = cluster.gather(setup.source.folder.commit)
    own = config.model_dump(exclude=_LOCAL_OPTIONS) | setup.fingerprint(commits)
    own["speculative_config"] = config.speculative_config and config.speculative_config.shared
    own |= {"the attention": setup.attention.name, "JAX's version": jax.__version__}
    own["the use of the GPU kernel for top-k and top-p"] = setup.cut_search is not None
    first, *others = everyone = cluster.gather([own, setup.capacity.num_pages])
    for index, (theirs, _) in enumerate(others, 1):
        refuse_differences(first[0], theirs, "process 0", f"process {index}")
    return setup.with_num_pages(min(pages for _, pages in everyone))
