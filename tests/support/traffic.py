"""Requests that use every kind of option between them, for comparing layouts."""

import numpy as np

from jaxbatch import SamplingParams
from tests.support.helpers import chosen, prompt_logprobs, tokens_of
from tests.support.tiny_models import random_prompt

SHARED = random_prompt(24)
PROMPTS = [random_prompt(n) for n in (1, 8, 45, 3)] + [
    SHARED + random_prompt(n) for n in (0, 0, 1, 9)
]
PARAMS = [
    SamplingParams(max_tokens=24, seed=seed, logprobs=0, **options)
    for seed, options in enumerate(
        [
            {"temperature": 0},
            {"n": 3, "top_k": 20, "frequency_penalty": 0.5},
            {"top_p": 0.9, "prompt_logprobs": 1},
            {"n": 2, "stop_token_ids": range(30), "min_tokens": 4},
            {"temperature": 0, "repetition_penalty": 1.3},
            {"n": 2, "temperature": 1.5, "prompt_logprobs": 0},
            {"min_p": 0.05},
            {"temperature": 0.5, "logit_bias": {5: 3}},
        ]
    )
]


def assert_same(results, expected):
    assert tokens_of(results) == tokens_of(expected)
    for result, other in zip(results, expected):
        if other.prompt_logprobs:
            np.testing.assert_allclose(prompt_logprobs(result), prompt_logprobs(other), atol=1e-4)
        for a, b in zip(result.outputs, other.outputs):
            assert a.finish_reason == b.finish_reason
            np.testing.assert_allclose(
                chosen(a.token_ids, a.logprobs), chosen(b.token_ids, b.logprobs), atol=1e-4
            )
