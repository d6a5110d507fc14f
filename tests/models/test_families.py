"""The families of `tiny_families.py`, against transformers."""

import json
import warnings
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch import LLM, InputError, load_model
from jaxbatch.config import EngineConfig
from jaxbatch.layers.context import Context
from jaxbatch.loader.source import ModelSource
from jaxbatch.runner.weights.updates import open_update
from tests.conftest import TINY_OPTIONS
from tests.kernels.interpreter import cpus_as_gpus
from tests.loader.test_convert import convert
from tests.models.test_against_transformers import assert_matches, assert_strays_as_bfloat16_should
from tests.spec_decode.oracle import fixed
from tests.support.helpers import greedy, mesh, prompt_logprobs, run
from tests.support.tiny_families import CONFIGS, WITH_MTP, record_of, write_model
from tests.support.tiny_models import random_prompt, write_gptq

# Each family takes a layout that its own parts could get wrong. The others get two shards.
LAYOUTS = {
    "qwen3_5": mesh(1, 2) | fixed(method="mtp", num_speculative_tokens=2),
    "qwen3_5_moe": mesh(1, 2) | {"enable_expert_parallel": True},
    "gemma3": mesh(2) | fixed(method="ngram", tree=[2, 1]),
    "gemma4_small": mesh(2, 2),  # the cut lies between a layer that lends its KV and its users
    "gpt_oss": mesh(1, 2) | {"enable_expert_parallel": True},
    "deepseek_v3": mesh(1, 2) | fixed(method="mtp", num_speculative_tokens=2),
    "kimi_k2": mesh(1, 2) | fixed(method="ngram", tree=[2, 1]),
    "glm_moe_dsa": mesh(2) | fixed(method="mtp", num_speculative_tokens=2),
    "phi3": mesh(1, 4),  # a KV head is on two shards
    "olmo3": mesh(1, 4),
}
# Cutting a module's arrays takes a program for each shape. These have fused matrices and experts.
FROM_MODULE = {"phi3", "qwen3_5_moe"}
# The module runs the engine's layers, but their back ends' plain forms. These have every such form
# and MTP layer. test_training.py has those of gpt-oss and the dense Qwen3.5.
PLAIN_FORMS = ["qwen3_5_moe", "qwen3_next", "deepseek_v3", "glm_moe_dsa", "glm4_moe"]
PLAIN_FORMS += ["gemma4_moe", "gemma4_small", "gpt_oss_mxfp4", "mistral3"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: write_model(tmp_path_factory.mktemp(name), name))


@jax.jit
def picked(logits, tokens):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], 1)[:, 0]


def plain_logprobs(model, tokens):
    return picked(jax.jit(lambda model: model(tokens[:-1]))(model), tokens[1:])


@jax.jit
def own_and_predicted_logits(model, tokens):
    """In one program, which compiles the layers once."""
    ends, context = model.ends, Context.plain(model.ends.rope, len(tokens) - 1)
    x = ends.enter(ends.embed(tokens[:-1]))
    for layer in model.layers:
        x = layer(x, context)
    predicted = ends.head(model.predictor(ends.embed(tokens[1:]), ends.leave(x), context))
    return model(tokens[:-1]), predicted[:-1]


def longest_tokens(name):
    case = record_of(name)["cases"][-1]
    return np.array(case["prompt"] + case["greedy"])


@pytest.mark.parametrize("name", CONFIGS)
def test_the_engine_gives_transformers_tokens_and_logprobs_in_a_gpus_layout(folder_of, name):
    """It starts from random weights."""
    options = {"load_format": "dummy", "unroll_layers": False} | LAYOUTS.get(name, mesh(1, 2))
    with cpus_as_gpus(), warnings.catch_warnings(action="error", category=UserWarning):
        llm = LLM(folder_of(name), **TINY_OPTIONS | options)
    with llm:
        llm.update_weights(load_model(folder_of(name)) if name in FROM_MODULE else folder_of(name))
        assert_matches(llm, record_of(name)["cases"])
        assert (llm.stats()["draft_tokens"] > 0) == ("speculative_config" in options)


@pytest.mark.parametrize("name", [name for name in CONFIGS if "mxfp4" not in name])
def test_an_update_from_the_module_has_the_checkpoints_tensors(folder_of, name):
    """A module cannot update a quantised checkpoint's."""
    config = EngineConfig(model=folder_of(name), **TINY_OPTIONS)
    given = load_model(folder_of(name)), folder_of(name)
    module, stored = (open_update(each, ModelSource.of(config), config, False) for each in given)
    names = [tensor.name for tensor in jax.tree.leaves(stored.model)]
    for (key, found), (_, expected) in zip(
        module.on_host(names), stored.on_host(names), strict=True
    ):
        np.testing.assert_array_equal(found, np.float32(expected), key)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_converted_checkpoint_gives_the_same_module(folder_of, name, tmp_path):
    model = load_model(convert(folder_of(name), tmp_path / "converted"))
    assert (model.predictor is not None) == (name in WITH_MTP)
    jax.tree.map(np.testing.assert_array_equal, model, load_model(folder_of(name)))


