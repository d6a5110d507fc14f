"""The processes of `jax.distributed` that share one mesh, and the links between them."""

import os
import secrets
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state  # no public call gives the coordinator's address
from jax.experimental import multihost_utils

from jaxbatch.config import EngineConfig
from jaxbatch.distributed.transport.frames import Message
from jaxbatch.distributed.transport.link import Link, Listener, connect, is_loopback, parse_address
from jaxbatch.errors import EngineError, InputError, LinkError
from jaxbatch.runner.compilation import without_tracebacks
from jaxbatch.runner.mesh import spans_processes

JOIN_SECONDS = 60
WIND_DOWN_SECONDS = 60  # for the steps that have begun, once a script has raised
_SECRET_WORDS = 8
HEARTBEAT_SECONDS = 15  # after which JAX ends the processes that have outlived another


def _broadcast(secret: np.ndarray, port: int) -> np.ndarray:
    """Gives every process the secret and the port of process 0."""
    with without_tracebacks():
        return multihost_utils.broadcast_one_to_all(np.append(secret, np.int32(port)))


class Peer:
    """Another process. A *note* is a small message to it: posting never blocks, and keeps order."""

    def __init__(self, link: Link, index: int) -> None:
        self.host = link.peer.rpartition(":")[0]
        link.peer = f"process {index} ({link.peer})"
        self.link, self.index = link, index
        self._outbox: list[Any] = []
        self._reading = Message("notes", {"notes": []})
        self._lock = threading.RLock()  # the garbage collector can abort a request anywhere

    def post(self, *note: Any, arrays: Sequence[Any] = ()) -> None:
        """A note is a kind and then JSON values. A dead link drops it, and its reader raises."""
        with self._lock, suppress(LinkError):
            self._outbox.append((note, arrays))
            if len(self._outbox) == 1:
                self.link.send(self._take_outbox)

    def notes(self) -> Iterator[tuple[list[Any], list[Any]]]:
        """Yields each note that arrives, with its arrays."""
        while True:
            message = self._reading = self.link.receive()
            arrays = iter(message.arrays)
            for note, count in message.fields["notes"]:
                yield note, list(islice(arrays, count))

    def look_ahead(self) -> list[list[Any]]:
        """The notes of the frame being read and of later ones, without consuming them."""
        messages = (self._reading, *self.link.unread())
        return [note for message in messages for note, _ in message.fields["notes"]]

    def _take_outbox(self) -> Message:
        with self._lock:
            notes, self._outbox = self._outbox, []
        fields = {"notes": [(note, len(arrays)) for note, arrays in notes]}
        return Message("notes", fields, [array for _, arrays in notes for array in arrays])


class Cluster:
    """Process 0 has a link to each of the others. Building one is collective."""

    def __init__(self) -> None:
        # Process 0 could otherwise load a cached program that differs from the others' in its
        # names alone, as after an upgrade, and their collectives would never meet.
        jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
        self.index, self.size = jax.process_index(), jax.process_count()
        host = parse_address(global_state.coordinator_address or f"{socket.gethostname()}:0")[0]
        spelt = f"[{host}]" if ":" in host else host
        words = np.frombuffer(secrets.token_bytes(4 * _SECRET_WORDS), np.int32)
        self.peers: list[Peer] = []
        self.secret = words.tobytes()
        self.listen_address = f"{spelt}:0" if is_loopback(host) else ":0"
        if self.index == 0:
            listener = Listener(self.listen_address, self.secret)
            try:
                _broadcast(words, listener.port)
                for link in (listener.accept(JOIN_SECONDS) for _ in range(1, self.size)):
                    self.peers.append(Peer(link, link.receive(JOIN_SECONDS).fields["index"]))
            except (LinkError, TimeoutError) as error:
                raise EngineError(f"not every process could reach process 0: {error}") from error
            finally:
                listener.close()
            self.peers.sort(key=lambda peer: peer.index)
            return
        shared = _broadcast(words, 0)
        self.secret = shared[:-1].tobytes()
        try:
            link = connect(f"{spelt}:{shared[-1]}", self.secret, JOIN_SECONDS)
        except LinkError as error:
            raise EngineError(f"cannot reach process 0: {error}") from error
        link.send(Message("hello", {"index": self.index}))
        self.peers.append(Peer(link, 0))

    def gather(self, value: Any) -> list[Any]:
        """All-gathers a JSON value. It may be used only at start-up, before any note is posted."""
        if self.index:
            self._send(value=value)
            return self._receive(self.peers[0])
        values = [value, *map(self._receive, self.peers)]
        self._send(value=values)
        return values

    def addresses(self) -> list[str]:
        """On process 0: where the others listen, for the ports that they give to `gather`."""
        return [f"{peer.host}:{port}" for peer, port in zip(self.peers, self.gather(None)[1:])]

    def tell(self, *note: Any, arrays: Sequence[Any] = ()) -> None:
        for peer in self.peers:
            peer.post(*note, arrays=arrays)

    def report(self, error: BaseException) -> str:
        return f"process {self.index} reports {error!r}"

    def blame(self, failure: BaseException) -> BaseException:
        """A collective can notice a death before the link does, but cannot say whose it is."""
        if not isinstance(failure, jax.errors.JaxRuntimeError):
            return failure
        lost = SimpleQueue[BaseException]()
        for peer in self.peers:
            peer.link.on_failure(lost.put)
        with suppress(Empty):
            return lost.get(timeout=1)
        return failure

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error in the block reaches the others at their next `gather`."""
        try:
            yield
        except BaseException as error:
            self._send(error=f"process {self.index} could not start: {error!r}")
            self.close()
            raise

    def close(self) -> None:
        for peer in self.peers:
            peer.link.close()

    def _send(self, **fields: Any) -> None:
        for peer in self.peers:
            with suppress(LinkError):
                peer.link.send(Message("start", fields))

    def _receive(self, peer: Peer) -> Any:
        try:
            fields = peer.link.receive().fields
        except LinkError as error:
            raise EngineError(str(error)) from error
        if "error" in fields:
            raise EngineError(fields["error"])
        return fields["value"]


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
