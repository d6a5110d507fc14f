"""From a config.json to a family and its config, refusing whatever is not implemented."""

import copy
import dataclasses
import re
from typing import Any

from jaxbatch.errors import InputError, warn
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
# Of the keys that a family does not read, these would change the arithmetic of a model that did.
_ARITHMETIC_KEY = re.compile(
    r"(rope|rotary|alibi)_.*|.*(softcap|softcapping|_multiplier)|alibi|sliding_window|layer_types"
    r"|attention_chunk_size|is_causal|use_bidirectional_attention|per_layer_config|clip_qkv"
    r"|num_kv_shared_layers|compression_config|quantization"
)
# And these are known to say nothing about it, as are those of a generation config.
_METADATA_KEY = re.compile(
    r"_.*|unsloth.*|.*token_id|.*attn_implementation|use_flash_att.*|auto_map|model_name|model_type"
    r"|gradient_checkpointing|is_llama_config|max_sequence_length|output_past|pretraining_tp"
    r"|tokenizer_class|transformers.js_config"
)
# Far above any model's. Without them, a slip in config.json would take minutes to refuse.
_MOST = {"num_hidden_layers": 2048} | dict.fromkeys(
    ("num_experts", "num_local_experts", "n_routed_experts", "num_attention_heads", "head_dim"),
    16384,
)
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
    # Trainers rename the class, as in FSDPLlamaForCausalLM. transformers goes by the model_type.
    named = values.get("architectures") or []
    if not all(str(name).endswith((family.architecture, "ForCausalLM")) for name in named):
        raise InputError(f"architectures={named} is not implemented, only {family.architecture}")
    if family.text_model_type:
        values = _text_values(values)
    for key, most in _MOST.items():
        if isinstance(size := values.get(key), int | float) and size > most:
            raise InputError(f"config.json sets {key}={size}, which must be at most {most}")
    known = {field.name for field in dataclasses.fields(config_class)}
    values = _without_unread(values, known | _SHARED_KEYS | family.extra_keys, model_type)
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


def _without_unread(values: dict[str, Any], read: set[str], model_type: str) -> dict[str, Any]:
    from transformers import GenerationConfig

    unread = {
        key: value
        for key, value in values.items()
        if key not in read and (value is False if key == "is_causal" else value)
    }
    if refused := {key: unread[key] for key in unread if _ARITHMETIC_KEY.fullmatch(key)}:
        raise InputError(
            f"config.json sets {refused}, which is not implemented for {model_type}; if it does "
            f"not affect the model's output, pass hf_overrides={dict.fromkeys(refused)}"
        )
    generation = vars(GenerationConfig())
    if odd := [key for key in unread if key not in generation and not _METADATA_KEY.fullmatch(key)]:
        warn(f"config.json sets {odd}, which a {model_type} model does not read")
    return {key: value for key, value in values.items() if key not in unread}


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
