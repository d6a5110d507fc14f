"""The delta rule's kernels against NumPy, in the interpreter, or on the card if there is one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch.kernels.attention import RaggedBatch
from jaxbatch.kernels.gpu.delta_rule import MosaicDeltaRule
from jaxbatch.kernels.recurrent_state import RecurrentMetadata
from jaxbatch.kernels.reference import kda
from tests.kernels.interpreter import interpreted
from tests.support import hybrid_reference as reference

ROWS, MOST_DRAFTS = 3, 2
# Heads, key heads, decays of a head, and the size of a head.
SHAPES = {"kda": (1, 1, 64, 64), "gated": (2, 1, 1, 64), "wide": (1, 1, 128, 128)}


def random_tokens(rng, length, shape):
    """Queries and the four parts of updates. Some decays would overflow if they were divided."""
    heads, key_heads, decays, dim = shape
    queries, keys = rng.standard_normal((2, length, key_heads, dim)) / dim**0.5
    log_decays = -np.exp(rng.uniform(-7, -2, (length, heads, decays)))
    log_decays[3::23], log_decays[..., 1::7] = -100, -8
    values, rates = rng.standard_normal((length, heads, dim)), rng.random((length, heads, 1))
    return [x.astype(np.float32) for x in (queries, keys, values, log_decays, rates)]


def errors_over(steps, kernel, shape, num_tokens, most_drafts=MOST_DRAFTS):
    """A step lists (row, start, length, drafts). Gives each step's largest error, as a share of the
    largest output. Padding, unused states and rejected drafts are NaN."""
    rng, (heads, key_heads, _, dim) = np.random.default_rng(0), shape
    state = kda.DeltaState(
        jnp.full((2 * ROWS, heads, dim, dim), jnp.nan),
        jnp.full((2 * ROWS, 1), 77),
        jnp.full((2 * ROWS, most_drafts, heads, 3 * dim + 1), jnp.nan),
    )

    @jax.jit
    def run(inputs, state, rows, starts, lens, drafts):
        ragged = RaggedBatch(lens, starts + lens, jnp.zeros((ROWS, 1), jnp.int32), None, rows)
        batch = RecurrentMetadata.of(ragged, starts + lens - drafts, num_tokens)
        return kernel(inputs[0], kda.Update(*inputs[1:]), state, batch, ROWS)

    histories, errors = [random_tokens(rng, 0, shape)] * ROWS, []
    for number, chunks in enumerate(steps):
        news, expected = [], []
        for row, start, length, _ in chunks:
            news.append(random_tokens(rng, length, shape))
            histories[row] = [np.vstack([a[:start], b]) for a, b in zip(histories[row], news[-1])]
            queries, keys, values, log_decays, rates = histories[row]
            queries, keys = (x.repeat(heads // key_heads, 1) for x in (queries, keys))
            log_decays = np.broadcast_to(log_decays, values.shape)
            expected.append(reference.delta_rule(queries, keys, values, log_decays, rates)[start:])
            later = [c[1] for step in steps[number + 1 :] for c in step if c[0] == row]
            if later and later[0] > start:
                news[-1][2][later[0] - start :] = expected[-1][later[0] - start :] = np.nan
        real = sum(map(len, expected))
        padding = (0, num_tokens - real), (0, 0), (0, 0)
        inputs = [np.pad(np.vstack(x), padding, constant_values=np.nan) for x in zip(*news)]
        columns = np.int32(chunks + [(0, 0, 0, 0)] * (ROWS - len(chunks))).T
        out, state = run(inputs, state, *columns)
        out, expected = np.asarray(out), np.vstack(expected)
        kept = ~np.isnan(expected)
        errors.append(np.abs(out[:real] - expected)[kept].max() / np.abs(expected[kept]).max())
        assert not out[real:].any()
    assert np.isnan(state.matrices[:ROWS]).all()  # another layer's
    return np.array(errors)


@pytest.mark.parametrize("shape", SHAPES)
def test_decodes_go_on_from_the_accepted_drafts(shape):
    steps = [
        [(2, 0, 4, 2), (0, 0, 1, 0)],
        [(0, 1, 3, 2), (2, 3, 1, 0)],  # one draft of two was accepted
        [(0, 2, 1, 0), (2, 0, 1, 0)],  # none was, and row 2 has a new owner
        [(0, 3, 1, 1)],
        [(0, 4, 1, 2)],  # drafts stay speculative over two steps
        [(0, 5, 1, 0), (2, 1, 1, 0)],
    ]
    with interpreted(MosaicDeltaRule, "ampere", tiled=True) as kernel:
        assert (errors_over(steps, kernel, SHAPES[shape], 6) < 1e-5).all()


@pytest.mark.parametrize(("shape", "form"), [("kda", "ampere"), ("gated", "hopper")])
def test_prefill_chunks_go_in_tiles_beside_decodes(shape, form):
    steps = [
        [(1, 0, 1, 0), (2, 0, 67, 1)],  # more tiles than the ring has stages, and three tokens more
        [(0, 0, 32, 0), (1, 1, 1, 0), (2, 66, 33, 0)],
        [(0, 32, 1, 0), (2, 99, 1, 0)],
    ]
    with interpreted(MosaicDeltaRule, form, tiled=True) as kernel:
        errors = errors_over(steps, kernel, SHAPES[shape], 70)
    print(errors)
    assert (errors > 1e-4).all()  # only tiles round to bfloat16
    assert (errors < 0.01).all()


@pytest.mark.parametrize(("tiled", "most_drafts"), [(True, 2), (False, 0)])
def test_a_long_chunk_stays_in_float32_after_pending_drafts_or_without_tiles(tiled, most_drafts):
    steps = [[(1, 0, 3, most_drafts)], [(1, 3, 32, 0)]]
    with interpreted(MosaicDeltaRule, "hopper", tiled=tiled) as kernel:
        assert (errors_over(steps, kernel, SHAPES["kda"], 65, most_drafts) < 1e-5).all()
