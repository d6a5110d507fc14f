"""Speculation never changes the tokens."""

from collections import Counter
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxbatch import LLM, SamplingParams
from jaxbatch.loader.source import ModelSource
from jaxbatch.records import Draft
from jaxbatch.spec_decode.drafter import Drafter
from tests.conftest import TINY_OPTIONS
from tests.spec_decode.oracle import Oracle, fixed
from tests.support.helpers import greedy, mesh, run, tokens_of
from tests.support.tiny_models import random_prompt, write_model
from tests.support.traffic import PARAMS, PROMPTS, assert_same

TREE = fixed(tree=[2, 2, 1]) | {"max_num_seqs": 3, "max_num_batched_tokens": 24}
EVERY_PATH = {(*ranks, 0)[:depth] for ranks in product((0, 1), repeat=2) for depth in range(4)}


def check(llm, expected):
    oracle = Oracle(expected, PARAMS).install(llm)
    assert_same(run(llm, PROMPTS, PARAMS), expected)
    counters = llm.stats()
    assert set(oracle.planted) == EVERY_PATH
    planted = sum(len(path) * count for path, count in oracle.planted.items())
    assert 0.95 * planted < counters["accepted_tokens"] < counters["draft_tokens"]
    assert counters["generated_tokens"] == sum(len(t) for own in tokens_of(expected) for t in own)
    assert counters["pages_in_use"] == 0
    return counters


@pytest.mark.parametrize(
    ("layout", "counter"),
    [
        ({}, "prefix_hit_tokens"),
        ({"num_pages": 24, "max_num_seqs": 6}, "preemptions"),
        ({"num_pages": 24, "max_num_seqs": 6, "num_host_pages": 200}, "fetched_bytes"),
        (mesh(2, 2, 2) | {"prefill_overlap_tokens": 24}, "steps"),
    ],
    ids=str,
)
def test_every_depth_and_branch_of_acceptance(
    make_deep, deep_alone, short_time_slices, layout, counter
):
    assert check(make_deep(**TREE | layout), deep_alone)[counter] > 0


@pytest.mark.parametrize("role", ["workers", "prefill_workers"])
def test_with_a_worker(make_deep, deep_alone, workers, role):
    with make_deep(**TREE, **{role: [workers.in_thread().address]}) as llm:
        assert check(llm, deep_alone)["link_raw_bytes"] > 0


def test_rejected_drafts_never_enter_the_prefix_cache(make_deep):
    plain, llm, params = make_deep(), make_deep(**TREE), greedy(40, seed=0, logprobs=0)
    expected = run(plain, PROMPTS[1:2], params)
    Oracle(expected, [params]).install(llm)
    run(llm, PROMPTS[1:2], params)
    longer, once = PROMPTS[1] + expected[0].outputs[0].token_ids, greedy(1, logprobs=0)
    assert_same(run(llm, [longer], once), run(plain, [longer], once))
    assert llm.stats()["prefix_hit_tokens"] == 44


@pytest.fixture(scope="module")
def chain(make_llm):
    return make_llm(**fixed(num_speculative_tokens=6))


