from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch.kernels.attention import RaggedBatch
from jaxbatch.kernels.recurrent_state import LoopSizes, RecurrentMetadata, recent
from jaxbatch.kernels.reference import kda
from jaxbatch.kernels.reference.hyper_connections import Mixing, connect
from jaxbatch.kernels.reference.sparse_attention import Probe, attend_to_pools, select_pools
from jaxbatch.runner.platforms import CPU, GPU
from tests.support import hybrid_reference as reference

SMALL_LOOPS = LoopSizes(tile_tokens=4, sequences=2, block_pools=6, tiles=3, gathered=500)
LOOP_SIZES = pytest.mark.parametrize("loop_sizes", [SMALL_LOOPS, CPU.loop_sizes, GPU.loop_sizes])
SEATS, TOKENS, TENTATIVE, HEADS, DIM = 5, 96, 3, 2, 8


def seated(chunks, block_table=None):
    """From (seat, start, length, tentative) for each sequence. Padding rows name seat 0."""
    seats, starts, lens, tentative = np.array(chunks + [(0, 0, 0, 0)] * (SEATS - len(chunks))).T
    table = np.zeros((SEATS, 1), np.int32) if block_table is None else block_table
    batch = RaggedBatch(*map(jnp.asarray, (lens, starts + lens, table)), None, jnp.asarray(seats))
    return RecurrentMetadata.of(batch, jnp.asarray(starts + lens - tentative), TOKENS)


def padded(rows):
    """Padding is NaN."""
    flat = np.concatenate(rows).astype(np.float32)
    return np.concatenate(
        [flat, np.full((TOKENS - len(flat), *flat.shape[1:]), np.nan, np.float32)]
    )


def delta_inputs(rng, length):
    """[tokens, heads, 4 * dim + 1] queries and updates. One collector forgets at once."""
    queries, keys, values = rng.standard_normal((3, length, HEADS, DIM))
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    log_decays = -rng.random((length, HEADS, DIM)) * np.geomspace(0.01, 5, DIM)
    log_decays[..., -1] = -5
    return np.concatenate([queries, keys, values, log_decays, rng.random((length, HEADS, 1))], -1)


def delta_expected(inputs):
    return reference.delta_rule(*np.split(inputs, DIM * np.arange(1, 5), -1))


def traffic(rng, steps):
    """Random chunks, each with all the inputs that its sequence has kept. Rejected ones are NaN."""
    kept = [delta_inputs(rng, 0)] * SEATS
    for _ in range(steps):
        chunks, histories, news = [], [], []
        for seat in rng.permutation(SEATS)[: rng.integers(1, SEATS + 1)]:
            if rng.random() < 0.1:  # a new owner
                kept[seat] = kept[seat][:0]
            room = TOKENS - sum(map(len, news)) - SEATS
            length = max(min(rng.choice([1, 1, 2, 3, 4, 5, 9, 40, 70]), room), 1)
            tentative = rng.integers(min(length, TENTATIVE) + 1)
            new = delta_inputs(rng, length)
            accepted = length - rng.integers(tentative + 1)
            new[accepted:] = np.nan
            chunks.append((seat, len(kept[seat]), length, tentative))
            kept[seat] = np.concatenate([kept[seat], new[:accepted]])
            histories.append(kept[seat])
            news.append(new)
        yield chunks, histories, padded(news)


def each_accepted(chunks, histories, out):
    firsts = np.cumsum([0, *(length for _, _, length, _ in chunks)])
    for (_, start, _, _), history, first in zip(chunks, histories, firsts):
        yield np.asarray(out)[first : first + len(history) - start], history, start


def stale_delta_state():
    """Of two layers."""
    return kda.DeltaState(
        jnp.full((2 * SEATS, HEADS, DIM, DIM), jnp.nan),
        jnp.full((2 * SEATS, 1), 77),
        jnp.full((2 * SEATS, TENTATIVE, HEADS, 3 * DIM + 1), jnp.nan),
    )


@partial(jax.jit, static_argnums=3)
def run_delta(inputs, state, batch, loop_sizes):
    update = kda.Update.split(inputs[..., DIM:])
    return kda.delta_rule(inputs[..., :DIM], update, state, batch, SEATS, loop_sizes)


@LOOP_SIZES
def test_delta_rule_over_any_chunks_and_rollbacks(loop_sizes):
    state = stale_delta_state()
    for chunks, histories, inputs in traffic(np.random.default_rng(0), 40):
        out, state = run_delta(inputs, state, seated(chunks), loop_sizes)
        for own, history, start in each_accepted(chunks, histories, out):
            np.testing.assert_allclose(own, delta_expected(history)[start:], rtol=0, atol=1e-4)
        assert not np.asarray(out)[sum(chunk[2] for chunk in chunks) :].any()
    assert np.isnan(state.matrices[:SEATS]).all()  # the other layer's


def test_tokens_can_stay_tentative_through_several_chunks():
    inputs, state = delta_inputs(np.random.default_rng(1), 13), stale_delta_state()
    for start, length, tentative in [(0, 9, 1), (9, 1, 2), (10, 1, 3), (8, 5, 0)]:
        new = inputs[start : start + length] * (np.nan if start > 8 else 1)
        batch = seated([(2, start, length, tentative)])
        out, state = run_delta(padded([new]), state, batch, CPU.loop_sizes)
    np.testing.assert_allclose(out[:5], delta_expected(inputs)[8:], rtol=0, atol=1e-5)


