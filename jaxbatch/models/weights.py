"""Where weights come from: safetensors files, or a seed."""

import hashlib
import math
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.lib.stride_tricks import sliding_window_view
from safetensors import SafetensorError, safe_open

from jaxbatch.errors import InputError
from jaxbatch.models.axes import Dimension, full_shape
from jaxbatch.models.causal_lm import CausalLM

_FLOAT_TYPES = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32}

Part = tuple[slice, ...]  # of a tensor, in the model's layout: in bounds, not empty, with step 1


@dataclass(frozen=True)
class Tensor:
    """One weight of a model, and its place in a checkpoint."""

    name: str
    dimensions: tuple[Dimension, ...]  # in the model
    transposed: bool = False  # the checkpoint holds the matrix the other way round
    per_expert: bool = False  # the checkpoint holds a tensor for each index of the first dimension
    held: str | None = None  # its type on a device, if that must not follow the activations'

    def stored(self) -> list["Tensor"]:
        """The checkpoint's tensors that make up this one."""
        if not self.per_expert:
            return [self]
        one = replace(self, dimensions=self.dimensions[1:], per_expert=False)
        names = (self.name.replace(".experts.", f".experts.{i}.") for i in range(self.shape[0]))
        return [replace(one, name=name) for name in names]

    @property
    def shape(self) -> tuple[int, ...]:
        return full_shape(self.dimensions)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    @property
    def whole(self) -> Part:
        return tuple(slice(0, size) for size in self.shape)


def describe(model: CausalLM) -> CausalLM:
    """A copy of an empty model whose leaves are `Tensor`s. Mapping over them loads it."""
    graph, state = nnx.split(model)

    def name(path: tuple[Any, ...], weight: Any) -> Any:
        storage = dict(weight.storage)
        return weight.replace(Tensor(model.tensor_name(path), weight.dimensions, **storage))

    return nnx.merge(graph, nnx.map_state(name, state))


def stored_tensors(described: CausalLM) -> list[Tensor]:
    return [stored for tensor in jax.tree.leaves(described) for stored in tensor.stored()]


class Weights(ABC):
    def dtype(self, tensor: Tensor) -> np.dtype:
        types = {self._stored_type(stored) for stored in tensor.stored()}
        return types.pop() if len(types) == 1 else np.dtype(np.float32)

    def read(self, tensor: Tensor, part: Part) -> np.ndarray:
        """In the model's layout. The rest of the tensor stays on the disk."""
        if not tensor.per_expert:
            return self._read_stored(tensor, part)
        experts = [self._read_stored(stored, part[1:]) for stored in tensor.stored()[part[0]]]
        return np.stack(experts, dtype=self.dtype(tensor))

    @abstractmethod
    def _stored_type(self, tensor: Tensor) -> np.dtype: ...

    @abstractmethod
    def _read_stored(self, tensor: Tensor, part: Part) -> np.ndarray: ...


def corner_hash(described: CausalLM, weights: Weights) -> str:
    """Of a corner of every tensor. It is quick, and tells fine-tunes of one model apart."""
    digest = hashlib.sha256()
    for tensor in jax.tree.leaves(described):
        corner = tuple(slice(0, min(size, 4)) for size in tensor.shape)
        digest.update(np.ascontiguousarray(weights.read(tensor, corner), np.float32).data)
    return digest.hexdigest()[:16]


class StoredWeights(Weights):
    """Files of tensors with the names and the layout of a Hugging Face checkpoint."""

    def __init__(self, headers: dict[str, tuple[tuple[int, ...], str]]) -> None:
        self._headers = headers  # shape and type, by name

    def check(self, model: CausalLM) -> None:
        """Raise unless the files hold exactly the weights of a described model."""
        tensors = stored_tensors(model)
        for tensor in tensors:
            if tensor.name not in self._headers:
                raise InputError(f"the checkpoint lacks {tensor.name}, which config.json implies")
            shape, dtype = self._headers[tensor.name]
            if shape != (expected := tensor.stored_shape):
                raise InputError(f"{tensor.name} is {shape}, but config.json implies {expected}")
            if dtype not in _FLOAT_TYPES:
                raise InputError(
                    f"{tensor.name} is {dtype}; only BF16, F16 and F32 are implemented"
                )
        for name in sorted(self._headers.keys() - {tensor.name for tensor in tensors}):
            if name == "lm_head.weight":  # some tied checkpoints store the table twice
                if not np.array_equal(self._read(name), self._read("model.embed_tokens.weight")):
                    raise InputError(
                        "config.json ties lm_head.weight to the embedding, but they differ: "
                        "pass hf_overrides={'tie_word_embeddings': False}"
                    )
            elif not name.endswith("rotary_emb.inv_freq"):
                raise InputError(f"the checkpoint holds {name}, for which config.json has no place")

    def _stored_type(self, tensor: Tensor) -> np.dtype:
        return np.dtype(_FLOAT_TYPES[self._headers[tensor.name][1]])

    def _read_stored(self, tensor: Tensor, part: Part) -> np.ndarray:
        array = self._read(tensor.name, part[::-1] if tensor.transposed else part)
        return array.T if tensor.transposed else array

    @abstractmethod
    def _read(self, name: str, part: Part = (slice(None),)) -> np.ndarray:
        """In the files' layout."""


class Checkpoint(StoredWeights):
    """Safetensors files. Only their headers are read until a tensor is asked for."""

    def __init__(self, files: list[Path]) -> None:
        self._files: dict[str, Path] = {}
        headers = {}
        for file in files:
            try:
                with safe_open(file, "numpy") as tensors:
                    for name in tensors.keys():  # noqa: SIM118 (not a mapping)
                        header = tensors.get_slice(name)
                        headers[name] = tuple(header.get_shape()), header.get_dtype()
                        self._files[name] = file
            except (SafetensorError, OSError) as error:
                raise InputError(
                    f"{file} is truncated or corrupt ({error}): download or copy it again"
                ) from None
        super().__init__(headers)

    def _read(self, name: str, part: Part = (slice(None),)) -> np.ndarray:
        # Opened each time, so that the mapped file does not stay in the process's memory.
        with safe_open(self._files[name], "numpy") as tensors:
            return tensors.get_slice(name)[part]


class DummyWeights(Weights):
    """Random bfloat16 weights, cut from one block of noise so that billions come quickly."""

    def __init__(self, seed: int) -> None:
        noise = np.random.default_rng(seed % 2**64).standard_normal(1_000_003, np.float32)
        self._noise = (0.02 * noise).astype(jnp.bfloat16)

    def _stored_type(self, tensor: Tensor) -> np.dtype:
        return self._noise.dtype

    def _read_stored(self, tensor: Tensor, part: Part) -> np.ndarray:
        if tensor.name.endswith("norm.weight"):
            return np.ones(tensor.shape, self._noise.dtype)[part]
        # The noise repeats through the tensor, row after row. Only the part's rows are made.
        width, period = tensor.shape[-1], len(self._noise)
        rows = np.arange(math.prod(tensor.shape[:-1])).reshape(tensor.shape[:-1])[part[:-1]]
        starts = (rows * width - zlib.crc32(tensor.name.encode())) % period
        windows = sliding_window_view(np.resize(self._noise, period + width), width)
        return np.require(windows[starts, part[-1]], requirements="W")
