"""Tiny random checkpoints, made from a seed by the tests and by `scripts/tools/record_expected.py`.

Nothing here uses jaxbatch. Configs mix the old and the new spellings of their keys on purpose.
"""

import json
import re
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

VOCAB = 211
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>"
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
    "mixtral": {
        "model_type": "mixtral",
        "intermediate_size": 40,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "sliding_window": 13,
        "rope_theta": 700.0,
    },
    "qwen3_moe": {  # layers 1 and 5 have experts
        "model_type": "qwen3_moe",
        "num_hidden_layers": 6,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "moe_intermediate_size": 24,
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "norm_topk_prob": False,
        "head_dim": 8,
        "max_window_layers": 6,
    },
}


# For pipelines: five layers, of which the last three have a window.
DEEP = {"num_hidden_layers": 5, "max_window_layers": 2}
# Of "qwen2", with heads that the GPU's attention kernel serves.
KERNEL_SHAPED = {"head_dim": 64, "num_hidden_layers": 2, "sliding_window": 70}
MANY_EOS = {"eos_token_id": list(range(2, 12))}  # so that random beams end at many lengths


def mlp_linears(config, layer):
    """(outputs, inputs, whether it has a bias) by name."""
    width, inner, family = config["hidden_size"], config["intermediate_size"], config["model_type"]

    def gated(prefix, inner, names=("gate_proj", "up_proj", "down_proj")):
        shapes = [(inner, width), (inner, width), (width, inner)]
        return {f"{prefix}.{n}": (*s, config.get("mlp_bias")) for n, s in zip(names, shapes)}

    def sparse(prefix, count, *expert):
        linears = {f"{prefix}.gate": (count, width, False)}
        for index in range(count):
            linears |= gated(f"{prefix}.experts.{index}", *expert)
        return linears

    if family == "mixtral":
        return sparse("block_sparse_moe", config["num_local_experts"], inner, ("w1", "w3", "w2"))
    if family == "qwen3_moe":
        step, dense = config["decoder_sparse_step"], config["mlp_only_layers"]
        if layer % step == step - 1 and layer not in dense:
            return sparse("mlp", config["num_experts"], config["moe_intermediate_size"])
    return gated("mlp", inner)


def tensor_shapes(config):
    width, family = config["hidden_size"], config["model_type"]
    dim = config.get("head_dim", width // config["num_attention_heads"])
    q, kv = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
    table = (config["vocab_size"], width)
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    bias = config.get("attention_bias")
    linears = {
        "self_attn.q_proj": (q, width, bias or family == "qwen2"),
        "self_attn.k_proj": (kv, width, bias or family == "qwen2"),
        "self_attn.v_proj": (kv, width, bias or family == "qwen2"),
        "self_attn.o_proj": (width, q, bias),
    }
    norms = {"input_layernorm": width, "post_attention_layernorm": width}
    if family.startswith("qwen3"):
        norms |= {"self_attn.q_norm": dim, "self_attn.k_norm": dim}
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs, biased) in (linears | mlp_linears(config, layer)).items():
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


