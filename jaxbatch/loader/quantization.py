"""Reads a config's `quantization_config`, and gives the model's matrices their method."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from flax import nnx

from jaxbatch.errors import InputError
from jaxbatch.layers.quantization import Projection
from jaxbatch.layers.quantization.fp8 import SCALES, BlockFp8
from jaxbatch.loader.spellings import plain_name
from jaxbatch.models.causal_lm import CausalLM

# The values that are implemented. A key may also be missing.
_ACCEPTED = {"activation_scheme": "dynamic", "fmt": "e4m3", "expert_dtype": "fp8"}
_EXPERT = re.compile(r"\.experts\..*")


@dataclass(frozen=True)
class Quantization:
    method: BlockFp8
    skipped: tuple[str, ...]  # patterns for the modules that are not quantised

    @classmethod
    def parse(cls, values: Any) -> "Quantization | None":
        if not values:
            return None
        if not isinstance(values, dict) or values.get("quant_method") != "fp8":
            method = values.get("quant_method") if isinstance(values, dict) else values
            raise _refusal("quant_method", method, "'fp8'")
        for key, accepted in _ACCEPTED.items():
            if values.get(key) not in (None, accepted):
                raise _refusal(key, values[key], repr(accepted))
        block: Any = values.get("weight_block_size")
        if not _is_list_of(int, block) or len(block) != 2 or min(block) < 1:
            raise _refusal("weight_block_size", block, "two positive integers")
        skipped = values.get("modules_to_not_convert") or values.get("ignored_layers") or []
        if not _is_list_of(str, skipped):
            raise _refusal("modules_to_not_convert", skipped, "a list of names")
        return cls(BlockFp8((block[0], block[1])), tuple(skipped))

    def apply(self, model: CausalLM, names: Iterable[str] | None) -> None:
        """Quantise the projections of an empty model.

        The `names` of the checkpoint's tensors say which. If they are not at hand, the config does.
        """
        scaled = None if names is None else {_module(n) for n in names if n.endswith(SCALES)}
        skips = self._skips()
        modules: list[Any] = list(nnx.iter_modules(model))
        for path, module in modules:
            if isinstance(module, Projection):
                name = model.tensor_name((*path, "weight"))
                if _module(name) in scaled if scaled is not None else not skips(name):
                    module.quantize(self.method)

    def _skips(self) -> Callable[[str], bool]:
        """A pattern is whole words of a module's name, with `*` for any text."""

        def as_regex(pattern: str) -> str:
            return ".*".join(map(re.escape, re.split(r"\.?\*", _text_name(pattern).strip("."))))

        regex = re.compile(rf"(^|\.)({'|'.join(map(as_regex, self.skipped))})(\.|$)")
        return lambda name: bool(self.skipped and regex.search(_text_name(name)))


def _module(name: str) -> str:
    """The module of a weight or of its scales. All experts of a layer count as one module."""
    return _EXPERT.sub(".experts", plain_name(name).removesuffix(SCALES).removesuffix(".weight"))


def _text_name(name: str) -> str:
    """Configs of models that also have a vision tower name the text's modules in both ways."""
    return plain_name(name).replace("language_model.", "")


def _is_list_of(kind: type, values: Any) -> bool:
    return isinstance(values, list | tuple) and all(type(value) is kind for value in values)


def _refusal(key: str, value: Any, accepted: str) -> InputError:
    return InputError(
        f"config.json's quantization_config has {key}={value!r}, which is not implemented, "
        f"only {accepted}"
    )
