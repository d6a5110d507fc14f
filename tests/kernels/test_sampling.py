import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import stats

from jaxbatch.kernels import sampling
from tests.kernels import interpreter

LOGITS = np.random.default_rng(0).standard_normal((5, 3000)).astype(np.float32) * 3
LOGITS -= LOGITS.max(1, keepdims=True)


@pytest.fixture(params=["cpu", "default", "kernel"])
def search(request, monkeypatch):
    """XLA's two forms, and the GPU's kernel in the interpreter."""
    if request.param == "kernel":
        return interpreter.cut_search()
    monkeypatch.setattr(lax, "platform_dependent", lambda x, **paths: paths[request.param](x))


def test_top_k_keeps_what_a_sort_keeps(search):
    k = np.int32([1, 7, 2999, 3000, 0])
    kept = np.isfinite(sampling.keep_top_k(LOGITS, k, search=search))
    ranks = (-LOGITS).argsort(1).argsort(1)
    np.testing.assert_array_equal(kept, ranks < np.where(k, k, 3000)[:, None])


def test_top_p_keeps_what_a_sort_keeps(search):
    p = np.float32([0, 0.3, 0.9, 0.99, 1])  # a tiny top_p is 0 in float32
    kept = np.isfinite(sampling.keep_top_p(LOGITS, p, search=search))
    for logits, mass, row in zip(LOGITS.astype(np.float64), p, kept):
        order = (-logits).argsort()
        before = np.cumsum([0, *np.exp(logits[order])])[:-1] / np.exp(logits).sum()
        assert set(np.flatnonzero(row)) == {order[0], *order[before < mass]}


def test_ties_at_the_cut_are_all_kept(search):
    logits = np.float32([[0, -1, -1, -2, -np.inf]])
    kept = sampling.keep_top_k(logits, np.int32([2]), search=search)
    assert np.isfinite(kept).tolist() == [[1, 1, 1, 0, 0]]


@pytest.mark.parametrize("varied", ["position", "first key word", "second key word"])
def test_noise_is_gumbel_and_independent(varied):
    count, still = np.arange(2000, dtype=np.uint32), np.full(2000, 12345, np.uint32)
    words = [count if varied == f"{which} key word" else still for which in ("first", "second")]
    positions = count if varied == "position" else still
    noise = np.asarray(sampling.gumbel_noise(np.stack(words, 1), positions, jnp.arange(200)))
    assert stats.kstest(noise.ravel(), "gumbel_r").pvalue > 1e-3
    assert stats.chisquare(np.bincount(noise.argmax(1), minlength=200)).pvalue > 1e-3
    for a, b in [(noise[1:], noise[:-1]), (noise[:, 1:], noise[:, :-1])]:
        assert stats.pearsonr(a.ravel(), b.ravel()).pvalue > 1e-3


def test_noise_for_a_token_ignores_the_rest_of_the_vocabulary():
    keys, positions = np.uint32([[1, 2]]), np.int32([9])
    whole = sampling.gumbel_noise(keys, positions, jnp.arange(100))
    part = sampling.gumbel_noise(keys, positions, jnp.arange(40, 60))
    np.testing.assert_array_equal(whole[:, 40:60], part)


@pytest.mark.parametrize("size", [211, 768])
def test_argmax_takes_the_first_of_equal_peaks(size):
    logits = np.random.default_rng(0).integers(0, 200, (50, size)).astype(np.float32)
    np.testing.assert_array_equal(sampling.argmax(jnp.asarray(logits)), logits.argmax(1))
