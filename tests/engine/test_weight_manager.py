"""New weights, sleep and waking. What is expected comes from a fresh engine on a checkpoint."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxbatch import LLM, EngineError, InputError, load_model
from jaxbatch.distributed.workers import weight_transfer
from jaxbatch.distributed.workers.remote import Remote
from jaxbatch.engine.core import EngineCore
from jaxbatch.runner.kv_cache.pools import KVCache
from tests.conftest import TINY_OPTIONS
from tests.support import tiny_models
from tests.support.helpers import greedy, ids, mesh, run
from tests.support.tiny_models import random_prompt, read_checkpoint, write_trained
from tests.support.traffic import assert_same

PROMPTS = [random_prompt(13, seed) for seed in range(3)]
PARAMS = greedy(6, logprobs=0, repetition_penalty=1.2)
ROLES = pytest.mark.parametrize("role", ["workers", "prefill_workers"])


def answers(llm):
    return run(llm, PROMPTS, PARAMS)


def fresh(folder, **options):
    with LLM(folder, **TINY_OPTIONS | options) as llm:
        return answers(llm)


@pytest.fixture(scope="module")
def trained(deep_folder, tmp_path_factory):
    return write_trained(deep_folder, tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def old(deep_folder):
    return fresh(deep_folder)


@pytest.fixture(scope="module")
def new(trained, old):
    results = fresh(trained)
    assert all(a.outputs[0].token_ids != b.outputs[0].token_ids for a, b in zip(results, old))
    return results


def sharded(tensors, axis_type=jax.sharding.AxisType.Explicit):
    """As a trainer might hold them: on other devices, divided along the last axis."""
    grid = jax.make_mesh((4,), ("fsdp",), (axis_type,), devices=jax.devices()[:3:-1])
    return {
        name: jax.device_put(x, NamedSharding(grid, PartitionSpec(*[None] * (x.ndim - 1), "fsdp")))
        for name, x in tensors.items()
    }


FORMS = {
    "path": lambda folder: folder,
    "module": load_model,
    "numpy": lambda folder: read_checkpoint(folder)[1],
    "sharded": lambda folder: sharded(read_checkpoint(folder)[1]),
    "sharded automatically": lambda f: sharded(read_checkpoint(f)[1], jax.sharding.AxisType.Auto),
}


@pytest.mark.parametrize("layout", [mesh(), mesh(2, 2)], ids=["one device", "mesh"])
def test_each_form_gives_a_fresh_engines_answers_with_no_stale_prefix(
    make_deep, deep_folder, trained, old, new, layout
):
    llm = make_deep(**layout)
    assert_same(answers(llm), old)
    compilations, turns = llm.stats()["compilations"], cycle([(trained, new), (deep_folder, old)])
    for form in FORMS.values():
        folder, expected = next(turns)
        llm.update_weights(form(folder))
        assert_same(answers(llm), expected)
    assert llm.stats()["compilations"] == compilations


@pytest.mark.shares_programs
def test_device_arrays_stay_off_the_host_and_remain_the_callers(
    make_deep, trained, new, monkeypatch
):
    arrays, llm = FORMS["sharded"](trained), make_deep(2, 2)
    array_type = type(arrays["lm_head.weight"])
    value, fetched = array_type._value, []
    with monkeypatch.context() as patch:
        spy = property(lambda array: fetched.append(array.size) or value.fget(array))
        patch.setattr(array_type, "_value", spy)
        llm.update_weights(arrays)
    assert set(fetched) == {1}  # the verdicts of the checks
    for name, tensor in read_checkpoint(trained)[1].items():
        np.testing.assert_array_equal(arrays[name], tensor)
        arrays[name].delete()
    assert_same(answers(llm), new)


def test_the_engine_keeps_no_part_of_the_callers_arrays(make_deep, trained, new):
    llm, module = make_deep(), load_model(trained, dtype="bfloat16")
    llm.update_weights(module)
    llm.sleep(level=2)
    assert not any(array.is_deleted() for array in jax.tree.leaves(module))
    llm.update_weights(tensors := {k: v.copy() for k, v in read_checkpoint(trained)[1].items()})
    for tensor in tensors.values():
        tensor[...] = 0
    llm.wake_up()
    assert_same(answers(llm), new)


@pytest.mark.parametrize("form", ["path", "module"])
def test_float32_weights_are_not_rounded_to_the_checkpoints_bfloat16(
    make_deep, deep_folder, old, tmp_path, form
):
    wide, llm = write_trained(deep_folder, tmp_path, np.float32), make_deep()
    llm.update_weights(FORMS[form](wide))
    assert_same(answers(llm), fresh(wide))
    compilations = llm.stats()["compilations"]
    llm.update_weights(FORMS[form](deep_folder))
    assert_same(answers(llm), old)
    assert llm.stats()["compilations"] == compilations


def test_experts_in_either_spelling(tiny_folder, tmp_path):
    options = mesh(1, 2) | {"enable_expert_parallel": True}
    source = tiny_folder("mixtral")
    changed = write_trained(source, tmp_path / "changed")
    llm, expected = LLM(source, **TINY_OPTIONS | options), fresh(changed)
    tensors = read_checkpoint(changed)[1]
    for weights in (tensors, tiny_models.fuse_experts(tensors), load_model(changed)):
        llm.update_weights(source)
        llm.update_weights(weights)
        assert_same(answers(llm), expected)


def test_refused_weights_change_nothing(make_deep, tiny_folder, trained, old, tmp_path):
    llm, (config, tensors) = make_deep(), read_checkpoint(trained)
    answers(llm)
    last, deleted = "model.norm.weight", jax.numpy.ones(64)
    deleted.delete()
    other = tiny_models.write_checkpoint(tmp_path, config | {"rms_norm_eps": 0.1}, tensors)
    for weights, reason in [
        (None, "takes a checkpoint's path"),
        ("/no/model", "not a folder"),
        (other, "rms_norm_eps"),
        (load_model(tiny_folder("llama")), "is a llama"),
        (load_model(tiny_folder("qwen2")), "lacks model.layers"),
        ({k: v for k, v in tensors.items() if k != last}, f"the mapping lacks {last}"),
        (tensors | {"value_head": np.ones(3)}, "holds value_head"),
        (tensors | {last: np.ones(63)}, r"is \(63,\)"),
        (tensors | {last: np.ones(64, int)}, "int64"),
        (tensors | {last: [1.0] * 64}, "to a list"),
        (tensors | {last: deleted}, "deleted"),
        (diverged := tensors | {last: np.full(64, np.nan, np.float32)}, "NaN"),
    ]:
        with pytest.raises(InputError, match=reason):
            llm.update_weights(weights)
    assert_same(answers(llm), old)
    assert llm.stats()["prefix_hit_tokens"] > 0
    with pytest.raises(InputError, match=f"{last} holds NaN"):
        llm.update_weights(tiny_models.write_checkpoint(tmp_path / "diverged", config, diverged))
    assert_same(answers(llm), old)


@pytest.mark.shares_programs
def test_if_the_pool_does_not_fit_again_the_engine_sleeps_until_it_does(
    make_deep, trained, new, monkeypatch
):
    def exhausted(state):
        raise MemoryError

    llm = make_deep()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(KVCache, "allocate", exhausted)
        llm.update_weights(trained)
    with pytest.raises(InputError, match="wake_up"):
        answers(llm)
    llm.wake_up()
    assert_same(answers(llm), new)


def test_a_tied_table_may_be_given_twice_if_it_is_the_same(make_llm, tiny_folder):
    llm, tensors = make_llm("llama3"), read_checkpoint(tiny_folder("llama3"))[1]
    llm.update_weights(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    with pytest.raises(InputError, match="they differ"):
        llm.update_weights(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * 2})


@pytest.mark.shares_programs
def test_an_update_while_two_stages_are_busy_divides_the_requests_in_order(
    make_deep, trained, old, new, monkeypatch
):
    llm, may_go_on = make_deep(2, max_num_seqs=2), threading.Event()
    commit, loop = EngineCore._commit, llm._engine.loop
    monkeypatch.setattr(EngineCore, "_commit", lambda *args: may_go_on.wait() and commit(*args))
    before = [llm.submit(ids(prompt), PARAMS) for prompt in PROMPTS]
    with ThreadPoolExecutor(1) as other:
        update = other.submit(llm.update_weights, trained)
        while loop._held is None and not update.done():
            may_go_on.wait(0.01)
        *after, aborted = [llm.submit(ids(prompt), PARAMS) for prompt in [*PROMPTS, [3]]]
        aborted.abort()
        states = aborted.done(), update.done()
        may_go_on.set()
    assert (*states, update.result()) == (True, False, None)
    assert aborted.result().outputs[0].finish_reason == "abort"
    assert_same([handle.result() for handle in before + after], old + new)


def live_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def test_sleep_frees_the_pools_and_then_the_weights(make_deep, deep_folder, trained, new):
    empty = live_bytes()
    llm = make_deep(speculative_config={"model": str(deep_folder), "adaptive": False})
    weights = 2 * llm._engine.loop.core.executor.setup.footprint.weight_bytes
    llm.update_weights(trained)
    handle = llm.submit(ids(PROMPTS[0]), PARAMS)
    llm.sleep()
    assert_same([handle.result(0)], new[:1])
    assert weights <= live_bytes() - empty < 1.05 * weights
    llm.sleep(level=2)
    assert live_bytes() - empty < 0.05 * weights
    for call in (lambda: answers(llm), llm.warmup, lambda: llm.submit(ids([3]))):
        with pytest.raises(InputError, match="wake_up"):
            call()
    compilations = llm.stats()["compilations"]
    llm.wake_up()
    llm.wake_up()
    assert_same(run(llm, PROMPTS[:1], PARAMS), new[:1])
    assert llm.stats()["compilations"] == compilations
    with pytest.raises(InputError, match="level=3"):
        llm.sleep(3)
    llm.sleep(2)
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        llm.wake_up()


@pytest.fixture(scope="module")
def pair(workers):
    return [workers.in_thread().address, workers.start("--pipeline-parallel-size", 2).address]


@ROLES
def test_workers_take_an_update_for_their_engine_alone(make_deep, pair, trained, old, new, role):
    with make_deep(**{role: pair}) as llm:
        assert_same(answers(llm), old)
        for form in ("sharded", "path"):
            llm.update_weights(FORMS[form](trained))
            assert_same(answers(llm), new)
        assert llm.stats()["rejoins"] == 0
    with make_deep(**{role: pair}) as llm:
        assert_same(answers(llm), old)


@ROLES
@pytest.mark.shares_programs
def test_an_update_reaches_every_worker_or_none(
    make_deep, workers, pair, trained, old, new, monkeypatch, short_dials, role
):
    victim, send = workers.in_thread(), weight_transfer._send_weights

    def send_and_kill(remote, weights):
        if remote.address == victim.address:
            victim.kill()
        send(remote, weights)

    with make_deep(**{role: [pair[0], victim.address]}) as llm:
        with monkeypatch.context() as patch, pytest.raises(EngineError, match="unchanged"):
            patch.setattr(weight_transfer, "_send_weights", send_and_kill)
            llm.update_weights(trained)
        workers.in_thread(listen=victim.address)
        assert_same(answers(llm), old)
        llm.update_weights(trained)
        assert_same(answers(llm), new)


@pytest.mark.shares_programs
def test_a_worker_that_misses_the_switch_is_reported(make_deep, pair, trained, new, monkeypatch):
    send = Remote.send

    def cut_and_send(remote, kind, **fields):
        if kind == "commit" and remote.address == pair[1]:
            remote.link.close(0)
        send(remote, kind, **fields)

    with make_deep(workers=pair) as llm:
        with monkeypatch.context() as patch, pytest.raises(EngineError, match="not every worker"):
            patch.setattr(Remote, "send", cut_and_send)
            llm.update_weights(trained)
        llm.update_weights(trained)
        assert_same(answers(llm), new)


def test_a_worker_that_restarts_without_the_update_is_not_used(
    make_deep, workers, trained, new, short_dials
):
    victim = workers.in_thread()
    with make_deep(workers=[victim.address], worker_timeout=2) as llm:
        llm.update_weights(trained)
        victim.kill()
        workers.in_thread(listen=victim.address, model=trained)  # as if its files were saved over
        with pytest.raises(EngineError, match="call update_weights again"):
            answers(llm)
        llm.update_weights(trained)
        assert_same(answers(llm), new)
