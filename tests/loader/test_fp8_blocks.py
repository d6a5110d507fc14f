import json
from functools import cache

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxbatch import LLM, InputError
from jaxbatch.config import EngineConfig
from jaxbatch.kernels.quantized import FP8
from jaxbatch.loader.source import ModelSource
from jaxbatch.loader.weights import stored_tensors
from jaxbatch.runner.setup import Setup
from jaxbatch.runner.weights.placement import narrowest_blocks, size_of
from tests.conftest import TINY_OPTIONS
from tests.loader.test_convert import assert_same, convert
from tests.support.helpers import greedy, mesh, prompt_logprobs, run
from tests.support.tiny_models import (
    fuse_experts,
    random_prompt,
    read_checkpoint,
    write_checkpoint,
    write_fp8,
    write_model,
)

PROMPT = random_prompt(24)
# The sides differ, and neither divides every matrix or every shard.
BLOCK, SKIPPED = (16, 24), ("k_proj", "layers.1.self_attn.o_proj")


@pytest.fixture(scope="module")
def pair(tiny_folder, tmp_path_factory):
    """An FP8 checkpoint, and the logprobs of the float32 checkpoint that it stands for."""

    def make(name, block=BLOCK):
        folder, wide = write_fp8(tiny_folder(name), tmp_path_factory.mktemp(name), block, SKIPPED)
        return folder, plain_logprobs(wide)

    return cache(make)


def plain_logprobs(folder):
    model = ModelSource.open(str(folder)).load(jnp.dtype("float32"))
    logits = jax.jit(lambda model: model(jnp.array(PROMPT)))(model)
    return np.asarray(jax.nn.log_softmax(logits))[np.arange(len(PROMPT) - 1), PROMPT[1:]]


def logprobs(folder, **options):
    with LLM(folder, **TINY_OPTIONS | options) as llm:
        return prompt_logprobs(run(llm, [PROMPT], greedy(1, prompt_logprobs=0))[0])


def fp8_names(folder):
    described = ModelSource.open(str(folder)).describe(jnp.dtype("float32"))
    return {tensor.name for tensor in stored_tensors(described) if tensor.fixed_type == FP8}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama3", mesh(2, 4)),
        ("mixtral", mesh(1, 4)),
    ],
    ids=str,
)
def test_logprobs_equal_those_of_the_dequantized_checkpoint(pair, name, options):
    folder, expected = pair(name)
    np.testing.assert_allclose(logprobs(folder, **options), expected, atol=1e-4)


def test_an_inner_axis_that_is_padded_keeps_its_scales(tmp_path):
    source = write_model(tmp_path, "mixtral", intermediate_size=37)
    folder, wide = write_fp8(source, tmp_path, (8, 8))
    np.testing.assert_allclose(logprobs(folder, **mesh(1, 4)), plain_logprobs(wide), atol=1e-4)


def test_bfloat16_activations_give_what_they_give_with_the_dequantized_checkpoint(pair):
    folder, _ = pair("llama3")
    found, expected = (logprobs(f, dtype="bfloat16") for f in (folder, folder.with_name("wide")))
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_the_module_for_trainers_is_dequantized(pair):
    folder, expected = pair("mixtral")
    np.testing.assert_allclose(plain_logprobs(folder), expected, atol=1e-5)


def test_fused_experts_load_unless_a_block_spans_both_halves(pair, tmp_path):
    def fused(block):
        config, tensors = read_checkpoint(pair("mixtral", block)[0])
        return write_checkpoint(tmp_path / str(block), config, fuse_experts(tensors))

    expected = pair("mixtral", (8, 24))[1]
    np.testing.assert_allclose(logprobs(fused((8, 24)), **mesh(1, 2)), expected, atol=1e-4)
    with pytest.raises(InputError, match="spans the gate and the up-projection"):
        LLM(fused(BLOCK), **TINY_OPTIONS)


def test_converting_keeps_the_bytes_and_the_scales_whatever_the_dtype(pair, tmp_path):
    folder, expected = pair("mixtral")
    tensors = read_checkpoint(folder)[1]
    for dtype in ("auto", "bfloat16"):  # the other tensors are bfloat16 already
        output = convert(folder, tmp_path / dtype, dtype=dtype)
        assert_same(ocp.StandardCheckpointer().restore(output / "orbax"), tensors)
    np.testing.assert_allclose(logprobs(output, **mesh(1, 4)), expected, atol=1e-4)


def test_the_config_alone_says_which_matrices_are_fp8(pair, tmp_path):
    config, tensors = read_checkpoint(pair("qwen3_moe")[0])
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = {name for name, tensor in tensors.items() if tensor.itemsize == 1}
    assert fp8_names(tmp_path) == expected

    config["quantization_config"]["modules_to_not_convert"] += ["model.layers.*.mlp.experts"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert fp8_names(tmp_path) == {name for name in expected if "experts" not in name}


def test_the_checkpoint_wins_over_a_config_that_lists_other_modules(pair, tmp_path):
    config, tensors = read_checkpoint(pair("mixtral")[0])
    config["quantization_config"]["modules_to_not_convert"] = ["q_proj"]
    assert fp8_names(write_checkpoint(tmp_path, config, tensors)) == fp8_names(pair("mixtral")[0])


def test_dummy_weights_take_a_byte_each_on_the_device(tmp_path):
    scaling = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 32}
    write_model(tmp_path, "mixtral", quantization_config=scaling, **sizes)
    (tmp_path / "model.safetensors").unlink()
    setup = Setup.of(EngineConfig(model=tmp_path, load_format="dummy", **TINY_OPTIONS))
    count = sum(np.prod(tensor.shape) for tensor in stored_tensors(setup.model))
    held = size_of(setup.loader.load(setup.described))
    assert count < held < 1.01 * count
    assert held == size_of(narrowest_blocks(setup.described, setup.mesh.sizes))
    with LLM(tmp_path, load_format="dummy", **TINY_OPTIONS) as llm:
        assert np.isfinite(run(llm, [[3]], greedy(1, logprobs=0))[0].outputs[0].cumulative_logprob)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"fmt": "e5m2"}, "fmt='e5m2'"),
        ({"expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        ({"weight_block_size": None}, r"weight_scale_inv is .*, but config.json implies \(1, 1\)"),
        ({"weight_block_size": [0, 16]}, "two positive integers"),
        ({"modules_to_not_convert": "lm_head"}, "a list of names"),
        ({"weight_block_size": [24, 16]}, r"weight_scale_inv is \(\d, \d\), but"),
        (None, "is F8_E4M3; only"),
    ],
)
def test_other_quantisation_is_refused_by_name(pair, change, named):
    folder = pair("llama3")[0]
    scaling = change and read_checkpoint(folder)[0]["quantization_config"] | change
    with pytest.raises(InputError, match=named):
        LLM(folder, hf_overrides={"quantization_config": scaling}, **TINY_OPTIONS)


def test_a_matrix_and_its_scales_need_each_other(pair, tmp_path):
    config, tensors = read_checkpoint(pair("llama3")[0])
    name = "model.layers.0.mlp.up_proj.weight"
    dequantized = tensors | {name: tensors[name].astype(ml_dtypes.bfloat16)}
    with pytest.raises(InputError, match=f"{name} is BF16, but .* F8_E4M3"):
        LLM(write_checkpoint(tmp_path, config, dequantized), **TINY_OPTIONS)
    del tensors[f"{name}_scale_inv"]
    with pytest.raises(InputError, match=f"lacks {name}_scale_inv"):
        LLM(write_checkpoint(tmp_path, config, tensors), **TINY_OPTIONS)
