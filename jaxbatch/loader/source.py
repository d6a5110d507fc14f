"""Opens a model by name: its config, its empty module and the source of its weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxbatch.config import EngineConfig
from jaxbatch.errors import InputError
from jaxbatch.layers.moe import spread_experts
from jaxbatch.loader.folder import QUANTIZATION_FILES, ModelFolder, hub_options
from jaxbatch.loader.orbax_files import Converted
from jaxbatch.loader.quantization import Quantization
from jaxbatch.loader.safetensors_files import Checkpoint
from jaxbatch.loader.weights import DummyWeights, Weights, describe
from jaxbatch.models.causal_lm import CausalLM
from jaxbatch.models.families import parse_config
from jaxbatch.sampling_params import SamplingParams

_GENERATION = "generation_config.json"
_SAME = "temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty"
_SAMPLING_NAMES = {name: name for name in _SAME.split()} | {"max_new_tokens": "max_tokens"}


@dataclass(frozen=True)
class ModelSource:
    folder: ModelFolder
    family: type[CausalLM]
    config: Any  # transformers' config object
    quantization: Quantization | None = None

    @classmethod
    def of(cls, config: EngineConfig) -> "ModelSource":
        return cls.open(config.model, config.revision, config.hf_overrides, hub_options(config))

    @classmethod
    def open(
        cls,
        model: str,
        revision: str | None = None,
        overrides: dict[str, Any] | None = None,
        hub_options: dict[str, Any] | None = None,
    ) -> "ModelSource":
        folder = ModelFolder.open(model, revision, hub_options)
        folder.converted_sizes()  # a newer format is refused before its config is interpreted
        values, overrides = folder.read_json("config.json"), overrides or {}
        nested = text if isinstance(text := values.get("text_config"), dict) else {}
        quantization = Quantization.parse((nested | values | overrides).get("quantization_config"))
        if quantization is None:
            _refuse_quantization_files(folder)
        return cls(folder, *parse_config(values, overrides), quantization)

    def eos_token_ids(self) -> frozenset[int]:
        named = [self.config.eos_token_id, self.folder.read_if_any(_GENERATION).get("eos_token_id")]
        ids = [i for entry in named for i in (entry if isinstance(entry, list) else [entry])]
        return frozenset(i for i in ids if isinstance(i, int) and 0 <= i < self.config.vocab_size)

    def sampling_defaults(self, config: EngineConfig) -> dict[str, Any]:
        """Those that generation_config.json recommends, as keywords of `SamplingParams`."""
        names, choice, values = _SAMPLING_NAMES, config.generation_config, {}
        if choice == "auto":
            values = self.folder.read_if_any(_GENERATION)
        elif choice != "vllm":
            values = ModelFolder(Path(choice).expanduser()).read_json(_GENERATION)
        if unknown := sorted(config.override_generation_config.keys() - names.keys()):
            remedy = f"it takes {', '.join(names)}"
            raise InputError(f"override_generation_config cannot set {unknown[0]!r}: {remedy}")
        values |= config.override_generation_config
        defaults = {names[key]: values[key] for key in names if values.get(key) is not None}
        try:
            SamplingParams(**defaults)
        except InputError as error:
            raise error.about("generation_config") from None
        return defaults

    def describe(self, dtype: jnp.dtype, expert_parallel: bool = False) -> CausalLM:
        """The module for activations of `dtype`, with a `Tensor` in place of each array."""
        model = self.family(self.config, dtype)
        if expert_parallel:
            spread_experts(model)
        if self.quantization:
            self.quantization.apply(model, self._tensor_names())
        return describe(model)

    def _tensor_names(self) -> Iterable[str] | None:
        """The checkpoint's, if they are known without downloading its weights."""
        folder, index = self.folder, "model.safetensors.index.json"
        if (sizes := folder.converted_sizes()) is not None:
            return [Path(file).parent.name for file in sizes]
        if (folder.path / "model.safetensors").exists():
            return Checkpoint(folder).headers
        names = folder.read_if_any(index).get("weight_map")
        return names if isinstance(names, dict) else None

    def weights(
        self, described: CausalLM, dummy_seed: int | None = None, partly: bool = False
    ) -> Weights:
        """`partly`: only some layers will be read, so not every file is downloaded."""
        if dummy_seed is not None:
            return DummyWeights(dummy_seed)
        arrays = self.folder.converted_arrays()
        checkpoint = Checkpoint(self.folder, partly) if arrays is None else Converted(arrays)
        checkpoint.check(described, self.quantization)
        return checkpoint

    def fingerprint(self) -> dict[str, Any]:
        """The keys of the config that can change the output."""
        ignored = ("_", "transformers", "unsloth", "id2label", "label2id", "dtype", "torch_dtype")
        values = self.config.to_dict().items()
        return {f"the model's {key}": value for key, value in values if not key.startswith(ignored)}

    def load(self, dtype: jnp.dtype) -> CausalLM:
        """The whole module, for use without the engine. FP8 matrices are dequantized once."""
        described = describe(self.family(self.config, dtype))
        weights = self.weights(described)
        return jax.tree.map(
            lambda t: jnp.asarray(weights.read(t, t.whole), t.fixed_type or dtype), described
        )


def _refuse_quantization_files(folder: ModelFolder) -> None:
    """Some tools declare their format in a file beside config.json."""
    for name in QUANTIZATION_FILES:
        values = folder.read_if_any(name)
        nested = own if isinstance(own := values.get("quantization"), dict) else values
        declared = {key: nested[key] for key in ("quant_algo", "bits", "w_bit") if nested.get(key)}
        if declared:
            raise InputError(
                f"{name} declares the quantisation {declared}, which is not implemented: use a "
                "checkpoint that is unquantised, or in FP8 blocks"
            )
