"""The one typed object behind `LLM`'s keywords, the command line's flags and YAML files."""

import os
import warnings
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import Field, field_validator, model_validator

from jaxbatch.errors import InputError
from jaxbatch.validation import Integer, Options, Real

IGNORED_VLLM_OPTIONS = frozenset(
    {
        "disable_custom_all_reduce",
        "disable_log_stats",
        "distributed_executor_backend",
        "enable_chunked_prefill",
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


class EngineConfig(Options):
    model: str = Field(min_length=1)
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
    attention_backend: Literal["auto", "xla", "hopper"] = "auto"
    """auto: the Hopper kernel where it applies and passes a start-up check, else XLA."""
    unroll_layers: bool | None = None
    """Compile each layer apart instead of one loop. Default: only with the Hopper kernel."""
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
    enable_prefill_overlap: bool = True
    """With tensor parallelism, run a large prefill as two halves that hide each other's sums."""
    prefill_overlap_tokens: Integer = Field(default=1024, ge=2)
    """The smallest bucket that is run as two halves."""
    coordinator_address: str | None = None
    """HOST:PORT of process 0, to start jax.distributed. Default: JAX_COORDINATOR_ADDRESS, SLURM."""
    num_processes: Integer | None = Field(default=None, ge=1)
    """Processes in the cluster. Default: JAX_NUM_PROCESSES, or SLURM's."""
    process_id: Integer | None = Field(default=None, ge=0)
    """This process's index in the cluster. Default: JAX_PROCESS_ID, or SLURM's."""
    trace_file: str | None = Field(default=None, min_length=1)
    """Where to write a Perfetto trace of the stages and their micro-batches."""

    @property
    def num_devices(self) -> int:
        return self.pipeline_parallel_size * self.tensor_parallel_size * self.data_parallel_size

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

    @field_validator("model", "trace_file", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value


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
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read the config file {path}: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"the config file {path} must hold lines of the form 'option: value'")
    return {str(name).replace("-", "_"): value for name, value in values.items()}
