"""The one typed object behind `LLM`'s keywords, the command line's flags and YAML files."""

import os
import warnings
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, SecretStr, field_validator, model_validator

from jaxbatch.errors import InputError
from jaxbatch.trees import MAX_DRAFTS, Tree, full_tree
from jaxbatch.validation import Integer, Options, Real

IGNORED_VLLM_OPTIONS = frozenset(
    {
        "disable_custom_all_reduce",
        "disable_log_stats",
        "distributed_executor_backend",
        "enable_chunked_prefill",
        "enable_sleep_mode",
        "enforce_eager",
        "max_seq_len_to_capture",
        "swap_space",
        "tokenizer_mode",
        "trust_remote_code",
        "use_tqdm_on_load",
    }
)
# vLLM scripts often spell out these defaults, which ask for nothing.
_NEUTRAL_VLLM_VALUES = {
    "download_dir": None,
    "enable_prefix_caching": None,
    "hf_overrides": None,
    "kv_cache_dtype": "auto",
    "load_format": "safetensors",
    "quantization": None,
    "seed": None,
    "tokenizer": None,
}


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
_DEFAULT_DRAFTS = {"ngram": 15, "draft_model": 7, "mtp": 3}


class SpeculativeConfig(Options):
    method: Literal["ngram", "draft_model", "mtp"]
    """Where drafts come from. Default: draft_model, if there is a model."""
    model: PathText | None = None
    """The draft model, named as the model is. It must have the same tokenizer."""
    revision: str | None = None
    """The branch, tag or commit of a draft model on the hub."""
    num_speculative_tokens: Integer | None = Field(default=None, ge=1, le=MAX_DRAFTS)
    """The longest chain of drafts."""
    tree: list[Annotated[Integer, Field(ge=1)]] | None = Field(default=None, min_length=1)
    """In place of a chain: the children of a node at each depth."""
    adaptive: bool = True
    """Draft only as deep and as wide as pays."""
    prompt_lookup_min: Integer = Field(default=1, ge=1)
    """With ngram: the fewest last tokens that must match."""
    prompt_lookup_max: Integer = Field(default=16, ge=1)
    """With ngram: the most last tokens that are compared."""

    @property
    def full_tree(self) -> Tree:
        length = self.num_speculative_tokens or _DEFAULT_DRAFTS[self.method]
        return full_tree(self.tree or [1] * length)

    @property
    def shared(self) -> dict[str, Any]:
        """What sizes the programs of hosts that only verify, as a config without a model."""
        chain = [1] * len(self.full_tree)
        return {"method": "mtp" if self.method == "mtp" else "ngram", "tree": self.tree or chain}

    @model_validator(mode="before")
    @classmethod
    def _infer_method(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("model") and not values.get("method"):
            return values | {"method": "draft_model"}
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.model is None) == (self.method == "draft_model"):
            raise ValueError("give a model with method='draft_model', and with no other method")
        if self.tree and self.num_speculative_tokens:
            raise ValueError("give num_speculative_tokens or tree, not both")
        if self.method == "mtp" and max(self.tree or [1]) > 1:
            raise ValueError("method='mtp' drafts a chain: give num_speculative_tokens, not tree")
        if any(count > MAX_DRAFTS for count in accumulate(accumulate(self.tree or (), mul))):
            raise ValueError(f"a tree has at most {MAX_DRAFTS} nodes: make it narrower or shorter")
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError(
                f"prompt_lookup_min={self.prompt_lookup_min} exceeds "
                f"prompt_lookup_max={self.prompt_lookup_max}: lower the first or raise the second"
            )
        return self


