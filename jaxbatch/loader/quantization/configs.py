"""Reads what each tool writes about its quantisation, and refuses what is not implemented.

Activations are never quantised, so what a config says about them is ignored.
"""

import re
from collections.abc import Callable
from typing import Any

from jaxbatch.errors import InputError
from jaxbatch.layers.quantization.scaled import WHOLE
from jaxbatch.loader.folder import ModelFolder
from jaxbatch.loader.quantization import formats
from jaxbatch.loader.quantization.formats import Format
from jaxbatch.loader.quantization.plan import Quantization, whole_words
from jaxbatch.loader.spellings import plain_name

ON_LOAD = Quantization("fp8", formats.fp8((128, 128)))  # what `quantization="fp8"` makes
ON_LOAD_CONFIG = {"quant_method": "fp8", "weight_block_size": [128, 128]}  # the same
_MODELOPT_FORMATS = {
    "FP8": formats.fp8((WHOLE, WHOLE)),
    "FP8_PER_CHANNEL_PER_TOKEN": formats.fp8((1, WHOLE)),
    "FP8_PB_WO": formats.fp8((128, 128)),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), formats.nvfp4("weight", "weight_scale_2", False)),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4"), formats.mxfp4("weight")),
}
_PACKINGS = "float naive pack nvfp4-pack mxfp4-pack"


class _Section:
    """A mapping in a config. Of several keys, the first that is set counts."""

    def __init__(self, where: str, values: Any) -> None:
        if not isinstance(values, dict):
            raise InputError(f"{where} must be a mapping, not {values!r:.80}")
        self.where, self.values = where, values

    def get(self, keys: str, default: Any, accepts: Callable[[Any], bool], accepted: str) -> Any:
        key = next((k for k in keys.split() if self.values.get(k) is not None), keys.split()[0])
        value = default if self.values.get(key) is None else self.values[key]
        if not accepts(value):
            raise InputError(
                f"{self.where} has {key}={value!r:.200}, which is not implemented, only {accepted}"
            )
        return value

    def choice(self, keys: str, *choices: Any, required: bool = False) -> Any:
        """The first of the `choices` is the default."""
        accepted = ", ".join(repr(choice) for choice in choices if choice is not None) or "None"
        return self.get(keys, None if required else choices[0], choices.__contains__, accepted)

    def names(self, keys: str) -> list[str]:
        return self.get(keys, [], lambda value: _is_list_of(str, value), "a list of names")

    def section(self, key: str) -> "_Section":
        return _Section(f"{self.where}.{key}", self.values.get(key) or {})

    def block(self, key: str, default: Any = None) -> tuple[int, int]:
        def accepts(value: Any) -> bool:
            return value is default or (
                _is_list_of(int, value) and len(value) == 2 and min(value) > 0
            )

        first, second = self.get(key, default, lambda v: v and accepts(v), "two positive integers")
        return first, second

    def group(self, keys: str, default: int | None) -> int:
        def accepts(value: Any) -> bool:
            return type(value) is int and (value > 0 or value == -1)

        size = self.get(keys, default, accepts, "a positive integer, or -1")
        return WHOLE if size == -1 else size

    def regex(self, pattern: str) -> str:
        try:
            return re.compile(pattern).pattern
        except re.error as error:
            raise InputError(f"{self.where} has the pattern {pattern!r:.200}: {error}") from None


def read_quantization(values: Any, folder: ModelFolder) -> Quantization | None:
    """`values` is config.json's `quantization_config`. Some tools write a file of their own."""
    section = _Section("config.json's quantization_config", values or {})
    if section.values.get("quant_method") in (None, "modelopt"):
        if declared := folder.read_if_any("hf_quant_config.json").get("quantization"):
            return _modelopt(_Section("hf_quant_config.json", declared))
        for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
            declared = folder.read_if_any(name)
            if not values and declared.keys() & {"bits", "w_bit"}:
                section = _Section(name, {"quant_method": method} | declared)
    if not section.values:
        return None
    return _READERS[section.choice("quant_method", *_READERS, required=True)](section)


def _fp8(section: _Section) -> Quantization:
    section.choice("activation_scheme", "dynamic", "static")
    section.choice("fmt", "e4m3")
    section.choice("expert_dtype", "fp8")
    block = section.block("weight_block_size", (WHOLE, WHOLE))
    skipped = section.names("modules_to_not_convert") or section.names("ignored_layers")
    has_kv_scales = bool(section.values.get("kv_cache_scheme"))
    return Quantization(
        "fp8", formats.fp8(block), tuple(map(whole_words, skipped)), has_kv_scales=has_kv_scales
    )


def _mxfp4(section: _Section) -> Quantization:
    """gpt-oss' format, which is for experts alone."""
    skipped = tuple(map(whole_words, section.names("modules_to_not_convert")))
    by_pattern = ((whole_words("experts"), formats.mxfp4("weight")),)
    return Quantization("mxfp4", None, skipped, by_pattern=by_pattern)


