import pytest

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
