import json
import os
import resource
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import psutil
import pytest
from safetensors.numpy import load_file

from jaxbatch import LLM, InputError
from jaxbatch.config import EngineConfig
from jaxbatch.loader import convert as converting
from jaxbatch.loader.convert import staged
from jaxbatch.loader.orbax_files import Converted
from jaxbatch.loader.safetensors_files import Checkpoint
from jaxbatch.loader.source import ModelSource
from jaxbatch.loader.weights import stored_tensors
from tests.conftest import TINY_OPTIONS
from tests.support.helpers import greedy, run, tokens_of
from tests.support.tiny_models import CONFIGS, write_model

# Written by the first release of the format, from the model below. Never write it again.
FORMAT_1 = Path(__file__).parent / "format_1"
FORMAT_1_SIZES = {
    "hidden_size": 8,
    "intermediate_size": 260,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
}
UP = "model.layers.0.mlp.up_proj.weight"


def convert(model, output, **options):
    config = EngineConfig(model=model, **{"skip_tokenizer_init": True} | options)
    converting.convert_model(config, output, check_tokenizer=lambda folder: None)
    return output


def opened(model, seed=None):
    source = ModelSource.open(str(model))
    described = source.describe(jnp.dtype("float32"))
    return {t.name: t for t in stored_tensors(described)}, source.weights(described, seed)


def read_all(model, seed=None):
    """In the layout of a Hugging Face checkpoint."""
    tensors, weights = opened(model, seed)
    arrays = {name: weights.read(t, t.whole) for name, t in tensors.items()}
    assert all(weights.dtype(tensors[name]) == array.dtype for name, array in arrays.items())
    return {name: a.T if tensors[name].transposed else a for name, a in arrays.items()}


def safetensors_of(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "copy")


@pytest.mark.parametrize("name", CONFIGS)
def test_every_tensor_keeps_its_bits_for_the_engine_and_for_plain_orbax(
    tiny_folder, tmp_path, name
):
    output, expected = convert(tiny_folder(name), tmp_path), safetensors_of(tiny_folder(name))
    assert_same(read_all(output), expected)
    assert_same(ocp.StandardCheckpointer().restore(output / "orbax"), expected)


def test_plain_orbax_restores_into_a_sharding(tiny_folder, tmp_path):
    expected = safetensors_of(tiny_folder("llama"))
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P("x"))
    target = {
        k: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding) for k, v in expected.items()
    }
    output = convert(tiny_folder("llama"), tmp_path)
    restored = ocp.StandardCheckpointer().restore(output / "orbax", target)
    assert restored[UP].sharding == sharding
    assert_same(jax.device_get(restored), expected)


def test_format_1_still_gives_the_weights_and_tokens_of_its_source(tmp_path):
    source = write_model(tmp_path, "qwen2", **FORMAT_1_SIZES)
    assert_same(read_all(FORMAT_1), safetensors_of(source))
    found, expected = (
        tokens_of(run(LLM(model, **TINY_OPTIONS), [[3]], greedy(8))) for model in (FORMAT_1, source)
    )
    assert found == expected


def test_a_converted_folder_converts_again_and_dtype_casts(tmp_path):
    output = convert(FORMAT_1, tmp_path, dtype="float32")
    assert_same(read_all(output), {k: v.astype(np.float32) for k, v in read_all(FORMAT_1).items()})
    assert "float32" in str(ModelSource.open(str(output)).config.dtype)


def test_dummy_weights_are_stored_as_the_engine_would_make_them(tmp_path):
    (write_model(source := tmp_path / "source", "llama") / "model.safetensors").unlink()
    output = convert(source, tmp_path / "output", load_format="dummy", seed=5)
    assert_same(read_all(output), read_all(source, seed=5))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("mistral", {"rope_theta": 7.0, "sliding_window": 5}),
        ("mistral", {"rope_scaling": {"type": "yarn", "factor": 2.0}}),
        ("mistral", {"rope_scaling": None}),
        ("llama3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("qwen2", {"max_position_embeddings": 64}),
    ],
)
def test_overrides_are_stored(tiny_folder, tmp_path, name, overrides):
    convert(tiny_folder(name), tmp_path, hf_overrides=overrides)
    expected = ModelSource.open(str(tiny_folder(name)), overrides=overrides).config
    assert ModelSource.open(str(tmp_path)).config.to_dict() == expected.to_dict()


def test_small_files_are_copied_through_links(tmp_path):
    source, blob = write_model(tmp_path / "source", "llama"), tmp_path / "blob"
    blob.write_text("{}")
    names = ["generation_config.json", "tokenizer.json", "additional_chat_templates/tools.jinja"]
    (source / "additional_chat_templates").mkdir()
    for name in names:
        (source / name).symlink_to(blob)
    output = convert(source, tmp_path / "output", skip_tokenizer_init=False)
    blob.unlink()
    assert [(output / name).read_text() for name in names] == ["{}"] * 3
    assert not (convert(output, tmp_path / "bare") / "tokenizer.json").exists()


