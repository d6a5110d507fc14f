"""Reads weights from safetensors files."""

import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from jaxbatch.errors import InputError
from jaxbatch.loader.folder import ModelFolder
from jaxbatch.loader.spellings import Header
from jaxbatch.loader.stored_weights import READABLE_TYPES, StoredWeights, refuse_non_finite
from jaxbatch.loader.weights import Part


class Checkpoint(StoredWeights):
    """Only the files' headers are read until a tensor is asked for."""

    def __init__(self, folder: ModelFolder, on_demand: bool = False) -> None:
        """`on_demand`: a file on the hub is downloaded only if one of its tensors is read."""
        self._folder = folder
        self.headers: dict[str, Header] = {}
        self._places: dict[str, tuple[Path, int]] = {}  # a tensor's file, and its offset there
        self._absent: dict[str, str] = {}  # a tensor's file, if that is still on the hub
        needed = []
        for file in folder.weight_names():
            absent = on_demand and folder.repo and not (folder.path / file).exists()
            if not (headers := absent and folder.repo and folder.repo.tensor_headers(file)):
                needed.append(file)
                continue
            self.headers |= {name: (tuple(shape), kind) for name, (shape, kind) in headers.items()}
            self._absent |= dict.fromkeys(headers, file)
        for path in folder.weight_files(needed):
            self._open(path)
        super().__init__(self.headers)

    def _open(self, file: Path) -> None:
        try:
            safe_open(file, "numpy")  # validates the header against the file's size
            with file.open("rb") as stream:
                header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
                start = stream.tell()
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"{file} is truncated or corrupt ({error}): download or copy it again"
            ) from None
        header.pop("__metadata__", None)
        for name, found in header.items():
            self.headers[name] = tuple(found["shape"]), found["dtype"]
            self._places[name] = file, start + found["data_offsets"][0]

    def _read(self, name: str, part: Part = ()) -> np.ndarray:
        if name not in self._places:
            self._open(*self._folder.weight_files([self._absent[name]]))
        # safetensors cannot give NumPy FP8, and would parse a long header for every expert.
        # Mapped each time, so that the file does not stay in the process's memory.
        (file, offset), (shape, dtype) = self._places[name], self.headers[name]
        array = np.array(np.memmap(file, READABLE_TYPES[dtype], "r", offset, shape)[part])
        return refuse_non_finite(name, array)
