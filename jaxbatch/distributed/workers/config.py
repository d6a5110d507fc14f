"""What an engine asks of its workers. A worker takes the `required` options, and the `offered`
unless it has its own; see `LoadedRunner`."""

from dataclasses import dataclass
from typing import Any

from jaxbatch.config import EngineConfig
from jaxbatch.distributed.workers.remote import Dialer, Remote
from jaxbatch.errors import InputError
from jaxbatch.runner.setup import Setup

WorkerConfig = dict[str, Any]  # as JSON
_REQUIRED = {"hf_overrides", "load_format", "page_size", "logprobs_mode", "max_logprobs"}
_OFFERED = {"num_pages", "enable_prefix_caching", "compression", "step_timeout"}


def worker_config(
    config: EngineConfig, setup: Setup, remotes: list[Remote], layers: range | None = None
) -> WorkerConfig:
    """A worker that gets `layers` runs the engine's steps, and so must have the engine's sizes. A
    prefill worker has a scheduler of its own, and may size its steps itself."""
    capacity = setup.capacity
    required = config.model_dump(include=_REQUIRED)
    required["speculative_config"] = (own := config.speculative_config) and own.shared
    required |= {"dtype": setup.dtype.name, "max_model_len": capacity.max_model_len}
    if config.load_format == "dummy":
        required["seed"] = config.seed
    offered = config.model_dump(include=_OFFERED)
    sizes = {"max_num_seqs": capacity.max_num_seqs, "max_num_batched_tokens": capacity.buckets[-1]}
    if layers:
        required |= config.model_dump(include={"data_parallel_size", "num_host_pages"}) | sizes
    else:
        offered |= sizes
    return {
        "required": required,
        "offered": offered,
        "fingerprint": setup.fingerprint(remote.commit for remote in remotes),
        "moves_pages": setup.moves_pages,
        "layers": layers and (layers.start, layers.stop),
    }


def configure(remote: Remote, asked: WorkerConfig) -> int:
    """Configures a worker for the first time. Returns how many pages it has."""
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

    def configure(self, remotes: list[Remote], next_version: str | None = None) -> None:
        """With a `next_version`, whatever weights they hold are about to be replaced."""
        for remote in remotes:
            asked = self.asked[remote.address]
            asked = asked | {"offered": asked["offered"] | {"num_pages": self.num_pages}}
            remote.send("configure", **asked, weights=next_version or self.version)
            reply, name = remote.expect("accepted"), f"worker {remote.address}"
            if (pages := reply["num_pages"]) < self.num_pages:
                raise InputError(f"{name} came back with {pages} of {self.num_pages} pages")
            if reply["weights"] != self.version and not next_version:
                raise InputError(
                    f"{name} came back without the updated weights: call update_weights again"
                )
