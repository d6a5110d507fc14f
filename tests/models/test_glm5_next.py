import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxbatch import LLM, InputError, load_model
from jaxbatch.config import EngineConfig
from jaxbatch.layers.context import Context
from jaxbatch.loader.convert import convert_model
from jaxbatch.loader.source import ModelSource
from tests.conftest import TINY_OPTIONS
from tests.support import gradients, tiny_glm
from tests.support import hybrid_reference as reference
from tests.support.helpers import (
    chosen,
    greedy,
    mesh,
    nans_let_in,
    prompt_logprobs,
    run,
    run_or_fail,
    tokens_of,
)
from tests.support.tiny_models import random_prompt, write_fp8

FLOAT32 = jnp.dtype("float32")
OPTIONS = TINY_OPTIONS | {"enable_prefix_caching": False, "page_size": 8}
# Compiling is most of a test's time, so these engines share a program. The longest case just fits.
SHORT_CHUNKS = {"max_num_batched_tokens": 7, "num_pages": 24}


@pytest.fixture
def make_glm(glm_folder):
    return lambda folder=glm_folder, **options: LLM(folder, **OPTIONS | options)


@pytest.fixture(scope="module")
def cases(record):
    return record("glm5_next")["cases"]


def load(folder, **overrides):
    return ModelSource.open(str(folder), overrides=overrides).load(FLOAT32)


logprobs_of = jax.jit(gradients.logprobs_of)


def assert_matches(llm, cases):
    params = greedy(len(cases[0]["greedy"]), logprobs=0, prompt_logprobs=0)
    for case, result in zip(cases, run(llm, [case["prompt"] for case in cases], params)):
        (output,) = result.outputs
        assert output.token_ids == case["greedy"]
        logprobs = prompt_logprobs(result) + chosen(output.token_ids, output.logprobs)
        print(f"largest logprob error {np.abs(np.subtract(logprobs, case['logprobs'])).max():.1e}")
        np.testing.assert_allclose(logprobs, case["logprobs"], rtol=0, atol=1e-4)


def test_the_modules_gradient_predicts_its_loss(tmp_path):
    """test_training.py compares the module's logprobs with transformers'."""
    model = load_model(tiny_glm.write_model(tmp_path, **tiny_glm.TWO_LAYERS))
    _, found = gradients.logprobs_and_checked_gradients(model, np.array([random_prompt(40)]))
    found.predictor = None  # the logits do not depend on it
    for path, gradient in jax.tree.leaves_with_path(found):
        only_chooses = any(name in str(path) for name in ("indexer", "e_score_correction_bias"))
        assert np.isfinite(gradient).all() and gradient.any() != only_chooses, path


def test_chunks_that_end_at_every_offset_within_a_pool(make_glm, cases):
    llm = make_glm(**SHORT_CHUNKS)
    assert_matches(llm, cases[3:])  # alone, its chunks end at 7, 14, 21, 28, ...


def test_long_chunks_through_unrolled_layers_on_a_mesh(make_glm, cases):
    options = {"unroll_layers": True, "max_num_batched_tokens": 64, "max_num_seqs": 2}
    assert_matches(make_glm(**mesh(2, 2) | options), cases)


def test_preempted_sequences_start_from_an_empty_slot(make_glm, cases):
    assert_matches(llm := make_glm(**SHORT_CHUNKS), cases[:3] * 2 + cases[3:])
    assert llm.stats()["preemptions"] > 0


def test_bfloat16_strays_at_most_one_and_a_half_times_as_far(make_glm, cases):
    llm = make_glm(dtype="bfloat16")
    results = run(llm, [c["prompt"] + c["greedy"] for c in cases], greedy(1, prompt_logprobs=0))
    exact, theirs = (
        np.concatenate([c[k] for c in cases]) for k in ("logprobs", "bfloat16_logprobs")
    )
    ours = np.concatenate([prompt_logprobs(result) for result in results])
    ratio = np.linalg.norm(ours - exact) / np.linalg.norm(theirs - exact)
    print(f"root-mean-square error {ratio:.2f} times transformers'")
    assert 0.1 < ratio <= 1.5


def test_a_sequence_that_goes_wrong_reaches_no_other(tmp_path, make_glm, glm_folder, cases):
    tensors = load_file(glm_folder / "model.safetensors")
    used = {token for case in cases[:3] for token in case["prompt"] + case["greedy"]}
    poison = max(set(range(211)) - used)
    tensors[f"{tiny_glm.PREFIX}embed_tokens.weight"][poison] = np.nan
    save_file(tensors, tiny_glm.write_model(tmp_path) / "model.safetensors")
    with nans_let_in():
        llm = make_glm(tmp_path, **SHORT_CHUNKS)
    bad = [[5] * n + [poison] * 20 for n in range(4)]
    for _ in range(2):  # the second time, every seat and page has held NaN
        good = [case["prompt"] for case in cases[:3]]
        mixed = [bad[0], good[0], bad[1], good[1], bad[2], good[2]]
        results = run_or_fail(llm, mixed, greedy(32, logprobs=0))
        assert tokens_of(results[1::2]) == [[case["greedy"]] for case in cases[:3]]
        assert results[::2] + run_or_fail(llm, bad * 2, greedy(40)) == [None] * 11


