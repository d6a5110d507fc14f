import pytest


@pytest.fixture(scope="module")
def plain(workers):
    return workers.start().address


@pytest.fixture(scope="module")
def meshed(workers):
    return workers.start("--pipeline-parallel-size", 2, "--tensor-parallel-size", 2).address
