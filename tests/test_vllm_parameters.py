"""vLLM's sampling parameters, engine options and methods."""

import json
import shutil
from importlib.metadata import version
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch
from jaxbatch import LLM, EngineError, InputError, SamplingParams, TokensPrompt
from jaxbatch.config import EngineConfig
from tests.conftest import TINY_OPTIONS
from tests.spec_decode.oracle import Oracle, fixed
from tests.support.helpers import greedy, ids, prompt_logprobs, run, tokens_of
from tests.support.tiny_models import VOCAB, random_prompt
from tests.support.traffic import assert_same

PROMPT = random_prompt(13)


def first(llm, params, prompt=PROMPT):
    return run(llm, [prompt], params)[0].outputs[0]


def test_arguments_that_ask_for_nothing_change_nothing(make_llm, llm):
    nothing = {"enable_lora": False, "cpu_offload_gb": 0, "quantization": None, "task": "generate"}
    nothing |= {"kv_cache_dtype": "auto", "model_impl": "auto", "lora_dtype": "auto"}
    with pytest.warns(UserWarning, match="has no effect"):
        other = make_llm(**nothing)
    params = greedy(5, best_of=1, logits_processors=[], output_kind=2)
    results = other.generate([ids(PROMPT)], params, lora_request=[None], priority=[0])
    assert tokens_of(results) == tokens_of(run(llm, [PROMPT], greedy(5)))


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda llm: LLM("any", enable_prompt_adapter=True), "use enable_lora"),
        (lambda llm: LLM("any", cpu_offload_gb=4), "more devices"),
        (lambda llm: LLM("any", device_ids=[0]), "use devices"),
        (lambda llm: LLM("any", nothing_like_it=1), "unknown option 'nothing_like_it'"),
        (lambda llm: SamplingParams(best_of=4), "pick the best"),
        (lambda llm: llm.generate(ids([3]), lora_request=object()), "enable_lora=True"),
        (lambda llm: llm.generate(ids([3]) | {"multi_modal_data": {"image": 1}}), "text alone"),
        (lambda llm: run(llm, [[3]], greedy(1, logprobs=-1)), "set the latter to -1"),
        (lambda llm: run(llm, [[3]], greedy(1, allowed_token_ids=[VOCAB])), "outside the vocab"),
        (lambda llm: run(llm, [[3]], greedy(1, bad_words=["a"])), "need a tokenizer"),
        (lambda llm: SamplingParams(stop="a", detokenize=False), "drop detokenize"),
        (lambda llm: run(llm, [[3]], greedy(512, truncate_prompt_tokens=-1)), "lower max_tokens"),
        (lambda llm: llm.wake_up(tags=["optimizer"]), "'weights' and 'kv_cache'"),
    ],
)
def test_a_refusal_is_one_line_with_the_remedy(llm, call, remedy):
    with pytest.raises(InputError, match=remedy) as caught:
        call(llm)
    assert len(str(caught.value)) < 160 and "\n" not in str(caught.value)


def test_other_spellings_of_options():
    config = EngineConfig(model="m", block_size=16, max_model_len="32k", dtype=jnp.bfloat16)
    assert (config.page_size, config.max_model_len, config.dtype) == (16, 32_000, "bfloat16")
    for dtype in (np.float32, jnp.dtype("float32"), "torch.float32", "float"):
        assert EngineConfig(model="m", dtype=dtype).dtype == "float32"
    for dtype in ("float16", "half", jnp.float16):
        with pytest.warns(UserWarning, match="runs in bfloat16"):
            assert EngineConfig(model="m", dtype=dtype).dtype == "bfloat16"
    assert jaxbatch.__version__ == version("jaxbatch")


def test_the_text_can_keep_its_stop_or_be_left_out(spelt):
    whole = first(spelt, greedy(12))
    stop, token = whole.text[5:8], whole.token_ids[4]
    kept = first(spelt, greedy(12, stop=stop, include_stop_str_in_output=True))
    assert kept.text == first(spelt, greedy(12, stop=stop)).text + stop
    kept = first(spelt, greedy(12, stop_token_ids=[token], include_stop_str_in_output=True))
    assert kept.text == spelt.get_tokenizer().decode(kept.token_ids)
    bare = first(spelt, greedy(12, detokenize=False, logprobs=0))
    assert (bare.text, bare.token_ids) == ("", whole.token_ids)


