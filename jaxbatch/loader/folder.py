"""Finds a model's files, on disk or on the Hugging Face hub."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jaxbatch.config import EngineConfig
from jaxbatch.errors import InputError

# What `jaxbatch convert` writes. Released folders must stay readable: see docs/models.md.
FORMAT_VERSION = 1
MARKER = "jaxbatch.json"
ORBAX = "orbax"
PARTIAL = ".jaxbatch-partial"  # ends the folder's name until it is complete

TOKENIZER_FILES = [
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.*",
    "merges.txt",
    "special_tokens_map.json",
    "tekken.json",
    "tiktoken.model",
    "tokenizer*",
    "vocab.json",
]
QUANTIZATION_FILES = ["hf_quant_config.json", "quant_config.json", "quantize_config.json"]
# If a repository has these, they decide the results. Offline, other files may be missing.
_NEEDED_BY_TOKENIZER = ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"]
_NEEDED_BY_MODEL = [
    *QUANTIZATION_FILES,
    MARKER,
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
]
_TOWER = re.compile(
    r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\."
)


def is_tower(name: str) -> bool:
    """Whether a tensor of a multimodal checkpoint serves only images or sound."""
    return bool(_TOWER.match(name))


def hub_options(config: EngineConfig) -> dict[str, Any]:
    token = config.hf_token and config.hf_token.get_secret_value()
    options = {"cache_dir": config.download_dir, "token": token}
    return {name: value for name, value in options.items() if value}


@dataclass(frozen=True)
class HubRepo:
    name: str
    revision: str | None
    options: dict[str, Any] = field(repr=False)  # from `hub_options`

    @property
    def commit(self) -> str | None:
        return self.revision if re.fullmatch("[0-9a-f]{40}", self.revision or "") else None

    def pinned(self, snapshot: Path) -> "HubRepo":
        """At the commit of a folder from `download`, so that a branch that moves mixes nothing."""
        pinned = replace(self, revision=snapshot.name)
        return pinned if pinned.commit else self

    def resolved(self) -> "HubRepo":
        """At the commit that config.json comes from, as in transformers. A caching mirror can list
        a branch at an older commit, whose files it no longer has."""
        from huggingface_hub import hf_hub_download

        with suppress(Exception):  # a tokenizer has no such file, and `download` reports the rest
            file = hf_hub_download(self.name, "config.json", revision=self.revision, **self.options)
            return self.pinned(Path(file).parent)
        return self

    def download(self, needed: list[str], optional: list[str] | None = None) -> Path:
        """The folder with the files that match. Offline, the cache may lack the `optional` ones."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import LocalEntryNotFoundError

        options: dict[str, Any] = self.options | {"allow_patterns": needed + (optional or [])}
        try:
            return Path(snapshot_download(self.name, revision=self.revision, **options))
        except Exception as error:  # the hub's client raises its HTTP library's types too
            if optional and isinstance(error, LocalEntryNotFoundError):
                return self.download(needed)
            raise InputError(
                f"{self.name!r} is not a folder, and it could not be fetched from the hub: {error}"
            ) from error

    def tensor_headers(self, file: str) -> dict[str, tuple[list[int], str]] | None:
        """The shape and type of each tensor in a safetensors file, without downloading it.

        They are kept for runs offline. None if the hub cannot tell.
        """
        from huggingface_hub import HfApi, cached_assets_path

        if self.commit is None:
            return None
        with suppress(Exception):
            folder = cached_assets_path("jaxbatch", self.name, self.commit)
            kept = folder / f"{Path(file).name}.json"
            with suppress(OSError, ValueError):
                return json.loads(kept.read_bytes())
            found = HfApi(token=self.options.get("token")).parse_safetensors_file_metadata(
                self.name, file, revision=self.commit
            )
            headers = {name: (info.shape, str(info.dtype)) for name, info in found.tensors.items()}
            kept.write_text(json.dumps(headers))
            return headers
        return None


