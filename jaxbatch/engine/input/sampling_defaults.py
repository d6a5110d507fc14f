"""The sampling defaults that a model's generation_config.json recommends."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxbatch.config import EngineConfig
from jaxbatch.errors import InputError
from jaxbatch.sampling_params import SamplingParams

_FILE = "generation_config.json"
_SAME = "temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty"
_NAMES = {name: name for name in _SAME.split()} | {"max_new_tokens": "max_tokens"}


def sampling_defaults(config: EngineConfig, folder: Any) -> dict[str, Any]:
    """As keywords of `SamplingParams`. `folder` is the model's `ModelFolder`."""
    values = {}
    if config.generation_config not in ("vllm", "auto"):
        values = replace(folder, path=Path(config.generation_config).expanduser()).read_json(_FILE)
    elif config.generation_config == "auto" and (folder.path / _FILE).exists():
        values = folder.read_json(_FILE)
    if unknown := config.override_generation_config.keys() - _NAMES.keys():
        raise InputError(
            f"override_generation_config cannot set {min(unknown)!r}: it takes {', '.join(_NAMES)}"
        )
    values |= config.override_generation_config
    defaults = {ours: values[name] for name, ours in _NAMES.items() if values.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except InputError as error:
        raise error.about("generation_config") from None
    return defaults
