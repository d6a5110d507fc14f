"""An FP8 KV cache, wherever its pages go. tests/loader/test_quantized.py checks its arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch import LLM, InputError
from jaxbatch.config import EngineConfig
from jaxbatch.kernels.quantized import read_kv, to_fp8_pairs
from jaxbatch.runner.setup import Setup
from tests.conftest import TINY_OPTIONS
from tests.spec_decode.oracle import fixed
from tests.support.helpers import chosen, greedy, mesh, run, tokens_of
from tests.support.tiny_models import random_prompt

FP8 = {"kv_cache_dtype": "fp8"}
PROMPTS = [random_prompt(length) for length in (9, 14, 21)]


def answers(llm):
    """The tokens, and their logprobs."""
    results = run(llm, PROMPTS, greedy(12, logprobs=0))
    outputs = (result.outputs[0] for result in results)
    return tokens_of(results), np.array([chosen(o.token_ids, o.logprobs) for o in outputs])


@pytest.fixture(scope="module")
def alone(make_deep):
    return answers(make_deep(**FP8))


def assert_same(llm, alone):
    """Rounding to FP8 can magnify a difference in float32's last bit, in a few entries."""
    tokens, logprobs = answers(llm)
    assert tokens == alone[0]
    assert np.abs(logprobs - alone[1]).mean() < 1e-3


def test_it_is_a_little_less_exact(make_deep, alone):
    assert 1e-3 < np.abs(answers(make_deep())[1] - alone[1])[:, 0].mean() < 0.2


def test_pages_survive_host_memory_shards_and_draft_trees(make_deep, alone, short_time_slices):
    options = {"num_pages": 12, "num_host_pages": 64} | fixed(method="ngram", tree=[2, 1])
    llm = make_deep(**FP8 | mesh(2, 2) | options)
    assert_same(llm, alone)
    assert llm.stats()["fetched_bytes"] > 0 and llm.stats()["draft_tokens"] > 0


def test_a_prefill_worker_sends_pages_in_fp8(make_deep, alone, workers):
    llm = make_deep(**FP8, prefill_workers=[workers.start("--tensor-parallel-size", 2).address])
    assert_same(llm, alone)
    assert llm.stats()["handed_off_tokens"] > 0
    llm.close()


def test_a_page_takes_half_the_bytes_of_bfloat16(deep_folder):
    def page_bytes(kind):
        options = TINY_OPTIONS | {"dtype": "bfloat16", "kv_cache_dtype": kind}
        return Setup.of(EngineConfig(model=deep_folder, **options)).footprint.page_bytes

    layers, heads, tokens, dim = 5, 2, 4, 16
    assert page_bytes("auto") / 2 == page_bytes("fp8_e4m3") == layers * 2 * heads * tokens * dim


def test_large_entries_saturate_and_nan_stays():
    row = jnp.float32([1e9, -500, np.nan, 0.0625 + 0.003, 2**-9, -0.0])
    found = jax.jit(lambda row: read_kv(to_fp8_pairs(row), jnp.float32))(row)
    np.testing.assert_array_equal(found, [448, -448, np.nan, 0.0625, 2**-9, 0])


def test_a_model_without_keys_and_values_refuses_it(glm_folder):
    with pytest.raises(InputError, match="kv_cache_dtype='fp8' is implemented for keys and values"):
        LLM(glm_folder, **TINY_OPTIONS | FP8)
