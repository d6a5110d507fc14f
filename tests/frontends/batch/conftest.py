import sys
from contextlib import nullcontext
from functools import cache

import pytest

from jaxbatch import LLM
from jaxbatch.frontends.batch import command
from jaxbatch.frontends.cli import main
from tests.frontends.batch import files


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
    return cache(lambda options: LLM(**dict(options)))


@pytest.fixture
def llm(engines, model):
    return engines(frozenset((files.SMALL | {"model": str(model)}).items()))


@pytest.fixture
def batch(monkeypatch, capsys, engines, model, source, output):
    """Writes any `rows`, and runs the job. `batch.loads` counts the engines asked for."""

    def load(**options):
        run.loads += 1
        return nullcontext(engines(frozenset(options.items())))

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
