"""Whether the comparison with the plain engine, and the soak's verdict, can fail."""

from copy import deepcopy
from dataclasses import replace

import pytest

from jaxbatch import LLM, SamplingParams
from scripts.tools import soak
from tests.conftest import TINY_OPTIONS
from tests.support.differential.comparison import compare
from tests.support.differential.requests import Drawn, play
from tests.support.tiny_models import write_model


def test_every_kind_of_difference_is_noticed(llm):
    requests = [Drawn([5, 6], SamplingParams(max_tokens=4, seed=0, logprobs=2))]
    results = play(llm, requests)
    assert compare(llm, requests, results)["tokens"] == 4
    (output,) = results[0].outputs
    *same, last = output.token_ids
    entries = deepcopy(output.logprobs)
    entries[-1][last] = replace(entries[-1][last], logprob=entries[-1][last].logprob + 3e-4)
    for change, message in [
        ({"token_ids": [*same, last + 1]}, "differs at 3"),
        ({"token_ids": [*same, last, last]}, "goes on after"),
        ({"token_ids": same}, "!="),
        ({"finish_reason": "abort"}, "nobody aborted"),
        ({"logprobs": entries}, "Not equal to tolerance"),
    ]:
        with pytest.raises(AssertionError, match=message):
            compare(llm, requests, [replace(results[0], outputs=[replace(output, **change)])])


def test_another_token_is_excused_only_within_the_tolerance(tmp_path):
    def against_a_lead(lead):
        params = SamplingParams(max_tokens=1, temperature=0, logit_bias={5: 1 + lead, 6: 1})
        (result,) = play(llm, requests := [Drawn([3], params)])
        assert result.outputs[0].token_ids == [5]
        result.outputs[0].token_ids = [6]
        return compare(llm, requests, [result])

    # With such an epsilon all logits are equal.
    llm = LLM(write_model(tmp_path, "llama", rms_norm_eps=1e30), **TINY_OPTIONS)
    assert against_a_lead(5e-5)["near-ties"] == 1
    with pytest.raises(AssertionError, match="differs at 0"):
        against_a_lead(2e-4)


def test_the_soak_tells_a_leak_from_a_cache_that_fills(llm):
    flat = soak.measure(llm)
    assert soak.leaks([flat | {"engine MiB": 20 * min(n, 9)} for n in range(40)]) == []
    assert soak.leaks([flat | {"engine MiB": n / 2} for n in range(40)]) == ["engine MiB"]
    dipping = [flat | {"device arrays": 9 if n % 5 == 0 or n > 20 else 5} for n in range(40)]
    assert soak.leaks(dipping) == []
    assert soak.leaks([flat | {"device arrays": n // 39} for n in range(40)]) == ["device arrays"]
    assert soak.leaks([flat | {"pages held": n == 3} for n in range(40)]) == ["pages held"]
