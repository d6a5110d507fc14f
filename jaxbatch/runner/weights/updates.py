"""What a caller gives to `update_weights`: a checkpoint, or NumPy or JAX arrays in any sharding."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxbatch.config import EngineConfig
from jaxbatch.errors import InputError
from jaxbatch.loader.folder import hub_options
from jaxbatch.loader.source import ModelSource
from jaxbatch.loader.stored_weights import TYPE_NAMES, StoredWeights
from jaxbatch.loader.weights import Part, Tensor, Weights, corner_hash
from jaxbatch.models.causal_lm import CausalLM
from jaxbatch.runner.compilation import without_tracebacks

# The ends of keys that trainers change in config.json, and that a forward pass does not read.
_TRAINING_KEYS = ("_token_id", "use_cache", "dropout", "initializer_range", "aux_loss_coef")


class ArrayWeights(Weights):
    """`read` gives JAX arrays, on the device `home`.

    For arrays that span processes, `inspect`, `move_to_host` and `read` are collective.
    """

    home: Any = None

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        for name, array in arrays.items():
            if not isinstance(name, str) or not isinstance(array, np.ndarray | jax.Array):
                raise InputError(
                    f"weights map a tensor's name to a JAX or NumPy array, not {name!r:.80} "
                    f"to a {type(array).__name__}"
                )
            if isinstance(array, jax.Array) and array.is_deleted():
                raise InputError(f"the array for {name} has been deleted, or donated to a program")
        self.arrays = dict(sorted(arrays.items()))
        self.fit_bfloat16 = False  # without rounding; known after `inspect`
        self._twins: list[tuple[str, str]] = []
        self._latest: tuple[str, jax.Array] | None = None  # fused experts are read many times

    def inspect(self) -> str:
        """Refuses wrong values, and returns a checksum."""
        with without_tracebacks():  # all before any refusal, which other processes may not share
            summaries = {n: [x.item() for x in _summary(a)] for n, a in self.arrays.items()}
        sums, self.fit_bfloat16 = {}, True
        for name, (finite, narrow, checksum) in summaries.items():
            sums[name] = checksum
            if not finite:
                raise InputError(f"{name} holds NaN or infinity")
            self.fit_bfloat16 &= narrow
        for first, second in self._twins:
            if sums[first] != sums[second]:
                raise InputError(f"the model ties {first} to {second}, but they differ")
        return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]

    def move_to_host(self) -> None:
        """Copies arrays that span processes to the host, where one process can read them alone."""
        for name, array in self.arrays.items():
            if isinstance(array, jax.Array) and not array.is_fully_addressable:
                self.arrays[name] = np.asarray(_whole(array))

    def drop_copies(self) -> None:
        self._latest = None

    def _fetch(self, name: str) -> jax.Array:
        if self._latest is None or self._latest[0] != name:
            self._latest = name, jax.device_put(_whole(self.arrays[name]), self.home)
        return self._latest[1]


class NamedArrays(ArrayWeights, StoredWeights):
    """Arrays with the names and the layout of a Hugging Face checkpoint."""

    origin = "the mapping"

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        ArrayWeights.__init__(self, arrays)
        StoredWeights.__init__(self, {n: (a.shape, type_name(a)) for n, a in arrays.items()})

    def _equal(self, first: str, second: str) -> bool:
        self._twins.append((first, second))  # for `inspect`
        return True

    def _read(self, name: str, part: Part = ()) -> Any:
        return self._fetch(name)[part]


class ModelArrays(ArrayWeights):
    """Arrays in the model's layout, by the names of its `Tensor`s."""

    def check(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if (array := self.arrays.get(tensor.name)) is None:
                raise InputError(f"the module lacks {tensor.name}, which the engine's model has")
            if array.shape != tensor.shape:
                raise InputError(
                    f"{tensor.name} is {array.shape}, but {tensor.shape} in the engine's model"
                )
            if not jnp.issubdtype(array.dtype, jnp.floating):
                raise InputError(f"{tensor.name} is {array.dtype}, and must be floating point")
        if extra := self.arrays.keys() - {tensor.name for tensor in tensors}:
            raise InputError(f"the module holds {min(extra)}, which the engine's model lacks")

    def dtype(self, tensor: Tensor) -> np.dtype:
        return self.arrays[tensor.name].dtype

    def _read_part(self, tensor: Tensor, part: Part) -> Any:
        return self._fetch(tensor.name)[part]


def type_name(array: Any) -> str:
    name = jax.dtypes.canonicalize_dtype(array.dtype).name if array.dtype.kind == "f" else None
    return TYPE_NAMES.get(name or array.dtype.name, array.dtype.name)


@jax.jit
def _summary(array: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    wide = array.astype(jnp.float32)
    bits = lax.bitcast_convert_type(wide, jnp.uint32)
    return jnp.isfinite(wide).all(), (bits << 16 == 0).all(), (bits ^ bits >> 16).sum()


def _whole(array: Any) -> Any:
    """Gathers a sharded array on one device. `device_put` would join the shards on the host."""
    if not isinstance(array, jax.Array):
        return array
    if not array.is_fully_replicated and isinstance(array.sharding, NamedSharding):
        everywhere = NamedSharding(array.sharding.mesh, PartitionSpec())
        with without_tracebacks():
            array = jax.jit(_same, out_shardings=everywhere)(array)
    return array.addressable_data(0) if array.is_fully_replicated else array


def _same(array: jax.Array) -> jax.Array:
    return array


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
    if any(tensor.matrix and not tensor.on_load for tensor in jax.tree.leaves(model)):
        raise InputError(
            "the engine holds a checkpoint's quantised matrices, which a module does not: give a "
            "checkpoint or a mapping in the same format, or start from an unquantised checkpoint "
            "with quantization='fp8'"
        )
    variables: Any = nnx.to_flat_state(nnx.state(module))
    weights = ModelArrays({module.tensor_name(path): v.get_value() for path, v in variables})
    if module.predictor is None:
        model.predictor = None
    weights.check([t.unquantized() if t.on_load else t for t in jax.tree.leaves(model)])
    return weights


def _refuse_other_config(source: ModelSource, other: ModelSource) -> None:
    ours, theirs = source.fingerprint(), other.fingerprint()
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key) and not key.endswith(_TRAINING_KEYS):
            raise InputError(
                f"{key} is {ours.get(key)!r} in the engine, but {theirs.get(key)!r} in "
                f"{other.folder.path}: only the weights can change, so start another LLM"
            )