def test_a_stop_string_may_be_a_special_token(spelt):
    forced = {"logit_bias": {1: 100}}
    output = first(spelt, greedy(9, stop=["<s>"], **forced))
    assert (output.text, output.token_ids, output.stop_reason) == ("", [1], "<s>")
    output = first(spelt, greedy(9, stop="<s><s>", include_stop_str_in_output=True, **forced))
    assert (output.text, output.token_ids) == ("<s><s>", [1, 1])
    assert first(spelt, greedy(3, stop="<s>!", **forced)).text == ""


def test_bad_words_and_allowed_tokens_bind_with_drafts_too(make_spelt, spelt):
    q, x, z = allowed = spelt.get_tokenizer().convert_tokens_to_ids(list("qxz"))
    sampling = {"max_tokens": 60, "logprobs": 0, "temperature": 5}
    params = [
        SamplingParams(allowed_token_ids=allowed, bad_words=words, seed=seed, **sampling)
        for seed, words in enumerate(([], ["qx"], ["z"]))
    ]
    results = run(spelt, [PROMPT] * 3, params)
    free, no_pair, no_z = (result.outputs[0].token_ids for result in results)
    assert set(free) == set(no_pair) == {q, x, z} and set(no_z) == {q, x}
    assert (q, x) in pairwise(free) and (q, x) not in pairwise(no_pair)
    drafting = make_spelt(**fixed(tree=[2, 1, 1]))
    Oracle(results, params).install(drafting)
    assert_same(run(drafting, [PROMPT] * 3, params), results)
    assert drafting.stats()["accepted_tokens"] > 0
    (newline,) = spelt.get_tokenizer().encode("\n")
    assert (
        newline not in first(spelt, greedy(3, bad_words="\n", logit_bias={newline: 99})).token_ids
    )
    with pytest.raises(InputError, match="allow no next token"):
        first(spelt, greedy(3, allowed_token_ids=[z], bad_words=["z"]))


def test_a_truncated_prompt_keeps_its_end(spelt):
    (result,) = run(spelt, [PROMPT], greedy(4, truncate_prompt_tokens=5))
    assert result.prompt_token_ids == PROMPT[-5:]
    assert result.outputs[0].token_ids == first(spelt, greedy(4), PROMPT[-5:]).token_ids
    text = "x" * 10**6 + "yz"
    (result,) = spelt.generate(text, greedy(4, truncate_prompt_tokens=-1), use_tqdm=False)
    assert spelt.get_tokenizer().decode(result.prompt_token_ids) == text[-508:]


@pytest.mark.parametrize("count", [-1, 10**20])
def test_all_logprobs_sum_to_one(make_llm, count):
    params = greedy(1, logprobs=count, prompt_logprobs=count)
    (result,) = run(make_llm(max_logprobs=count), [[3, 4]], params)
    for entry in (result.prompt_logprobs[1], result.outputs[0].logprobs[0]):
        assert len(entry) == VOCAB
        assert np.exp([each.logprob for each in entry.values()]).sum() == pytest.approx(1, 1e-5)


def test_a_prompt_that_fills_the_context_is_scored_at_every_position(make_llm, llm):
    prompt, params = random_prompt(32), greedy(1, prompt_logprobs=0)
    short = make_llm(max_model_len=32)
    ours, expected = (prompt_logprobs(run(each, [prompt], params)[0]) for each in (short, llm))
    np.testing.assert_allclose(ours, expected, atol=1e-4)
    for too_long, asked in ((prompt, greedy(1)), ([*prompt, 3], params)):
        with pytest.raises(InputError, match="maximum context length is 32 tokens"):
            run(short, [too_long], asked)


