import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch.kernels.attention import AttentionSpec, LayerCache, RaggedBatch
from jaxbatch.kernels.reference.attention import GpuXlaAttention, XlaAttention
from tests.kernels.reference import TREE, Case, error_against_reference

# Each case is a program to compile, so it holds all the sequences that can share one.
CHUNKS = [(1, 70), (130, 130), (1, 5), (2, 2), (70, 600)]
CASES = {
    "one decode": Case([(1, 333)], 1, 16),
    "decodes over many passes": Case([(1, 1), (1, 2500), (1, 32), (1, 33), (1, 900)], 6, 32),
    "long chunks beside short ones and decodes": Case(
        [*CHUNKS, (200, 900), (1, 600), (127, 700), (128, 512)], 672, 16
    ),
    "a window of several blocks": Case(
        [(len(TREE), 40), (200, 800), (1, 500), (40, 400), (3, 3)], 256, 8, window=300, trees=(0,)
    ),
    "a window that cuts a tree": Case(
        [(len(TREE), 133), (1, 500), (100, 400), (3, 3)], 128, 4, window=4, trees=(0,)
    ),
    "odd pages": Case([(9, 50), (1, 49), (6, 6)], 16, 7, heads=3, kv_heads=3, dim=24),
    "pages longer than a block, and a large group": Case(
        [(1, 700), (40, 530), (1, 5)], 48, 512, heads=12, kv_heads=1
    ),
    "latents": Case(
        [(len(TREE), 130), (1, 70), (20, 90)], 32, 16, 4, 1, 24, trees=(0,), latent_values=16
    ),
    "draft trees, a scale, a soft cap and sinks": Case(
        [(len(TREE), 130), (40, 90), (len(TREE), 11), (1, 333)],
        64,
        4,
        trees=(0, 2),
        scale=0.2,
        soft_cap=2,
        sinks=True,
    ),
}


@pytest.mark.parametrize("attention", [XlaAttention(), GpuXlaAttention()], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", CASES)
def test_float32_matches_float64(attention, name):
    assert error_against_reference(attention, CASES[name], np.float32) < 1e-5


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
