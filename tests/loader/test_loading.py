import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxbatch import LLM, InputError, SamplingParams
from jaxbatch.layers.rope import Rope
from jaxbatch.loader.source import ModelSource
from tests.conftest import TINY_OPTIONS
from tests.support.caps import capped
from tests.support.helpers import greedy, run, tokens_of
from tests.support.tiny_models import read_checkpoint, write_checkpoint, write_model


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("llama", {"model_type": "gpt2"}, "gpt2.*llama, .*mistral"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_scaling": {"rope_type": "default", "xdrope_section": [4]}}, "xdrope_sec"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2.0}}, "low_freq_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping.*hf_overrides"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads=3"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers=0"),
        ("llama", {"rope_theta": 0}, "rope_theta=0"),
        ("llama", {"rope_theta": None}, "rope_theta"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": "4"}}, "factor|not valid"),
        ("llama", {"rms_norm_eps": -1.0}, "rms_norm_eps=-1"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("llama", {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "holds model.layers.1"),
        ("llama", {"intermediate_size": 100}, r"\(64, 96\).*\(64, 100\)"),
        ("llama", {"tie_word_embeddings": True}, "ties lm_head.weight"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(make_llm, name, change, named):
    with pytest.raises(InputError, match=named):
        make_llm(name, hf_overrides=change)


@pytest.mark.parametrize("kept", [0, 0.001, 0.999])
def test_a_truncated_checkpoint_names_its_file(tmp_path, kept):
    shard = write_model(tmp_path, "mistral") / "model-00002-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[: int(shard.stat().st_size * kept)])
    with pytest.raises(InputError, match=f"{shard.name} is truncated"):
        LLM(tmp_path, **TINY_OPTIONS)


@pytest.mark.parametrize("name", ["model-00003-of-00003.safetensors", "config.json"])
def test_a_missing_file_is_named(tmp_path, name):
    (write_model(tmp_path, "mistral") / name).unlink()
    with pytest.raises(InputError, match=name):
        LLM(tmp_path, **TINY_OPTIONS)


def test_a_missing_folder_or_tokenizer_is_named(tmp_path, make_llm):
    with pytest.raises(InputError, match="nowhere' is not a folder"):
        LLM(tmp_path / "nowhere")
    with pytest.raises(InputError, match=r"no tokenizer.*skip_tokenizer_init"):
        make_llm(skip_tokenizer_init=False)


@pytest.mark.parametrize(
    ("name", "overrides", "kind", "theta"),
    [
        ("mistral", {"rope_scaling": {"type": "yarn", "factor": 2.0}}, "yarn", 300),
        ("mistral", {"rope_theta": 7.0}, "linear", 7),
        ("mistral", {"rope_scaling": None}, "default", 300),
        ("llama3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "linear", 1000),
    ],
)
def test_rope_overrides_work_across_spellings(tiny_folder, name, overrides, kind, theta):
    rope = ModelSource.open(str(tiny_folder(name)), overrides=overrides).config.rope_parameters
    assert (rope["rope_type"], rope["rope_theta"]) == (kind, theta)


def test_a_whole_checkpoint_wins_over_a_stale_index(tmp_path, record):
    index = write_model(tmp_path, "llama") / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"model.norm.weight": "gone.safetensors"}}))
    case = record("llama")["cases"][0]
    results = run(LLM(tmp_path, **TINY_OPTIONS), [case["prompt"]], greedy(4))
    assert tokens_of(results) == [[case["greedy"][:4]]]


def test_integer_weights_are_refused(tmp_path):
    file = write_model(tmp_path, "qwen3") / "model.safetensors"
    save_file(load_file(file) | {"model.norm.weight": np.ones(64, np.int8)}, file)
    with pytest.raises(InputError, match=r"model\.norm\.weight is I8"):
        LLM(tmp_path, **TINY_OPTIONS)


def test_every_eos_of_both_config_files_stops(tmp_path):
    write_model(tmp_path, "llama", eos_token_id=[5, 6])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [6, 7]}))
    params = [SamplingParams(max_tokens=3, logit_bias={token: 100}) for token in (5, 6, 7, 8)]
    results = run(LLM(tmp_path, **TINY_OPTIONS), [[9]] * 4, params)
    assert tokens_of(results) == [[[5]], [[6]], [[7]], [[8, 8, 8]]]
    assert [r.outputs[0].finish_reason for r in results] == ["stop"] * 3 + ["length"]


