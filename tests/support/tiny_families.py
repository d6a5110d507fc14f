"""Tiny random checkpoints of further families, each with every optional feature of its config.

transformers gave their tensors' names and shapes, which scripts/tools/record_families.py keeps in
their records. Like `tiny_models.py`, this does not use jaxbatch.
"""

import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

RECORDS = Path(__file__).parents[1] / "records" / "families"
LOCAL, GLOBAL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_COMMON = {
    "vocab_size": 211,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_WINDOWS = {"sliding_window": 9, "layer_types": [LOCAL, GLOBAL] * 2}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
_MROPE = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_DELTA = {
    "head_dim": 16,
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "full_attention_interval": 2,
}
_QWEN3_5 = _DELTA | {
    "rope_parameters": _MROPE | {"rope_theta": 900.0, "partial_rotary_factor": 0.5},
    "attn_output_gate": True,
    "mtp_num_hidden_layers": 1,
}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 32,
}
_GEMMA4 = _WINDOWS | {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
_DEEPSEEK_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "n_shared_experts": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "num_nextn_predict_layers": 1,
}
_MLA = _DEEPSEEK_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}
_STRETCHED = {"rope_theta": 400.0, "rope_scaling": _YARN | {"mscale": 1.2, "mscale_all_dim": 0.8}}
_INDEXED = _MLA | {"index_n_heads": 16, "index_head_dim": 12, "index_topk": 10}
_GPT_OSS = _WINDOWS | {
    "head_dim": 16,
    "intermediate_size": 128,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "rope_theta": 900.0,
    "rope_scaling": _YARN | {"truncate": False},
}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_QWEN_TOWER = _TOWER | {
    "depth": 1,
    "num_heads": 1,
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
}
_TOWER |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4}


def _plain(model_type, values):
    return {"model_type": model_type} | _COMMON | values


def _nested(model_type, text_type, text, tower, **outer):
    own = {"model_type": model_type, "text_config": _plain(text_type, text), "vision_config": tower}
    return own | {"tie_word_embeddings": False} | outer


CONFIGS = {
    "qwen3_5": _nested(
        "qwen3_5",
        "qwen3_5_text",
        _QWEN3_5 | {"attention_bias": True, "linear_value_head_dim": 16},
        _QWEN_TOWER,
    ),
    "qwen3_5_moe": _nested(
        "qwen3_5_moe", "qwen3_5_moe_text", _QWEN3_5 | _QWEN_EXPERTS, _QWEN_TOWER
    ),
    "qwen3_next": _plain(
        "qwen3_next",
        _DELTA
        | _QWEN_EXPERTS
        | {"decoder_sparse_step": 2, "norm_topk_prob": False, "linear_key_head_dim": 16}
        | {"partial_rotary_factor": 0.25, "rope_theta": 700.0, "rope_scaling": _YARN},
    ),
    "gemma3": _nested(
        "gemma3",
        "gemma3_text",
        {"head_dim": 24, "query_pre_attn_scalar": 10, "attention_bias": True}
        | {"sliding_window": 9, "sliding_window_pattern": 2, "rope_local_base_freq": 300.0}
        | {"rope_theta": 2000.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        _TOWER,
        tie_word_embeddings=True,
        mm_tokens_per_image=4,
    ),
    "gemma4": _plain(
        "gemma4_text", _GEMMA4 | {"attention_bias": True, "tie_word_embeddings": False}
    ),
    "gemma4_moe": _nested(
        "gemma4",
        "gemma4_text",
        _GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 24, "final_logit_softcapping": 3.0}
        | {"use_bidirectional_attention": "vision"},
        None,
        audio_config=None,
        tie_word_embeddings=True,
    ),
    "gemma4_small": _plain(
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL, GLOBAL]}
        | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 211}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "attention_k_eq_v": True},
    ),
    "gpt_oss": _plain("gpt_oss", _GPT_OSS),
    "gpt_oss_mxfp4": _plain(
        "gpt_oss", _GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}
    ),
    "deepseek_v3": _plain("deepseek_v3", _MLA | _STRETCHED | {"attention_bias": True}),
    "kimi_k2": _plain(
        "kimi_k2",
        _MLA
        | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
        | {"n_group": 1, "num_nextn_predict_layers": 0},
    ),
    "deepseek_v32": _plain("deepseek_v32", _INDEXED | _STRETCHED),
    "glm_moe_dsa": _plain("glm_moe_dsa", _INDEXED | {"index_topk_pattern": "FSSF"}),
    "glm4_moe": _plain(
        "glm4_moe",
        _DEEPSEEK_EXPERTS | {"head_dim": 24, "use_qk_norm": True, "attention_bias": True},
    ),
    "smollm3": _plain(
        "smollm3",
        _BIASES | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
    ),
    "phi3": _plain(
        "phi3",
        {
            "sliding_window": 11,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 256,
        }
        | {
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.5] * 6,
                "long_factor": [1, 2, 3, 4, 5, 6],
            }
        },
    ),
    "olmo3": _plain(
        "olmo3", _WINDOWS | {"attention_bias": True, "rope_theta": 800.0, "rope_scaling": _YARN}
    ),
    "granite": _plain(
        "granite",
        _BIASES
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.1}
        | {"residual_multiplier": 0.4, "logits_scaling": 0.7},
    ),
    "mistral3": _nested(
        "mistral3",
        "ministral3",
        {"head_dim": 24, "sliding_window": 40}
        | {"rope_parameters": _YARN | {"rope_theta": 600.0, "llama_4_scaling_beta": 0.3}},
        _TOWER | {"model_type": "pixtral", "head_dim": 8},
        spatial_merge_size=1,
    ),
    "qwen3_vl": _nested(
        "qwen3_vl",
        "qwen3_vl_text",
        {"head_dim": 8, "rope_theta": 500.0, "rope_scaling": _MROPE},
        _QWEN_TOWER | {"deepstack_visual_indexes": []},
    ),
}
GATED_DELTA = {"qwen3_5", "qwen3_5_moe", "qwen3_next"}
WITH_MTP = GATED_DELTA | {"deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe"}
WITH_EXPERTS = WITH_MTP - {"qwen3_5"} | {"gemma4_moe", "gpt_oss", "gpt_oss_mxfp4", "kimi_k2"}


def record_of(name):
    return json.loads((RECORDS / f"{name}.json").read_text())


def write_model(folder, name, shapes=None):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    is_centred, tensors = name == "gemma3" or name in GATED_DELTA, {}
    for key, shape in (shapes or record_of(name)["shapes"]).items():
        random = np.random.RandomState(zlib.crc32(f"{name} {key}".encode()))
        if key.endswith(("_blocks", "_scales")):  # of MXFP4
            bounds = (0, 256) if key.endswith("_blocks") else (121, 124)
            tensors[key] = random.randint(*bounds, shape).astype(np.uint8)
            continue
        values = random.standard_normal(shape) * (1.5 / shape[-1] ** 0.5 if len(shape) > 1 else 0.2)
        if len(shape) == 1 and not key.endswith(("bias", "A_log")):  # a norm's weight, or a scale
            values += not is_centred or "linear_attn" in key
        tensors[key] = values.astype(ml_dtypes.bfloat16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
