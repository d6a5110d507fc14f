"""Opens what a caller gives to `update_weights`, and checks it against the engine's model."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxbatch.config import EngineConfig
from jaxbatch.errors import InputError
from jaxbatch.loader.hub import hub_options
from jaxbatch.loader.source import ModelSource
from jaxbatch.loader.weights import Weights, corner_hash
from jaxbatch.models.causal_lm import CausalLM
from jaxbatch.runner.weights.arrays import ArrayWeights, ModelArrays, NamedArrays

# The ends of keys that trainers change in config.json, and that a forward pass does not read.
_TRAINING_KEYS = ("_token_id", "use_cache", "dropout", "initializer_range", "aux_loss_coef")


@dataclass(frozen=True)
class NewWeights:
    weights: Weights
    model: CausalLM  # described

    @classmethod
    def of(cls, given: Any, source: ModelSource, config: EngineConfig) -> "NewWeights":
        """Checks names, shapes and types, and reads no values."""
        model = source.describe(jnp.dtype("float32"))
        weights: Weights
        if isinstance(given, CausalLM):
            weights = _of_module(given, source, model)
        elif isinstance(given, Mapping):
            weights = NamedArrays(given)
            weights.check(model, source.quantization)
        elif isinstance(given, str | os.PathLike) and os.fspath(given):
            other = ModelSource.open(
                os.fspath(given), None, config.hf_overrides, hub_options(config)
            )
            _refuse_other_config(source, other)
            weights = other.weights(model)
        else:
            raise InputError(
                "update_weights takes a checkpoint's path, a module from load_model, or a mapping "
                f"from tensors' names to arrays, not {given!r:.80}"
            )
        drafts = config.speculative_config
        if drafts and drafts.method == "mtp" and model.predictor is None:
            raise InputError("the weights lack the prediction layer that method='mtp' runs")
        return cls(weights, model)

    def outline(self) -> str:
        """What processes must have in common before they read the weights together."""
        if not isinstance(self.weights, ArrayWeights):
            return "a checkpoint"
        arrays = self.weights.arrays.values()
        shared = sum(not getattr(array, "is_fully_addressable", True) for array in arrays)
        return f"{len(arrays)} arrays, of which {shared} span processes"

    def inspect(self, for_links: bool) -> str:
        """Checks the values, and returns a checksum. Collective, if arrays span processes."""
        if not isinstance(self.weights, ArrayWeights):
            return corner_hash(self.model, self.weights)
        checksum = self.weights.inspect()
        if for_links:
            self.weights.move_to_host()
        return checksum

    def on_host(self, names: list[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Yields these tensors whole, with their names, in the model's layout."""
        tensors = {tensor.name: tensor for tensor in jax.tree.leaves(self.model)}
        for name in names:
            yield name, np.asarray(self.weights.read(tensors[name], tensors[name].whole))


def _of_module(module: CausalLM, source: ModelSource, model: CausalLM) -> ModelArrays:
    if module.model_type != model.model_type:
        raise InputError(
            f"the module is a {module.model_type}, and the engine's a {model.model_type}"
        )
    if source.quantization:
        raise InputError(
            "the engine holds FP8 matrices, which a module does not: give a checkpoint, or a "
            "mapping with FP8 matrices and their scales"
        )
    variables: Any = nnx.to_flat_state(nnx.state(module))
    weights = ModelArrays({module.tensor_name(path): v.get_value() for path, v in variables})
    if module.predictor is None:
        model.predictor = None
    weights.check(jax.tree.leaves(model))
    return weights


def _refuse_other_config(source: ModelSource, other: ModelSource) -> None:
    ours, theirs = source.fingerprint(), other.fingerprint()
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key) and not key.endswith(_TRAINING_KEYS):
            raise InputError(
                f"{key} is {ours.get(key)!r} in the engine, but {theirs.get(key)!r} in "
                f"{other.folder.path}: only the weights can change, so start another LLM"
            )