def write_fp8(source, folder, block, skipped=()):
    """Writes `source` with FP8 matrices in `folder/fp8`, and what they stand for in `folder/wide`.

    `skipped` are the ends of further modules' names that stay as they are.
    """
    config = json.loads((source / "config.json").read_text())
    wide = {k: v for file in source.glob("*.safetensors") for k, v in load_file(file).items()}
    narrow, kept = dict(wide), ("embed_tokens", "lm_head", ".gate", *skipped)
    for key, matrix in narrow.copy().items():
        if matrix.ndim != 2 or key.removesuffix(".weight").endswith(kept):
            continue
        counts = [-(-size // side) for size, side in zip(matrix.shape, block)]
        scales = np.random.RandomState(zlib.crc32(key.encode())).uniform(0.005, 0.05, counts)
        narrow[f"{key}_scale_inv"] = scales = scales.astype(np.float32)
        each = np.kron(scales, np.ones(block, np.float32))[: len(matrix), : matrix.shape[1]]
        narrow[key] = (matrix.astype(np.float32) / each).astype(ml_dtypes.float8_e4m3fn)
        wide[key] = narrow[key].astype(np.float32) * each
    scaling = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    scaling |= {"weight_block_size": block, "modules_to_not_convert": kept}
    return (
        write_checkpoint(folder / "fp8", config | {"quantization_config": scaling}, narrow),
        write_checkpoint(folder / "wide", config, wide),
    )


def write_gptq(source, folder, group, desc_act=False):
    """Rounds the layers' matrices to nearest, in 4 bits. Their sizes must be multiples of 8."""
    config = json.loads((source / "config.json").read_text())
    tensors = {k: v for file in source.glob("*.safetensors") for k, v in load_file(file).items()}

    def packed(codes):  # along the last axis
        return (
            (codes.reshape(len(codes), -1, 8).astype("u4") << np.uint32(range(0, 32, 4)))
            .sum(2, "u4")
            .view("i4")
        )

    for key in [
        k for k, t in tensors.items() if t.ndim == 2 and "layers" in k and ".gate." not in k
    ]:
        matrix, name = tensors.pop(key).astype(np.float32), key.removesuffix("weight")
        inputs = np.arange(matrix.shape[1])
        order = (
            np.random.RandomState(zlib.crc32(key.encode())).permutation(inputs)
            if desc_act
            else inputs
        )
        groups = np.int32(order // group)
        members = matrix[:, np.argsort(order)].reshape(len(matrix), -1, group)
        low, high = np.minimum(members.min(2), 0), np.maximum(members.max(2), 0)
        scales = np.float16((high - low) / 15)
        zeros = np.rint(-low / scales)
        codes = np.rint(matrix / scales[:, groups] + zeros[:, groups]).clip(0, 15)
        own = {
            "qweight": packed(codes).T,
            "qzeros": packed(zeros.T),
            "scales": scales.T,
            "g_idx": groups,
        }
        tensors |= {name + last: np.ascontiguousarray(array) for last, array in own.items()}
    declared = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4}
    declared |= {"group_size": group, "desc_act": desc_act}
    return write_checkpoint(folder, config | {"quantization_config": declared}, tensors)


def write_checkpoint(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def read_checkpoint(folder):
    """The config, and the tensors of a single file."""
    config = json.loads((folder / "config.json").read_text())
    return config, read_tensors(folder / "model.safetensors")


def read_tensors(file):
    """safetensors' own reader lacks FP8."""
    types = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
    types |= {"BF16": ml_dtypes.bfloat16, "F16": "f2", "F32": "f4"}
    types |= {"U8": "u1", "I32": "i4", "I64": "i8"}
    return {
        name: np.frombuffer(found["data"], types[found["dtype"]]).reshape(found["shape"])
        for name, found in deserialize(file.read_bytes())
    }


def fuse_experts(tensors):
    """As `save_pretrained(save_original_format=False)` spells them."""
    words = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
    fused, experts = {}, {}
    for key, tensor in tensors.items():
        key = ".".join(words.get(word, word) for word in key.split("."))
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight(.*)", key):
            experts.setdefault(match.group(1, 4), {})[match[3], int(match[2])] = tensor
        else:
            fused[key] = tensor
    for (prefix, suffix), own in experts.items():
        gate, up, down = (
            np.stack([own[name, index] for index in range(len(own) // 3)])
            for name in ("gate_proj", "up_proj", "down_proj")
        )
        fused[f"{prefix}.gate_up_proj{suffix}"] = np.concatenate([gate, up], 1)
        fused[f"{prefix}.down_proj{suffix}"] = down
    return fused


def random_prompt(length, seed=0):
    return np.random.RandomState([seed, length]).randint(3, VOCAB, length).tolist()


def write_tokenizer(folder):
    """Byte-level BPE of `VOCAB` tokens: printable ASCII, and pairs that straddle JSON's parts."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = [*map(chr, range(33, 127)), "Ġ", "Ċ"]
    pairs = [(a, b) for a in 'Ġ"{:,aeinost1' for b in '"}aeinst0'][: VOCAB - 3 - len(letters)]
    spellings = ["<pad>", "<s>", "</s>", *letters, *map("".join, pairs)]
    tokenizer = Tokenizer(models.BPE({text: n for n, text in enumerate(spellings)}, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(spellings[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_trained(source, folder, dtype=None):
    """`source` with every tensor changed, in its own type or in `dtype`."""
    config, tensors = read_checkpoint(source)
    for key, tensor in tensors.items():
        factors = np.random.RandomState(zlib.crc32(key.encode())).uniform(0.5, 1.0, tensor.shape)
        tensors[key] = (tensor.astype(np.float32) * factors).astype(dtype or tensor.dtype)
    return write_checkpoint(folder, config, tensors)
