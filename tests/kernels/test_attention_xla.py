import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch.kernels.attention import AttentionSpec, LayerCache, RaggedBatch
from jaxbatch.kernels.reference.attention import GpuXlaAttention, XlaAttention
from tests.kernels.reference import CHUNKS, CPU_CASES, Case, error_against_reference


@pytest.mark.parametrize("name", CPU_CASES)
def test_float32_matches_float64(name):
    assert error_against_reference(XlaAttention(), CPU_CASES[name], np.float32) < 1e-5


@pytest.mark.parametrize("word", ["long chunks", "several blocks", "large group"])
def test_a_gpus_loop_differs_only_in_its_tiles(word):
    (case,) = (case for name, case in CPU_CASES.items() if word in name)
    assert error_against_reference(GpuXlaAttention(), case, np.float32) < 1e-5


def test_bfloat16_is_within_its_rounding():
    case = Case(CHUNKS, 208, 16)
    assert error_against_reference(XlaAttention(), case, jnp.bfloat16) < 2 * 4 * 2**-9


def test_a_long_prompt_never_gets_a_tokens_by_context_matrix():
    tokens, context, attention, spec = 1024, 65536, XlaAttention(), AttentionSpec(6, 2, 64)
    pool = jax.ShapeDtypeStruct((context // 16, 2, 16, 64), jnp.float32)
    zeros = jnp.zeros(4, jnp.int32)
    batch = RaggedBatch(zeros, zeros, jnp.zeros((4, context // 16), jnp.int32), None, zeros)

    def attend(queries, cache, batch):
        return attention(queries, cache, attention.plan(batch, tokens, 16, spec), spec)

    queries = jax.ShapeDtypeStruct((tokens, 6, 64), jnp.float32)
    compiled = jax.jit(attend).lower(queries, LayerCache(pool, pool, 0), batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens * context / 8
