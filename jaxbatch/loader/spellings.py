"""The ways in which checkpoints spell experts and scales, read as one."""

import re
from typing import NamedTuple

from jaxbatch.errors import InputError
from jaxbatch.models import mixtral

Header = tuple[tuple[int, ...], str]  # a tensor's shape and type

# transformers' own modules, which `save_pretrained(save_original_format=False)` writes as they are.
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_scale_inv)?")
_KV_SCALE = re.compile(r"\b([kv])_proj\.(\1|output)_scale$")
_MIXTRAL = {theirs: ours for ours, theirs in mixtral.NAMES.items()}


class Entry(NamedTuple):
    """A tensor of the files, or one matrix within a fused tensor [experts, outputs, inputs]."""

    name: str  # in the files
    shape: tuple[int, ...]
    dtype: str
    expert: int | None = None
    first_row: int = 0

    def locate(self, part: tuple[slice, ...]) -> tuple[slice, ...]:
        """A part of this entry, as a part of the files' tensor."""
        if self.expert is None:
            return part
        rows = slice(self.first_row + part[0].start, self.first_row + part[0].stop)
        return slice(self.expert, self.expert + 1), rows, *part[1:]


def plain_name(name: str) -> str:
    """A name that is the same for all spellings of a tensor."""
    name = ".".join(_MIXTRAL.get(word, word) for word in name.split("."))
    if "_scale" not in name:
        return name
    return _KV_SCALE.sub(r"\1_scale", name).removesuffix("_inv")


def entries(headers: dict[str, Header]) -> dict[str, Entry]:
    """The checkpoint's tensors by their plain names, with fused experts taken apart."""
    found: dict[str, Entry] = {}
    for name, header in headers.items():
        for key, entry in _unfuse(Entry(name, *header)).items():
            if (other := found.setdefault(plain_name(key), entry)) is not entry:
                raise InputError(f"the checkpoint holds a weight twice: {other.name} and {name}")
    return found


def _unfuse(entry: Entry) -> dict[str, Entry]:
    if entry.name.endswith(".kv_scale"):  # one for both
        return {entry.name.removesuffix("kv_scale") + own: entry for own in ("k_scale", "v_scale")}
    if not (match := _FUSED.fullmatch(entry.name)) or len(entry.shape) != 3:
        return {entry.name: entry}
    prefix, projections, suffix = match[1], match[2].split("_"), match[3] or ""
    count, rows, columns = entry.shape
    if rows % len(projections):
        raise InputError(f"{entry.name} is {entry.shape}, which has no equal halves")
    rows //= len(projections)
    return {
        f"{prefix}.{expert}.{projection}_proj.weight{suffix}": entry._replace(
            shape=(rows, columns), expert=expert, first_row=index * rows
        )
        for expert in range(count)
        for index, projection in enumerate(projections)
    }