@pytest.mark.parametrize("name", PLAIN_FORMS)
def test_the_module_and_its_mtp_layer_match(folder_of, name):
    model, record, tokens = load_model(folder_of(name)), record_of(name), longest_tokens(name)
    if name in WITH_MTP:
        own, predicted = own_and_predicted_logits(model, tokens)
        np.testing.assert_allclose(picked(predicted, tokens[2:]), record["mtp_logprobs"], atol=1e-4)
        found = picked(own, tokens[1:])
    else:
        found = plain_logprobs(model, tokens)
    np.testing.assert_allclose(found, record["cases"][-1]["logprobs"], atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_small", "glm_moe_dsa"])
def test_bfloat16_strays_at_most_one_and_a_half_times_as_far(folder_of, name):
    with LLM(folder_of(name), **TINY_OPTIONS | {"dtype": "bfloat16"}) as llm:
        record = record_of(name)
        assert_strays_as_bfloat16_should(llm, record["cases"] + record.get("many_cases", []))


def test_longrope_takes_its_long_factors_if_max_model_len_needs_them(folder_of):
    prompt, params = random_prompt(270), greedy(1, prompt_logprobs=0)
    with LLM(folder_of("phi3"), **TINY_OPTIONS) as llm, pytest.raises(InputError, match="256"):
        run(llm, [prompt], params)
    with LLM(folder_of("phi3"), max_model_len=300, **TINY_OPTIONS) as llm:
        found = prompt_logprobs(run(llm, [prompt], params)[0])
    np.testing.assert_allclose(found, record_of("phi3")["long_logprobs"], atol=1e-4)


@pytest.mark.parametrize("quantization", ["fp8", "gptq"])
def test_a_fused_matrix_is_sharded_by_section_also_when_it_is_quantized(
    folder_of, tmp_path, quantization
):
    source, tokens = folder_of("phi3"), longest_tokens("phi3")
    if quantization == "fp8":
        folder = convert(source, tmp_path / "converted", quantization="fp8")
    else:
        folder = write_gptq(source, tmp_path, 32)
    with LLM(folder, **TINY_OPTIONS | mesh(1, 4)) as llm:
        found = prompt_logprobs(run(llm, [tokens.tolist()], greedy(1, prompt_logprobs=0))[0])
    np.testing.assert_allclose(found, plain_logprobs(load_model(folder), tokens), atol=1e-4)


def test_a_text_model_may_keep_the_name_of_its_multimodal_class(folder_of):
    named = {"architectures": ["Gemma4ForConditionalGeneration"]}
    assert len(load_model(folder_of("gemma4"), hf_overrides=named).layers) == 4


def test_an_override_of_rope_reaches_the_text_model_and_keeps_its_share_of_each_head(folder_of):
    scaling = {"rope_type": "linear", "factor": 2.0}
    plain = load_model(folder_of("qwen3_5")).ends.rope
    for overrides in ({"rope_scaling": scaling}, {"text_config": {"rope_parameters": scaling}}):
        rope = load_model(folder_of("qwen3_5"), hf_overrides=overrides).ends.rope
        assert rope.frequencies == tuple(value / 2 for value in plain.frequencies)


@pytest.mark.parametrize(
    ("name", "changes", "options", "message"),
    [
        (
            "gemma4",
            {"hidden_size_per_layer_input": 8},
            {},
            "vocab_size_per_layer_input=262144 is not",
        ),
        ("gemma4", {"num_kv_shared_layers": 3}, {}, "leaves some type of layer with no keys"),
        ("glm_moe_dsa", {"index_topk_pattern": "SFFF"}, {}, "no indexer precedes it"),
        ("deepseek_v3", {"scoring_func": "softmax"}, {}, "scoring_func='softmax' is not"),
        ("deepseek_v32", {}, fixed(method="ngram", tree=[2]), "can follow only a chain"),
        ("gemma4", {"use_bidirectional_attention": "all"}, {}, "'all' is not implemented"),
        ("gemma4", {"rope_scaling": {"factor": 2}}, {}, "rope_scaling.* is not implemented"),
        ("gemma3", {"hidden_activation": "relu"}, {}, "hidden_activation='relu'"),
        ("qwen3_5", {"attn_output_gate": False}, {}, "attn_output_gate=False is not"),
        ("qwen3_5", {"linear_num_value_heads": 6}, {}, "not a multiple of linear_num_key_heads"),
        ("qwen3_5", {"text_config": {"model_type": "gpt2"}}, {}, "'gpt2' is not implemented"),
        ("qwen3_5", {}, fixed(method="ngram", tree=[2]), "can follow only a chain"),
        ("phi3", {"intermediate_size": 97}, mesh(1, 2), "does not divide the model's 97 fused"),
    ],
)
def test_refusals_need_no_weights(tmp_path, name, changes, options, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    with pytest.raises(InputError, match=message):
        LLM(tmp_path, hf_overrides=changes, **TINY_OPTIONS | options)