@pytest.mark.parametrize("accepted", range(7))
def test_a_chain_that_is_accepted_wholly_partly_or_not_at_all(llm, chain, accepted):
    params = [
        SamplingParams(max_tokens=30, seed=3, logprobs=2, ignore_eos=True, presence_penalty=2)
    ]
    expected, before = run(llm, PROMPTS[1:2], params), chain.stats()["steps"]
    Oracle(expected, params, lambda tree: min(accepted, len(tree))).install(chain)
    assert_same(run(chain, PROMPTS[1:2], params), expected)
    assert chain.stats()["steps"] - before == 1 + -(-29 // (accepted + 1))


@pytest.mark.parametrize(
    ("options", "length", "reason"),
    [
        ({"max_tokens": 5}, 4, "stop"),
        ({"max_tokens": 20}, 4, "stop"),
        ({"max_tokens": 3}, 3, "length"),
        ({"max_tokens": 8, "min_tokens": 4}, 8, "length"),
    ],
)
def test_the_third_of_six_right_drafts_is_a_stop_token(llm, chain, options, length, reason):
    free = [SamplingParams(max_tokens=20, seed=5)]
    unstopped = run(llm, PROMPTS[1:2], free)
    stop = unstopped[0].outputs[0].token_ids[3]
    params = [SamplingParams(seed=5, stop_token_ids=[stop], logprobs=0, **options)]
    expected, before = run(llm, PROMPTS[1:2], params), chain.stats()["accepted_tokens"]
    Oracle(expected if "min_tokens" in options else unstopped, free, len).install(chain)
    assert_same(results := run(chain, PROMPTS[1:2], params), expected)
    (output,) = results[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (length, reason)
    assert chain.stats()["accepted_tokens"] - before == min(6, options["max_tokens"] - 2)


class Fixed(Drafter):
    def __init__(self, tokens):
        self._tokens = tokens

    def propose(self, wanted):
        return [Draft((0,), (self._tokens(prefix),)) for prefix, _ in wanted]


def test_a_token_that_both_give_half_is_emitted_half_of_the_time(tmp_path):

    # With such an epsilon all logits are equal, and the bias leaves two tokens.
    folder = write_model(tmp_path, "llama", rms_norm_eps=1e30)
    options = TINY_OPTIONS | fixed(num_speculative_tokens=1) | {"max_num_batched_tokens": 16}
    llm, rng = LLM(folder, **options), np.random.default_rng(0)
    llm._engine.loop.core.speculator.drafter = Fixed(lambda _: int(rng.choice([5, 6])))
    params = SamplingParams(n=8, max_tokens=100, seed=0, logit_bias={5: 100, 6: 100})
    counts = Counter(t for tokens in tokens_of(run(llm, [[3]], params))[0] for t in tokens)
    assert stats.binomtest(counts[5], counts[5] + counts[6]).pvalue > 0.01
    assert (
        stats.binomtest(llm.stats()["accepted_tokens"], llm.stats()["draft_tokens"]).pvalue > 0.01
    )


def test_sampled_tokens_follow_the_models_own_probabilities(make_llm, tiny_folder):
    """The second and third tokens, of which the third is often sampled at a draft."""
    prompt, top, size = random_prompt(5), 3, 3200
    options = fixed(num_speculative_tokens=1)
    llm = make_llm(**options, max_num_seqs=16, max_num_batched_tokens=64)
    bias = {7: 100, 8: 100, 9: 100}
    params = [
        SamplingParams(n=16, max_tokens=4, seed=s, logit_bias=bias) for s in range(size // 16)
    ]
    llm._engine.loop.core.speculator.drafter = Fixed(lambda prefix: 7 + len(prefix.tokens) % 2)
    drawn = Counter(
        tuple(t[:3]) for own in tokens_of(run(llm, [prompt] * len(params), params)) for t in own
    )
    assert 0.1 < llm.stats()["accepted_tokens"] / llm.stats()["draft_tokens"] < 0.9

    model = ModelSource.open(str(tiny_folder("llama"))).load(jnp.dtype("float32"))
    outcomes = np.array(list(product(bias, repeat=top)))
    rows = np.array([[*prompt, *outcome] for outcome in outcomes])
    logits = np.float64(jax.jit(lambda model: model(rows))(model))
    logprobs = special.log_softmax(logits[:, len(prompt) - 1 : -1, 7:10], axis=-1)
    expected = size * np.exp(np.take_along_axis(logprobs, outcomes[..., None] - 7, -1).sum((1, 2)))
    observed, common = np.array([drawn[tuple(o)] for o in outcomes]), expected >= 5
    pooled = [[*x[common], x[~common].sum() + 1] for x in (observed, expected)]
    assert common.sum() > 10
    assert stats.chisquare(*pooled).pvalue > 0.01