def test_tensors_are_written_in_bands_and_read_in_parts(tmp_path, monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 1031, "num_hidden_layers": 1}
    source = write_model(tmp_path / "source", "llama", **sizes)
    read, largest = Checkpoint.read, []

    def watched(*arguments):
        largest.append((array := read(*arguments)).nbytes)
        return array

    monkeypatch.setattr(Checkpoint, "read", watched)
    monkeypatch.setattr(converting, "_FILE_BYTES", 2**20)
    output, expected = convert(source, tmp_path / "output"), safetensors_of(source)
    assert max(largest) <= 2**20 < expected[UP].nbytes
    assert_same(read_all(output), expected)

    tensors, weights = opened(output)
    for part in [np.s_[0:1024, 400:600], np.s_[256:512, 0:1031], np.s_[1000:1001, 1030:1031]]:
        before = psutil.Process().io_counters().read_chars if psutil.LINUX else 0
        np.testing.assert_array_equal(weights.read(tensors[UP], part), expected[UP].T[part])
        if psutil.LINUX:
            assert psutil.Process().io_counters().read_chars - before < expected[UP].nbytes / 2


def test_a_converted_model_on_the_hub_downloads_its_weights_last(tmp_path, monkeypatch):
    def download(name, revision, allow_patterns):
        if "orbax/*" in allow_patterns:
            shutil.copytree(FORMAT_1 / "orbax", tmp_path / "orbax")
        for file in FORMAT_1.iterdir():
            if file.name in allow_patterns:
                shutil.copy(file, tmp_path)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    ModelSource.open("owner/model")
    assert not (tmp_path / "orbax").exists()
    assert_same(read_all("owner/model"), read_all(FORMAT_1))


@pytest.mark.parametrize(
    ("marker", "named"),
    [
        (None, r"jaxbatch\.json is missing"),
        ("", r"cannot read .*jaxbatch\.json"),
        ('{"format_version": 2}', "format version 2.*upgrade"),
        ('{"format_version": "1"}', r"jaxbatch\.json is corrupt"),
        ('{"format_version": 1, "files": {}}', r"jaxbatch\.json is corrupt"),
    ],
)
def test_a_bad_marker_is_refused_before_the_config_is_read(copy, marker, named):
    (copy / "config.json").write_text(json.dumps({"model_type": "of the future"}))
    (copy / "jaxbatch.json").unlink()
    if marker is not None:
        (copy / "jaxbatch.json").write_text(marker)
    with pytest.raises(InputError, match=named):
        LLM(copy, **TINY_OPTIONS)


@pytest.mark.parametrize("name", ["c/0/0", "zarr.json"])
@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (None, "is missing"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: bytes(len(data)), "is corrupt"),
        (lambda data: bytes([data[0] ^ 1]) + data[1:], "is corrupt"),
    ],
)
def test_damaged_data_is_refused_by_name(copy, name, damage, named):
    file = copy / "orbax" / UP / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(InputError, match=f"{UP}.* {named}"):
        LLM(copy, **TINY_OPTIONS)


def test_data_that_vanishes_after_the_check_is_not_read_as_zeros(copy):
    tensors, weights = opened(copy)
    (copy / "orbax" / UP / "c/0/0").unlink()
    with pytest.raises(InputError, match=UP):
        weights.read(tensors[UP], tensors[UP].whole)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"num_hidden_layers": 2}, r"lacks model\.layers\.1"),
        ({"intermediate_size": 100}, r"\(8, 260\).*\(8, 100\)"),
        ({"tie_word_embeddings": True}, r"ties lm_head\.weight"),
    ],
)
def test_tensors_that_do_not_match_the_config_are_refused(tmp_path, change, named):
    with pytest.raises(InputError, match=named):
        LLM(FORMAT_1, hf_overrides=change, **TINY_OPTIONS)
    with pytest.raises(InputError, match=named):
        convert(FORMAT_1, tmp_path / "output", hf_overrides=change)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("output", [".", "kept"])
def test_an_existing_output_is_left_alone(tmp_path, output):
    (tmp_path / "kept").write_text("mine")
    with pytest.raises(InputError, match="not an empty folder"):
        convert(FORMAT_1, tmp_path / output)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_an_output_that_appears_meanwhile_is_left_alone(tmp_path):
    with pytest.raises(InputError, match="cannot write"), staged(tmp_path / "output"):
        write_model(tmp_path / "output", "llama")
    assert os.listdir(tmp_path) == ["output"]
    assert (tmp_path / "output/model.safetensors").exists()


def test_a_second_conversion_does_not_disturb_the_first(tmp_path):
    with staged(tmp_path / "output") as folder:
        (folder / "first").touch()
        with pytest.raises(InputError, match="another conversion"):
            convert(FORMAT_1, tmp_path / "output")
    assert os.listdir(tmp_path / "output") == ["first"]


def test_a_failed_write_leaves_nothing(tiny_folder, tmp_path):
    source, limits = tiny_folder("llama"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # less than the embedding
    try:
        with pytest.raises(InputError, match=r"cannot write .*File too large"):
            convert(source, tmp_path / "output")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == []


def test_ctrl_c_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Converted, "read", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert(FORMAT_1, tmp_path / "output")
    assert os.listdir(tmp_path) == []
