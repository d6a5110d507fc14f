import json
import shutil

import pytest
from huggingface_hub import constants, snapshot_download

from jaxbatch import LLM, InputError, load_model
from tests.conftest import TINY_OPTIONS
from tests.loader.hub import NAME, Hub
from tests.support import tiny_families, tiny_models
from tests.support.helpers import greedy, run, tokens_of


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        yield hub
        hub.shutdown()


def tokens(model=NAME, **options):
    with LLM(model, **TINY_OPTIONS | options) as llm:
        return tokens_of(run(llm, [[3, 4]], greedy(6)))


def test_a_branch_that_moves_during_the_load_mixes_nothing(hub, tiny_folder, tmp_path):
    newer = tiny_models.write_trained(old := tiny_folder("llama"), tmp_path / "newer")
    hub.push(old)
    hub.after_download = lambda name: hub.push(newer)
    assert tokens() == tokens(old)
    assert tokens() == tokens(newer) != tokens(old)


def test_a_mirror_may_list_a_commit_that_it_no_longer_has(hub, tiny_folder):
    hub.push(tiny_folder("llama"))
    hub.stale = "0" * 40
    assert tokens() == tokens(tiny_folder("llama"))


def test_files_go_to_the_download_dir(hub, spelt_folder, tmp_path):
    hub.push(spelt_folder)
    assert tokens(download_dir=tmp_path / "own", skip_tokenizer_init=False) == tokens(spelt_folder)
    assert len(list(tmp_path.glob("own/*/snapshots/*/model.safetensors"))) == 1
    assert not (tmp_path / "cache").exists()


def test_offline_a_cache_needs_only_the_files_that_count(hub, spelt_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(spelt_folder, tmp_path / "repository")
    needed = [file.name for file in folder.iterdir()]
    for name in ("README.md", "merges.txt", "tokenizer.model"):
        (folder / name).write_text("unused")
    hub.push(folder)
    snapshot_download(NAME, allow_patterns=needed)  # as transformers leaves it
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert tokens(skip_tokenizer_init=False) == tokens(spelt_folder)


def test_a_quantisation_beside_the_config_is_refused_before_any_weight(hub, tmp_path):
    folder = tiny_models.write_model(tmp_path / "repository", "llama")
    declared = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "W4A8_AWQ"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(declared))
    hub.push(folder)
    with pytest.raises(InputError, match=r"hf_quant_config\.json has quant_algo='W4A8_AWQ'"):
        tokens()
    assert sorted(hub.downloads) == ["config.json", "hf_quant_config.json"]


@pytest.mark.parametrize("name", ["gemma3", "mistral3", "qwen3_5"])
def test_a_shard_of_other_towers_is_not_downloaded(hub, tmp_path, name):
    folder = tiny_families.write_model(tmp_path / "repository", name)
    tensors = tiny_models.read_checkpoint(folder)[1]
    (folder / "model.safetensors").unlink()
    is_text = {key: any(w in key for w in ("language", "lm_head", "mtp")) for key in tensors}
    files = {key: f"{'text' if own else 'towers'}.safetensors" for key, own in is_text.items()}
    assert len(set(files.values())) == 2
    for file in set(files.values()):
        tiny_models.save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    hub.push(folder)
    load_model(NAME)
    assert [file for file in hub.downloads if file.endswith("tensors")] == ["text.safetensors"]


def test_each_host_downloads_only_the_shards_of_its_layers(hub, workers, deep_folder, tmp_path):
    config, tensors = tiny_models.read_checkpoint(deep_folder)
    folder = tiny_models.write_checkpoint(tmp_path / "repository", config, {})
    (folder / "model.safetensors").unlink()
    files = {
        name: f"{name.split('.')[2] if 'layers' in name else 'ends'}.safetensors"
        for name in tensors
    }
    for file in set(files.values()):
        tiny_models.save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    hub.push(folder)
    elsewhere = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "worker"), "HF_HUB_OFFLINE": "0"}
    worker = workers.start(model=NAME, environment=elsewhere)
    assert tokens(workers=[worker.address], layers_per_host=[3, 2]) == tokens(deep_folder)
    for cache, layers in (("cache", "012"), ("worker/hub", "34")):
        held = tmp_path.glob(f"{cache}/*/snapshots/*/?.safetensors")
        assert sorted(file.stem for file in held) == list(layers)