@dataclass(frozen=True)
class ModelFolder:
    """Weights are downloaded last, so that a model that will be refused is refused quickly."""

    path: Path
    repo: HubRepo | None = None

    @classmethod
    def open(
        cls,
        name: str,
        revision: str | None = None,
        hub_options: dict[str, Any] | None = None,
        needed: list[str] = _NEEDED_BY_MODEL,
    ) -> "ModelFolder":
        path = Path(name).expanduser()
        if os.path.isdir(path):
            if path.resolve().name.endswith(PARTIAL):
                raise InputError(f"{path} is an unfinished conversion: run jaxbatch convert again")
            return cls(path)
        if os.path.exists(path) or name.startswith(("/", ".", "~")):
            raise InputError(f"{name!r} is not a folder: give a model's folder or hub name")
        repo = HubRepo(name, revision, hub_options or {}).resolved()
        path = repo.download(needed, optional=TOKENIZER_FILES)
        return cls(path, repo.pinned(path))

    @property
    def commit(self) -> str | None:
        return self.repo.commit if self.repo else None

    def tokenizer_path(self, config: EngineConfig) -> Path:
        """The folder of the tokenizer that goes with this model."""
        if config.tokenizer not in (None, config.model) or config.tokenizer_revision:
            name, revision = config.tokenizer or config.model, config.tokenizer_revision
            return self.open(name, revision, hub_options(config), _NEEDED_BY_TOKENIZER).path
        if self.repo and not all((self.path / name).exists() for name in _NEEDED_BY_TOKENIZER):
            self.repo.download(_NEEDED_BY_TOKENIZER)  # raises if an offline cache lacks one
        return self.path

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            values = json.loads((self.path / name).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {self.path / name}: {error}") from None
        if not isinstance(values, dict):
            raise InputError(f"{self.path / name} must hold a JSON object")
        return values

    def read_if_any(self, name: str) -> dict[str, Any]:
        return self.read_json(name) if (self.path / name).exists() else {}

    def converted_sizes(self) -> dict[str, int] | None:
        """The bytes in each file of a converted model's weights. None for any other model."""
        marker, remedy = self.path / MARKER, "copy or convert the model again"
        if not os.path.lexists(marker):
            if (self.path / ORBAX).is_dir() and not any(self.path.glob("model.safetensors*")):
                raise InputError(f"{marker} is missing, so the folder is incomplete: {remedy}")
            return None
        values = self.read_json(MARKER)
        version, sizes = values.get("format_version"), values.get("files")
        if type(version) is not int or version < 1:
            raise InputError(f"{marker} is corrupt (format_version={version!r}): {remedy}")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this jaxbatch reads up to "
                f"{FORMAT_VERSION}: upgrade jaxbatch, or convert the original model again"
            )
        if not isinstance(sizes, dict) or {type(size) for size in sizes.values()} != {int}:
            raise InputError(f"{marker} is corrupt (it lists no sizes of files): {remedy}")
        return sizes

    def converted_arrays(self) -> list[Path] | None:
        """A converted model's folder for each tensor, once all their files are seen to be whole."""
        if (sizes := self.converted_sizes()) is None:
            return None
        path = self.path
        if self.repo and not all((path / name).exists() for name in sizes):
            path = self.repo.download([f"{ORBAX}/*"])
        for name, size in sizes.items():
            if not os.path.isfile(file := path / name):
                raise InputError(f"{file} is missing: copy or convert the model again")
            if (found := file.stat().st_size) != size:
                raise InputError(
                    f"{file} is truncated or corrupt ({found} bytes, not {size}): "
                    "copy or convert the model again"
                )
        return [(path / name).parent for name in sizes if name.endswith("/zarr.json")]

    def weight_names(self) -> list[str]:
        """The names of the safetensors files that hold the text model."""
        whole, index = "model.safetensors", "model.safetensors.index.json"
        if (self.path / whole).exists() or not (self.path / index).exists():
            return [whole]
        files = self.read_json(index).get("weight_map")
        if not isinstance(files, dict):
            raise InputError(f"{self.path / index} has no weight_map")
        return sorted({str(file) for name, file in files.items() if not is_tower(name)})

    def weight_files(self, names: list[str] | None = None) -> list[Path]:
        """The paths of these safetensors files, or of all, after downloading missing ones."""
        path, names = self.path, self.weight_names() if names is None else names
        if self.repo and not all((path / name).exists() for name in names):
            path = self.repo.download(names)
        for name in names:
            if not (path / name).is_file():
                raise InputError(f"{path / name} is missing; weights must be in safetensors files")
        return [path / name for name in names]
