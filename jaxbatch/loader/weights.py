"""A model's tensors, and what every source of their values has in common."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxbatch.kernels.quantized import FP8, MatrixArrays, quantize_fp8
from jaxbatch.layers.axes import Dimension, full_shape
from jaxbatch.layers.quantization.scaled import NAMES
from jaxbatch.loader.quantization.formats import Fetch, QuantizedMatrix
from jaxbatch.models.causal_lm import CausalLM

Part = tuple[slice, ...]  # of a tensor, in the model's layout: in bounds, not empty, with step 1


@dataclass(frozen=True)
class Tensor:
    """One weight of a model, and its place in a checkpoint."""

    name: str
    dimensions: tuple[Dimension, ...]  # in the model
    transposed: bool = False  # the checkpoint holds the matrix the other way round
    per_expert: bool = False  # the checkpoint holds a tensor for each index of the first dimension
    fixed_type: str | None = None  # its dtype, if that must not follow the activations'
    default: float | None = None  # if set, a checkpoint may lack it, or hold one number for all
    repack: Callable[[jax.Array], jax.Array] | None = None  # a device's block, into what it holds
    by_output: bool = False  # a device holds its part of the matrix transposed
    matrix: QuantizedMatrix | None = None  # of which it is one of the arrays
    on_load: bool = False  # that matrix is stored unquantised, and quantised as it is read
    is_packed: bool = False  # it is that array as the checkpoint packs it, not as the model has it

    @property
    def field(self) -> str:
        """Which of the `MatrixArrays` of its `matrix` it is."""
        assert self.matrix is not None
        names = [s and s.name for s in self.matrix.format.spellings] if self.is_packed else NAMES
        return MatrixArrays._fields[names.index(self.name.rpartition(".")[2])]

    def split(self) -> list["Tensor"]:
        """Into one for each expert, if it has several."""
        if not self.per_expert:
            return [self]
        one = replace(self, dimensions=self.dimensions[1:], per_expert=False)
        names = (self.name.replace(".experts.", f".experts.{i}.") for i in range(self.shape[0]))
        return [replace(one, name=name) for name in names]

    def stored(self) -> list["Tensor"]:
        """The checkpoint's tensors that make up this one."""
        if self.matrix is None or self.is_packed:
            return self.split()
        if self.on_load:
            return self.unquantized().split() if self.field == "codes" else []
        return self.unquantized().packed_as(self.matrix)[self.field].split()

    def unquantized(self) -> "Tensor":
        """The plain matrix that its `matrix` stands for."""
        assert self.matrix is not None
        dimensions = *self.dimensions[: self.per_expert], self.matrix.inputs, self.matrix.outputs
        return Tensor(f"{self.name.rpartition('.')[0]}.weight", dimensions, True, self.per_expert)

    def packed_as(self, matrix: QuantizedMatrix) -> dict[str, "Tensor"]:
        """By field: the tensors in which a checkpoint holds this plain matrix, quantised."""

        def packed(field: str) -> Tensor:
            spelling = matrix.spelling(field)
            dimensions = *self.dimensions[: self.per_expert], *matrix.words_shape(field)
            place = spelling.beside(self.name), dimensions, spelling.transposed, self.per_expert
            return Tensor(*place, spelling.dtype, matrix=matrix, is_packed=True)

        return {field: packed(field) for field in matrix.method.fields}

    @property
    def layout(self) -> tuple[Any, ...]:
        """Equal for tensors whose blocks on a device can be stacked."""
        return self.dimensions, self.by_output, self.repack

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

    def read(self, tensor: Tensor, part: Part) -> np.ndarray:
        """Reads a part of a tensor, in the model's layout. The rest stays on the disk."""
        # A worker is sent the matrices of an update quantised already.
        if tensor.on_load and self.dtype(tensor.unquantized()) != FP8:
            return self._quantize(tensor, part)
        return self._read_part(tensor, part)

    @abstractmethod
    def _read_part(self, tensor: Tensor, part: Part) -> np.ndarray: ...

    def _quantize(self, tensor: Tensor, part: Part) -> Any:
        """Whole blocks are quantised, so the result does not depend on where shards begin."""
        assert tensor.matrix is not None
        plain, side, is_codes = (
            tensor.unquantized(),
            tensor.matrix.block[0],
            tensor.field == "codes",
        )
        unit = side if is_codes else 1
        blocks = [
            slice(span.start // unit * side, min(-(-span.stop // unit) * side, size))
            for span, size in zip(part[-2:], plain.shape[-2:])
        ]
        arrays = quantize_fp8(self._read_part(plain, (*part[:-2], *blocks)), side)
        if not is_codes:
            return arrays.scales
        within = (slice(s.start - b.start, s.stop - b.start) for s, b in zip(part[-2:], blocks))
        return arrays.codes[..., *within]


class SplitWeights(Weights):
    """Weights that store each expert apart, and quantised matrices packed. Reading undoes both."""

    def dtype(self, tensor: Tensor) -> np.dtype:
        if tensor.matrix and not tensor.is_packed:
            return jnp.dtype(tensor.fixed_type)
        types = {self._stored_type(one) for one in tensor.split()}
        return types.pop() if len(types) == 1 else np.dtype(np.float32)

    def _read_part(self, tensor: Tensor, part: Part) -> np.ndarray:
        if tensor.per_expert:
            experts = [self._read_part(one, part[1:]) for one in tensor.split()[part[0]]]
            return experts[0].__array_namespace__().stack(experts, dtype=self.dtype(tensor))
        if tensor.matrix is None or tensor.is_packed:
            return self._read_stored(tensor, part)
        fetch = self._fetcher(tensor.unquantized().packed_as(tensor.matrix))
        return tensor.matrix.read(tensor.field, part, fetch).astype(self.dtype(tensor), copy=False)

    def _fetcher(self, packed: dict[str, Tensor]) -> Fetch:
        return lambda field, part: self._read_stored(packed[field], part)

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
