"""Sampling options through the engine, against NumPy on the plain model's logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxbatch import SamplingParams
from jaxbatch.loader.source import ModelSource
from tests.support.helpers import greedy, run, tokens_of
from tests.support.tiny_models import VOCAB, random_prompt

PROMPT = random_prompt(12)
EOS = 2


@pytest.fixture(scope="module")
def logits_after(tiny_folder):
    model = ModelSource.open(str(tiny_folder("llama"))).load(jnp.dtype("float32"))
    forward = jax.jit(lambda tokens: model(tokens))
    return lambda tokens: np.float64(forward(np.resize(tokens, 64)))[len(tokens) - 1]


def processed(logits, output, p):
    logits = logits.copy()
    for token, bias in (p.logit_bias or {}).items():
        logits[token] += bias
    for token in {*PROMPT, *output}:
        logits[token] *= p.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        logits[token] -= p.frequency_penalty * output.count(token)
        logits[token] -= p.presence_penalty * (token in output)
    if len(output) < p.min_tokens:
        logits[[EOS, *p.stop_token_ids]] = -np.inf
    if p.temperature:
        logits /= p.temperature
        logits[np.exp(logits - logits.max()) < p.min_p] = -np.inf
        order = (-logits).argsort()
        logits[order[p.top_k if p.top_k > 0 else VOCAB :]] = -np.inf
        mass = special.softmax(logits[order])
        logits[order[mass.cumsum() - mass >= p.top_p + (p.top_p == 1)]] = -np.inf
    return special.log_softmax(logits)


OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.7, "top_k": 3, "min_p": 0.5},
    {"temperature": 0.7, "top_k": 5},
    {"top_p": 0.6, "logit_bias": {7: 6, 9: -100}, "frequency_penalty": 0.8},
    {"temperature": 1.4, "min_p": 0.2, "presence_penalty": -1.5},
    {"min_p": 0.02, "top_k": 30, "top_p": 0.8, "repetition_penalty": 0.6},
    {"min_tokens": 9, "stop_token_ids": [40], "logit_bias": {40: 20, EOS: 20}},
]


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_each_row_of_a_mixed_batch_follows_its_own_options(make_llm, logits_after, mode):
    llm = make_llm(logprobs_mode=mode, num_pages=24)  # so that penalised requests are preempted
    params = [SamplingParams(max_tokens=20, logprobs=3, seed=1, **o) for o in OPTIONS]
    for p, result in zip(params, run(llm, [PROMPT] * len(params), params)):
        output = result.outputs[0]
        for index, (token, entry) in enumerate(zip(output.token_ids, output.logprobs, strict=True)):
            logits = logits_after(PROMPT + output.token_ids[:index])
            sampled_from = processed(logits, output.token_ids[:index], p)
            assert np.isfinite(sampled_from[token])
            assert p.temperature or token == sampled_from.argmax()
            expected = special.log_softmax(logits) if mode == "raw_logprobs" else sampled_from
            top = [t for t in (-expected).argsort()[:3] if np.isfinite(expected[t])]
            assert entry.keys() == {token, *top}
            for other, reported in entry.items():
                assert reported.logprob == pytest.approx(expected[other], abs=1e-4)
                assert reported.rank == 1 + (expected > expected[other]).sum()
    assert len(output.token_ids) == 10  # the last request stopped as soon as it could
    assert llm.stats()["preemptions"] > 0


def test_samples_follow_the_models_probabilities(llm, logits_after):
    params = SamplingParams(n=8, max_tokens=1, temperature=0.8, top_k=12)
    seeded = [params.model_copy(update={"seed": seed}) for seed in range(400)]
    counts = np.bincount(np.ravel(tokens_of(run(llm, [PROMPT] * 400, seeded))), minlength=VOCAB)
    expected = np.exp(processed(logits_after(PROMPT), [], params)) * 3200
    assert counts[expected == 0].sum() == 0
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize("option", [{"temperature": 1e-300}, {"top_p": 1e-300}, {"min_p": 1}])
def test_extreme_options_are_greedy(llm, option):
    params = [greedy(8), SamplingParams(max_tokens=8, ignore_eos=True, top_k=10**12, **option)]
    first, second = tokens_of(run(llm, [PROMPT] * 2, params))
    assert first == second


def test_unseeded_requests_differ_and_a_rerun_reproduces_them(make_llm):
    params = SamplingParams(max_tokens=12, ignore_eos=True)
    first, again, other = (
        tokens_of(run(make_llm(seed=s), [PROMPT] * 2, params)) for s in (0, 0, 1)
    )
    assert first == again != other
    assert first[0] != first[1]
