"""What `scripts/tools/fuzz.py` feeds with bytes. A target raises only if a parser has a defect."""

import gzip
import json
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import ml_dtypes
import numpy as np

from jaxbatch import InputError
from jaxbatch.distributed.transport import codec, frames
from jaxbatch.engine.reply_form import THINK
from jaxbatch.entrypoints.batch import rows
from jaxbatch.entrypoints.batch.identity import Identity
from jaxbatch.entrypoints.batch.input import Input
from jaxbatch.entrypoints.batch.output import open_output
from jaxbatch.entrypoints.openai.call_lists import ForcedCalls
from jaxbatch.entrypoints.openai.harmony import ANALYSIS, Harmony
from jaxbatch.entrypoints.openai.parsers import FORMATS, THINK_TAGS
from jaxbatch.entrypoints.openai.reply_reading import ReplyReading
from jaxbatch.errors import LinkError
from tests.support import call_spellings
from tests.support.wire_format import decode_array, decode_frame, encode_array, encode_frame


class Target(NamedTuple):
    check: Callable[[bytes], None]
    samples: list[bytes]  # valid inputs, to mutate
    words: list[str]  # to splice in


def _replace(path, data):
    path.unlink(missing_ok=True)  # some file systems flush a file that is overwritten
    path.write_bytes(data)


def frame_target(folder: Path) -> Target:
    """A frame or an array is refused with LinkError, or it survives another round trip."""
    # With true checksums, hardly a mutation would reach the parser.
    frames.zlib = codec.zlib = SimpleNamespace(crc32=lambda *_: 0)

    def contents(message):
        arrays = [(array.dtype, array.shape, array.tobytes()) for array in message.arrays]
        return message.kind, repr(message.fields), arrays

    def lone_array(data, limit):
        return frames.Message("", {}, [decode_array(data, limit)])

    def check(data):
        for decode in (decode_frame, lone_array):
            try:
                message = decode(data, 1 << 16)
            except LinkError:
                continue
            assert contents(decode_frame(encode_frame(message, True))) == contents(message)

    scaled = np.linspace(1, 2, 512).reshape(32, 16) * 2.0 ** np.arange(16)
    arrays = [scaled.astype(ml_dtypes.bfloat16), np.ones(256, "f4"), np.zeros(128, int)]
    arrays += [np.ones((2, 3), ">f2"), np.ones((0, 2), bool), np.float32(3)]
    samples = [encode_frame(frames.Message("step", {"a": [1.5]}, [a]), True) for a in arrays]
    return Target(check, samples + [encode_array(a) for a in arrays], ["<f8", "<c8", "|u1", "int4"])


ROWS = [{"custom_id": "a", "prompt": "é\n"}, {"body": {"top_p": 0.5, "n": [1, None]}}, 1.5e-7]
JSON_WORDS = ['"custom_id":', "NaN", "1e999", "true", "null", "\\ud83d", "\ufeff", "[" * 70, "\r\n"]


def batch_input_target(folder: Path) -> Target:
    """A file is refused with InputError, or its rows are the same once they are saved again.
    A JSON array has the items that `json` finds in it."""
    path = folder / "input"

    def read(data):
        _replace(path, data)
        with patch.object(rows, "_CHUNK", 16):
            return list(Input(path))

    def check(data):
        try:
            entries = read(data)
        except InputError:
            entries = []
        items = None
        with suppress(ValueError, RecursionError):
            items = json.loads(data.decode()) if data.startswith(b"[") else None
        if items and any(isinstance(item, dict) for item in items) and data.count(b"[") < 64:
            assert len(entries) == len(items)
        json.dumps([entry.custom_id for entry in entries], allow_nan=False)
        good = [{"custom_id": e.custom_id} | e.fields for e in entries if not e.problem]
        assert len({str(row["custom_id"]) for row in good}) == len(good)
        if good:
            again = read("\n".join(json.dumps(row, ensure_ascii=False) for row in good).encode())
            assert [{"custom_id": e.custom_id} | e.fields for e in again if not e.problem] == good

    texts = ["\n".join(map(json.dumps, ROWS)), json.dumps(ROWS[:2]), json.dumps(ROWS[1], indent=1)]
    samples = [text.encode(name) for text in texts for name in ("utf-8", "utf-16", "utf-32")]
    return Target(check, [*samples, gzip.compress(samples[0], mtime=0)], JSON_WORDS)


