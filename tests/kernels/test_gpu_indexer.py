"""The indexer's kernels against a sort, in the interpreter, or on the card if there is one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch.kernels.attention import RaggedBatch
from jaxbatch.kernels.gpu.indexer import MosaicIndexer
from jaxbatch.kernels.recurrent_state import RecurrentMetadata
from jaxbatch.kernels.reference.sparse_attention import Probe
from tests.kernels.interpreter import interpreted
from tests.support import hybrid_reference as reference

COUNT, DIM, SPAN = 128, 64, 512


def assert_chooses_as_a_sort(kernel, chunks, pool_size, page_pools, heads, weights=(-2, -1, 0, 1)):
    """A chunk is (start, length). Small integers make scores exact, and most of them tie. Padding
    and all that lies past a context are NaN."""
    rng, (starts, lens) = np.random.default_rng(0), np.int32([*chunks, (0, 0)]).T
    num_tokens, most = lens.sum() + 1, (starts + lens).max() // pool_size // page_pools + 1
    table = rng.permutation(len(lens) * most).reshape(len(lens), most).astype(np.int32)
    rows, first_page = np.roll(np.arange(len(lens), dtype=np.int32), 1), 3
    keys = np.full((first_page + table.size, 1, page_pools, DIM), np.nan)
    queries, factors = (
        np.full((num_tokens, heads, DIM), np.nan),
        np.full((num_tokens, heads), np.nan),
    )
    queries[:-1] = rng.integers(-1, 2, queries[:-1].shape)
    factors[:-1] = rng.choice(weights, factors[:-1].shape)
    expected = []
    for row, start, length in zip(rows, starts, lens):
        own = rng.integers(-1, 2, ((start + length) // pool_size, DIM))
        pages, within = np.divmod(np.arange(len(own)), page_pools)
        keys[first_page + table[row, pages], 0, within] = own
        for token, end in enumerate(range(start + 1, start + length + 1), len(expected)):
            seen = own[: end // pool_size]
            expected.append(reference.best_pools(queries[token], factors[token], seen, COUNT))

    @jax.jit
    def choose(probe, keys, ragged):
        batch = RecurrentMetadata.of(ragged, ragged.context_lens, num_tokens)
        return kernel(probe, keys, batch, first_page, pool_size, COUNT)

    probe = Probe(queries.astype(jnp.bfloat16), factors.astype(np.float32))
    ragged = RaggedBatch(lens, starts + lens, table, None, rows)
    chosen = choose(probe, keys.astype(jnp.bfloat16), ragged).tolist()
    assert chosen == [own + [-1] * (len(chosen[0]) - len(own)) for own in [*expected, []]]


@pytest.mark.parametrize(
    ("form", "pool_size", "page_pools", "heads"), [("ampere", 4, 16, 4), ("hopper", 1, 128, 64)]
)
def test_decodes_and_a_chunk_that_outgrows_the_choice(form, pool_size, page_pools, heads):
    chunks = [(2, 1), ((COUNT + 1) * pool_size - 2, 4), (300 * pool_size, 1)]
    with interpreted(MosaicIndexer, form, most_scores=1 << 20, span=SPAN) as kernel:
        assert_chooses_as_a_sort(kernel, chunks, pool_size, page_pools, heads)


def test_a_long_context_takes_three_rounds_and_a_short_one_passes_through_them():
    with interpreted(MosaicIndexer, "hopper", most_scores=1 << 20, span=SPAN) as kernel:
        assert_chooses_as_a_sort(kernel, [(4 * SPAN + 9, 1), (COUNT + 5, 1)], 1, 64, 8)


def test_tokens_go_in_slabs_when_their_scores_would_not_fit():
    with interpreted(MosaicIndexer, "ampere", most_scores=2 * SPAN, span=SPAN) as kernel:
        assert_chooses_as_a_sort(kernel, [(140, 1), (200, 3)], 1, 64, 8)


def test_equal_scores_choose_the_earliest_pools_across_spans():
    with interpreted(MosaicIndexer, "ampere", most_scores=1 << 20, span=SPAN) as kernel:
        assert_chooses_as_a_sort(kernel, [(SPAN + 200, 1)], 1, 64, 8, weights=(0.0, -0.0))


def test_a_block_table_with_room_for_no_more_than_the_choice_needs_no_kernel():
    kernel = MosaicIndexer(tma=True, most_scores=1 << 20)  # which could not run on a CPU
    assert_chooses_as_a_sort(kernel, [(0, 5), (250, 1)], 4, 16, 8)
