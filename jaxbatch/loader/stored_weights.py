"""Weights with the names and the layout of a Hugging Face checkpoint, wherever they are stored."""

import math
from abc import abstractmethod

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.errors import InputError
from jaxbatch.kernels.quantized import FP8
from jaxbatch.loader.quantization.formats import QuantizedMatrix
from jaxbatch.loader.quantization.plan import Quantization
from jaxbatch.loader.spellings import Entry, Header, entries, plain_name
from jaxbatch.loader.weights import Part, SplitWeights, Tensor, stored_tensors
from jaxbatch.models.causal_lm import CausalLM

_FLOAT_TYPES = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32}
_CODE_TYPES = {"F8_E4M3": FP8, "U8": "uint8", "I32": "int32"}
READABLE_TYPES = _FLOAT_TYPES | _CODE_TYPES | {"F8_E8M0": jnp.float8_e8m0fnu}
TYPE_NAMES = {jnp.dtype(dtype).name: name for name, dtype in READABLE_TYPES.items()}
# What a quantised checkpoint may hold for the KV cache, and for activations, which stay wide.
_ACTIVATION_TENSORS = (
    *(f".{kind}_scale" for kind in ("input", "input_global", "activation", "q", "k", "v", "prob")),
    *(f".{kind}_zero_point" for kind in ("input", "q", "k", "v")),
    "_proj_activation_scale",
)


def refuse_non_finite(name: str, array: np.ndarray) -> np.ndarray:
    """By their bits, which is many times quicker than `np.isfinite` for the narrow types."""
    if array.dtype.kind in "iu":
        return array
    if array.dtype == jnp.float8_e8m0fnu:  # it has no sign
        is_finite = bool(np.isfinite(array).all())
    else:
        signed, unsigned = (array.view(f"{kind}{array.itemsize}") for kind in "iu")
        infinity = int(np.float32(np.inf).astype(array.dtype).view(signed.dtype))  # NaNs lie above
        sign = 1 << 8 * array.itemsize - 1
        is_finite = int(signed.max()) < infinity and int(unsigned.max()) < sign + infinity
    if not is_finite:
        raise InputError(
            f"{name} holds NaN or infinity: use a checkpoint from before its training diverged, "
            "or download it again"
        )
    return array


