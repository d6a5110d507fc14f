"""Finds a model's files, on disk or on the Hugging Face hub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxbatch.errors import InputError

_SMALL_FILES = [
    "added_tokens.json",
    "chat_template.*",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors.index.json",
    "special_tokens_map.json",
    "tokenizer*",
    "vocab.json",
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
