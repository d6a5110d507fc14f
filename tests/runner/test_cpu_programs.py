"""Reads compiled steps, for choices of XLA's CPU back end that cost much time."""

import re

import pytest

from tests.support.helpers import greedy, run
from tests.support.tiny_models import VOCAB, random_prompt


@pytest.mark.optimised
@pytest.mark.parametrize("data_parallel_size", [1, 2])
def test_no_loop_of_a_decode_step_becomes_one_serial_kernel(make_llm, data_parallel_size):
    llm = make_llm(num_pages=8, max_model_len=64, data_parallel_size=data_parallel_size)
    run(llm, [random_prompt(1)], greedy(2))
    compiled = llm._engine.loop.core.executor.programs.compiled
    (step,) = [program for key, program in compiled.items() if key[0].__name__ == "forward"]
    assert " while(" in (text := step.as_text())
    assert "xla_cpu_small_call" not in text


@pytest.mark.optimised
def test_logprobs_do_not_sort_the_vocabulary(make_llm):
    llm = make_llm(num_pages=8, max_model_len=64)
    run(llm, [random_prompt(3)], greedy(2, logprobs=5, prompt_logprobs=5))
    texts = [
        program.as_text() for program in llm._engine.loop.core.executor.programs.compiled.values()
    ]
    assert any("TopK" in text for text in texts)
    assert not any(re.search(rf"\b{VOCAB}\].* sort\(", text) for text in texts)
