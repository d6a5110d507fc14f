"""Tiny checkpoints that each format's own package has packed.

scripts/tools/record_quantized.py makes their records. Nothing here uses jaxbatch.
"""

import json
from pathlib import Path

from tests.support.tiny_models import (
    random_prompt,
    read_checkpoint,
    read_tensors,
    write_checkpoint,
    write_model,
)

RECORDS = Path(__file__).parents[1] / "records" / "quantized"
PROMPT = random_prompt(24)
# Two shards cut the MLP's 96 inputs in the middle of a group of 32.
_DENSE = "llama", {}
_EXPERTS = "mixtral", {"num_hidden_layers": 1, "num_local_experts": 3, "intermediate_size": 96}
_WIDE = (
    "llama",
    {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256, "head_dim": 64},
)
BASES = {
    "fp8-block": _DENSE,
    "fp8-tensor": _DENSE,
    "awq": _DENSE,
    "awq-experts": _EXPERTS,
    "gptq-channel": _DENSE,
    "gptq-desc-act": _DENSE,
    "gptq-desc-act-experts": _EXPERTS,
    "ct-fp8-tensor-kv": _DENSE,
    "ct-fp8-block": _DENSE,
    "ct-fp8-channel-mxfp4": _DENSE,
    "ct-w4a16": _DENSE,
    "ct-w4a16-asymmetric": _DENSE,
    "ct-nvfp4-experts": _EXPERTS,
    "modelopt-fp8-tensor-kv": _DENSE,
    "modelopt-fp8-channel": _DENSE,
    "modelopt-fp8-block": _WIDE,
    "modelopt-nvfp4": _DENSE,
    "modelopt-mxfp4": _DENSE,
}


def write_base(folder, name):
    family, changes = BASES[name]
    return write_model(folder, family, **changes)


def record_of(name):
    return json.loads((RECORDS / f"{name}.json").read_text())


def write_quantized(folder, name):
    record, (config, tensors) = record_of(name), read_checkpoint(write_base(folder, name))
    for file, values in record["files"].items():
        if file == "config.json":
            config["quantization_config"] = values
        else:
            (folder / file).write_text(json.dumps(values))
    kept = {key: tensor for key, tensor in tensors.items() if key not in record["quantized"]}
    return write_checkpoint(folder, config, kept | read_tensors(RECORDS / f"{name}.safetensors"))
