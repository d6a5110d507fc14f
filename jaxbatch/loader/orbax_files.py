"""Reads the weights that `jaxbatch convert` wrote.

Orbax restores whole arrays, in all processes at once. Its arrays are Zarr, so TensorStore can
instead read any part of one, in one process alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jaxbatch.errors import InputError
from jaxbatch.loader.stored_weights import TYPE_NAMES, StoredWeights, refuse_non_finite
from jaxbatch.loader.weights import Part


def array_spec(folder: Path) -> dict[str, Any]:
    """How TensorStore opens a tensor. By default it reads a missing chunk as zeros."""
    return {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": f"{folder.resolve()}/"},
        "fill_missing_data_reads": False,
        "store_data_equal_to_fill_value": True,
    }


class Converted(StoredWeights):
    """A folder for each tensor. A chunk's checksum is verified whenever it is read."""

    def __init__(self, folders: list[Path]) -> None:
        import tensorstore as ts

        context = ts.Context()
        opening = [ts.open(array_spec(folder), read=True, context=context) for folder in folders]
        self._arrays: dict[str, tuple[Path, ts.TensorStore]] = {}
        headers = {}
        for folder, future in zip(folders, opening):
            with _reading(folder):
                array = future.result()
            self._arrays[folder.name] = folder, array
            headers[folder.name] = array.shape, TYPE_NAMES.get(array.dtype.name, array.dtype.name)
        super().__init__(headers)

    def _read(self, name: str, part: Part = ()) -> np.ndarray:
        folder, array = self._arrays[name]
        wanted = array[part]
        with _reading(folder):
            values = wanted.read().result()
        return refuse_non_finite(name, values)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(
            f"{folder} is corrupt or unreadable ({reason(error)}): copy or convert the model again"
        ) from None


def reason(error: Exception) -> str:
    """TensorStore's message, without the spec and the source lines that it appends."""
    return str(error).split(" [source locations=")[0].split(" [tensorstore_spec=")[0]
