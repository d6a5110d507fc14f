"""Which of a model's matrices are quantised, and in which format."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from flax import nnx

from jaxbatch.layers.axes import full_shape
from jaxbatch.layers.quantization import Projection
from jaxbatch.loader.quantization.formats import Format, QuantizedMatrix
from jaxbatch.loader.spellings import plain_name
from jaxbatch.models.causal_lm import CausalLM

_compiled = cache(re.compile)  # a config can have more patterns than the 512 that `re` keeps


@dataclass(frozen=True)
class Quantization:
    """Patterns are regular expressions for the start of a module's name."""

    name: str  # the config's `quant_method`
    default: Format | None  # of a module that nothing below names
    skipped: tuple[str, ...] = ()  # patterns
    by_module: dict[str, Format] = field(default_factory=dict)  # by `plain_name`, with submodules
    by_pattern: tuple[tuple[str, Format], ...] = ()
    has_kv_scales: bool = False

    @property
    def has_fp8(self) -> bool:
        formats = self.default, *self.by_module.values(), *(own for _, own in self.by_pattern)
        return any(own and own.method.number == "fp8" for own in formats)

    def format_of(self, weight_name: str) -> Format | None:
        """The format that this matrix has if it is quantised at all."""
        module = weight_name.removesuffix(".weight")
        words = plain_name(module).split(".")
        for end in range(len(words), 0, -1) if self.by_module else ():
            if found := self.by_module.get(".".join(words[:end])):
                return found
        matching = (own for pattern, own in self.by_pattern if _matches([pattern], module))
        return next(matching, self.default)

    def apply(self, model: CausalLM, names: Iterable[str] | None, on_load: bool = False) -> None:
        """Quantise the projections of an empty model.

        The `names` of the checkpoint's tensors say which. If they are not at hand, the config does.
        """
        stored = None if names is None else {_any_expert(name) for name in names}
        modules: list[Any] = list(nnx.iter_modules(model))
        for path, module in modules:
            if not isinstance(module, Projection) or module.stays_wide:
                continue
            name = model.tensor_name((*path, "weight")).replace(".experts.", ".experts.0.")
            if not (own := self.format_of(name)):
                continue
            if stored is None:
                wanted = not _matches(self.skipped, name.removesuffix(".weight"))
            else:
                wanted = _any_expert(own.spellings.scales.beside(name)) in stored
            if wanted:
                matrix = QuantizedMatrix(own, *full_shape(module.dimensions[-2:]))
                module.quantize(matrix.method, matrix=matrix, on_load=on_load)


def whole_words(name: str) -> str:
    """A pattern for whole words anywhere in a module's name, with `*` for any text."""
    parts = re.split(r"\.?\*", plain_name(name).strip("."))
    return rf"(.*\.)?{'.*'.join(map(re.escape, parts))}(\.|$)"


def _matches(patterns: Iterable[str], module: str) -> bool:
    """Configs of multimodal models name the text's modules in any of these ways."""
    plain = plain_name(module)
    nested = f"language_model.{plain}", plain.replace("model.", "model.language_model.", 1)
    names = {module, plain, *nested}
    return any(regex.match(name) for regex in map(_compiled, patterns) for name in names)


def _any_expert(name: str) -> str:
    """The same for all experts of a layer, whether they are stored apart or fused."""
    name = re.sub(r"\.experts\.\d+\.", ".experts.", plain_name(name))
    name = re.sub(r"(\.experts\.\w+_proj)_scales?$", r"\1.weight_scale", name)
    return re.sub(r"\.experts\.(gate_up|up)_proj", ".experts.gate_proj", name)