class StoredWeights(SplitWeights):
    """A quantised matrix is dequantised as it is read, unless the model holds it quantised."""

    origin = "the checkpoint"

    def __init__(self, headers: dict[str, Header]) -> None:
        self._entries = entries(headers)
        self._quantization: Quantization | None = None

    def check(self, model: CausalLM, quantization: Quantization | None = None) -> None:
        """Raise unless the files hold exactly the weights of a described model.

        Many checkpoints leave out the predictor that their config names. Then the model loses it.
        """
        embedding = plain_name(model.tensor_name(("embed_tokens", "weight")))
        tied = all(tensor.name != "lm_head.weight" for tensor in jax.tree.leaves(model))
        if tied and embedding not in self._entries and "lm_head.weight" in self._entries:
            self._entries[embedding] = self._entries.pop("lm_head.weight")  # either name will do
        self._quantization, unused = quantization, dict(self._entries)
        if unused.keys().isdisjoint(plain_name(t.name) for t in jax.tree.leaves(model.predictor)):
            model.predictor = None
        for tensor in stored_tensors(model):
            matrix = self._quantized(tensor)
            for stored in tensor.packed_as(matrix).values() if matrix else [tensor]:
                self._check(stored)
                unused.pop(plain_name(stored.name), None)
        for key, entry in sorted(unused.items()):
            if key == "lm_head.weight":  # some tied checkpoints store the table twice
                spelt = self._entries[embedding].name
                if entry.dtype not in _FLOAT_TYPES or not self._equal(entry.name, spelt):
                    raise InputError(
                        "config.json ties lm_head.weight to the embedding, but they differ: "
                        "pass hf_overrides={'tie_word_embeddings': False}"
                    )
            elif not (model.ignores(entry.name) or self._is_spare(key)):
                raise InputError(
                    f"{self.origin} holds {entry.name}, for which config.json has no place"
                )

    def _is_spare(self, name: str) -> bool:
        """Whether it comes with the checkpoint's quantisation, and the model can do without it."""
        if self._quantization is None:
            return False
        module, _, last = name.rpartition(".")
        own = self._quantization.format_of(f"{module}.weight")
        return name.endswith(_ACTIVATION_TENSORS) or bool(own and last in own.unused)

    def _check(self, tensor: Tensor) -> None:
        if plain_name(tensor.name) not in self._entries:
            if tensor.default is not None:
                return
            raise InputError(f"{self.origin} lacks {tensor.name}, which config.json implies")
        name, shape, dtype, _, first_row, *_ = self._entry(tensor)
        own = self._quantization and self._quantization.format_of(tensor.name)
        if (expected := TYPE_NAMES.get(tensor.fixed_type or "")) in _CODE_TYPES:
            if dtype != expected:
                raise InputError(f"{name} is {dtype}, but its quantisation implies {expected}")
        elif dtype == "F8_E4M3" and own and own.method.number == "fp8" and len(shape) == 2:
            scales = own.spellings.scales.beside(tensor.name)
            raise InputError(f"{self.origin} lacks {scales}, which config.json implies")
        elif dtype not in _FLOAT_TYPES and not (dtype == "F8_E8M0" and tensor.is_packed):
            raise InputError(
                f"{name} is {dtype}; only BF16, F16 and F32 are implemented, unless config.json "
                "has a quantization_config that names its format"
            )
        # Tools disagree on whether a single scale, or a column of them, keeps its axes of size 1.
        if tensor.is_packed or tensor.default is not None:
            fits = _squeezed(shape) == _squeezed(tensor.stored_shape)
            fits |= tensor.default is not None and math.prod(shape) == 1
        else:
            fits = shape == tensor.stored_shape
        if not fits:
            raise InputError(
                f"{tensor.name} is {shape}, but config.json implies {tensor.stored_shape}"
            )
        if own and dtype == "F8_E4M3" and first_row % (own.method.block[0] or first_row + 1):
            raise InputError(
                f"a block of {name} spans the gate and the up-projection, which is not "
                "implemented: save the checkpoint with a tensor for each expert"
            )

    def _equal(self, first: str, second: str) -> bool:
        return np.array_equal(self._read(first), self._read(second))

    def _entry(self, tensor: Tensor) -> Entry:
        return self._entries[plain_name(tensor.name)]

    def _quantized(self, tensor: Tensor) -> QuantizedMatrix | None:
        """How the files hold a matrix that the model wants unquantised, if that is not so."""
        if tensor.is_packed or len(tensor.shape) != 2 or self._quantization is None:
            return None
        own = self._quantization.format_of(tensor.name)
        if own is None or plain_name(own.spellings.scales.beside(tensor.name)) not in self._entries:
            return None
        return QuantizedMatrix(own, *tensor.stored_shape[::-1])

    def _stored_type(self, tensor: Tensor) -> np.dtype:
        if tensor.default is not None or self._quantized(tensor):
            return np.dtype(np.float32)
        return jnp.dtype(READABLE_TYPES[self._entry(tensor).dtype])

    def _read_stored(self, tensor: Tensor, part: Part) -> np.ndarray:
        if tensor.default is not None:
            entry = self._entries.get(plain_name(tensor.name))
            values = self._read(entry.name) if entry else tensor.default
            return np.broadcast_to(np.asarray(values, np.float32).ravel(), tensor.shape)[part]
        part = part[::-1] if tensor.transposed else part
        if matrix := self._quantized(tensor):
            array = matrix.dequantized(part[::-1], self._fetcher(tensor.packed_as(matrix))).T
        elif (entry := self._entry(tensor)).shape != tensor.stored_shape:
            array = self._read(entry.name).reshape(tensor.stored_shape)[part]
        else:
            array = entry.read(self._read, part)
        return array.T if tensor.transposed else array

    @abstractmethod
    def _read(self, name: str, part: Part = ()) -> np.ndarray:
        """Reads a part of a stored tensor, in the files' layout."""


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