def test_a_layer_that_is_not_real_advances_nothing():
    inputs, before = padded([delta_inputs(np.random.default_rng(2), 30)]), stale_delta_state()
    batch = seated([(1, 0, 29, 2), (0, 0, 1, 0)]).only_if(jnp.array(False))
    jax.tree.map(
        np.testing.assert_array_equal, run_delta(inputs, before, batch, CPU.loop_sizes)[1], before
    )
    assert not recent(inputs, jnp.zeros((SEATS, 6, *inputs.shape[1:])), batch, 0, 4)[1].any()


def test_delta_rule_of_a_whole_sequence_that_repeats_one_key():
    inputs = delta_inputs(np.random.default_rng(3), 150).astype(np.float32)
    inputs[..., DIM : 2 * DIM], inputs[..., -1] = inputs[0, :, DIM : 2 * DIM], 1
    out = kda.whole_sequence(inputs[..., :DIM], kda.Update.split(inputs[..., DIM:]), 64)
    np.testing.assert_allclose(out, delta_expected(inputs), rtol=0, atol=1e-4)


@pytest.mark.parametrize("count", [1, 4])
def test_recent_rows_over_any_chunks_and_rollbacks(count):
    rings = jnp.full((2 * SEATS, count - 1 + TENTATIVE, HEADS, 4 * DIM + 1), jnp.nan)
    run = jax.jit(partial(recent, first_state=SEATS, count=count))
    for chunks, histories, inputs in traffic(np.random.default_rng(4), 60):
        out, rings = run(inputs, rings, seated(chunks))
        for own, history, start in each_accepted(chunks, histories, out):
            rows = np.pad(history.astype(np.float32), ((count - 1, 0), (0, 0), (0, 0)))
            for position, window in enumerate(own, start):
                np.testing.assert_array_equal(window, rows[position : position + count])


POOL, PAGE, PAGES, COUNT = 4, 8, 24, 5
CHUNKS = [(3, 0, 45, 0), (1, 190, 1, 0), (4, 7, 1, 0), (0, 97, 7, 0), (2, 130, 37, 0)]


def in_pages(rng, rows_by_seat, tokens_a_row):
    """A shuffled pool of two layers, and its table. Past each sequence's end lies NaN."""
    table = rng.permutation(SEATS * PAGES).reshape(SEATS, PAGES).astype(np.int32)
    pool = np.full((2 * SEATS * PAGES, 1, PAGE // tokens_a_row, DIM), np.nan, np.float32)
    for seat, start, length, _ in CHUNKS:
        for row in range((start + length) // tokens_a_row):
            page, within = divmod(row, PAGE // tokens_a_row)
            pool[SEATS * PAGES + table[seat, page], 0, within] = rows_by_seat[seat, row]
    return pool, seated(CHUNKS, table)


def each_token():
    return enumerate((c[0], position) for c in CHUNKS for position in range(c[1], c[1] + c[2]))


@LOOP_SIZES
def test_selected_pools_with_negative_and_tied_scores(loop_sizes):
    rng = np.random.default_rng(5)
    # Small integers make the scores exact, and most of them equal to some other.
    keys = rng.integers(-1, 2, (SEATS, PAGES * PAGE // POOL, DIM)).astype(np.float32)
    queries = rng.integers(-1, 2, (TOKENS, HEADS, DIM)).astype(np.float32)
    weights = rng.integers(-2, 2, (TOKENS, HEADS)).astype(np.float32)
    pool, batch = in_pages(rng, keys, POOL)
    run = jax.jit(select_pools, static_argnums=(3, 4, 5, 6))
    chosen = np.asarray(
        run(Probe(queries, weights), pool, batch, SEATS * PAGES, POOL, COUNT, loop_sizes)
    )
    for token, (seat, position) in each_token():
        complete = keys[seat, : (position + 1) // POOL]
        expected = reference.best_pools(queries[token], weights[token], complete, COUNT)
        assert sorted(chosen[token]) == [-1] * (COUNT - len(expected)) + expected
    assert (chosen[token + 1 :] == -1).all()


@LOOP_SIZES
def test_latent_attention_reads_only_the_chosen_pools_and_the_tail(loop_sizes):
    rng = np.random.default_rng(6)
    latents = rng.standard_normal((SEATS, PAGES * PAGE, DIM)).astype(np.float32)
    queries = rng.standard_normal((TOKENS, HEADS, DIM)).astype(np.float32)
    pool, batch = in_pages(rng, latents, 1)
    chosen, expected = np.full((TOKENS, COUNT), -1), np.zeros((TOKENS, HEADS, 6))
    for token, (seat, position) in each_token():
        pools = rng.permutation((position + 1) // POOL)[:COUNT]
        chosen[token, : len(pools)] = pools
        seen = latents[seat, reference.visible_positions(pools, position, POOL)]
        expected[token] = reference.softmax(0.3 * queries[token] @ seen.T) @ seen[:, :6]
    run = jax.jit(attend_to_pools, static_argnums=(4, 5, 6, 7, 8))
    out = run(queries, pool, chosen, batch, SEATS * PAGES, POOL, 0.3, 6, loop_sizes)
    np.testing.assert_allclose(out, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("streams", "iterations"), [(4, 20), (3, 1)])
def test_hyper_connection(streams, iterations):
    rng, outputs = np.random.default_rng(7), (2 + streams) * streams
    shapes = (6, streams, DIM), (streams * DIM, outputs), (outputs,), (3,)
    x, *weights = (rng.standard_normal(shape, np.float32) for shape in shapes)
    out = connect(jnp.sin, x, *weights, Mixing(1e-5, 1e-3, iterations))
    expected = [reference.hyper_connection(np.sin, one, *weights, iterations, 1e-3) for one in x]
    np.testing.assert_allclose(out, expected, rtol=0, atol=2e-5)
