"""What a worker holds on its devices."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from jaxbatch.config import EngineConfig
from jaxbatch.distributed.agreement import refuse_differences
from jaxbatch.distributed.workers.config import WorkerConfig
from jaxbatch.runner.model_runner import ModelRunner
from jaxbatch.runner.setup import WEIGHTS_HASH, Setup, open_model

# What a config file that is shared with the engine may hold, and a worker has no use for.
_ENGINE_OPTIONS = {
    "workers",
    "prefill_workers",
    "layers_per_host",
    "num_micro_batches",
    "speculative_config",
}


class LoadedRunner:
    """A runner that stays loaded between sessions, for as long as the engines want the same."""

    def __init__(self, config: EngineConfig) -> None:
        self.version: str | None = None  # of the weights, unless they are its checkpoint's
        self._config = config
        self._runner: ModelRunner | None = None
        self._loaded_for: Any = None

    def config_for(self, asked: WorkerConfig) -> EngineConfig:
        own = self._config.model_dump(exclude_defaults=True, exclude=_ENGINE_OPTIONS)
        required = asked["required"]
        stated = {name: own[name] for name in required if name in own}
        refuse_differences(required, required | stated, "the engine", "the worker")
        local = {"devices": list(range(jax.local_device_count()))}
        return EngineConfig(**local | asked["offered"] | own | required)

    def load(
        self, config: EngineConfig, asked: WorkerConfig, accept: Callable[[int], None]
    ) -> ModelRunner:
        """Calls `accept` with the pool's pages once nothing is refused, before it loads."""
        offered = asked["offered"] | dict.fromkeys(("num_pages", "compression", "step_timeout"))
        wanted = asked | {"offered": offered, "weights": None}
        if self.version and not asked["weights"]:  # this engine wants the checkpoint's
            self.unload()
        runner, (loaded_for, asked_pages) = self._runner, self._loaded_for or (None, None)
        # A larger pool will do, unless this engine wants as much as fits.
        enough = runner and runner.capacity.num_pages >= (config.num_pages or math.inf)
        if runner and wanted == loaded_for and (enough or config.num_pages == asked_pages):
            accept(runner.capacity.num_pages)
            return runner
        self.unload()
        # The config first: the layers that are asked for may not exist in another model.
        shape = open_model(config).fingerprint()
        theirs = {name: asked["fingerprint"].get(name) for name in shape}
        refuse_differences(theirs, shape, "the engine", "the worker")
        setup = Setup.of(config, asked["layers"] and (lambda _: range(*asked["layers"])))
        own = setup.fingerprint([asked["fingerprint"][WEIGHTS_HASH]])
        if asked["weights"]:  # they will be replaced, and a trainer may have saved over the files
            own[WEIGHTS_HASH], self.version = asked["fingerprint"][WEIGHTS_HASH], "unchecked"
        refuse_differences(asked["fingerprint"], own, "the engine", "the worker")
        accept(setup.capacity.num_pages)
        self._runner = ModelRunner(replace(setup, moves_pages=asked["moves_pages"]), config)
        self._loaded_for = wanted, config.num_pages
        return self._runner

    def distrust(self) -> None:
        """Its pools may be lost, so the next session loads anew."""
        self._loaded_for = None

    def sleep(self, weights_too: bool) -> None:
        if runner := self._runner:
            runner.sleep(weights_too)

    def wake_up(self, weights_only: bool = False) -> None:
        if runner := self._runner:
            runner.wake_up(weights_only)

    def unload(self) -> None:
        if self._runner:
            self._runner.close()
        self._runner = self._loaded_for = self.version = None
