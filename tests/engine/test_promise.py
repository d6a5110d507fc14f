"""The layout never changes the answer."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxbatch import LLM
from tests.conftest import TINY_OPTIONS
from tests.support.helpers import greedy, nans_let_in, run, run_or_fail, tokens_of
from tests.support.tiny_models import random_prompt, write_model
from tests.support.traffic import PARAMS, PROMPTS, assert_same


@pytest.fixture(scope="module")
def alone(make_llm):
    llm = make_llm(max_num_batched_tokens=48, page_size=16, enable_prefix_caching=False)
    return [run(llm, [prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS)]


def test_among_seven_others_in_either_order_and_from_the_cache(llm, alone):
    assert_same(run(llm, PROMPTS, PARAMS), alone)
    hits = llm.stats()["prefix_hit_tokens"]
    assert_same(run(llm, PROMPTS[::-1], PARAMS[::-1])[::-1], alone)
    assert llm.stats()["prefix_hit_tokens"] > hits
    assert len({tuple(tokens) for tokens in tokens_of(alone)[1]}) == 3


@pytest.mark.usual_programs(two_samplers=True, small_bucket=1)
@pytest.mark.parametrize(
    "layout",
    [
        {"max_num_batched_tokens": 5, "page_size": 1, "max_num_seqs": 3},
        {"max_num_batched_tokens": 4, "page_size": 7, "unroll_layers": True},
    ],
    ids=str,
)
def test_however_it_is_chunked_and_paged(make_llm, alone, layout):
    assert_same(run(make_llm(**layout), PROMPTS, PARAMS), alone)


@pytest.mark.parametrize("caching", [False, True])
def test_preempted_again_and_again(make_llm, alone, caching):
    llm = make_llm(num_pages=24, enable_prefix_caching=caching)
    assert_same(run(llm, PROMPTS * 2, PARAMS * 2), alone * 2)
    stats = llm.stats()
    assert stats["preemptions"] >= 5
    assert stats["recomputed_tokens"] > 0
    assert stats["pages_in_use"] == 0


def test_a_cached_prompt_that_ends_on_a_page_boundary(llm):
    prompt = random_prompt(16, seed=77)
    first = run(llm, [prompt], greedy(6, logprobs=0))
    hits = llm.stats()["prefix_hit_tokens"]
    assert_same(run(llm, [prompt], greedy(6, logprobs=0)), first)
    assert llm.stats()["prefix_hit_tokens"] - hits == 12  # the last page is needed for its logits


def test_beside_a_sequence_of_nans_and_in_the_pages_that_it_leaves(tmp_path, llm):
    file = write_model(tmp_path, "llama") / "model.safetensors"
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"][9] = np.nan
    save_file(tensors, file)
    with nans_let_in():
        broken = LLM(tmp_path, enable_prefix_caching=False, **TINY_OPTIONS)
    prompts, params = [[5, 6, 7], [5]], greedy(6, logprobs=0)
    poisoned, *beside = run_or_fail(broken, [[9] * 3, *prompts], params)
    assert poisoned is None
    assert_same(beside, run(llm, prompts, params))
    assert run_or_fail(broken, [[9] * 40], params) == [None]
    assert_same(run(broken, prompts, params), beside)


def test_submitted_while_others_run(llm, alone):
    handles = []
    for prompt, params in zip(PROMPTS, PARAMS):
        handles.append(llm.submit({"prompt_token_ids": prompt}, params))
        next(iter(handles[-1]))
    assert_same([handle.result() for handle in handles], alone)
