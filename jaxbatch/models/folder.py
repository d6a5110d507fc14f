"""Finds a model's files, on disk or on the Hugging Face hub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
    "tokenizer*",
    "vocab.json",
]
_SMALL_FILES = [
    *TOKENIZER_FILES,
    MARKER,
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
]


@dataclass(frozen=True)
class ModelFolder:
    """Weights are downloaded last, so that a model that will be refused is refused quickly."""

    path: Path
    hub_name: str | None = None
    revision: str | None = None

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> "ModelFolder":
        path = Path(model).expanduser()
        if os.path.isdir(path):
            if path.resolve().name.endswith(PARTIAL):
                raise InputError(f"{path} is an unfinished conversion: run jaxbatch convert again")
            return cls(path)
        if os.path.exists(path) or model.startswith(("/", ".", "~")):
            raise InputError(f"model={model!r} is not a folder: give a model's folder or hub name")
        return cls(_download(model, revision, _SMALL_FILES), model, revision)

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            values = json.loads((self.path / name).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {self.path / name}: {error}") from None
        if not isinstance(values, dict):
            raise InputError(f"{self.path / name} must hold a JSON object")
        return values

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
        if self.hub_name and not all((path / name).exists() for name in sizes):
            path = _download(self.hub_name, self.revision, [f"{ORBAX}/*"])
        for name, size in sizes.items():
            if not os.path.isfile(file := path / name):
                raise InputError(f"{file} is missing: copy or convert the model again")
            if (found := file.stat().st_size) != size:
                raise InputError(
                    f"{file} is truncated or corrupt ({found} bytes, not {size}): "
                    "copy or convert the model again"
                )
        return [(path / name).parent for name in sizes if name.endswith("/zarr.json")]

    def weight_files(self) -> list[Path]:
        names, index = ["model.safetensors"], "model.safetensors.index.json"
        if (self.path / index).exists() and not (self.path / names[0]).exists():
            files = self.read_json(index).get("weight_map")
            if not isinstance(files, dict):
                raise InputError(f"{self.path / index} has no weight_map")
            names = sorted(set(map(str, files.values())))
        path = self.path
        if self.hub_name and not all((path / name).exists() for name in names):
            path = _download(self.hub_name, self.revision, names)
        for name in names:
            if not (path / name).is_file():
                raise InputError(f"{path / name} is missing; weights must be in safetensors files")
        return [path / name for name in names]


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises its HTTP library's types too
        raise InputError(
            f"model={name!r} is not a folder, and it could not be fetched from the hub: {error}"
        ) from error
