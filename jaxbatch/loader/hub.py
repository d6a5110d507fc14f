"""A repository of the Hugging Face hub, held at one commit."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jaxbatch.config import EngineConfig
from jaxbatch.errors import InputError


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

    def download(self, needed: list[str], optional: list[str] | None = None) -> Path:
        """The folder with the files that match. Offline, the cache may lack the `optional` ones."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import LocalEntryNotFoundError

        try:
            return Path(
                snapshot_download(
                    self.name,
                    revision=self.revision,
                    allow_patterns=needed + (optional or []),
                    **self.options,
                )
            )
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