class EngineConfig(Options):
    model: PathText
    """A hub name, a Hugging Face folder, or a folder that jaxbatch convert wrote."""
    revision: str | None = None
    """The branch, tag or commit of a hub model."""
    hf_overrides: dict[str, Any] = Field(default_factory=dict)
    """Keys that replace those of the model's config.json."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Type of activations and KV. auto: float32 on a CPU or for float32 weights, else bfloat16."""
    load_format: Literal["auto", "dummy"] = "auto"
    """dummy: random weights, from config.json alone."""
    skip_tokenizer_init: bool = False
    """Token ids in, token ids out."""
    max_model_len: Integer | None = Field(default=None, ge=2)
    """Most tokens in a prompt and its output together. Default: the model's own limit."""
    max_num_seqs: Integer | None = Field(default=None, ge=1)
    """Seats: most sequences running at once. Default: 64 on a CPU, else 256."""
    max_num_batched_tokens: Integer | None = Field(default=None, ge=1)
    """Most tokens in a step. Default: 512 on a CPU, else 4096."""
    page_size: Integer = Field(default=64, ge=1)
    """Tokens in a KV page."""
    num_pages: Integer | None = Field(default=None, ge=1)
    """Pages in the KV pool. Default: sized from free memory."""
    gpu_memory_utilization: Real = Field(default=0.9, gt=0, le=1)
    """The share of free memory that the weights, the pool and a step may take."""
    devices: list[Any] | None = Field(default=None, min_length=1)
    """JAX devices, or their indices in jax.local_devices(), to take the first of. Default: all."""
    seed: Integer = 0
    """Seeds the requests that have no seed of their own, and dummy weights."""
    enable_prefix_caching: bool = True
    """Reuse the pages of earlier requests that began with the same tokens."""
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    """Report the model's own distribution, or the one that was really sampled from."""
    max_logprobs: Integer = Field(default=20, ge=1)
    """The largest logprobs or prompt_logprobs that a request may ask for."""
    attention_backend: Literal["auto", "xla", "portable", "hopper"] = "auto"
    """auto: the GPU kernel's best form where it applies and passes a start-up check, else XLA."""
    unroll_layers: bool | None = None
    """Compile each layer apart instead of one loop. Default: on a GPU."""
    compilation_cache: bool = True
    """Turn on JAX's persistent compilation cache."""
    num_host_pages: Integer = Field(default=0, ge=0)
    """Pages in host memory, where sequences wait while they take turns in the pool."""
    pipeline_parallel_size: Integer = Field(default=1, ge=1)
    """Stages: each holds a range of the layers."""
    tensor_parallel_size: Integer = Field(default=1, ge=1)
    """Devices that share each stage's matrices and heads."""
    data_parallel_size: Integer = Field(default=1, ge=1)
    """Replicas of the model behind one queue. Each has max_num_seqs seats and num_pages pages."""
    enable_expert_parallel: bool = False
    """Divide whole experts over the tensor and data axes, not each expert over the tensor axis."""
    enable_prefill_overlap: bool = True
    """With tensor parallelism, run a large prefill as two halves that hide each other's sums."""
    prefill_overlap_tokens: Integer = Field(default=1024, ge=2)
    """The smallest bucket that is run as two halves."""
    speculative_config: SpeculativeConfig | None = None
    """How to draft tokens for the model to verify. It never changes the tokens."""
    coordinator_address: str | None = None
    """HOST:PORT of process 0, to start jax.distributed. Default: JAX_COORDINATOR_ADDRESS, SLURM."""
    num_processes: Integer | None = Field(default=None, ge=1)
    """Processes in the cluster. Default: JAX_NUM_PROCESSES, or SLURM's."""
    process_id: Integer | None = Field(default=None, ge=0)
    """This process's index in the cluster. Default: JAX_PROCESS_ID, or SLURM's."""
    workers: list[str] = Field(default_factory=list)
    """HOST:PORT of each worker that runs a further range of layers. auto: the other processes."""
    layers_per_host: list[Integer] | None = None
    """With workers: how many layers this host and each worker run. Default: even by cost."""
    num_micro_batches: Integer | None = Field(default=None, ge=1)
    """With workers: micro-batches in flight. Default: follows the measured delay."""
    prefill_workers: list[str] = Field(default_factory=list)
    """HOST:PORT of each worker that computes prompts for this engine."""
    compression: Literal["auto", "on", "off"] = "auto"
    """Lossless compression on links. auto: where the link is slow enough for it to pay."""
    link_secret: SecretStr | None = None
    """What an engine and its workers prove to each other. Default: JAXBATCH_LINK_SECRET."""
    worker_timeout: Real = Field(default=60, ge=0)
    """Seconds to wait for a worker, at the start or after it is lost."""
    trace_file: PathText | None = None
    """Where to write a Perfetto trace of the stages and their micro-batches."""

    @property
    def num_devices(self) -> int:
        return self.pipeline_parallel_size * self.tensor_parallel_size * self.data_parallel_size

    @property
    def secret(self) -> bytes | None:
        given = self.link_secret and self.link_secret.get_secret_value()
        return os.fsencode(given or os.environ.get("JAXBATCH_LINK_SECRET", "")) or None

    @field_validator("workers", "prefill_workers", mode="before")
    @classmethod
    def _one_as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("link_secret", mode="before")
    @classmethod
    def _digits_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, int) else value

    @field_validator("compression", mode="before")
    @classmethod
    def _switch_as_text(cls, value: Any) -> Any:
        """YAML reads a bare on or off as a boolean."""
        return ("off", "on")[value] if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        addresses = self.workers + self.prefill_workers
        if len(set(addresses)) < len(addresses):
            raise ValueError(f"a worker is named twice in {addresses}: it serves in one place")
        if "auto" in addresses and self.workers != ["auto"]:
            raise ValueError("'auto' must be the whole of workers, and is no prefill worker")
        for name in ("layers_per_host", "num_micro_batches"):
            if getattr(self, name) is not None and not self.workers:
                raise ValueError(f"{name} is for a pipeline over links: set workers, or drop it")
        return self

    @model_validator(mode="before")
    @classmethod
    def _drop_harmless_options(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for name in sorted(IGNORED_VLLM_OPTIONS & values.keys()):
            warnings.warn(f"the vLLM option {name!r} has no effect in jaxbatch", stacklevel=5)
        return {
            name: value
            for name, value in values.items()
            if name not in IGNORED_VLLM_OPTIONS
            and (name, value) not in _NEUTRAL_VLLM_VALUES.items()
        }


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, which would hide a mistake."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        names = [str(key.value).replace("-", "_") for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if names[index] in names[:index]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {names[index]!r}")
        return super().construct_mapping(node, deep)


def read_config_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The options in a YAML file, not yet validated. Keys may be spelt with dashes, as flags."""
    try:
        # From bytes, PyYAML tells UTF-8 from UTF-16 and skips a byte order mark.
        values = yaml.load(Path(path).read_bytes(), _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:  # whose own message quotes the line, even a secret
        reason = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise InputError(f"cannot read the config file {path}: {reason}") from None
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read the config file {path}: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"the config file {path} must hold lines of the form 'option: value'")
    return {str(name).replace("-", "_"): value for name, value in values.items()}
