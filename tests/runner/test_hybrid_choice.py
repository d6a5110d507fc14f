"""Which kernels recurrent and sparse layers get on a GPU: their checks, and the fall-back."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxbatch.kernels.gpu import indexer
from jaxbatch.kernels.gpu.delta_rule import MosaicDeltaRule
from jaxbatch.kernels.gpu.sinkhorn import MosaicSinkhorn
from jaxbatch.kernels.reference.hybrid import HybridKernels
from jaxbatch.kernels.reference.hyper_connections import Mixing, doubly_stochastic
from jaxbatch.layers.axes import Axis
from jaxbatch.layers.delta_attention import DeltaRule
from jaxbatch.layers.hyper_connections import Sinkhorn
from jaxbatch.layers.latent_backends import PoolSelection
from jaxbatch.runner.platforms import GPU, hybrid_choice
from tests.kernels.interpreter import interpreted

RULE = DeltaRule(Axis("heads", 4, 2), 64, compact=True)
SELECTION, SINKHORN = PoolSelection(64, 4, 128), Sinkhorn(4, Mixing(1e-5, 1e-6, 20))
XLA = HybridKernels(GPU.loop_sizes)


@pytest.fixture
def choose(monkeypatch):
    """Gives the kernels of the delta rule, the indexer and Sinkhorn. A CPU passes for a card."""

    def choose(*backends, capability=(9, 0), dtype="bfloat16", checked=False, **options):
        monkeypatch.setattr(hybrid_choice, "capability_of", lambda device: capability)
        config = SimpleNamespace(**{"attention_backend": "auto", "page_size": 64} | options)
        mesh = SimpleNamespace(device=jax.devices()[0], sizes=SimpleNamespace(shard=1))
        kernels = GPU.hybrid(config, mesh, jnp.dtype(dtype), backends, checked=checked)
        return kernels.delta_kernel, kernels.indexer_kernel, kernels.sinkhorn_kernel

    return choose


@pytest.mark.filterwarnings("error")
def test_a_model_gets_the_kernels_that_it_needs_in_the_cards_form(choose):
    assert choose() == choose(RULE, SELECTION, SINKHORN, attention_backend="xla") == (None,) * 3
    assert choose(RULE, dtype="float32") == (MosaicDeltaRule(tma=True, tiled=False), None, None)
    delta, selection, sinkhorn = choose(RULE, SELECTION, SINKHORN, capability=(8, 0))
    assert (delta, sinkhorn) == (MosaicDeltaRule(tma=False, tiled=True), MosaicSinkhorn())
    assert not selection.tma


@pytest.mark.parametrize(
    ("backend", "options", "reason"),
    [
        (RULE, {"capability": (7, 5)}, "compute capability 8.0"),
        (replace(RULE, dim=256), {}, "heads of 64 or 128, not 256"),
        (SELECTION, {"dtype": "float32"}, "bfloat16, not float32"),
        (SELECTION, {"page_size": 16}, "page_size must hold .* not 4"),
        (replace(SELECTION, dim=32), {}, "heads of 64 or 128, not 32"),
        (replace(SELECTION, count=100), {}, "a multiple of 128 pools up to 4096, not 100"),
        (SINKHORN, {"checked": True}, "hyper-connections cannot be used"),  # it cannot compile
    ],
)
def test_a_kernel_that_does_not_apply_gives_way_to_xla(choose, backend, options, reason):
    with pytest.warns(UserWarning, match=f"{reason}.*falling back to XLA"):
        assert choose(backend, **options) == (None,) * 3


def test_the_real_kernels_pass_their_checks(choose, monkeypatch):
    with interpreted(MosaicDeltaRule, "hopper", tiled=True) as delta:
        sinkhorn = MosaicSinkhorn(delta.interpret)
        selection = indexer.MosaicIndexer(delta.tma, 1 << 20, 1, 512, delta.interpret)
        monkeypatch.setattr(hybrid_choice, "MosaicDeltaRule", lambda *_: delta)
        monkeypatch.setattr(hybrid_choice, "MosaicSinkhorn", lambda: sinkhorn)
        monkeypatch.setattr(indexer, "MosaicIndexer", lambda *_: selection)
        assert choose(RULE, SELECTION, SINKHORN, checked=True) == (delta, selection, sinkhorn)


def stores_nothing(queries, update, state, *places):
    return XLA.delta_rule(queries, update, state, *places)[0], state


def ignores_last_pool(probe, keys, batch, *sizes):
    chosen = XLA.select_pools(probe, keys, batch._replace(positions=batch.positions - 4), *sizes)
    return jnp.sort(chosen.view(jnp.uint32)).view(jnp.int32)


def stops_early(logits, mixing):
    return doubly_stochastic(logits, mixing._replace(iterations=19))


def test_kernels_that_give_wrong_answers_are_refused(choose, monkeypatch):
    wrong_indexer = partial(ignores_last_pool)
    wrong_indexer.span = 512
    monkeypatch.setattr(hybrid_choice, "MosaicDeltaRule", lambda *_: stores_nothing)
    monkeypatch.setattr(hybrid_choice, "MosaicSinkhorn", lambda: stops_early)
    monkeypatch.setattr(indexer, "MosaicIndexer", lambda *_: wrong_indexer)
    with pytest.warns(UserWarning) as caught:
        assert choose(RULE, SELECTION, SINKHORN, checked=True) == (None,) * 3
    reasons = "is wrong by", "chooses the wrong pools", "differs from XLA's"
    assert [reason in str(w.message) for reason, w in zip(reasons, caught)] == [True] * 3
