"""The GPU kernels' bodies, in the interpreter, or on the card if there is one."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call as interpreter
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxbatch.kernels.attention import AttentionSpec, RaggedBatch
from jaxbatch.kernels.gpu.work_list import NOT_SPLIT, Geometry, Item, Merge, make_work_list
from jaxbatch.runner.platforms.kernel_choice import kernel_for
from tests.kernels.interpreter import attention, stand_ins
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
    "heads of 256": Case([(1, 300), (20, 40)], 24, 64, kv_heads=1, heads=2, dim=256),
    "heads of 512": Case([(1, 170), (5, 40)], 8, 16, 8, 2, 512, poisoned=True),
    "heads of 512 in FP8": Case([(1, 40), (5, 70)], 6, 64, 4, 1, 512, fp8_kv=True),
    "latents": Case([(1, 170), (3, 40)], 5, 16, 8, 1, 576, latent_values=512, poisoned=True),
    "groups larger than a tile": Case([(1, 170), (2, 9)], 3, 64, 80, 2, 256, sinks=True),
    "FP8": Case([(1, 300), (20, 40)], 24, 32, kv_heads=1, heads=4, dim=128, fp8_kv=True),
    "a split chunk, with a scale, a soft cap and sinks": Case(
        [(7, 700), (1, 3)], 40, 64, kv_heads=1, heads=4, scale=0.2, soft_cap=2.0, sinks=True
    ),
}
# Each has blocks of keys that a tile sees whole, and so does not mask, between some that it does.
TALL_CASES = {
    "tall, in a window": Case([(40, 280), (1, 9)], 48, 64, 4, 1, 64, window=190),
    "tall, heads of 64": Case([(20, 150)], 24, 32, kv_heads=1, heads=4),
}
# The portable form takes the other cases. It has Ampere's products, and Hopper's copies.
OTHER_FORMS = {
    "ampere": ["decodes", "chunks beside a decode", "heads of 256", "heads of 512", "FP8"],
    "hopper": ["chunks beside a decode", "draft trees", "FP8", list(CASES)[-1]],
}
PORTABLE = [name for name in CASES if not any(name in own for own in OTHER_FORMS.values())]


@pytest.fixture
def copies(monkeypatch):
    """The race detector ignores what wgmma reads, so each is given an ordinary read of its own."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter needs JAX 0.12")
    wgmma, fence = plgpu.wgmma, plgpu.commit_smem

    def watched(acc, a, b):
        wgmma(acc, a + (0 * b[...].max()).astype(a.dtype), b)
        fence()  # an ordinary read needs it before the copy engine overwrites; wgmma does not

    monkeypatch.setattr(plgpu, "wgmma", watched)
    with stand_ins() as log:
        yield log
    interpreter.reset_gpu_interpret_mode_state()


@pytest.mark.parametrize(
    ("form", "name"),
    [(form, name) for form, own in ({"portable": PORTABLE} | OTHER_FORMS).items() for name in own],
)
def test_kernel_matches_float64_without_races(copies, form, name):
    kernel = attention(form, detect_races=True)
    assert error_against_reference(kernel, CASES[name], jnp.bfloat16) < TOLERANCE


@pytest.mark.parametrize("name", TALL_CASES)
def test_tall_tiles_match_float64_without_races(copies, name):
    kernel = replace(attention("hopper", detect_races=True), tall_from=0)
    assert error_against_reference(kernel, TALL_CASES[name], jnp.bfloat16) < TOLERANCE


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="there is no card")
@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("name", CASES | TALL_CASES)
def test_kernel_matches_float64_on_the_card(backend, name):
    kernel = kernel_for(jax.devices()[0], backend)
    kernel = replace(kernel, tall_from=0) if name in TALL_CASES else kernel
    assert error_against_reference(kernel, (CASES | TALL_CASES)[name], jnp.bfloat16) < TOLERANCE


def test_latents_in_the_narrow_tiles_of_an_l40s(copies):
    kernel = replace(attention("ampere"), narrow_tiles=True)
    case = Case([(2, 40)], 3, 32, 32, 1, 576, latent_values=512, poisoned=True)
    assert error_against_reference(kernel, case, jnp.bfloat16) < TOLERANCE