def test_dummy_weights_need_only_the_config_and_follow_the_seed(tmp_path):
    (write_model(tmp_path, "llama") / "model.safetensors").unlink()
    first, again, other = (
        tokens_of(run(LLM(tmp_path, load_format="dummy", seed=s, **TINY_OPTIONS), [[3]], greedy(8)))
        for s in (0, 0, 1)
    )
    assert first == again != other


def test_a_part_of_a_dummy_weight_is_cut_from_the_whole(tiny_folder):
    source = ModelSource.open(str(tiny_folder("qwen2")))
    described = source.describe(np.dtype("float32"))
    weights = source.weights(described, dummy_seed=0)
    for tensor in jax.tree.leaves(described):
        part = tuple(slice(3, size - 5) for size in tensor.shape)
        whole = weights.read(tensor, tensor.whole)
        assert whole.shape == tensor.shape
        np.testing.assert_array_equal(weights.read(tensor, part), whole[part])


def greedy_tokens(folder, **options):
    return tokens_of(run(LLM(folder, **TINY_OPTIONS | options), [[3, 4, 5]], greedy(6)))


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_one_weight_that_is_not_finite_is_refused_by_name(tiny_folder, tmp_path, name, value):
    config, tensors = read_checkpoint(tiny_folder(name))
    key = "model.layers.1.mlp.up_proj.weight"
    tensors[key] = tensors[key].copy()
    tensors[key][17, 5] = value
    with pytest.raises(InputError, match=f"{key} holds NaN or infinity"):
        LLM(write_checkpoint(tmp_path, config, tensors), **TINY_OPTIONS)


def test_a_tied_checkpoint_may_store_only_its_head(tiny_folder, tmp_path):
    config, tensors = read_checkpoint(tied := tiny_folder("llama3"))
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    assert greedy_tokens(write_checkpoint(tmp_path, config, tensors)) == greedy_tokens(tied)


def test_keys_that_transformers_ignores_are_at_most_a_warning(tiny_folder, tmp_path):
    left = {"auto_map": {"AutoModel": "modeling.Model"}, "model_name": "mine", "num_beams": 4}
    left |= {"architectures": ["FSDPLlamaForCausalLM"], "trained_by": "a script"}
    with pytest.warns(UserWarning, match=r"sets \['trained_by'\], which a llama model does not"):
        tokens = greedy_tokens(write_model(tmp_path, "llama", **left))
    assert tokens == greedy_tokens(tiny_folder("llama"))


def test_yarns_attn_factor_multiplies_the_magnitude(tiny_folder):
    def rope(**more):
        scaling = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | more}
        return Rope.of(ModelSource.open(str(tiny_folder("llama")), None, scaling).config, 16)

    assert rope(attn_factor=0.878).magnitude == pytest.approx(0.878 * (1 + 0.1 * np.log(4)))
    np.testing.assert_array_equal(rope(attn_factor=0.878).frequencies, rope().frequencies)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("llama", "num_hidden_layers"),
        ("qwen3", "num_hidden_layers"),
        ("mixtral", "num_local_experts"),
    ],
)
def test_an_absurd_size_is_refused_at_once(tiny_folder, make_llm, name, key):
    tiny_folder(name)
    with capped(200, 30), pytest.raises(InputError, match=f"{key}=10000000, which must be at most"):
        make_llm(name, hf_overrides={key: 10**7})
