"""Real processes under `jax.distributed`, on loopback."""

import json
import signal
import time

import numpy as np
import pytest

from jaxbatch import LLM, BeamSearchParams
from jaxbatch.config import EngineConfig
from jaxbatch.loader.convert import convert_model
from scripts.tools.spawn import environments
from tests.conftest import TINY_OPTIONS
from tests.support.helpers import chosen, greedy, ids, mesh, run, tokens_of
from tests.support.tiny_models import random_prompt, write_trained
from tests.support.traffic import PROMPTS

SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 1}  # few programs


@pytest.fixture
def job(start, deep_folder):
    def job(scenario, options, places, each=({}, {})):
        options = {"model": str(deep_folder)} | TINY_OPTIONS | options
        module = ["-m", "tests.engine.cluster_job", scenario]
        fresh = scenario in ("interrupted", "manners")  # they go on while the interpreter exits
        return [start([*module, json.dumps(options | o)], p, fresh) for p, o in zip(places, each)]

    return job


def check_traffic(processes, deep_alone):
    """Returns the processes' common report, and how much each has read of each tensor."""
    first, second = (process.report() for process in processes)
    reads = first.pop("reads"), second.pop("reads")
    assert first == second
    assert first["tokens"] == tokens_of(deep_alone)
    outputs = [output for result in deep_alone for output in result.outputs]
    expected = [x for output in outputs for x in chosen(output.token_ids, output.logprobs)]
    np.testing.assert_allclose(first["logprobs"], expected, atol=1e-4)
    assert first["unseeded"][0] != first["unseeded"][1]
    assert first["stats"]["pages_in_use"] == 0
    return first, reads


def test_stages_and_shards_give_the_tokens_of_one_device_and_read_only_their_parts(job, deep_alone):
    _, reads = check_traffic(job("traffic", mesh(2, 2), environments(2, 2)), deep_alone)
    layers = [{int(name.split(".")[2]) for name in own if "layers" in name} for own in reads]
    assert layers == [{0, 1, 2}, {3, 4}]
    assert [own["lm_head.weight"] for own in reads] == [106 * 64, 105 * 64]


def test_process_0_drafts_swaps_and_searches_for_both_replicas(
    job, deep_alone, deep_folder, make_deep
):
    options = mesh(1, 1, 2) | {"num_pages": 24, "num_host_pages": 100, "beams": 3}
    options["speculative_config"] = {"model": str(deep_folder), "tree": [2, 1], "adaptive": False}
    report, _ = check_traffic(job("traffic", options, environments(2, 1)), deep_alone)
    assert report["stats"]["accepted_tokens"] > 0
    params = BeamSearchParams(beam_width=3, max_tokens=6)
    (search,) = make_deep().beam_search(ids(PROMPTS[1]), params)
    assert report["beams"] == [sequence.tokens for sequence in search.sequences]


def test_hosts_agree_through_bad_calls_and_a_burst_of_aborts(job, make_fake):
    processes = job("manners", mesh(2) | SMALL, environments(2, 1))
    llm = make_fake()
    expected = tokens_of(run(llm, [random_prompt(3, seed) for seed in range(20)], greedy(12)))
    ((five,),) = tokens_of(run(llm, [PROMPTS[3]], greedy(5)))
    reports = [process.report() for process in processes]
    for index, report in enumerate(reports):
        assert "InputError: the prompts or sampling parameters of process 1" in report["different"]
        assert ("differ", "outside the vocabulary")[index] in report["one refuses"]
        for (tokens, reason), (whole,) in zip(report["own"], expected):
            assert tokens == (whole[: len(tokens)] if reason == "abort" else whole)
        reasons = [reason for _, reason in report["own"]]
        assert set(reasons[2 - index :: 2]) == {"length"}
        assert reasons.count("abort") > 5
        assert report["stream"] == report["together"][0][0] == five
        assert report["stats"]["pages_in_use"] == 0
    assert "EngineError: process 1 has closed its engine" in reports[0]["alone"]
    assert reports[0]["served"] == five


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_process_makes_the_other_fail_with_a_message(job, victim):
    processes = job("endless", mesh(2) | SMALL, environments(2, 1))
    processes[0].wait_for("generating")
    processes[victim].kill()
    start, survivor = time.monotonic(), processes[1 - victim]
    assert survivor.popen.wait(30) != 0
    print(time.monotonic() - start, survivor.output)
    # When the coordinator dies, JAX ends the process at once, and may be the first to speak.
    messages = [f"process {victim} (127.0.0.1:", *["another task died"] * (victim == 0)]
    assert any(message in survivor.output for message in messages)


@pytest.mark.parametrize("raiser", [0, 1])
def test_an_exception_in_one_script_is_not_held_up_and_fails_the_other(job, raiser):
    places = [place | {"RAISER": str(raiser)} for place in environments(2, 1)]
    reports = [process.report() for process in job("raising", mesh(2) | SMALL, places)]
    assert reports[raiser] is None
    assert f"process {raiser} reports ZeroDivisionError" in reports[1 - raiser]


