"""`routed_experts`. What is expected comes from the model without a cache, a sequence at a time."""

import base64
import io
import json
from functools import partial

import jax
import numpy as np
import pytest

from jaxbatch import LLM, BeamSearchParams, InputError, load_model
from jaxbatch.entrypoints.openai.translation import COMPLETIONS, Translator
from jaxbatch.layers.context import Context
from scripts.tools.spawn import environments
from tests.conftest import TINY_OPTIONS
from tests.spec_decode.oracle import Oracle, fixed
from tests.support import tiny_models, traffic
from tests.support.helpers import chosen, greedy, ids, mesh, run
from tests.support.stepping import interrupted
from tests.support.tiny_adapters import write_adapter, write_merged
from tests.support.traffic import PROMPTS

OPTIONS = TINY_OPTIONS | {"enable_return_routed_experts": True}
PARAMS = [own.model_copy(update={"max_tokens": 12}) for own in traffic.PARAMS]
LENGTH = 64  # of the plain model's one program


@jax.jit
def _plain(model, tokens):
    choices = []
    context = Context.plain(model.ends.rope, LENGTH)
    context = context._replace(route=lambda own: choices.append(own) or own)
    x = model.ends.enter(model.ends.embed(tokens))
    for layer in model.layers:
        x = layer(x, context)
    return jax.numpy.stack(choices, axis=1), model.ends.logits(x).argmax(-1)


def plain(model, tokens):
    """Each token's experts, and the likeliest token after it."""
    return [np.array(own)[: len(tokens)] for own in _plain(model, np.resize(tokens, LENGTH))]


def expected_for(model, tokens):
    experts = plain(model, tokens)[0]
    experts[-1] = -1
    return experts


