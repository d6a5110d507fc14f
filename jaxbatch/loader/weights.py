"""A model's tensors, and what every source of their values has in common."""

import hashlib
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.lib.stride_tricks import sliding_window_view

from jaxbatch.errors import InputError
from jaxbatch.layers.axes import Blocks, Dimension, full_shape
from jaxbatch.layers.quantization.fp8 import FP8, SCALES
from jaxbatch.loader.quantization import Quantization
from jaxbatch.loader.spellings import Entry, Header, entries, plain_name
from jaxbatch.models.causal_lm import CausalLM

_FP8_NAME = "F8_E4M3"
_FLOAT_TYPES = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32}
READABLE_TYPES = _FLOAT_TYPES | {_FP8_NAME: jnp.float8_e4m3fn}
TYPE_NAMES = {jnp.dtype(dtype).name: name for name, dtype in READABLE_TYPES.items()}

Part = tuple[slice, ...]  # of a tensor, in the model's layout: in bounds, not empty, with step 1


@dataclass(frozen=True)
class Tensor:
    """One weight of a model, and its place in a checkpoint."""

    name: str
    dimensions: tuple[Dimension, ...]  # in the model
    transposed: bool = False  # the checkpoint holds the matrix the other way round
    per_expert: bool = False  # the checkpoint holds a tensor for each index of the first dimension
    fixed_type: str | None = None  # its dtype, if that must not follow the activations'
    repack: Callable[[Any], Any] = lambda part: part  # into what a device holds, of equal shape
    by_output: bool = False  # a device holds its part of the matrix transposed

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


@dataclass(frozen=True)
class Merged:
    """Tensors that a device holds as one array: its parts of their outputs, one after another."""

    parts: tuple[Tensor, ...]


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
    @abstractmethod
    def dtype(self, tensor: Tensor) -> np.dtype: ...

    @abstractmethod
    def read(self, tensor: Tensor, part: Part) -> np.ndarray:
        """Reads a part of a tensor, in the model's layout. The rest stays on the disk."""


class SplitWeights(Weights):
    """Weights that store each expert as a tensor of its own. Reading stacks them."""

    def dtype(self, tensor: Tensor) -> np.dtype:
        types = {self._stored_type(stored) for stored in tensor.stored()}
        return types.pop() if len(types) == 1 else np.dtype(np.float32)

    def read(self, tensor: Tensor, part: Part) -> np.ndarray:
        if not tensor.per_expert:
            return self._read_stored(tensor, part)
        experts = [self._read_stored(stored, part[1:]) for stored in tensor.stored()[part[0]]]
        return experts[0].__array_namespace__().stack(experts, dtype=self.dtype(tensor))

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


def refuse_non_finite(name: str, array: np.ndarray) -> np.ndarray:
    """By their bits, which is many times quicker than `np.isfinite` for the narrow types."""
    signed, unsigned = (array.view(f"{kind}{array.itemsize}") for kind in "iu")
    infinity = int(np.float32(np.inf).astype(array.dtype).view(signed.dtype))  # NaNs lie above it
    sign = 1 << 8 * array.itemsize - 1
    if int(signed.max()) >= infinity or int(unsigned.max()) >= sign + infinity:
        raise InputError(
            f"{name} holds NaN or infinity: use a checkpoint from before its training diverged, "
            "or download it again"
        )
    return array


