"""`quantization="fp8"`, against the same rounding in NumPy."""

import ml_dtypes
import numpy as np
import pytest

from jaxbatch import LLM, load_model
from tests.conftest import TINY_OPTIONS
from tests.loader.test_convert import convert
from tests.loader.test_quantized import logprobs, logprobs_of, plain_logprobs
from tests.support.helpers import mesh
from tests.support.tiny_models import read_checkpoint, write_checkpoint, write_model, write_trained

FP8 = {"quantization": "fp8"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Two shards cut the experts' 300 inputs within their second block."""
    folder = tmp_path_factory.mktemp("source")
    return write_model(folder, "mixtral", intermediate_size=300, num_local_experts=3)


def rounded_logprobs(source, folder):
    config, tensors = read_checkpoint(source)
    for key, matrix in tensors.items():
        if matrix.ndim == 2 and "layers" in key and not key.endswith(".gate.weight"):
            tensors[key] = matrix = matrix.astype(np.float32)
            for row, column in np.ndindex(*(-(-size // 128) for size in matrix.shape)):
                block = matrix[128 * row :, 128 * column :][:128, :128]
                scale = np.float32(2 ** np.ceil(np.log2(np.abs(block).max() / 448)))
                block[...] = (block / scale).astype(ml_dtypes.float8_e4m3fn).astype("f4") * scale
    return plain_logprobs(load_model(write_checkpoint(folder, config, tensors)))


def test_it_rounds_each_block_once_and_so_does_every_update(source, tmp_path):
    trained = write_trained(source, tmp_path / "trained")
    before, after = (rounded_logprobs(f, tmp_path / f"{f.name}-fp8") for f in (source, trained))
    assert np.abs(before - plain_logprobs(load_model(source))).max() > 0.01
    with LLM(source, **TINY_OPTIONS | FP8 | mesh(1, 2)) as llm:
        np.testing.assert_allclose(logprobs_of(llm), before, atol=1e-4)
        compilations = llm.stats()["compilations"]
        for weights in (trained, read_checkpoint(trained)[1]):  # a worker's test gives a module
            llm.update_weights(source)
            llm.update_weights(weights)
            np.testing.assert_allclose(logprobs_of(llm), after, atol=1e-4)
        assert llm.stats()["compilations"] == compilations


def test_converting_stores_what_the_engine_would_make(source, tmp_path):
    converted = convert(source, tmp_path / "converted", **FP8)
    expected = rounded_logprobs(source, tmp_path / "rounded")
    np.testing.assert_allclose(logprobs(converted, **mesh(1, 2)), expected, atol=1e-4)


def test_a_worker_quantizes_its_layers_and_takes_updates(source, workers, tmp_path):
    trained = write_trained(source, tmp_path / "trained")
    with LLM(
        source, workers=[workers.in_thread(model=source).address], **TINY_OPTIONS | FP8
    ) as llm:
        for folder in (source, trained):
            expected = rounded_logprobs(folder, tmp_path / "rounded")
            np.testing.assert_allclose(logprobs_of(llm), expected, atol=1e-4)
            llm.update_weights(load_model(trained))