def test_fp8_with_spread_experts_equals_the_widened_checkpoint(tmp_path, make_glm):
    not_linear = "_fn", "_ape", "compress_gate"
    source = tiny_glm.write_model(tmp_path / "source", **tiny_glm.TWO_LAYERS)
    narrow, wide = write_fp8(source, tmp_path, (16, 8), skipped=not_linear)
    llm = make_glm(narrow, **mesh(1, 2), enable_expert_parallel=True)
    prompts, model = [random_prompt(30, seed) for seed in (0, 1)], load(wide)
    for prompt, result in zip(prompts, run(llm, prompts, greedy(1, prompt_logprobs=0))):
        expected = logprobs_of(model, jnp.array(prompt))
        np.testing.assert_allclose(prompt_logprobs(result), expected, rtol=0, atol=1e-4)
    attention = llm._engine.loop.core.executor.setup.model.layers[1].self_attn
    assert attention.q_b_proj.weight_scale_inv is not None
    assert attention.kv_b_proj.weight_scale_inv is None  # each step reads it as a matrix


def test_decays_without_a_lower_bound(tmp_path, record):
    model = load(tiny_glm.write_model(tmp_path, **tiny_glm.UNBOUNDED))
    (case,) = record("glm5_next_unbounded")["cases"]
    logprobs = logprobs_of(model, jnp.array(case["prompt"] + case["greedy"]))
    np.testing.assert_allclose(logprobs, case["logprobs"], rtol=0, atol=1e-4)


def plain_context(model, length):
    return Context.plain(model.ends.rope, length)


def test_the_indexer_selects_the_pools_of_the_reference(glm_folder):
    model, rng = load(glm_folder), np.random.default_rng(0)
    x, query_latents = (rng.standard_normal((70, width), np.float32) for width in (32, 24))

    @jax.jit
    def select(model):
        return model.layers[2].self_attn.indexer(x, query_latents, plain_context(model, 70))

    tensors = load_file(glm_folder / "model.safetensors")
    weights = reference.Weights(tensors, f"{tiny_glm.PREFIX}layers.2.self_attn.indexer.")
    expected = reference.indexer(weights, tiny_glm.TEXT, x, query_latents)
    assert [sorted(set(pools) - {-1}) for pools in select(model).tolist()] == expected
    assert len({tuple(pools) for pools in expected}) > 20


def test_the_predictor_equals_the_reference(glm_folder):
    model, tokens = load(glm_folder), np.array(random_prompt(41))
    hidden = np.random.default_rng(1).standard_normal((41, 32), np.float32)

    @jax.jit
    def predict(model):
        out = model.predictor(model.ends.embed(tokens), hidden, plain_context(model, 41))
        return out, model.ends.head(out)

    tensors = load_file(glm_folder / "model.safetensors")
    weights = reference.Weights(tensors, tiny_glm.PREFIX)
    embedded = weights["embed_tokens.weight"][tokens]
    expected = reference.predictor(weights.within("layers.5"), tiny_glm.TEXT, embedded, hidden)
    logits = reference.Weights(tensors, "").linear("lm_head", expected)
    for ours, theirs in zip(predict(model), (expected, logits)):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)
    assert model.predictor.paged_state() == model.layers[2].paged_state()
    assert model.predictor.slot_state() == model.layers[2].slot_state()


@pytest.mark.parametrize(("present", "named"), [(True, 1), (True, 0), (False, 1)])
def test_a_checkpoint_loads_and_converts_with_or_without_its_predictor(tmp_path, present, named):
    folder = tiny_glm.write_model(tmp_path / "original", predictor=present, **tiny_glm.TWO_LAYERS)
    overrides = {"text_config": {"num_nextn_predict_layers": named}}
    config = EngineConfig(model=folder, hf_overrides=overrides, skip_tokenizer_init=True)
    convert_model(config, tmp_path / "converted", print)
    original, converted = load(folder, **overrides), load(tmp_path / "converted")
    assert (converted.predictor is not None) == (present and named == 1)
    jax.tree.map(np.testing.assert_array_equal, original, converted)


def test_a_config_without_nesting_is_the_same_model(tmp_path, glm_folder):
    folder = tiny_glm.write_model(tmp_path)
    (folder / "config.json").write_text(json.dumps(tiny_glm.TEXT | {"model_type": "glm5_next"}))
    jax.tree.map(np.testing.assert_array_equal, load(folder), load(glm_folder))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"page_size": 6}, "page_size=6.*multiple of 4"),
        ({"attention_backend": "hopper"}, "does not keep"),
        (mesh(tensor=4), "does not divide the model's 2 heads"),
        ({"max_num_seqs": 10**9}, "does not fit.*max_num_seqs"),
        ({"hf_overrides": {"indexer_types": ["full"] * 3 + ["shared"] * 2}}, "indexer_types"),
        ({"hf_overrides": {"index_kpool_always_select_tail": False}}, "only True"),
        ({"hf_overrides": {"scoring_func": "softmax"}}, "only 'sigmoid'"),
        ({"hf_overrides": {"qk_rope_head_dim": 4}}, "not valid"),
        ({"hf_overrides": {"hc_mult": 0}}, "hc_mult=0"),
        ({"hf_overrides": {"text_config": {"attn_logit_softcapping": 1}}}, "softcapping"),
        ({"hf_overrides": {"text_config": 3}}, "must be a mapping"),
    ],
)
def test_refusals(glm_folder, options, message):
    with pytest.raises(InputError, match=message):
        LLM(glm_folder, **OPTIONS | options)