@pytest.mark.parametrize("raiser", [0, 1])
def test_after_an_exception_both_finish_the_steps_that_were_begun(job, raiser):
    places = [place | {"RAISER": str(raiser)} for place in environments(2, 1)]
    reports = [p.report() for p in job("raising_in_a_step", mesh(2) | SMALL, places)]
    assert f"process {raiser} reports ZeroDivisionError" in reports[1 - raiser]["error"]
    assert 0 < reports[0]["launches"] == reports[1]["launches"] < 400
    assert reports[0]["threads"] == reports[1]["threads"] == 0


def test_a_process_that_is_stuck_in_a_step_learns_why_process_0_failed(job):
    first, second = (p.report() for p in job("failing_in_a_step", mesh(2), environments(2, 1)))
    assert "MemoryError" in first
    assert "process 0 reports MemoryError" in second


@pytest.mark.parametrize(
    ("raiser", "message"), [({}, "within step_timeout=1 s"), ({"RAISER": "0"}, "the last steps")]
)
def test_a_process_that_hangs_is_named_after_a_timeout(job, raiser, message):
    first, _ = job("hanging", mesh(2) | SMALL, [place | raiser for place in environments(2, 1)])
    first.wait_for("REPORT")
    assert message in first.output and "here or on process 1" in first.output


def test_ctrl_c_ends_the_wait_at_exit_and_fails_the_other(job):
    first, second = job("interrupted", mesh(2) | SMALL, environments(2, 1))
    first.wait_for("process 1 has closed its engine")
    second.popen.send_signal(signal.SIGINT)
    assert "process 1 reports KeyboardInterrupt" in first.report()
    second.report()
    assert "Traceback" not in second.output


def test_a_disk_cache_from_another_release_does_no_harm(job, make_deep, tmp_path):
    expected = tokens_of(run(make_deep(), PROMPTS[:1], greedy(3)))
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    for release in ({"RENAMED": "1"}, {}):
        places = [place | cache | release for place in environments(2, 1)]
        for process in job("other_release", mesh(2) | SMALL, places):
            assert process.report() == expected


def test_a_process_that_cannot_start_or_differs_stops_both(job):
    processes = job("failing_start", mesh(2), environments(2, 1), [{}, {"model": "/no/model"}])
    first, second = (process.report() for process in processes)
    assert "EngineError: process 1 could not start" in first
    assert "/no/model" in first
    assert second.startswith("InputError: '/no/model' is not a folder")
    for process in job("failing_start", mesh(2), environments(2, 1), [{}, {"page_size": 8}]):
        assert "page_size is 4 on process 0, but 8 on process 1" in process.report()


@pytest.mark.parametrize("link", ["workers", "prefill_workers"])
def test_the_same_script_runs_over_links(job, make_deep, workers, link):
    options = {link: "auto"} if link == "workers" else mesh(2) | {link: [workers.start().address]}
    processes = job("linked", SMALL | options, environments(2, 1))
    expected = tokens_of(run(make_deep(), PROMPTS[:2], greedy(3)))
    for index, process in enumerate(processes):
        report = process.report()
        assert (report["own"], report["together"]) == ([expected[index]], expected)
        assert report["stats"]["link_raw_bytes"] > 0


@pytest.mark.parametrize("options", [mesh(2), {"workers": "auto"}], ids=["mesh", "links"])
def test_processes_update_their_weights_and_sleep_together(job, deep_folder, tmp_path, options):
    trained = write_trained(deep_folder, tmp_path / "trained")
    processes = job("updated", SMALL | options | {"trained": str(trained)}, environments(2, 1))
    old, new = (
        tokens_of(run(LLM(folder, **TINY_OPTIONS), PROMPTS[1:2], greedy(8)))
        for folder in (deep_folder, trained)
    )
    assert old != new
    for report in (process.report() for process in processes):
        assert "checksum" in report["different"]
        assert "the mapping lacks" in report["one refuses"]
        assert (report["old"], report["new"]) == (old, new)
        assert report["kept"] < 0.05


def test_slurms_environment_is_enough(job):
    port = environments(2, 1)[0]["JAX_COORDINATOR_ADDRESS"].split(":")[1]
    shared = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2"}
    shared |= {"JAX_COORDINATOR_PORT": port, "JAX_COORDINATOR_BIND_ADDRESS": f"localhost:{port}"}
    places = [shared | {"SLURM_PROCID": index, "SLURM_LOCALID": index} for index in "01"]
    for process in job("failing_start", mesh(3), places):
        assert "needs 3 devices, but there are 2 in 2 processes" in process.report()


def test_a_callers_own_cluster_runs_engines_apart_and_together_from_orbax(
    job, make_deep, deep_folder, tmp_path
):
    config = EngineConfig(model=deep_folder, skip_tokenizer_init=True)
    convert_model(config, tmp_path / "converted", print)
    address = environments(2, 1)[0]["JAX_COORDINATOR_ADDRESS"]
    shared = {"coordinator_address": address, "coordinator_bind_address": address}
    each = [{"cluster": shared | {"num_processes": 2, "process_id": index}} for index in range(2)]
    options = mesh(2) | SMALL | {"model": str(tmp_path / "converted")}
    processes = job("own_initialisation", options, [{}, {}], each)
    expected = tokens_of(run(make_deep(), PROMPTS[:2], greedy(3)))
    for index, process in enumerate(processes):
        assert process.report() == {"own": [expected[index]], "together": expected}
