"""What an engine asks of its workers. A worker takes the `required` options, and the `offered`
unless it has its own; see `LoadedRunner`."""

from dataclasses import dataclass
from typing import Any

from jaxbatch.config import EngineConfig
from jaxbatch.distributed.workers.remote import Dialer, Remote
from jaxbatch.errors import InputError
from jaxbatch.runner.setup import Setup

WorkerConfig = dict[str, Any]  # as JSON


def prefill_config(config: EngineConfig, setup: Setup, remotes: list[Remote]) -> WorkerConfig:
    """It has a scheduler of its own, so it may size its steps itself."""
    return {
        "required": _required(config, setup),
        "offered": _offered(config) | _step_sizes(setup),
        "fingerprint": setup.fingerprint(remote.commit for remote in remotes),
        "moves_pages": True,
        "layers": None,
    }


def layer_config(config: EngineConfig, setup: Setup, remote: Remote, layers: range) -> WorkerConfig:
    """It runs the engine's steps, so it needs room for whatever they name."""
    planned = config.model_dump(include={"data_parallel_size", "num_host_pages"})
    return {
        "required": _required(config, setup) | planned | _step_sizes(setup),
        "offered": _offered(config),
        "fingerprint": setup.fingerprint([remote.commit]),
        "moves_pages": setup.moves_pages,
        "layers": (layers.start, layers.stop),
    }


def _required(config: EngineConfig, setup: Setup) -> dict[str, Any]:
    required = config.model_dump(
        include={"hf_overrides", "load_format", "page_size", "logprobs_mode", "max_logprobs"}
    )
    required["speculative_config"] = (own := config.speculative_config) and own.shared
    required |= {"dtype": setup.dtype.name, "max_model_len": setup.capacity.max_model_len}
    if config.load_format == "dummy":
        required["seed"] = config.seed
    return required


def _offered(config: EngineConfig) -> dict[str, Any]:
    names = {"num_pages", "enable_prefix_caching", "compression", "step_timeout"}
    return config.model_dump(include=names)


def _step_sizes(setup: Setup) -> dict[str, int]:
    capacity = setup.capacity
    return {"max_num_seqs": capacity.max_num_seqs, "max_num_batched_tokens": capacity.buckets[-1]}


def configure(remote: Remote, asked: WorkerConfig) -> int:
    """For the first time. Returns the worker's pages."""
    remote.send("configure", **asked, weights=None)
    return remote.expect("accepted")["num_pages"]


@dataclass
class WorkerGroup:
    """Workers that serve together, and what they must have in every later session."""

    dialer: Dialer
    asked: dict[str, WorkerConfig]  # by address
    num_pages: int
    timeout: float
    version: str | None = None  # names the weights of the last update

    def dial(self, timeout: float) -> list[Remote]:
        return self.dialer.dial(self.asked, timeout)

    def configure(self, remotes: list[Remote], next_version: str | None = None) -> None:
        """With a `next_version`, whatever weights they hold are about to be replaced."""
        for remote in remotes:
            asked = self.asked[remote.address]
            asked = asked | {"offered": asked["offered"] | {"num_pages": self.num_pages}}
            remote.send("configure", **asked, weights=next_version or self.version)
            held, name = remote.expect("accepted"), f"worker {remote.address}"
            if (pages := held["num_pages"]) < self.num_pages:
                raise InputError(f"{name} came back with {pages} of {self.num_pages} pages")
            if held["weights"] != self.version and not next_version:
                raise InputError(
                    f"{name} came back without the updated weights: call update_weights again"
                )
