import json
import os
from functools import cache
from pathlib import Path

import jax
import pytest

from jaxbatch import LLM
from jaxbatch.scheduler import turns
from tests import tiny_glm, tiny_models
from tests.helpers import mesh, run
from tests.processes import Process, Workers
from tests.traffic import PARAMS, PROMPTS

# An engine in one test must not take the whole card from the next.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)

TINY_OPTIONS = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 8,
    "page_size": 4,
    "num_pages": 256,
}


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    """Tests share programs with each other, and not with the user or an earlier run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", folder := str(tmp_path_factory.mktemp("cache")))
        jax.config.update("jax_compilation_cache_dir", folder)
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return cache(lambda name: tiny_models.write_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def make_llm(tiny_folder):
    return lambda name="llama", **options: LLM(tiny_folder(name), **TINY_OPTIONS | options)


@pytest.fixture(scope="session")
def llm(make_llm):
    """The tiny Llama, for tests that leave nothing open."""
    return make_llm()


@pytest.fixture(scope="session")
def deep_folder(tmp_path_factory):
    return tiny_models.write_model(tmp_path_factory.mktemp("deep"), "qwen2", **tiny_models.DEEP)


@pytest.fixture(scope="session")
def glm_folder(tmp_path_factory):
    return tiny_glm.write_model(tmp_path_factory.mktemp("glm"))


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
    return LLM(tiny_models.SMOL, dtype="float32", max_num_batched_tokens=48, num_pages=64)


@pytest.fixture
def short_turns(monkeypatch):
    """So that short outputs go to host memory and back."""
    monkeypatch.setattr(turns, "TURN_TOKENS", 4)


@pytest.fixture
def start(tmp_path):
    """Starts Python with these arguments."""
    processes = []

    def start(arguments, environment=None):
        processes.append(Process(tmp_path / f"{len(processes)}.log", arguments, environment))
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
