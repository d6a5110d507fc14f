"""Real job processes over the fake runner, and what happens to them."""

import random
import signal
import time

import pytest

from scripts.tools.spawn import environments
from tests.entrypoints.batch.files import SMALL, flags_of, jsonl, lines_of, sample_rows
from tests.support.helpers import mesh
from tests.support.processes import PATIENCE, Process

COUNT = 240
MODULE = ["-m", "tests.support.fake_runner"]
SPREAD = mesh(2) | {"max_num_seqs": 2, "max_num_batched_tokens": 1}


def command(model, source, output, python=MODULE, **options):
    return [
        *python,
        "batch",
        "-i",
        source,
        "-o",
        output,
        "--model",
        model,
        *flags_of(SMALL | options),
    ]


def with_room_for(size):
    script = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"
    return ["-c", f"{script}; from tests.support.fake_runner import main; main()"]


def status(process):
    return process.popen.wait(PATIENCE)


def num_rows(output):
    return output.read_bytes().count(b"\n") if output.exists() else 0


def wait_for_rows(process, output, count):
    deadline = time.monotonic() + PATIENCE
    while num_rows(output) < count:
        assert process.popen.poll() is None and time.monotonic() < deadline, process.output
        time.sleep(0.002)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    rows = sample_rows(COUNT, max_tokens=12)
    rows[7], rows[200] = {"prompt": ""}, {"prompt": "a", "custom_id": "r1"}
    (path := tmp_path_factory.mktemp("job") / "in.jsonl").write_bytes(jsonl(rows).encode())
    return path


@pytest.fixture(scope="module")
def undisturbed(model, source):
    output = source.with_name("out.jsonl")
    process = Process(source.with_name("log"), command(model, source, output), fresh=True)
    assert status(process) == 0, process.output
    assert num_rows(output) == COUNT
    return lines_of(output)


@pytest.fixture
def job(start, model, source, output):
    return lambda environment=None, **options: start(
        command(model, source, output, **options), environment
    )


def test_a_job_killed_at_random_moments_ends_in_the_rows_of_an_undisturbed_one(
    job, output, undisturbed
):
    rng = random.Random(0)
    for _ in range(3):
        process = job()
        wait_for_rows(process, output, num_rows(output) + rng.randint(1, 40))
        time.sleep(rng.uniform(0, 0.02))
        process.kill()
    assert 0 < num_rows(output) < COUNT
    assert (status(job()), lines_of(output)) == (0, undisturbed)


def test_signals_and_a_full_disk_stop_a_job_between_rows(job, output, undisturbed):
    for number in (signal.SIGINT, signal.SIGTERM):
        process = job()
        wait_for_rows(process, output, num_rows(output) + 10)
        process.popen.send_signal(number)
        assert status(process) == 128 + number
        assert f"stopped by {number.name}; run the same command again" in process.output
        assert f"{num_rows(output)} of {COUNT} rows" in process.output

    before, limit = num_rows(output), output.stat().st_size + 5000
    process = job(python=with_room_for(limit))
    assert status(process) == 1
    assert f"error: cannot write {output}: File too large; run the same" in process.output
    assert num_rows(output) > before
    assert set(lines_of(output)) < set(undisturbed)
    assert (status(job()), lines_of(output)) == (0, undisturbed)


def test_a_second_job_on_one_output_is_refused(job, output, undisturbed):
    first = job()
    wait_for_rows(first, output, 1)
    first.popen.send_signal(signal.SIGSTOP)
    second = job()
    assert status(second) == 2
    assert "another job is writing" in second.output
    first.popen.send_signal(signal.SIGCONT)
    assert (status(first), lines_of(output)) == (0, undisturbed)


def test_of_two_processes_only_the_first_touches_the_files(
    start, job, model, output, undisturbed, tmp_path
):
    output.write_bytes(b"".join(undisturbed[12:]))
    first, second = environments(2, 1)
    unseen = tmp_path / "nowhere", tmp_path / "unwritten"
    processes = [job(first, **SPREAD), start(command(model, *unseen, **SPREAD), second)]
    wait_for_rows(processes[0], output, COUNT - 11)
    processes[1].popen.terminate()  # only process 0 acts on a first signal
    assert [status(process) for process in processes] == [0, 0]
    assert (lines_of(output), unseen[1].exists()) == (undisturbed, False)


def test_what_process_0_refuses_ends_the_others_too(job, output):
    output.write_text("my notes")
    processes = [job(environment, **SPREAD) for environment in environments(2, 1)]
    assert [status(process) for process in processes] == [2, 1]
    assert all("is not a row that jaxbatch batch wrote" in p.output for p in processes)


def test_if_process_0_cannot_write_the_others_fail_too(job, output, undisturbed):
    output.write_bytes(b"".join(undisturbed[12:]))
    python = with_room_for(output.stat().st_size + 1000)
    processes = [job(place, python=python, **SPREAD) for place in environments(2, 1)]
    assert [status(process) for process in processes] == [1, 1]
    assert all(f"cannot write {output}" in process.output for process in processes)
