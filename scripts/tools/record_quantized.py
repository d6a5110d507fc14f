"""Has each format's own package pack a tiny model, and records what transformers makes of it.

    pip install torch transformers accelerate ml_dtypes compressed-tensors nvidia-modelopt
    pip install --no-deps autoawq auto-gptq
    PYTHONPATH=. python scripts/tools/record_quantized.py [NAME ...]

Run it in an environment of its own, and remove the package `tests` that auto-gptq installs there.
For each name it writes, under tests/records/quantized/, the
tensors that differ from the tiny model's, and a record: the config that the package wrote, and
transformers' float32 logprobs with the weights that the package itself dequantised.
"""

import importlib
import importlib.metadata
import importlib.util
import json
import sys
import tempfile
import types
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.quantized import BASES, PROMPT, RECORDS, write_base

SKIPPED = "model.layers.0.self_attn.k_proj"


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def matrices(folder, skipped=(SKIPPED,)):
    """By module: the projections that are to be quantised."""
    kept = "embed_tokens", "lm_head", ".gate", *skipped
    tensors = load_file(folder / "model.safetensors").items()
    named = {name.removesuffix(".weight"): t.float() for name, t in tensors if t.ndim == 2}
    return {name: matrix for name, matrix in named.items() if not name.endswith(kept)}


def submodule(name):
    """Without its package's __init__, which imports models that transformers no longer has."""
    package = name.split(".")[0]
    if package not in sys.modules:
        path = importlib.util.find_spec(package).submodule_search_locations
        for parent in (package, f"{package}.modules.linear", f"{package}.nn_modules"):
            sys.modules[parent] = module = types.ModuleType(parent)
            module.__path__ = [str(Path(path[0], *parent.split(".")[1:]))]
    return importlib.import_module(name)


