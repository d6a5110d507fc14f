import gc
import json
import os
from collections import Counter
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest.mock import patch

import jax
import pytest

from jaxbatch import LLM
from jaxbatch.distributed.workers import rejoining
from jaxbatch.scheduler import swapping
from tests.support import tiny_glm, tiny_models
from tests.support.fake_runner import fake_runners
from tests.support.helpers import configured, mesh, run
from tests.support.processes import Process, Workers
from tests.support.quick import (
    SMOL_BUCKET,
    forget_programs_if_many,
    quick_compiler,
    quick_programs,
    shared_programs,
    tune_process,
    usual_programs,
)
from tests.support.traffic import PARAMS, PROMPTS

# An engine in one test must not take the whole card from the next.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_traceback_in_locations_limit", 0)  # they only slow down compiling
tune_process()

collect_ignore = ["compiled", "integrations"]  # unless they are named, since they need extras

TINY_OPTIONS = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 8,
    "page_size": 4,
    "num_pages": 256,
}
COMPILATIONS = {"forward": 275, "sample": 195}  # the most for one run; they are most of its time


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="give random tests many more cases")


def pytest_sessionfinish(session):
    """Counts the programs in the disk cache, which all processes of the run share."""
    config = session.config
    if hasattr(config, "workerinput") or config.getoption("--long"):
        return
    cached = config._tmp_path_factory.getbasetemp().glob("jax/jit_*-cache")
    counts = Counter(path.name.split("-")[0].removeprefix("jit_") for path in cached)
    for name, budget in COMPILATIONS.items():
        print(f"\n{counts[name]} `{name}` programs were compiled; the budget is {budget}", end="")
        if counts[name] > budget:
            print(": FAILED. Use the fake runner, or an engine that another test has", end="")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
    print()


@pytest.fixture(scope="session")
def long_run(request):
    return request.config.getoption("--long")


@pytest.fixture(scope="session", autouse=True)
def quick_compilation(tmp_path_factory, worker_id):
    """Engines get quick programs, and LLVM does not optimise. All workers and their subprocesses
    share programs, but not with the user or an earlier run."""
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "jax"
    with quick_compiler(folder, optimise=jax.default_backend() != "cpu"), quick_programs():
        yield


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """What outlives a file's tests, mostly JAX's caches, is never scanned for cycles again."""
    yield
    forget_programs_if_many()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def as_in_production(request):
    """Undoes that as the test's markers ask. A real model would crawl without LLVM's work."""
    real = "smol" in request.fixturenames or request.node.get_closest_marker("optimised")
    patches = "monkeypatch" in request.fixturenames  # it may change what is traced
    with ExitStack() as stack:
        if request.node.get_closest_marker("shares_programs") or not (patches or real):
            stack.enter_context(shared_programs())
        if real:
            stack.enter_context(configured(jax_disable_most_optimizations=False))
        if marker := request.node.get_closest_marker("usual_programs"):
            stack.enter_context(usual_programs(**marker.kwargs))
        elif real:
            stack.enter_context(usual_programs())
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return cache(lambda name: tiny_models.write_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def make_llm(tiny_folder):
    return lambda name="llama", **options: LLM(tiny_folder(name), **TINY_OPTIONS | options)


@pytest.fixture(scope="session")
def make_fake(spelt_folder):
    """The tiny Llama over a `FakeRunner`."""

    def make(**options):
        with fake_runners():
            return LLM(spelt_folder, **TINY_OPTIONS | options)

    return make


@pytest.fixture(scope="session")
def llm(make_llm):
    """The tiny Llama, for tests that leave nothing open."""
    with usual_programs(small_bucket=1):
        return make_llm()


@pytest.fixture(scope="session")
def spelt_folder(tmp_path_factory):
    """The tiny Llama with a tokenizer and a chat template."""
    folder = tiny_models.write_model(tmp_path_factory.mktemp("spelt"), "llama")
    (folder / "chat_template.jinja").write_text(tiny_models.TEMPLATE)
    return tiny_models.write_tokenizer(folder)


@pytest.fixture(scope="session")
def make_spelt(spelt_folder):
    return lambda folder=spelt_folder, **options: LLM(
        folder, **TINY_OPTIONS | {"skip_tokenizer_init": False} | options
    )


@pytest.fixture(scope="session")
def spelt(make_spelt):
    return make_spelt()


@pytest.fixture(scope="session")
def deep_folder(tmp_path_factory):
    return tiny_models.write_model(tmp_path_factory.mktemp("deep"), "qwen2", **tiny_models.DEEP)


@pytest.fixture(scope="session")
def glm_folder(tmp_path_factory):
    return tiny_glm.write_model(tmp_path_factory.mktemp("glm"))


@pytest.fixture(scope="session")
def hybrid_folder(tmp_path_factory):
    """The same with two kinds of layer to compile in place of three, and with no record."""
    return tiny_glm.write_model(tmp_path_factory.mktemp("glm"), **tiny_glm.TWO_KINDS)


@pytest.fixture(scope="session")
def make_deep(deep_folder):
    def make(stages=1, tensor=1, data=1, **options):
        return LLM(deep_folder, **TINY_OPTIONS | mesh(stages, tensor, data) | options)

    return make


@pytest.fixture(scope="session")
def deep_alone(make_deep):
    """The traffic's results on one device, a request at a time."""
    llm = make_deep(enable_prefix_caching=False)
    return [run(llm, [prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS)]


@pytest.fixture(scope="session")
def smol():
    with usual_programs(small_bucket=SMOL_BUCKET):
        return LLM(tiny_models.SMOL, dtype="float32", max_num_batched_tokens=48, num_pages=64)


@pytest.fixture
def short_time_slices():
    """So that short outputs go to host memory and back."""
    with patch.object(swapping, "TIME_SLICE_TOKENS", 4):
        yield


@pytest.fixture
def short_dials():
    """So that an engine calls a missing worker often, and soon gives up each call."""
    with patch.multiple(rejoining, _DIAL_SECONDS=0.3, _PAUSE_SECONDS=0.05):
        yield


@pytest.fixture
def start(tmp_path):
    """Starts Python with these arguments."""
    processes = []

    def start(arguments, environment=None, fresh=False):
        processes.append(Process(tmp_path / f"{len(processes)}.log", arguments, environment, fresh))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


@pytest.fixture(scope="module")
def workers(tmp_path_factory, deep_folder):
    workers = Workers(tmp_path_factory.mktemp("workers"), deep_folder)
    yield workers
    workers.kill()


@pytest.fixture(scope="session")
def record():
    return lambda name: json.loads((Path(__file__).parent / "records" / f"{name}.json").read_text())
