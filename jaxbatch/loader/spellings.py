"""The ways in which checkpoints spell experts and scales, read as one."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxbatch.errors import InputError
from jaxbatch.loader.folder import is_tower
from jaxbatch.models import mixtral

Header = tuple[tuple[int, ...], str]  # a tensor's shape and type

# transformers' own modules, which `save_pretrained(save_original_format=False)` writes as they are,
# and gpt-oss' MXFP4.
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_scale_inv|_blocks|_scales)?")
_SUFFIXES = {"_scale_inv": "_scale_inv", "_scales": "_scale"}
_KV_SCALE = re.compile(r"\b([kv])_proj\.(\1|output)_scale$")
_MIXTRAL = {theirs: ours for ours, theirs in mixtral.NAMES.items()}


class Entry(NamedTuple):
    """A tensor of the files, or one matrix [outputs, inputs] within a tensor of all experts."""

    name: str  # in the files
    shape: tuple[int, ...]
    dtype: str
    expert: int | None = None
    first_row: int = 0
    row_step: int = 1  # 2 if the rows of the gate and of the up-projection alternate
    transposed: bool = False  # the files' tensor is [experts, inputs, outputs]

    def read(self, read: Callable[..., Any], part: tuple[slice, ...]) -> Any:
        """A part of this entry. `read` takes the name and a part of the files' tensor."""
        if self.expert is None:
            return read(self.name, part)
        start, stop = (
            self.first_row + row * self.row_step for row in (part[0].start, part[0].stop)
        )
        expert, rows = slice(self.expert, self.expert + 1), slice(start, stop, self.row_step)
        if self.transposed:
            return read(self.name, (expert, part[1], rows))[0].T
        if self.name.endswith("_blocks"):  # each row is [blocks, bytes]
            return read(self.name, (expert, rows)).reshape(-1, self.shape[1])[:, part[1]]
        return read(self.name, (expert, rows, part[1]))[0]


def plain_name(name: str) -> str:
    """A name that is the same for all spellings of a tensor."""
    words = (word for word in name.split(".") if word not in ("language_model", "forget_gate"))
    name = ".".join(_MIXTRAL.get(word, word) for word in words)
    if "_scale" not in name:
        return name
    return _KV_SCALE.sub(r"\1_scale", name).removesuffix("_inv")


def entries(headers: dict[str, Header]) -> dict[str, Entry]:
    """The text model's tensors by their plain names, with fused experts taken apart."""
    found: dict[str, Entry] = {}
    for name, header in headers.items():
        if is_tower(name):
            continue
        for key, entry in _unfuse(Entry(name, *header), headers).items():
            if (other := found.setdefault(plain_name(key), entry)) is not entry:
                raise InputError(f"the checkpoint holds a weight twice: {other.name} and {name}")
    return found


def _unfuse(entry: Entry, headers: dict[str, Header]) -> dict[str, Entry]:
    if entry.name.endswith(".kv_scale"):  # one for both
        return {entry.name.removesuffix("kv_scale") + own: entry for own in ("k_scale", "v_scale")}
    match = _FUSED.fullmatch(entry.name)
    if not match or len(entry.shape) != 3 + (match[3] == "_blocks"):
        return {entry.name: entry}
    prefix, projections, suffix = match[1], match[2].split("_"), _SUFFIXES.get(match[3], "")
    count, rows, columns = *entry.shape[:2], math.prod(entry.shape[2:])
    # gpt-oss names its experts as other families do, but lays them out differently.
    is_gpt_oss = f"{prefix}.gate_up_proj_bias" in headers
    if transposed := is_gpt_oss and not match[3]:
        rows, columns = columns, rows
    if rows % len(projections):
        raise InputError(f"{entry.name} is {entry.shape}, which has no equal halves")
    rows //= len(projections)
    apart, step = (1, len(projections)) if is_gpt_oss else (rows, 1)
    return {
        f"{prefix}.{expert}.{projection}_proj.weight{suffix}": Entry(
            entry.name, (rows, columns), entry.dtype, expert, index * apart, step, transposed
        )
        for expert in range(count)
        for index, projection in enumerate(projections)
    }
