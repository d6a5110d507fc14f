"""From a config.json to a family and its config, refusing whatever is not implemented."""

import copy
import dataclasses
from typing import Any

from jaxbatch.errors import InputError
from jaxbatch.models.causal_lm import CausalLM
from jaxbatch.models.glm5_next import Glm5Next
from jaxbatch.models.llama import Llama
from jaxbatch.models.mistral import Mistral
from jaxbatch.models.mixtral import Mixtral
from jaxbatch.models.qwen2 import Qwen2
from jaxbatch.models.qwen3 import Qwen3
from jaxbatch.models.qwen3_moe import Qwen3Moe

FAMILIES: dict[str, type[CausalLM]] = {
    family.model_type: family
    for family in (Glm5Next, Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3Moe)
}

# Keys that every family reads, though not every config class declares them.
_SHARED_KEYS = {"head_dim", "partial_rotary_factor", "quantization_config", "torch_dtype"}
# Keys that say nothing about the forward pass. So do those that begin with "_" or "unsloth".
_METADATA_KEYS = {
    "attn_implementation",
    "do_sample",
    "gradient_checkpointing",
    "is_llama_config",
    "max_length",
    "max_new_tokens",
    "max_sequence_length",
    "model_type",
    "output_past",
    "pretraining_tp",
    "repetition_penalty",
    "temperature",
    "tokenizer_class",
    "top_k",
    "top_p",
    "transformers.js_config",
    "use_flash_attn",
}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)


def register(family: Any) -> None:
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    if not (isinstance(family, type) and issubclass(family, CausalLM)):
        raise InputError(f"register_model takes a subclass of CausalLM, not {family!r:.80}")
    for name in ("model_type", "architecture"):
        if not isinstance(getattr(family, name, None), str):
            raise InputError(f"{family.__name__} must set {name}, as config.json spells it")
    if family.layer is CausalLM.layer:
        raise InputError(f"{family.__name__} must define layer(self, config, index)")
    own = family.config_class
    if not (isinstance(own, type) and issubclass(own, PreTrainedConfig)) and (
        own is not None or (family.text_model_type or family.model_type) not in CONFIG_MAPPING
    ):
        raise InputError(
            f"{family.__name__} must set config_class to a subclass of transformers' "
            f"PreTrainedConfig, which reads config.json for model_type={family.model_type!r}"
        )
    FAMILIES[family.model_type] = family


def parse_config(values: dict[str, Any], overrides: dict[str, Any]) -> tuple[type[CausalLM], Any]:
    """The family, and transformers' config object with its defaults filled in."""
    from transformers import CONFIG_MAPPING

    values = _override(values, overrides)
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(
            f"model_type={model_type!r} is not implemented; these are: {', '.join(FAMILIES)}"
        )
    family = FAMILIES[model_type]
    config_class = family.config_class or CONFIG_MAPPING[family.text_model_type or model_type]
    if values.get("architectures") not in (None, [family.architecture]):
        raise InputError(
            f"architectures={values['architectures']} is not implemented, "
            f"only {family.architecture}"
        )
    if family.text_model_type:
        values = _text_values(values)
    known = {field.name for field in dataclasses.fields(config_class)}
    known |= _SHARED_KEYS | _METADATA_KEYS | family.extra_keys
    unknown = {
        key: value
        for key, value in values.items()
        if (value is False if key == "is_causal" else value)
        and key not in known
        and not key.startswith(("_", "unsloth"))
    }
    if unknown:
        raise InputError(
            f"config.json sets {unknown}, which is not implemented for {model_type}; if it does "
            f"not affect the model's output, pass hf_overrides={dict.fromkeys(unknown)}"
        )
    try:
        config = config_class(**copy.deepcopy(values))
    except Exception as error:  # transformers' validators raise many types
        raise InputError(f"config.json is not valid: {error}") from error

    for key in (*_SIZES, "sliding_window", "rms_norm_eps", *family.sizes):
        if (size := getattr(config, key, None)) is not None and not size > 0:
            raise InputError(f"config.json sets {key}={size}, which must be positive")
    if config.num_attention_heads % config.num_key_value_heads:
        raise InputError(
            f"config.json's num_attention_heads={config.num_attention_heads} is not a multiple "
            f"of num_key_value_heads={config.num_key_value_heads}"
        )
    return family, config


def overridden(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """An override of `text_config` changes only the keys that it names."""
    old, new = values.get("text_config"), overrides.get("text_config")
    if isinstance(old, dict) and isinstance(new, dict):
        return values | overrides | {"text_config": old | new}
    return values | overrides


def _text_values(values: dict[str, Any]) -> dict[str, Any]:
    """Keys beside `text_config` win over those in it, so that overrides need no nesting."""
    if not isinstance(text := values.get("text_config") or {}, dict):
        raise InputError(f"text_config must be a mapping, not {text!r}")
    outer = {
        key: value
        for key, value in values.items()
        if value is not None or not key.endswith(("token_id", "dtype"))
    }
    unused = ("text_config", "vision_", "image_", "video_", "model_type", "rope_parameters")
    return {key: value for key, value in (text | outer).items() if not key.startswith(unused)}


def _override(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """An override of RoPE wins in either spelling. A new scaling keeps the file's `rope_theta`."""

    def scaling(config: dict[str, Any]) -> dict[str, Any]:
        found = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(found, dict):
            raise InputError(f"rope_scaling or rope_parameters must be a mapping, not {found!r}")
        return found

    rescaled = overrides.keys() & {"rope_scaling", "rope_parameters"}
    rope = dict(scaling(overrides if rescaled else values))
    for source in (values, scaling(values), overrides, scaling(overrides)):
        if "rope_theta" in source:
            rope["rope_theta"] = source["rope_theta"]
    merged = overridden(values, overrides) | {"rope_parameters": rope}
    return {
        key: value for key, value in merged.items() if key not in ("rope_scaling", "rope_theta")
    }
