"""What a worker holds on its devices."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from jaxbatch.config import EngineConfig
from jaxbatch.engine.agreement import refuse_differences
from jaxbatch.engine.links.terms import Terms
from jaxbatch.runtime.runtime import Runtime
from jaxbatch.runtime.setup import WEIGHTS_HASH, Setup, open_model

# What a config file that is shared with the engine may hold, and a worker has no use for.
_ENGINE_OPTIONS = {
    "workers",
    "prefill_workers",
    "layers_per_host",
    "num_micro_batches",
    "speculative_config",
}


class Resident:
    """A runtime that stays loaded between sessions, for as long as the engines want the same."""

    def __init__(self, config: EngineConfig) -> None:
        self.version: str | None = None  # of the weights, unless they are its checkpoint's
        self._config = config
        self._runtime: Runtime | None = None
        self._loaded_for: Any = None

    def config_for(self, terms: Terms) -> EngineConfig:
        own = self._config.model_dump(exclude_defaults=True, exclude=_ENGINE_OPTIONS)
        required = terms["required"]
        stated = {name: own[name] for name in required if name in own}
        refuse_differences(
            {name: required[name] for name in stated}, stated, "the engine", "the worker"
        )
        local = {"devices": list(range(jax.local_device_count()))}
        return EngineConfig(**local | terms["offered"] | own | required)

    def load(self, config: EngineConfig, terms: Terms, accept: Callable[[int], None]) -> Runtime:
        """Calls `accept` with the pool's pages once nothing is refused, before it loads."""
        offered = terms["offered"] | dict.fromkeys(("num_pages", "compression", "step_timeout"))
        wanted = terms | {"offered": offered, "weights": None}
        if self.version and not terms["weights"]:  # this engine wants the checkpoint's
            self.unload()
        runtime, (loaded_for, asked_pages) = self._runtime, self._loaded_for or (None, None)
        # A larger pool will do, unless this engine wants as much as fits.
        enough = runtime and runtime.capacity.num_pages >= (config.num_pages or math.inf)
        if runtime and wanted == loaded_for and (enough or config.num_pages == asked_pages):
            accept(runtime.capacity.num_pages)
            return runtime
        self.unload()
        # The config first: the layers that are asked for may not exist in another model.
        shape = open_model(config).fingerprint()
        theirs = {name: terms["fingerprint"].get(name) for name in shape}
        refuse_differences(theirs, shape, "the engine", "the worker")
        setup = Setup.of(config, terms["layers"] and (lambda _: range(*terms["layers"])))
        own = setup.fingerprint([terms["fingerprint"][WEIGHTS_HASH]])
        if terms["weights"]:  # they will be replaced, and a trainer may have saved over the files
            own[WEIGHTS_HASH], self.version = terms["fingerprint"][WEIGHTS_HASH], "unchecked"
        refuse_differences(terms["fingerprint"], own, "the engine", "the worker")
        accept(setup.capacity.num_pages)
        self._runtime = Runtime(replace(setup, moves_pages=terms["moves_pages"]), config)
        self._loaded_for = wanted, config.num_pages
        return self._runtime

    def distrust(self) -> None:
        """Its pools may be lost, so the next session loads anew."""
        self._loaded_for = None

    def sleep(self, weights_too: bool) -> None:
        if runtime := self._runtime:
            runtime.sleep(weights_too)

    def wake_up(self, weights_only: bool = False) -> None:
        if runtime := self._runtime:
            runtime.wake_up(weights_only)

    def unload(self) -> None:
        if self._runtime:
            self._runtime.close()
        self._runtime = self._loaded_for = self.version = None