def test_on_ampere_wide_keys_and_values_each_arrive_while_the_other_is_used(copies):
    error_against_reference(attention("ampere"), Case([(1, 40)], 1, 32, 1, 1, 512), jnp.bfloat16)
    jax.effects_barrier()
    assert copies == ["copy", "copy", 1, "copy", 1, "copy", 1, 0]


def test_a_context_split_into_more_runs_than_are_merged_at_once(copies):
    kernel = attention("portable", target_blocks=18, min_split_blocks=1)
    case = Case([(1, 18 * 64)], 1, 64, kv_heads=1, heads=2)
    assert error_against_reference(kernel, case, jnp.bfloat16) < TOLERANCE


@pytest.mark.parametrize(
    ("omitted", "complaint"), [("commit_smem", "(?i)race"), ("barrier_wait", "(?i)race|barrier")]
)
def test_the_interpreter_notices_missing_synchronisation(copies, monkeypatch, omitted, complaint):
    monkeypatch.setattr(plgpu, omitted, lambda *args: None)
    kernel = attention("portable", detect_races=True)
    with pytest.raises(Exception, match=complaint):
        error_against_reference(kernel, Case([(1, 150)], 1, 64, 1, 1), jnp.bfloat16)


def test_on_ampere_each_wait_covers_its_own_block_and_leaves_the_next_in_flight(copies):
    error_against_reference(attention("ampere"), Case([(1, 150)], 1, 32, 1, 1), jnp.bfloat16)
    jax.effects_barrier()
    block = ["copy"] * 4  # two pages, of keys and of values
    assert copies == [*block, *block, 4, *block, 4, 0]


SPEC, GEOMETRY = AttentionSpec(4, 1, 64), Geometry(64, 64, target_items=33, min_split_blocks=4)


@jax.jit
def work_list_of(query_lens, context_lens):
    table = jnp.zeros((len(query_lens), 2048), jnp.int32)
    batch = RaggedBatch(query_lens, context_lens, table, None, jnp.arange(len(table)))
    return make_work_list(batch, 64, 64, SPEC, GEOMETRY)


def lists_for(lengths):
    work = work_list_of(*np.int32(lengths + [(0, 0)] * (32 - len(lengths))).T)
    items = [item for item in map(Item._make, work.items.tolist()) if item.num_tokens]
    merges = [merge for merge in map(Merge._make, work.merges.tolist()) if merge.num_splits]
    return items, merges, work.num_slots


@pytest.mark.parametrize("lengths", [[(1, 1024)] * 32, [(1, 256)], [(64, 200)]])
def test_contexts_that_are_short_or_fill_the_card_are_not_merged(lengths):
    items, merges, _ = lists_for(lengths)
    assert {item.first_slot for item in items} == {NOT_SPLIT}
    assert merges == []


def test_one_long_context_fills_the_card():
    items, (merge,), _ = lists_for([(1, 32768)])
    assert merge.num_splits == sum(item.num_blocks > 0 for item in items) == 32


@settings(deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 100_000)), max_size=32))
def test_items_cover_each_tokens_keys_once_and_slots_never_collide(drawn):
    ends = np.cumsum([new for new, _ in drawn])
    lengths = [(new, new + old) for (new, old), end in zip(drawn, ends) if end <= 64]
    items, merges, num_slots = lists_for(lengths)
    offsets = [offset for new, total in lengths for offset in range(total - new, total)]
    merged = {merge.token: merge for merge in merges}
    taken = []
    for token in range(64):
        own = [item for item in items if 0 <= token - item.first_token < item.num_tokens]
        blocks = [item.first_block + i for item in own for i in range(item.num_blocks)]
        assert own and blocks == list(range(len(blocks)))
        assert len(blocks) > offsets[token] // 64 if token < len(offsets) else not blocks
        if len(own) > 1:
            merge = merged.pop(token)
            slots = [item.first_slot + token - item.first_token for item in own]
            assert slots == [
                merge.first_slot + i * merge.slot_stride for i in range(merge.num_splits)
            ]
            taken += slots
    assert not merged
    assert len(set(taken)) == len(taken) and all(0 <= slot < num_slots for slot in taken)
