"""The GPU kernel for sparse MLA, in the interpreter, or on the card if there is one."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call as interpreter

from jaxbatch.kernels.attention import RaggedBatch
from jaxbatch.kernels.gpu import row_gather
from jaxbatch.kernels.gpu.sparse_mla import MosaicSparseMLA
from jaxbatch.kernels.recurrent_state import RecurrentMetadata
from jaxbatch.kernels.reference.sparse_attention import attend_to_pools
from jaxbatch.layers.latent_backends import SparseMLA, latent_spec
from jaxbatch.runner.platforms import GPU, hybrid_choice
from jaxbatch.runner.platforms.kernel_choice import kernel_for
from tests.kernels.interpreter import attention, stand_ins
from tests.support import hybrid_reference as reference

TOLERANCE = 2 * 4 * 2**-9  # as for paged attention
PAGE, FIRST_PAGE, SCALE, VALUES = 16, 3, 0.04, 512
# Heads, width, pool size, count, and each sequence's (start, new tokens). One token is padding.
CASES = {
    "single tokens, and a split": (8, 576, 1, 160, [(0, 1), (400, 1)]),
    "pools and tails, and more heads than a tile": (40, 512, 4, 8, [(2, 1), (70, 2)]),
}


@pytest.fixture
def gathers(monkeypatch):
    """A log in which a gather is its rows, and a wait is how many it leaves in flight."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter needs JAX 0.12")
    log = []

    def record(event):
        jax.debug.callback(lambda event: log.append(event.tolist()), event, ordered=True)

    def gather_rows(pool, rows, target):
        target[...] = pool[...].at[rows].get(mode="fill", wrap_negative_indices=False)
        record(rows)

    monkeypatch.setattr(row_gather, "gather_rows", gather_rows)
    monkeypatch.setattr(row_gather, "wait_for_rows", lambda count: record(jnp.int32(count)))
    with stand_ins():
        yield log
    interpreter.reset_gpu_interpret_mode_state()


def error_against_reference(kernel, heads, width, pool_size, count, chunks):
    """The latents that are neither new nor chosen are NaN, as are the padding's queries."""
    rng, (starts, lens) = np.random.default_rng(0), np.int32(chunks).T
    num_tokens, columns = lens.sum() + 1, (starts + lens).max() // PAGE + 1
    table = rng.permutation(len(chunks) * columns).reshape(-1, columns).astype(np.int32)
    shape = FIRST_PAGE + table.size, PAGE, width
    latents, pool = rng.standard_normal(shape).astype(jnp.bfloat16), np.full(shape, np.nan)
    queries = rng.standard_normal((num_tokens, heads, width)).astype(jnp.bfloat16)
    queries[-1] = np.nan
    chosen, expected = np.full((num_tokens, count), -1), np.zeros((num_tokens, heads, VALUES))
    tokens = [(row, start + n) for row, (start, new) in enumerate(chunks) for n in range(new)]
    for token, (row, position) in enumerate(tokens):
        pools = rng.permutation((position + 1) // pool_size)[:count]
        chosen[token, : len(pools)] = pools
        seen = np.array(reference.visible_positions(pools, position, pool_size))
        own, places = ((FIRST_PAGE + table[row, at // PAGE], at % PAGE) for at in (position, seen))
        pool[own], pool[places] = latents[own], latents[places]
        weights = reference.softmax(SCALE * queries[token].astype(np.float64) @ pool[places].T)
        expected[token] = weights @ pool[places][:, :VALUES]

    @jax.jit
    def run(queries, pool, chosen, ragged):
        batch = RecurrentMetadata.of(ragged, ragged.context_lens, num_tokens)
        return kernel(queries, pool, chosen, batch, FIRST_PAGE, pool_size, SCALE, VALUES)

    ragged = RaggedBatch(lens, starts + lens, table, None, np.arange(len(chunks)))
    out = run(queries, pool[:, None].astype(jnp.bfloat16), chosen, ragged)
    return np.abs(np.asarray(out, np.float64) - expected).max()


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_matches_float64_and_reads_only_the_chosen_latents(gathers, name):
    kernel = MosaicSparseMLA(attention("portable", detect_races=True))
    assert error_against_reference(kernel, *CASES[name]) < TOLERANCE


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="there is no card")
@pytest.mark.parametrize("name", CASES)
def test_the_kernel_matches_float64_on_the_card(name):
    kernel = MosaicSparseMLA(kernel_for(jax.devices()[0], "auto"))
    assert error_against_reference(kernel, *CASES[name]) < TOLERANCE


def test_a_short_context_gathers_only_its_own_blocks_and_waits_for_each(gathers):
    error_against_reference(MosaicSparseMLA(attention("ampere")), 4, 512, 1, 2048, [(69, 1)])
    jax.effects_barrier()
    events = [len(set(event)) if isinstance(event, list) else f"wait {event}" for event in gathers]
    assert events == [32, 32, "wait 1", 7, "wait 1", "wait 0"]  # six, and its own as filling


def test_the_threads_of_a_gather_fill_sixteen_swizzled_rows():
    """A swizzle of 128 bytes flips bits 4 to 6 of an address by bits 7 to 9."""
    row_bytes, threads = 1152, np.arange(128)
    source, target = row_gather.offsets_of(threads, row_bytes)
    tiled = np.arange(16 * row_bytes).reshape(2, -1, 8, 128).swapaxes(1, 2).reshape(16, -1)
    plain = tiled[threads // 8, source]
    assert source.reshape(16, 8).tolist() == [list(range(0, 128, 16))] * 16
    assert target.tolist() == (plain ^ (plain >> 7 & 7) << 4).tolist()


def chosen_kernel(monkeypatch, attend, width=576):
    """What the engine takes on a card on which the kernel computes `attend`."""
    monkeypatch.setattr(hybrid_choice, "MosaicSparseMLA", lambda attention: attend)
    monkeypatch.setattr(hybrid_choice, "kernel_for", lambda *needs: None)
    monkeypatch.setattr(hybrid_choice, "capability_of", lambda device: (9, 0))
    config = SimpleNamespace(page_size=PAGE, attention_backend="auto")
    mesh = SimpleNamespace(device=jax.devices("cpu")[0], sizes=SimpleNamespace(shard=2))
    backend = SparseMLA(latent_spec(4, width, VALUES, 0.135), 4, 8)
    return GPU.hybrid(config, mesh, jnp.dtype(jnp.bfloat16), [backend], checked=True).sparse_kernel


def test_the_start_up_check_passes_the_kernel(gathers, monkeypatch):
    kernel = MosaicSparseMLA(attention("portable"))
    assert chosen_kernel(monkeypatch, kernel) is kernel


@pytest.mark.parametrize(("width", "reason"), [(576, "differs from XLA's"), (640, "not 640")])
def test_a_wrong_or_unfit_kernel_falls_back_to_xla(monkeypatch, width, reason):
    def with_the_wrong_layer(queries, latents, chosen, batch, first_page, *sizes):
        return attend_to_pools(queries, latents, chosen, batch, 0, *sizes, GPU.loop_sizes)

    with pytest.warns(UserWarning, match=f"sparse attention .*{reason}.*falling back"):
        assert chosen_kernel(monkeypatch, with_the_wrong_layer, width) is None
