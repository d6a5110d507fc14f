"""Records transformers' tensors and results for tests/support/tiny_families.py.

    .venv-peers/transformers/bin/python scripts/tools/record_families.py [NAME ...]

It runs in the environment of record_expected.py.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from record_expected import logprobs_of
from safetensors.torch import load_file, save_file
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.modeling_layers import MtpModel

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from tests.support.tiny_families import CONFIGS, GATED_DELTA, RECORDS, WITH_MTP, write_model
from tests.support.tiny_models import random_prompt

NEW_TOKENS = 12
QWEN_MTP = {"layers.0": "", "fc": "eh_proj.", "norm": "shared_head.norm."}
QWEN_MTP |= {"pre_fc_norm_embedding": "enorm.", "pre_fc_norm_hidden": "hnorm."}


def load(name, folder, dtype=None):
    """With the folder's weights if there is a `dtype`. Kimi-K2 is a DeepSeek-V3 by another name."""
    reader = transformers.DeepseekV3Config if name == "kimi_k2" else transformers.AutoConfig
    config, auto = reader.from_pretrained(folder), transformers.AutoModelForCausalLM
    if "text_config" in CONFIGS[name]:
        auto = transformers.AutoModelForImageTextToText
    if dtype is None:
        vars(config).pop("quantization_config", None)
        return auto.from_config(config)
    if name == "gpt_oss_mxfp4":
        config.quantization_config["dequantize"] = True
    return auto.from_pretrained(folder, config=config, dtype=dtype).to(getattr(torch, dtype))


def saved_shapes(name, folder):
    """As `save_pretrained` spells them. It writes no MTP layer and no MXFP4, so those follow
    published checkpoints, and transformers must then read them."""
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    load(name, folder).save_pretrained(folder)
    shapes = {key: list(t.shape) for key, t in load_file(folder / "model.safetensors").items()}
    last = {key.partition(".layers.3.")[2]: shape for key, shape in shapes.items()}
    if name in GATED_DELTA:
        shapes |= {f"mtp.layers.0.{key}": shape for key, shape in last.items() if key}
        norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        shapes |= {f"mtp.{norm}.weight": [64] for norm in norms} | {"mtp.fc.weight": [64, 128]}
    elif name in WITH_MTP:
        last |= {f"{norm}.weight": [64] for norm in ("enorm", "hnorm", "shared_head.norm")}
        last |= {"eh_proj.weight": [64, 128]}
        shapes |= {f"model.layers.4.{key}": shape for key, shape in last.items() if key}
    if name == "gpt_oss_mxfp4":
        for key in [key for key in shapes if key.endswith("_proj")]:
            count, inputs, outputs = shapes.pop(key)
            shapes[f"{key}_scales"] = [count, outputs, inputs // 32]
            shapes[f"{key}_blocks"] = [count, outputs, inputs // 32, 16]
    return shapes


def mtp_logprobs(model, folder, tokens):
    """Of each token from the third on. transformers reads an MTP layer only in DeepSeek-V3's
    spelling and config, so it is given those. Qwen's names are mapped as in vLLM."""
    config, ids, stored = model.config.get_text_config(), torch.tensor([tokens]), {}
    for key, tensor in load_file(file := folder / "model.safetensors").items():
        for theirs, ours in QWEN_MTP.items():
            key = key.replace(f"mtp.{theirs}.", f"model.layers.4.{ours}")
        stored[key] = tensor.clone()
    file.unlink()
    save_file(stored, file)
    config.num_mtp_layers = config.decoder_sparse_step = 1
    for key in ("layer_types", "mlp_layer_types"):
        if kinds := getattr(config, key, None):
            setattr(config, f"mtp_{key}", kinds[-1:])
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.4.*"]
    hidden = model.get_decoder()(ids[:, :-2]).last_hidden_state
    # Its rules for fusing experts are tied to the names within a multimodal model.
    model._weight_conversions = get_checkpoint_conversion_mapping("qwen2_moe")
    mtp = MtpModel.from_pretrained(model)
    mtp.layers[0].mtp_block.register_forward_hook(lambda _, __, y: y[0] if type(y) is tuple else y)
    x = mtp.forward_layer(0, hidden, torch.arange(len(tokens) - 2)[None], None, ids[:, 1:-1])
    logprobs = model.lm_head(x)[0].log_softmax(-1)
    return [round(value, 6) for value in logprobs.gather(1, ids[0, 2:, None])[:, 0].tolist()]


@torch.no_grad()
def record(name, folder):
    write_model(folder, name, shapes := saved_shapes(name, folder))
    wide, narrow = (load(name, folder, t) for t in ("float32", "bfloat16"))
    cases = []
    for prompt in (random_prompt(length) for length in (1, 7, 60)):
        tokens = list(prompt)
        for _ in range(NEW_TOKENS):
            tokens.append(int(wide(torch.tensor([tokens])).logits[0, -1].argmax()))
        case = {"prompt": prompt, "greedy": tokens[len(prompt) :]}
        case |= {
            "logprobs": logprobs_of(wide, tokens),
            "bfloat16_logprobs": logprobs_of(narrow, tokens),
        }
        cases.append(case)
    found = {"transformers": transformers.__version__, "shapes": shapes, "cases": cases}
    if name == "glm_moe_dsa":  # rounding flips its indexer's choices, so a few tokens prove nothing
        found["many_cases"] = [
            {"prompt": prompt, "greedy": [], "logprobs": logprobs_of(wide, prompt)}
            | {"bfloat16_logprobs": logprobs_of(narrow, prompt)}
            for prompt in map(random_prompt, range(40, 60))
        ]
    if name in WITH_MTP:
        found["mtp_logprobs"] = mtp_logprobs(wide, folder, tokens)
    if name == "phi3":  # past the length from which LongRoPE takes its long factors
        found["long_logprobs"] = logprobs_of(wide, random_prompt(270))
    (RECORDS / f"{name}.json").write_text(json.dumps(found, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    RECORDS.mkdir(exist_ok=True)
    for name in sys.argv[1:] or CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            record(name, Path(folder))