def assert_plain(model, results):
    for result in results:
        for output in result.outputs:
            expected = expected_for(model, result.prompt_token_ids + output.token_ids)
            np.testing.assert_array_equal(output.routed_experts, expected)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Layers 0, 2 and 3 have experts."""
    shape = {"num_hidden_layers": 4, "decoder_sparse_step": 1, "mlp_only_layers": [1]}
    folder = tiny_models.write_model(tmp_path_factory.mktemp("routed"), "qwen3_moe", **shape)
    return tiny_models.write_tokenizer(folder)


@pytest.fixture(scope="module")
def model(folder):
    return load_model(folder)


@pytest.mark.parametrize(
    ("options", "exercised"),
    [
        pytest.param({}, "prefix_hit_tokens", id="prefix cache"),
        pytest.param({"num_pages": 20}, "preemptions", id="preemption"),
        pytest.param({"num_pages": 20, "num_host_pages": 99}, "fetched_bytes", id="host pages"),
    ],
)
def test_every_token_has_the_plain_models_experts(
    folder, model, short_time_slices, options, exercised
):
    llm = LLM(folder, **OPTIONS | options)
    assert_plain(model, results := run(llm, PROMPTS, PARAMS))
    assert results[0].outputs[0].routed_experts.shape == (1 + 12, 3, 3)
    longer = [own.prompt_token_ids + own.outputs[-1].token_ids + [3] for own in results]
    assert_plain(model, run(llm, longer, greedy(2)))
    assert llm.stats()[exercised]


def test_only_accepted_drafts_count(folder, model):
    llm = LLM(folder, **OPTIONS | fixed(tree=[2, 2]))
    Oracle(run(LLM(folder, **OPTIONS), PROMPTS, PARAMS), PARAMS).install(llm)
    assert_plain(model, run(llm, PROMPTS, PARAMS))
    assert 0 < llm.stats()["accepted_tokens"] < llm.stats()["draft_tokens"]


def test_pages_from_beams_and_aborted_requests_serve_later_ones(folder, model):
    llm = LLM(folder, **OPTIONS)
    (search,) = llm.beam_search(ids(PROMPTS[3]), BeamSearchParams(beam_width=3, max_tokens=12))
    results = run(llm, [own.tokens for own in search.sequences], greedy(1))
    aborted = llm.submit(ids(PROMPTS[2]), greedy(12))
    next(iter(aborted))
    aborted.abort()
    results += run(llm, [PROMPTS[2]], greedy(1))
    assert min(result.num_cached_tokens for result in results) >= 12
    assert_plain(model, [*results, aborted.result()])


def test_beams_can_be_preempted_just_after_they_have_branched(folder):
    params = BeamSearchParams(beam_width=3, max_tokens=9, ignore_eos=True)
    searches = [ids(tiny_models.random_prompt(length)) for length in range(1, 9)]
    roomy, tight = LLM(folder, **OPTIONS), LLM(folder, **OPTIONS | {"num_pages": 10})
    found, expected = (
        [[beam.tokens for beam in own.sequences] for own in llm.beam_search(searches, params)]
        for llm in (tight, roomy)
    )
    assert found == expected
    assert tight.stats()["preemptions"] > 0


def test_a_stream_ends_with_them_and_a_stop_string_cuts_them(folder, model):
    llm = LLM(folder, **OPTIONS | {"skip_tokenizer_init": False})
    stop = run(llm, [PROMPTS[1]], greedy(12))[0].outputs[0].text[5:8]
    *deltas, last = llm.stream(ids(PROMPTS[1]), greedy(12, stop=stop))
    tokens = [token for delta in (*deltas, last) for token in delta.token_ids]
    assert len(tokens) < 12 and all(delta.routed_experts is None for delta in deltas)
    np.testing.assert_array_equal(last.routed_experts, expected_for(model, PROMPTS[1] + tokens))


def test_a_response_of_openais_api_holds_them_as_a_file(folder, model):
    translator = Translator(LLM(folder, **OPTIONS), "any")
    call = translator.read(COMPLETIONS, {"prompt": PROMPTS[1], "max_tokens": 3})
    (choice,) = call.response([handle.result() for handle in call.submit()])["choices"]
    experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    np.testing.assert_array_equal(experts, expected_for(model, PROMPTS[1] + choice["token_ids"]))


def test_recomputation_with_new_weights_changes_nothing_for_earlier_tokens(folder, model, tmp_path):
    llm, prompt = LLM(folder, **OPTIONS), PROMPTS[1]
    trained = tiny_models.write_trained(folder, tmp_path)
    update = partial(llm.update_weights, trained, in_flight=True, reset_running_requests=True)
    ((output,),) = (r.outputs for r in interrupted(llm, [prompt], [greedy(12)], [5], update))
    tokens, first = prompt + output.token_ids, len(prompt) + output.weight_versions.index(1) - 1
    old, new = expected_for(model, tokens), expected_for(changed := load_model(trained), tokens)
    assert (old[:first] != new[:first]).any()
    np.testing.assert_array_equal(output.routed_experts, np.vstack([old[:first], new[first:]]))
    assert_plain(changed, later := run(llm, [tokens], greedy(1)))
    assert later[0].num_cached_tokens > first


def test_the_module_replays_them(folder, model):
    (output,) = run(LLM(folder, **OPTIONS), [PROMPTS[1]], greedy(8, logprobs=0))[0].outputs
    tokens = np.array(PROMPTS[1] + output.token_ids)
    score = partial(model.logprobs, tokens, np.append(tokens[1:], -1))
    expected = chosen(output.token_ids, output.logprobs)
    replayed = score(routed_experts=output.routed_experts)[-9:-1]
    np.testing.assert_allclose(replayed, expected, atol=1e-4)
    assert not np.allclose(score(routed_experts=output.routed_experts[:, ::-1])[-9:-1], replayed)


def test_a_prefill_worker_sends_those_of_the_prompt(folder, model, workers):
    with LLM(folder, **OPTIONS, prefill_workers=[workers.in_thread(model=folder).address]) as llm:
        assert_plain(model, run(llm, PROMPTS, PARAMS))
        assert llm.stats()["handed_off_tokens"]


def test_two_stages_in_two_processes_with_lora_adapters(folder, start, tmp_path):
    adapters = [write_adapter(folder, tmp_path / f"{rank}", rank, 4) for rank in (2, 3)]
    own = {"model": folder, "adapters": adapters, "enable_lora": True, "max_loras": 2}
    options = json.dumps(OPTIONS | mesh(2) | own, default=str)
    processes = [start(["-m", "tests.engine.lora_job", options], at) for at in environments(2, 1)]
    merged = [
        write_merged(folder, at, tmp_path / f"m{i}") for i, at in enumerate([*adapters, None])
    ]
    models = list(map(load_model, merged))
    for report in (reports := [process.report() for process in processes]):
        for model, (tokens, experts) in zip(models + models[:2], report["outputs"], strict=True):
            assert tokens == plain(model, PROMPTS[1] + tokens)[1][-9:-1].tolist()
            np.testing.assert_array_equal(experts, expected_for(model, PROMPTS[1] + tokens))
        assert len({tuple(tokens) for tokens, _ in report["outputs"]}) == 3
        assert "make the same calls" in report["different"]
    assert "InputError: on process 0: the adapter 'own'" in reports[1]["unreadable"]


def test_they_are_off_by_default_and_need_experts(make_fake):
    assert run(make_fake(), [[3]], greedy(1))[0].outputs[0].routed_experts is None
    with pytest.raises(InputError, match="has no experts"):
        make_fake(enable_return_routed_experts=True)
