from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call as interpreter
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

from jaxbatch.kernels import attention_hopper
from jaxbatch.kernels.attention_hopper import HopperAttention
from tests.kernels.reference import TREE, Case, error_against_reference

# The softmax weights and the result are each rounded to bfloat16: 2**-9 of values that reach 4.
TOLERANCE = 2 * 4 * 2**-9
CASES = {
    "decodes": Case([(1, 1), (1, 64), (1, 130)], 4, 64, heads=8, dim=128),
    "chunks beside a decode": Case([(30, 30), (1, 70), (25, 90)], 64, 16, kv_heads=1, heads=3),
    "a split context that wraps the stages": Case([(1, 600)], 1, 128, kv_heads=1, heads=4),
    "a window": Case([(1, 300), (20, 140)], 24, 32, kv_heads=1, heads=4, window=70),
    "draft trees": Case([(len(TREE), 70), (3, 9)], 16, 64, kv_heads=1, heads=8, trees=(0,)),
    "a tree in a window": Case([(len(TREE), 70)], 16, 64, 1, 1, window=4, trees=(0,)),
}


def interpreted():
    # With few simulated copy engines, unrelated copies look ordered and hide races.
    params = InterpretGPUParams(detect_races=True, num_tma_threads_per_device=64)
    return HopperAttention(target_blocks=2, interpret=params)


@pytest.fixture(autouse=True)
def interpreter_that_watches_wgmma(monkeypatch):
    """The race detector ignores what wgmma reads, so each is given an ordinary read of its own."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("before JAX 0.12, the interpreter cannot start wgmma from an accumulator")
    plgpu = attention_hopper.plgpu
    wgmma, fence = plgpu.wgmma, plgpu.commit_smem

    def watched(acc, a, b):
        wgmma(acc, a + (0 * b[...].max()).astype(a.dtype), b)
        fence()  # an ordinary read needs it before the copy engine overwrites; wgmma does not

    monkeypatch.setattr(plgpu, "wgmma", watched)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_float64_without_races(name):
    assert error_against_reference(interpreted(), CASES[name], jnp.bfloat16) < TOLERANCE
    assert not interpreter.get_races().races_found


def test_a_context_split_into_more_runs_than_one_sum_merges():
    attention = replace(interpreted(), target_blocks=18, min_split_blocks=1)
    case = Case([(1, 18 * attention_hopper.BLOCK_KEYS)], 1, 64, kv_heads=1, heads=2)
    assert error_against_reference(attention, case, jnp.bfloat16) < TOLERANCE


@pytest.mark.parametrize("omitted", ["commit_smem", "barrier_wait"])
def test_race_detector_notices_missing_synchronisation(monkeypatch, omitted):
    monkeypatch.setattr(attention_hopper.plgpu, omitted, lambda *args: None)
    try:
        with pytest.raises(Exception, match=r"(?i)race"):
            error_against_reference(interpreted(), Case([(1, 5)], 1, 64, 1, 1), jnp.bfloat16)
    finally:
        interpreter.reset_gpu_interpret_mode_state()
