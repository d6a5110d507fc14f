"""Tiny random checkpoints, made from a seed by the tests and by `scripts/record_expected.py`.

Nothing here uses jaxbatch. Configs mix the old and the new spellings of their keys on purpose.
"""

import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

VOCAB = 211
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
CONFIGS = {
    "llama": {"model_type": "llama", "rope_theta": 500.0, "torch_dtype": "bfloat16"},
    "llama3": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": 4,
        "rope_theta": 1000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": {
        "model_type": "mistral",
        "sliding_window": 11,
        "head_dim": 24,
        "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0},
    },
    "qwen2": {
        "model_type": "qwen2",
        "num_hidden_layers": 3,
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    },
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 32,
        "dtype": "float32",
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 2000.0,
            "factor": 8.0,
            "original_max_position_embeddings": 64,
            "beta_fast": 4,
            "truncate": False,
            "mscale": 1.5,
            "mscale_all_dim": 0.5,
        },
    },
}


# For pipelines: five layers, of which the last three have a window.
DEEP = {"num_hidden_layers": 5, "max_window_layers": 2}
MANY_EOS = {"eos_token_id": list(range(2, 12))}  # so that random beams end at many lengths


def tensor_shapes(config):
    width, inner, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    dim = config.get("head_dim", width // config["num_attention_heads"])
    q, kv = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
    table = (config["vocab_size"], width)
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    linears = {
        "self_attn.q_proj": (q, width, bias or family == "qwen2"),
        "self_attn.k_proj": (kv, width, bias or family == "qwen2"),
        "self_attn.v_proj": (kv, width, bias or family == "qwen2"),
        "self_attn.o_proj": (width, q, bias),
        "mlp.gate_proj": (inner, width, mlp_bias),
        "mlp.up_proj": (inner, width, mlp_bias),
        "mlp.down_proj": (width, inner, mlp_bias),
    }
    norms = {"input_layernorm": width, "post_attention_layernorm": width}
    if family == "qwen3":
        norms |= {"self_attn.q_norm": dim, "self_attn.k_norm": dim}
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs, biased) in linears.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = (outputs, inputs)
            if biased:
                shapes[f"model.layers.{layer}.{name}.bias"] = (outputs,)
        shapes |= {f"model.layers.{layer}.{name}.weight": (n,) for name, n in norms.items()}
    return shapes


def write_model(folder, name, **overrides):
    """Every tensor is random. Qwen3 is stored in float32, Mistral in float16 and three shards."""
    folder, config = Path(folder), _COMMON | CONFIGS[name] | overrides
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    dtype = {"qwen3": np.float32, "mistral": np.float16}.get(name, ml_dtypes.bfloat16)
    tensors = {}
    for key, shape in tensor_shapes(config).items():
        noise = np.random.RandomState(zlib.crc32(f"{name} {key}".encode())).standard_normal(shape)
        scaled = noise * (1.5 / shape[1] ** 0.5 if len(shape) == 2 else 0.2)
        tensors[key] = (scaled + key.endswith("norm.weight")).astype(dtype)
    if name != "mistral":
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = {key: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, key in enumerate(tensors)}
    for file in set(files.values()):
        shard = {key: tensor for key, tensor in tensors.items() if files[key] == file}
        save_file(shard, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def random_prompt(length, seed=0):
    return np.random.RandomState([seed, length]).randint(3, VOCAB, length).tolist()
