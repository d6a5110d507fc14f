"""From a config.json to a family and its config, refusing whatever is not implemented."""

import copy
import dataclasses
from typing import Any

from jaxbatch.errors import InputError
from jaxbatch.models.causal_lm import CausalLM
from jaxbatch.models.llama import Llama
from jaxbatch.models.mistral import Mistral
from jaxbatch.models.qwen2 import Qwen2
from jaxbatch.models.qwen3 import Qwen3

FAMILIES = {family.model_type: family for family in (Llama, Mistral, Qwen2, Qwen3)}

# Keys that every family reads, though not every config class declares them. Most are old spellings.
_SHARED_KEYS = {"head_dim", "partial_rotary_factor", "rope_scaling", "rope_theta", "torch_dtype"}
# Keys that say nothing about the forward pass. So do those that begin with "_" or "unsloth".
_METADATA_KEYS = {
    "gradient_checkpointing",
    "is_llama_config",
    "max_length",
    "max_sequence_length",
    "model_type",
    "pretraining_tp",
    "transformers.js_config",
    "use_flash_attn",
}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)


def parse_config(values: dict[str, Any]) -> tuple[type[CausalLM], Any]:
    """The family, and transformers' config object with its defaults filled in."""
    from transformers import CONFIG_MAPPING

    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(
            f"model_type={model_type!r} is not implemented; these are: {', '.join(FAMILIES)}"
        )
    family, config_class = FAMILIES[model_type], CONFIG_MAPPING[model_type]
    if values.get("architectures") not in (None, [family.architecture]):
        raise InputError(
            f"architectures={values['architectures']} is not implemented, "
            f"only {family.architecture}"
        )
    known = (
        {field.name for field in dataclasses.fields(config_class)} | _SHARED_KEYS | _METADATA_KEYS
    )
    for key, value in values.items():
        is_set = value is False if key == "is_causal" else bool(value)
        if is_set and key not in known and not key.startswith(("_", "unsloth")):
            raise InputError(
                f"config.json sets {key}={value!r}, which is not implemented for {model_type}; "
                f"if it does not affect the model's output, pass hf_overrides={{{key!r}: None}}"
            )
    try:
        config = config_class(**copy.deepcopy(values))
    except Exception as error:  # transformers' validators raise many types
        raise InputError(f"config.json is not valid: {error}") from error

    for key in (*_SIZES, "sliding_window"):
        if (size := getattr(config, key, None)) is not None and size < 1:
            raise InputError(f"config.json sets {key}={size}, which must be positive")
    if config.num_attention_heads % config.num_key_value_heads:
        raise InputError(
            f"config.json's num_attention_heads={config.num_attention_heads} is not a multiple "
            f"of num_key_value_heads={config.num_key_value_heads}"
        )
    return family, config
