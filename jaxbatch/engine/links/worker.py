"""`jaxbatch worker`: serves one engine at a time, in the role that the engine gives it."""

import logging
import math
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax

from jaxbatch.config import EngineConfig
from jaxbatch.engine.agreement import refuse_differences
from jaxbatch.engine.links.layers_role import LayersRole
from jaxbatch.engine.links.prefill_role import serve_prefills
from jaxbatch.engine.links.remote import VERSION
from jaxbatch.engine.links.updates import receive_weights
from jaxbatch.errors import EngineError, InputError
from jaxbatch.runtime.runtime import Runtime
from jaxbatch.runtime.setup import WEIGHTS_HASH, Setup, open_model
from jaxbatch.transport.frames import Message
from jaxbatch.transport.link import Link, LinkError, Listener

# What a config file that is shared with the engine may hold, and a worker has no use for.
_ENGINE_OPTIONS = {
    "workers",
    "prefill_workers",
    "layers_per_host",
    "num_micro_batches",
    "speculative_config",
}
_HELLO_SECONDS = 10.0
_BUSY_SECONDS = 3.0  # for the engine before to finish leaving

logger = logging.getLogger(__name__)


class Worker:
    """Its weights stay loaded between sessions, for as long as the engines want the same."""

    def __init__(self, config: EngineConfig, address: str, secret: bytes | None) -> None:
        self._config, self._secret = config, secret
        self.source = open_model(config)  # refuses a wrong name now
        try:
            self._listener = Listener(address, secret)
        except LinkError as error:
            raise InputError(f"{error}: choose another address") from error
        self.port = self._listener.port
        self._busy = threading.Lock()  # held through a session; guards the five below
        self._runtime: Runtime | None = None
        self._loaded_for: Any = None
        self._version: str | None = None  # of the weights, unless they are its checkpoint's
        self._engine: tuple[str, Link] | None = None
        self._role: LayersRole | None = None
        self._broken: BaseException | None = None

    def serve(self) -> None:
        """Until it is closed. Raises if a device fails."""
        with suppress(LinkError):
            while True:
                link = self._listener.accept()
                threading.Thread(target=self._greet, args=(link,), daemon=True).start()
        if self._broken:
            raise EngineError(f"a device has failed: {self._broken}")

    def sleep(self, weights_too: bool) -> None:
        if runtime := self._runtime:
            runtime.sleep(weights_too)

    def wake_up(self) -> None:
        if runtime := self._runtime:
            runtime.wake_up()

    def close(self) -> None:
        self._listener.close()
        if engine := self._engine:
            engine[1].close(0)
        with self._busy:
            self._unload()

    def _greet(self, link: Link) -> None:
        try:
            kind, fields, _ = link.receive(_HELLO_SECONDS)
            if kind == "neighbour":
                if (role := self._role) and role.session == fields["session"]:
                    role.add_neighbour(link)
                return
            if fields.get("version") != VERSION:
                raise InputError("the engine is of another version of jaxbatch: use the same")
            if again := (engine := self._engine) and engine[0] == fields["engine"] and engine[1]:
                again.close(0)  # the engine has given it up
            if not self._busy.acquire(timeout=-1 if again else _BUSY_SECONDS):
                raise EngineError("it is serving another engine")
            try:
                self._engine = fields["engine"], link
                self._serve(link)
            finally:
                self._engine = self._role = None
                self._busy.release()
        except Exception as error:
            _report(link, error)
        finally:
            link.close(1)

    def _serve(self, link: Link) -> None:
        stages, shards = self._config.pipeline_parallel_size, self._config.tensor_parallel_size
        link.send(Message("hello", {"stages": stages, "shards": shards}))
        terms = link.receive().fields
        config = self._config_for(terms)
        link.compression = config.compression
        runtime = self._load(config, terms, link)
        kind, start, _ = link.receive()
        if kind == "update":
            return self._update(runtime, link, terms["weights"])
        logger.info("serving %s for %s", _role_name(terms["layers"]), link.peer)

        def fail(error: BaseException) -> None:
            if not isinstance(error, LinkError):
                self._loaded_for = None  # its pools may be lost
            _report(link, error)
            link.close(1)
            if isinstance(error, jax.errors.JaxRuntimeError):  # only a new process resets a card
                self._broken = error
                self._listener.close()

        if terms["layers"] is None:
            serve_prefills(runtime, config.enable_prefix_caching, link, fail)
        else:
            self._role = LayersRole(runtime, link, start, fail)
            self._role.serve(self._secret)

    def _update(self, runtime: Runtime, link: Link, version: str) -> None:
        def committed() -> None:
            self._version = version

        logger.info("taking new weights from %s", link.peer)
        receive_weights(runtime, link, committed)

    def _config_for(self, terms: dict[str, Any]) -> EngineConfig:
        own = self._config.model_dump(exclude_defaults=True, exclude=_ENGINE_OPTIONS)
        required = terms["required"]
        stated = {name: own[name] for name in required if name in own}
        refuse_differences(
            {name: required[name] for name in stated}, stated, "the engine", "the worker"
        )
        local = {"devices": list(range(jax.local_device_count()))}
        return EngineConfig(**local | terms["offered"] | own | required)

    def _load(self, config: EngineConfig, terms: dict[str, Any], link: Link) -> Runtime:
        offered = terms["offered"] | {"num_pages": None, "compression": None}
        wanted = terms | {"offered": offered, "weights": None}
        if self._version and not terms["weights"]:  # this engine wants the checkpoint's
            self._unload()
        runtime, (loaded_for, asked_pages) = self._runtime, self._loaded_for or (None, None)
        # A larger pool will do, unless this engine wants as much as fits.
        enough = runtime and runtime.capacity.num_pages >= (config.num_pages or math.inf)
        if runtime and wanted == loaded_for and (enough or config.num_pages == asked_pages):
            link.send(
                Message(
                    "accepted", {"num_pages": runtime.capacity.num_pages, "weights": self._version}
                )
            )
            return runtime
        self._unload()
        # The config first: the layers that are asked for may not exist in another model.
        shape = open_model(config).fingerprint()
        theirs = {name: terms["fingerprint"].get(name) for name in shape}
        refuse_differences(theirs, shape, "the engine", "the worker")
        setup = Setup.of(config, terms["layers"] and (lambda _: range(*terms["layers"])))
        own = setup.fingerprint()
        if terms["weights"]:  # they will be replaced, and a trainer may have saved over the files
            own[WEIGHTS_HASH], self._version = terms["fingerprint"][WEIGHTS_HASH], "unchecked"
        refuse_differences(terms["fingerprint"], own, "the engine", "the worker")
        held = {"num_pages": setup.capacity.num_pages, "weights": self._version}
        link.send(Message("accepted", held))
        self._runtime = Runtime(replace(setup, moves_pages=terms["moves_pages"]), config)
        self._loaded_for = wanted, config.num_pages
        return self._runtime

    def _unload(self) -> None:
        if self._runtime:
            self._runtime.close()
        self._runtime = self._loaded_for = self._version = None


def _role_name(layers: list[int] | None) -> str:
    return "prefills" if layers is None else f"layers {layers[0]} to {layers[1] - 1}"


def _report(link: Link, error: BaseException) -> None:
    expected = isinstance(error, LinkError | InputError | EngineError | TimeoutError)
    logger.log(logging.INFO if expected else logging.ERROR, "%s", error, exc_info=not expected)
    fields = {
        "reason": str(error) if expected else repr(error),
        "by_input": isinstance(error, InputError),
    }
    with suppress(LinkError):
        link.send(Message("error", fields))
