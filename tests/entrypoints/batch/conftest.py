import sys
from contextlib import nullcontext

import pytest

from jaxbatch import LLM
from jaxbatch.config import EngineConfig
from jaxbatch.entrypoints.batch import command
from jaxbatch.entrypoints.cli import main
from tests.entrypoints.batch import files
from tests.support.fake_runner import fake_runners


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return files.write_model(tmp_path_factory.mktemp("letters"))


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture(scope="session")
def engines():
    """One over a `FakeRunner` for each config, however its options are spelt."""
    made = {}

    def engine(options):
        if (key := repr(EngineConfig(**options))) not in made:
            with fake_runners():
                made[key] = LLM(**options)
        return made[key]

    return engine


@pytest.fixture
def llm(engines, model):
    return engines(files.SMALL | {"model": model})


@pytest.fixture
def batch(monkeypatch, capsys, engines, model, source, output):
    """Writes any `rows`, and runs the job. `batch.loads` counts the engines asked for."""

    def load(**options):
        run.loads += 1
        return nullcontext(engines(options))

    def run(rows=None, **options):
        if rows is not None:
            source.write_bytes(files.jsonl(rows).encode())
        options = {"input": source, "output": output, "model": model} | files.SMALL | options
        monkeypatch.setattr(sys, "argv", ["jaxbatch", "batch", *files.flags_of(options)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, capsys.readouterr().err

    run.loads = 0
    monkeypatch.setattr(command, "LLM", load)
    return run