class StoredWeights(SplitWeights):
    """Files of tensors with the names and the layout of a Hugging Face checkpoint.

    An FP8 matrix is read as it is if the model holds it so, and otherwise times its scales.
    """

    origin = "the checkpoint"

    def __init__(self, headers: dict[str, Header]) -> None:
        self._entries = entries(headers)
        self._block: tuple[int, int] | None = None

    def check(self, model: CausalLM, quantization: Quantization | None = None) -> None:
        """Raise unless the files hold exactly the weights of a described model.

        Many checkpoints leave out the predictor that their config names. Then the model loses it.
        """
        embedding = plain_name(spelt := model.tensor_name(("embed_tokens", "weight")))
        tied = all(tensor.name != "lm_head.weight" for tensor in jax.tree.leaves(model))
        if tied and embedding not in self._entries and "lm_head.weight" in self._entries:
            self._entries[embedding] = self._entries.pop("lm_head.weight")  # either name will do
        self._block = quantization.method.block if quantization else None
        unused = dict(self._entries)
        if unused.keys().isdisjoint(tensor.name for tensor in jax.tree.leaves(model.predictor)):
            model.predictor = None
        for tensor in stored_tensors(model):
            self._check(tensor)
            unused.pop(plain_name(tensor.name), None)
            if self._entry(tensor).dtype == _FP8_NAME:
                self._check(scales := self._scales(tensor))
                unused.pop(plain_name(scales.name), None)
        for name in sorted(entry.name for entry in unused.values()):
            if name == "lm_head.weight":  # some tied checkpoints store the table twice
                if unused[name].dtype not in _FLOAT_TYPES or not self._equal(name, spelt):
                    raise InputError(
                        "config.json ties lm_head.weight to the embedding, but they differ: "
                        "pass hf_overrides={'tie_word_embeddings': False}"
                    )
            elif not model.ignores(name):
                raise InputError(f"{self.origin} holds {name}, for which config.json has no place")

    def _check(self, tensor: Tensor) -> None:
        if plain_name(tensor.name) not in self._entries:
            raise InputError(f"{self.origin} lacks {tensor.name}, which config.json implies")
        name, shape, dtype, _, first_row = self._entry(tensor)
        if shape != (expected := tensor.stored_shape):
            raise InputError(f"{tensor.name} is {shape}, but config.json implies {expected}")
        if dtype == _FP8_NAME and self._block and len(shape) == 2 and not name.endswith(SCALES):
            if first_row % self._block[0]:
                raise InputError(
                    f"a block of {name} spans the gate and the up-projection, which is not "
                    "implemented: save the checkpoint with a tensor for each expert"
                )
        elif tensor.fixed_type == FP8:
            raise InputError(f"{tensor.name} is {dtype}, but quantization_config implies FP8")
        elif dtype not in _FLOAT_TYPES:
            raise InputError(
                f"{tensor.name} is {dtype}; only BF16, F16 and F32 are implemented, "
                f"and {_FP8_NAME} for matrices if config.json has a quantization_config"
            )

    def _equal(self, first: str, second: str) -> bool:
        return np.array_equal(self._read(first), self._read(second))

    def _entry(self, tensor: Tensor) -> Entry:
        return self._entries[plain_name(tensor.name)]

    def _scales(self, tensor: Tensor) -> Tensor:
        """The tensor that has an FP8 matrix's scales, in the files' layout."""
        sizes = zip(tensor.stored_shape, self._block or ())
        return Tensor(tensor.name + SCALES, tuple(Blocks(*pair) for pair in sizes))

    def _stored_type(self, tensor: Tensor) -> np.dtype:
        if (dtype := self._entry(tensor).dtype) == _FP8_NAME:
            return jnp.dtype(FP8 if tensor.fixed_type == FP8 else "float32")
        return np.dtype(_FLOAT_TYPES[dtype])

    def _read_stored(self, tensor: Tensor, part: Part) -> np.ndarray:
        entry, part = self._entry(tensor), part[::-1] if tensor.transposed else part
        array = self._read(entry.name, entry.locate(part))
        array = array if entry.expert is None else array[0]
        if entry.dtype == _FP8_NAME and tensor.fixed_type != FP8:
            scales = self._scales(tensor)
            sizes = zip(part, self._block or ())
            blocks = (np.arange(span.start, span.stop) // size for span, size in sizes)
            array = array.astype(np.float32) * self.read(scales, scales.whole)[np.ix_(*blocks)]
        return array.T if tensor.transposed else array

    @abstractmethod
    def _read(self, name: str, part: Part = (slice(None),)) -> np.ndarray:
        """Reads a part of a stored tensor, in the files' layout."""


class DummyWeights(SplitWeights):
    """Random bfloat16 or FP8 weights, cut from one block of noise so that billions come quickly."""

    def __init__(self, seed: int) -> None:
        noise = np.random.default_rng(seed % 2**64).standard_normal(1_000_003, np.float32)
        self._noise = (0.02 * noise).astype(jnp.bfloat16)
        self._fp8_noise = noise.astype(jnp.dtype(FP8))  # its scales are 0.02

    def _stored_type(self, tensor: Tensor) -> np.dtype:
        return (self._fp8_noise if tensor.fixed_type == FP8 else self._noise).dtype

    def _read_stored(self, tensor: Tensor, part: Part) -> np.ndarray:
        if tensor.name.endswith("norm.weight"):
            return np.ones(tensor.shape, self._noise.dtype)[part]
        if tensor.name.endswith(SCALES):
            return np.full(tensor.shape, 0.02, self._noise.dtype)[part]
        noise = self._fp8_noise if tensor.fixed_type == FP8 else self._noise
        # The noise repeats through the tensor as it is stored. Only the part's rows are made.
        shape, part = tensor.stored_shape, part[::-1] if tensor.transposed else part
        width, period = shape[-1], len(noise)
        rows = np.arange(math.prod(shape[:-1])).reshape(shape[:-1])[part[:-1]]
        starts = (rows * width - zlib.crc32(tensor.name.encode())) % period
        windows = sliding_window_view(np.resize(noise, period + width), width)
        array = np.require(windows[starts, part[-1]], requirements="W")
        return array.T if tensor.transposed else array