@pytest.mark.parametrize("options", [{"max_num_seqs": 3}, {"num_pages": 12}])
def test_more_samples_than_seats_or_pages_are_those_of_a_larger_engine(make_spelt, options):
    sampling = {"n": 11, "seed": 3, "max_tokens": 9, "logprobs": 0}
    params = [
        SamplingParams(**sampling, prompt_logprobs=0, stop_token_ids=range(20)),
        SamplingParams(**sampling, structured_outputs={"regex": "[a-z]{3,9}"}),
    ]
    expected = run(make_spelt(max_num_seqs=11), [PROMPT] * 2, params)
    small = make_spelt(**options)
    assert_same(results := run(small, [PROMPT] * 2, params), expected)
    assert [output.index for output in results[0].outputs] == list(range(11))
    handle = small.submit(ids(PROMPT), SamplingParams(n=5000))
    next(iter(handle))
    handle.abort()
    assert handle.result().outputs[-1].finish_reason == "abort"
    assert small.stats()["pages_in_use"] == 0


def test_results_tell_of_the_prefix_cache_which_salt_divides_and_a_reset_empties(make_llm):
    llm = make_llm()

    def cached(**salt):
        prompt = TokensPrompt(prompt_token_ids=PROMPT, **salt)
        (result,) = llm.generate(prompt, greedy(1), use_tqdm=False)
        assert result.finished and result.outputs[0].finished()
        return result.num_cached_tokens

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [0, 12, 0, 12]
    assert llm.reset_prefix_cache()
    assert [cached(), cached(cache_salt="a")] == [0, 0]


def test_a_clone_shares_nothing():
    params = SamplingParams(stop=["a"], seed=1)
    (clone := params.clone()).stop.append("b")
    assert (params.stop, clone.stop, clone.seed) == (["a"], ["a", "b"], 1)


def test_the_models_own_sampling_defaults_apply_only_if_asked_for(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder("llama"), tmp_path / "model")
    recommended = {"temperature": 0.6, "top_k": 1, "max_new_tokens": 3, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(recommended))
    assert LLM(folder, **TINY_OPTIONS).get_default_sampling_params() == SamplingParams()
    asked = {"generation_config": "auto", "override_generation_config": {"temperature": 2}}
    llm = LLM(folder, **TINY_OPTIONS | asked)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=2, top_k=1, max_tokens=3)
    assert tokens_of(run(llm, [PROMPT], None)) == tokens_of(run(llm, [PROMPT], greedy(3)))


def test_the_tokenizer_and_the_template_may_come_from_elsewhere(
    make_spelt, tiny_folder, spelt_folder
):
    template = "{{ messages[0].content }}!"
    llm = make_spelt(tiny_folder("llama"), tokenizer=spelt_folder, chat_template=template)
    (result,) = llm.chat([{"role": "user", "content": "Hi"}], greedy(1), use_tqdm=False)
    assert llm.get_tokenizer().decode(result.prompt_token_ids) == result.prompt == "Hi!"


def test_the_weights_can_wake_before_the_kv(make_llm):
    llm = make_llm()
    expected = tokens_of(run(llm, [PROMPT], greedy(4)))
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    with pytest.raises(InputError, match="asleep"):
        run(llm, [PROMPT], greedy(4))
    llm.wake_up(tags=["kv_cache"])
    assert tokens_of(run(llm, [PROMPT], greedy(4))) == expected
    llm.sleep()
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        run(llm, [PROMPT], greedy(4))


def test_a_forked_child_is_told_to_spawn(start, tiny_folder):
    script = f"""
import json, multiprocessing
from jaxbatch import LLM, EngineError

def attempt(index):
    try:
        [lambda: llm.generate([3]), lambda: llm.submit([3]), llm.warmup, llm.sleep, new][index]()
    except EngineError as error:
        return str(error)

new = lambda: LLM({str(tiny_folder("llama"))!r}, **{TINY_OPTIONS})
llm = new()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print("REPORT", json.dumps(pool.map(attempt, range(5))))
"""
    errors = start(["-c", script], fresh=True).report()
    assert ["'spawn'" in error for error in errors] == [True] * 5