def _awq(section: _Section) -> Quantization:
    section.choice("bits w_bit", 4)
    section.choice("version format", "gemm", "GEMM")
    section.choice("zero_point", True)
    section.get("backend", "auto", lambda name: name != "llm-awq", "AutoAWQ's packing")
    skipped = tuple(map(whole_words, section.names("modules_to_not_convert")))
    return Quantization("awq", formats.awq(section.group("group_size q_group_size", 128)), skipped)


def _gptq(section: _Section) -> Quantization:
    section.choice("bits", 4, required=True)
    section.choice("is_marlin_format", False)
    section.choice("pack_dtype", "int32")
    version = 1 + (section.choice("checkpoint_format format", "gptq", "gptq_v2") == "gptq_v2")
    permuted = section.choice("desc_act", True, False)
    own = formats.gptq(section.group("group_size", -1), permuted, version)
    skipped = list(map(whole_words, section.names("modules_to_not_convert")))
    for pattern in (dynamic := section.section("dynamic")).values:
        if not pattern.startswith("-:"):  # it gives some modules settings of their own
            dynamic.get(pattern, None, lambda _: False, "patterns that begin with '-:'")
        skipped.append(section.regex(pattern[2:]))

    def accepts(groups: Any) -> bool:
        return _is_list_of(list, groups) and all(_is_list_of(str, names) for names in groups)

    groups = section.get("modules_in_block_to_quantize", [], accepts, "lists of names")
    by_pattern = tuple((whole_words(name), own) for names in groups for name in names)
    return Quantization("gptq", None if groups else own, tuple(skipped), by_pattern=by_pattern)


def _compressed_tensors(section: _Section) -> Quantization:
    section.section("sparsity_config").choice("format", "dense")
    section.get("transform_config", None, lambda value: not value, "none")
    kv = section.section("kv_cache_scheme")
    kv.choice("type", "float")
    kv.choice("num_bits", 8)
    default, by_module, by_pattern = None, {}, []
    for name in (groups := section.section("config_groups")).values:
        if not (group := groups.section(name)).values.get("weights"):
            continue
        packed = group if group.values.get("format") else section
        packings = [f"{packing}-quantized" for packing in _PACKINGS.split()]
        packed.choice("format", *packings, "mixed-precision", required=True)
        own = _compressed_format(group.section("weights"))
        for target in group.names("targets"):
            if target.startswith("re:"):
                by_pattern.append((section.regex(target[3:]), own))
            elif target == "Linear":
                default = own
            else:
                by_module[plain_name(target)] = own
    skipped = tuple(
        section.regex(name[3:]) if name.startswith("re:") else re.escape(plain_name(name)) + "$"
        for name in section.names("ignore")
    )
    by_pattern.sort(key=lambda pair: pair[0])  # the order in which its maker tries them
    rules = default, skipped, by_module, tuple(by_pattern)
    return Quantization("compressed-tensors", *rules, bool(kv.values))


def _compressed_format(weights: _Section) -> Format:
    if weights.choice("type", "int", "float") == "int":
        weights.choice("num_bits", 4, required=True)
        grouped = weights.choice("strategy", "group", "channel") == "group"
        order = weights.choice(
            "actorder", None, False, "weight", "static", True, "group", "dynamic"
        )
        return formats.packed_int4(
            weights.group("group_size", None) if grouped else WHOLE,
            has_zeros=not weights.choice("symmetric", True, False),
            permuted=order in (True, "group", "dynamic"),
        )
    weights.choice("symmetric", True)
    if weights.choice("num_bits", 8, 4) == 4:
        if weights.choice("group_size", 16, 32, required=True) == 32:
            return formats.mxfp4("weight_packed")
        return formats.nvfp4("weight_packed", "weight_global_scale", divides=True)
    strategy = weights.choice("strategy", "tensor", "channel", "block")
    if strategy == "block":
        return formats.fp8(weights.block("block_structure"))
    return formats.fp8((1 if strategy == "channel" else WHOLE, WHOLE))


def _modelopt(section: _Section) -> Quantization:
    def format_in(layer: _Section) -> Format:
        own = _MODELOPT_FORMATS[layer.choice("quant_algo", *_MODELOPT_FORMATS, required=True)]
        if size := own.method.block[1]:
            layer.choice("group_size", size)
        return own

    has_kv_scales = section.choice("kv_cache_quant_algo", None, "FP8") or section.values.get(
        "kv_cache_scheme"
    )
    is_uniform = section.values.get("quant_algo") not in (None, "MIXED_PRECISION")
    layers = section.section("quantized_layers")
    return Quantization(
        "modelopt",
        format_in(section) if is_uniform else None,
        tuple(map(whole_words, section.names("exclude_modules ignore"))),
        {plain_name(name): format_in(layers.section(name)) for name in layers.values},
        has_kv_scales=bool(has_kv_scales),
    )


def _is_list_of(kind: type, values: Any) -> bool:
    return isinstance(values, list | tuple) and all(type(value) is kind for value in values)


_READERS = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