def rounded(matrix, groups):
    """A Linear of the matrix in 16 levels, and its scales and zero points [outputs, groups]."""
    members = [matrix[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (torch.stack([f(m, 1) for m in members], 1) for f in (torch.amin, torch.amax))
    scales = ((high - low) / 15).half().float()
    zeros = (-low / scales).round().clamp(1, 15)
    codes = (matrix / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)
    linear = torch.nn.Linear(*matrix.shape[::-1], bias=False)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def autoawq(folder):
    gemm, tensors, wide = submodule("awq.modules.linear.gemm"), {}, {}
    for name, matrix in matrices(folder).items():
        linear, scales, zeros = rounded(matrix, torch.arange(matrix.shape[1]) // 32)
        own = gemm.WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
        tensors |= own.state_dict(prefix=f"{name}.")
        wide[name] = gemm.dequantize_gemm(own.qweight, own.qzeros, own.scales.float(), 4, 32).T
    config = transformers.AwqConfig(group_size=32, modules_to_not_convert=["gate", SKIPPED])
    return {"config.json": config.to_dict()}, tensors, wide


def autogptq(folder, group, desc_act):
    layers, tensors, wide = submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda"), {}, {}
    for name, matrix in matrices(folder).items():
        outputs, inputs = matrix.shape
        order = torch.randperm(inputs) if desc_act else torch.arange(inputs)
        groups = (order // (inputs if group == -1 else group)).int()
        own = layers.QuantLinear(4, group, inputs, outputs, bias=False)
        own.pack(*rounded(matrix, groups), groups)
        wide[name] = own(torch.eye(inputs)).T
        tensors |= own.half().state_dict(prefix=f"{name}.")
    config = {"bits": 4, "group_size": group, "desc_act": desc_act, "sym": False}
    if group == -1:  # as AutoGPTQ wrote it before transformers knew the format
        return {"quantize_config.json": config}, tensors, wide
    return {"config.json": config | {"quant_method": "gptq"}}, tensors, wide


def transformers_fp8(folder, **options):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(modules_to_not_convert=[SKIPPED], **options)
    quantizer, tensors, wide = types.SimpleNamespace(quantization_config=config), {}, {}
    for name, matrix in matrices(folder).items():
        tensors |= (own := Fp8Quantize(quantizer).convert({f"{name}.weight": matrix}))
        wide[name] = Fp8Dequantize(quantizer)._dequantize_one(*own.values(), torch.float32)
    return {"config.json": config.to_dict()}, tensors, wide


def as_linears(named):
    """A tree of plain Linears, since transformers holds experts fused."""
    root = torch.nn.Module()
    for name, matrix in named.items():
        parent = root
        for word in name.split(".")[:-1]:
            if word not in parent._modules:
                parent.add_module(word, torch.nn.Module())
            parent = parent._modules[word]
        parent.add_module(name.split(".")[-1], linear := torch.nn.Linear(1, 1, bias=False))
        linear.weight.data = matrix
    return root


def compressed_tensors(folder, groups, kv=False, **changes):
    """`groups` maps a preset to its targets, and `changes` are to the presets' weights."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    schemes = {name: q.preset_name_to_scheme(name, targets) for name, targets in groups.items()}
    for scheme in schemes.values():
        scheme.weights = q.QuantizationArgs(**scheme.weights.model_dump() | changes)
    config = q.QuantizationConfig(
        config_groups=schemes,
        ignore=["lm_head", SKIPPED],
        kv_cache_scheme=q.QuantizationArgs(num_bits=8, type="float") if kv else None,
    )
    is_dense = "mixtral" not in (folder / "config.json").read_text()
    model, wide = load(folder) if is_dense else as_linears(matrices(folder, ())), {}
    q.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        for number, scale in enumerate(("input_scale", "k_scale", "v_scale")):
            if hasattr(module, scale):
                getattr(module, scale).data.fill_(0.013 * (1 + number))
        if not hasattr(module, "weight_scale"):
            continue
        arguments, weight = module.quantization_scheme.weights, module.weight.data
        rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
        blocks = weight.reshape(rows, -1, columns, weight.shape[1] // columns)
        if (factor := getattr(module, "weight_global_scale", None)) is not None:
            factor.data = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, factor)
        module.weight_scale.data = scale.reshape(module.weight_scale.shape).float()
        module.weight_zero_point.data = zero.reshape(module.weight_scale.shape)
        own = module.weight_scale, module.weight_zero_point, arguments
        wide[name] = q.fake_quantize(weight, *own, global_scale=factor)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as scratch:
        compressor.update_config(scratch)
        written = json.loads(Path(scratch, "config.json").read_text())["quantization_config"]
    return {"config.json": written}, model.state_dict(), wide


def modelopt(folder, preset, kv=False, head=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor

    rules = [*getattr(mtq, preset)["quant_cfg"], *(mtq.FP8_KV_CFG["quant_cfg"] if kv else [])]
    rules += [{"quantizer_name": "*lm_head.weight_quantizer", "enable": head}]
    rules += [{"quantizer_name": "*layers.0.self_attn.o_proj*", "enable": False}]
    model = load(folder).bfloat16()
    shapes = {name.removesuffix(".weight"): p.shape for name, p in model.named_parameters()}
    config = getattr(mtq, preset) | {"quant_cfg": rules}
    mtq.quantize(model, config, lambda model: model(torch.tensor([PROMPT])))
    with tempfile.TemporaryDirectory() as scratch:
        export_hf_checkpoint(model, export_dir=scratch)
        tensors = load_file(Path(scratch, "model.safetensors"))
        declared = json.loads(Path(scratch, "hf_quant_config.json").read_text())
    wide = {}
    for name, shape in shapes.items():
        if (scale := tensors.get(f"{name}.weight_scale")) is None:
            continue
        own = shape, torch.float32, tensors[f"{name}.weight"].clone()
        if "NVFP4" in preset:
            factor = tensors[f"{name}.weight_scale_2"]
            extra = {"double_scale": factor, "block_sizes": {-1: 16}}
            wide[name] = NVFP4QTensor(*own).dequantize(scale=scale, **extra)
        elif "MXFP4" in preset:
            wide[name] = MXFP4QTensor(*own).dequantize(
                scale=scale.view(-1, 1), block_sizes={-1: 32}
            )
        elif "BLOCKWISE" in preset:
            blocks = {
                "block_sizes": {-1: 128, -2: 128},
                "scale": scale.reshape(-1, shape[1] // 128),
            }
            wide[name] = FP8QTensor(*own).dequantize(**blocks)
        else:
            wide[name] = FP8QTensor(*own).dequantize(scale=scale.reshape(-1, 1))
    return {"hf_quant_config.json": declared}, tensors, wide


def all_linears(preset, **options):
    return partial(compressed_tensors, groups={preset: ["Linear"]}, **options)


MIXED = {"FP8_DYNAMIC": ["re:.*self_attn.*_proj$"], "MXFP4A16": ["re:.*mlp.*_proj$"]}
PACKERS = {
    "fp8-block": (
        "transformers",
        partial(transformers_fp8, weight_block_size=(16, 32), scale_fmt="ue8m0"),
    ),
    "fp8-tensor": ("transformers", partial(transformers_fp8, weight_block_size=None)),
    "awq": ("autoawq", autoawq),
    "awq-experts": ("autoawq", autoawq),
    "gptq-channel": ("auto-gptq", partial(autogptq, group=-1, desc_act=False)),
    "gptq-desc-act": ("auto-gptq", partial(autogptq, group=32, desc_act=True)),
    "gptq-desc-act-experts": ("auto-gptq", partial(autogptq, group=32, desc_act=True)),
    "ct-fp8-tensor-kv": ("compressed-tensors", all_linears("FP8", kv=True)),
    "ct-fp8-block": ("compressed-tensors", all_linears("FP8_BLOCK", block_structure=[16, 32])),
    "ct-fp8-channel-mxfp4": ("compressed-tensors", partial(compressed_tensors, groups=MIXED)),
    "ct-w4a16": ("compressed-tensors", all_linears("W4A16", group_size=32)),
    "ct-w4a16-asymmetric": ("compressed-tensors", all_linears("W4A16_ASYM", group_size=32)),
    "ct-nvfp4-experts": ("compressed-tensors", all_linears("NVFP4A16")),
    "modelopt-fp8-tensor-kv": (
        "nvidia-modelopt",
        partial(modelopt, preset="FP8_DEFAULT_CFG", kv=True),
    ),
    "modelopt-fp8-channel": (
        "nvidia-modelopt",
        partial(modelopt, preset="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    ),
    "modelopt-fp8-block": (
        "nvidia-modelopt",
        partial(modelopt, preset="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    ),
    "modelopt-nvfp4": ("nvidia-modelopt", partial(modelopt, preset="NVFP4_DEFAULT_CFG", head=True)),
    "modelopt-mxfp4": ("nvidia-modelopt", partial(modelopt, preset="MXFP4_MLP_WEIGHT_ONLY_CFG")),
}


class Fp8Cache(transformers.DynamicCache):
    """Rounds keys and values to FP8, with the scales among `tensors`."""

    def __init__(self, tensors):
        super().__init__()
        self.tensors = tensors

    def update(self, keys, values, layer, *rest, **options):
        def rounded(x, kind):
            own = (t for n, t in self.tensors.items() if f".{layer}." in n and n.endswith(kind))
            scale = next(own).float()
            return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

        keys, values = rounded(keys, ".k_scale"), rounded(values, ".v_scale")
        return super().update(keys, values, layer, *rest, **options)


def logprobs(model, **options):
    tokens = torch.tensor(PROMPT)
    own = model(tokens[None], **options).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
    return [round(value, 6) for value in own[:, 0].tolist()]


@torch.no_grad()
def record(name, folder):
    torch.manual_seed(0)
    package, pack = PACKERS[name]
    files, tensors, wide = pack(write_base(folder, name))
    base = load_file(folder / "model.safetensors")
    changed = {
        key: tensor.detach().contiguous().clone()
        for key, tensor in tensors.items()
        if key not in base or key.removesuffix(".weight") in wide
    }
    wide = {f"{key}.weight": matrix.contiguous() for key, matrix in wide.items()}
    save_file(base | wide, folder / "model.safetensors", {"format": "pt"})
    found = {"packed_by": f"{package} {importlib.metadata.version(package)}", "files": files}
    found |= {"quantized": sorted(wide), "logprobs": logprobs(model := load(folder))}
    if name.endswith("-kv"):
        found["fp8_kv_logprobs"] = logprobs(model, past_key_values=Fp8Cache(changed))
    save_file(changed, RECORDS / f"{name}.safetensors", {"format": "pt"})
    (RECORDS / f"{name}.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    assert list(PACKERS) == list(BASES)
    RECORDS.mkdir(exist_ok=True)
    for name in sys.argv[1:] or PACKERS:
        with tempfile.TemporaryDirectory() as folder:
            record(name, Path(folder))
