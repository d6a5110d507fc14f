"""How each tool packs a quantised matrix, and how a part of it is read.

A *field* is one of the `MatrixArrays`. Parts and shapes are in the model's layout, [inputs,
outputs], unless they are called stored.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.errors import InputError
from jaxbatch.kernels.quantized import FP8, MatrixArrays, weights_of
from jaxbatch.layers.quantization.scaled import WHOLE, Scaled

INPUTS, OUTPUTS = 0, 1
Fetch = Callable[[str, tuple[slice, ...]], Any]  # reads a part of a field's words


class Spelling(NamedTuple):
    """The tensor in which a checkpoint stores a field."""

    name: str  # within the module
    dtype: str  # float32 stands for any float type
    transposed: bool = True  # [outputs, inputs]
    packed_along: int | None = None  # the axis whose 4-bit neighbours share a word
    nibbles: tuple[int, ...] = tuple(range(8))  # each neighbour's place in the word, lowest first
    decode: Callable[[Any], Any] | None = None  # of the stored numbers

    @property
    def per_word(self) -> int:
        return 2 * np.dtype(self.dtype).itemsize

    def beside(self, weight_name: str) -> str:
        """Its whole name, from the name that the matrix has when it is not quantised."""
        if weight_name.endswith(".weight"):
            return weight_name.removesuffix("weight") + self.name
        return weight_name + self.name.removeprefix("weight")


@dataclass(frozen=True)
class Format:
    method: Scaled
    spellings: MatrixArrays  # with an `order`: each input's group, which GPTQ calls `g_idx`
    unused: tuple[str, ...] = ()  # other tensors that a quantised module may have


class QuantizedMatrix(NamedTuple):
    format: Format
    inputs: int
    outputs: int

    @property
    def method(self) -> Scaled:
        permuted = self.format.spellings.order is not None
        return replace(self.format.method, permuted_inputs=self.inputs * permuted)

    @property
    def block(self) -> tuple[int, int]:
        outputs, inputs = self.format.method.block
        return inputs or self.inputs, outputs or self.outputs

    def spelling(self, field: str) -> Spelling:
        return getattr(self.format.spellings, field)

    def shape(self, field: str) -> tuple[int, ...]:
        """Of the field as a checkpoint has it, once it is unpacked."""
        shape = self.inputs, self.outputs
        blocks = tuple(-(-size // side) for size, side in zip(shape, self.block))
        return {"codes": shape, "factors": (1,), "order": (self.inputs,)}.get(field, blocks)

    def words_shape(self, field: str) -> tuple[int, ...]:
        spelling, shape = self.spelling(field), list(self.shape(field))
        if spelling.packed_along is not None:
            shape[spelling.packed_along] = -(-shape[spelling.packed_along] // spelling.per_word)
        return tuple(shape)

    def read(self, field: str, part: tuple[slice, ...], fetch: Fetch) -> Any:
        """A part of the array that `Scaled` declares."""
        if field == "factors":
            return self._whole(field, fetch).repeat(part[0].stop - part[0].start)
        if self.format.spellings.order is None or field in ("scales", "zeros"):
            return self._unpacked(field, part, fetch)
        order = np.argsort(self._groups(fetch), kind="stable").astype(np.int32)[part[0]]
        if field == "order":
            return order
        return self._unpacked(field, (slice(0, self.inputs), part[1]), fetch)[order]

    def dequantized(self, part: tuple[slice, ...], fetch: Fetch) -> np.ndarray:
        """A part of the matrix, in float32."""
        blocks = np.ix_(
            self._groups(fetch)[part[0]], np.arange(self.outputs)[part[1]] // self.block[1]
        )
        arrays = {"codes": np.asarray(self._unpacked("codes", part, fetch))}
        for field in self.format.method.fields[1:]:
            whole = self._whole(field, fetch)
            arrays[field] = whole if field == "factors" else whole[blocks]
        return weights_of(MatrixArrays(**arrays), self.method.number, self.method.scale_type)

    def _groups(self, fetch: Fetch) -> np.ndarray:
        """[inputs]: the row of each one's scale."""
        plain = np.arange(self.inputs) // self.block[0]
        if self.format.spellings.order is None:
            return plain
        if not np.array_equal(np.sort(groups := self._whole("order", fetch)), plain):
            raise InputError(
                f"a g_idx of the checkpoint does not put {self.block[0]} inputs in each group, as "
                "group_size implies: download or quantise the model again"
            )
        return groups

    def _whole(self, field: str, fetch: Fetch) -> np.ndarray:
        part = tuple(slice(0, size) for size in self.shape(field))
        return np.asarray(self._unpacked(field, part, fetch))

    def _unpacked(self, field: str, part: tuple[slice, ...], fetch: Fetch) -> Any:
        spelling = self.spelling(field)
        decode = spelling.decode or (lambda stored: stored)
        if (axis := spelling.packed_along) is None:
            return decode(fetch(field, part))
        (start, stop), count = (part[axis].start, part[axis].stop), spelling.per_word
        words = (*part[:axis], slice(start // count, -(-stop // count)), *part[axis + 1 :])
        kept = start % count, start % count + stop - start
        return _unpack(decode(fetch(field, words)), axis, spelling.nibbles[:count], kept)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _unpack(words: Any, axis: int, nibbles: tuple[int, ...], kept: tuple[int, int]) -> jax.Array:
    codes = jnp.stack([(words >> 4 * place).astype(jnp.uint8) & 15 for place in nibbles], axis + 1)
    return jax.lax.slice_in_dim(jax.lax.collapse(codes, axis, axis + 2), *kept, axis=axis)


def fp8(block: tuple[int, int]) -> Format:
    """As transformers spells it. Other tools' `weight_scale` has the same plain name."""
    spellings = MatrixArrays(Spelling("weight", FP8), Spelling("weight_scale_inv", "float32"))
    return Format(Scaled("fp8", block), spellings, ("weight_zero_point",))


def awq(group: int) -> Format:
    codes = Spelling("qweight", "int32", False, OUTPUTS, nibbles=(0, 4, 1, 5, 2, 6, 3, 7))
    scales, zeros = Spelling("scales", "float32", False), codes._replace(name="qzeros")
    return Format(Scaled("int4", (1, group), has_zeros=True), MatrixArrays(codes, scales, zeros))


def gptq(group: int, permuted: bool, version: int) -> Format:
    spellings = MatrixArrays(
        codes=Spelling("qweight", "int32", False, INPUTS),
        scales=Spelling("scales", "float32", False),
        zeros=Spelling(
            "qzeros", "int32", False, OUTPUTS, decode=_add_ones if version < 2 else None
        ),
        order=Spelling("g_idx", "int32") if permuted and group != WHOLE else None,
    )
    # AutoGPTQ used to store a bias of zeros for layers that have none.
    return Format(Scaled("int4", (1, group), has_zeros=True), spellings, ("g_idx", "bias"))


def _add_ones(words: Any) -> Any:
    """GPTQ's first format subtracts 1 from each zero point. A borrow runs through the word."""
    return words + 0x11111111


def packed_int4(group: int, has_zeros: bool, permuted: bool) -> Format:
    """compressed-tensors' W4A16. It stores signed codes plus 8."""
    spellings = MatrixArrays(
        codes=Spelling("weight_packed", "int32", packed_along=INPUTS),
        scales=Spelling("weight_scale", "float32"),
        zeros=Spelling("weight_zero_point", "int32", packed_along=OUTPUTS) if has_zeros else None,
        order=Spelling("weight_g_idx", "int32") if permuted else None,
    )
    unused = "weight_shape", "weight_zero_point"
    return Format(Scaled("int4", (1, group), has_zeros=has_zeros), spellings, unused)


def mxfp4(name: str) -> Format:
    codes = Spelling(name, "uint8", packed_along=INPUTS)
    return Format(
        Scaled("fp4", (1, 32), "e8m0"), MatrixArrays(codes, Spelling("weight_scale", "uint8"))
    )


def nvfp4(name: str, factor: str, divides: bool) -> Format:
    """`factor` names the matrix's one float32 scale, which multiplies or `divides`."""
    spellings = MatrixArrays(
        codes=Spelling(name, "uint8", packed_along=INPUTS),
        scales=Spelling("weight_scale", FP8),
        factors=Spelling(factor, "float32", decode=_reciprocal if divides else None),
    )
    return Format(Scaled("fp4", (1, 16), "e4m3", has_factors=True), spellings)


def _reciprocal(values: Any) -> Any:
    return 1 / np.asarray(values, np.float32)