def batch_output_target(folder: Path) -> Target:
    """An output is refused with InputError and left as it was, or a job completes it."""
    path, identity = folder / "output", Identity("0" * 10, "1" * 10)
    (folder / "input").write_text("{}\n" * 3)
    source = Input(folder / "input")
    entries = list(source)

    def resume():
        with open_output(path, source, identity) as output:
            output.begin("2" * 10)
            missing = [entry for entry in entries if entry not in output]
            for entry in missing:
                output.add_error(entry, InputError("no"))
            return missing

    def check(data):
        _replace(path, data)
        try:
            resume()
        except InputError:
            assert path.read_bytes() == data
        else:
            assert not resume()
            lines = [line for line in path.read_bytes().split(b"\n") if line.strip()]
            assert len({json.loads(line.decode())["id"] for line in lines}) == len(lines) == 3

    path.write_bytes(b"")
    resume()
    whole = path.read_bytes()
    return Target(check, [whole, whole[:-9], whole[:20], whole.split(b"\n")[1]], JSON_WORDS)


def tool_call_target(folder: Path) -> Target:
    """Any cut into deltas gives the same reply, arguments are a JSON object, and a reply without
    a call loses no character. The first three bytes choose the parsers and the cuts."""
    schemas = {"f": {"properties": {"a": {"type": "string"}, "b": {"enum": [1, "x", None]}}}}
    formats = [kind(schemas) for kind in (*FORMATS.values(), ForcedCalls)]
    kinds = [
        (tool_format, reasoning)
        for tool_format in (*formats, None)
        for reasoning in ("never", "possible", "open")
    ]

    thinks = list(THINK_TAGS.values())

    def parse(kind, deltas):
        parser, parts = ReplyReading(*kind).new_parser(), []
        for index, text in enumerate(deltas):
            parts.append(parser.feed(text, index == len(deltas) - 1))
            parser.begun()
        calls = [call for part in parts for call in part.calls]
        return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls

    def check(data):
        choice, think, stride = data[:3].ljust(3)
        kind = (*kinds[choice % len(kinds)], thinks[think % len(thinks)])
        text = data[3:].decode(errors="replace")
        cuts = [*range(0, len(text), stride % 13 + 1), len(text)]
        _, content, calls = whole = parse(kind, [text])
        assert parse(kind, [*(text[a:b] for a, b in pairwise(cuts)), ""]) == whole
        for call in calls:
            arguments = json.loads(call.arguments.encode())
            assert call.name.encode() and isinstance(arguments, dict)
            json.dumps(arguments, allow_nan=False)
        assert calls or content == text or kind[1] != "never"

    samples, words = [], ['"parameters":', *JSON_WORDS]
    calls = [("f", {"a": 'x"', "b": [1]})]
    for index, (tool_format, _) in enumerate(kinds):
        think = thinks.index(ANALYSIS if isinstance(tool_format, Harmony) else THINK)
        reasoning = f"{thinks[think].opening}a{thinks[think].closing}"
        for name, spell in call_spellings.SPELLINGS.values():
            if type(tool_format) is FORMATS.get(name, ForcedCalls):
                head = bytes([index, think, index])
                samples += [head + f"{start}{spell(calls)}".encode() for start in ("", reasoning)]
    words += [tag for each in formats for tag in (*each.tags, each.opening)]
    words += [tag for each in thinks for tag in (*each[:3], *each.answer_wrapper)]
    return Target(check, samples, list(dict.fromkeys(filter(None, words))))


TARGETS = {
    "frames": frame_target,
    "batch-input": batch_input_target,
    "batch-output": batch_output_target,
    "tool-calls": tool_call_target,
}
