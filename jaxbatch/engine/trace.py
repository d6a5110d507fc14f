"""Writes what each stage ran in each step, in the JSON trace format that Perfetto opens."""

import json
import time
from pathlib import Path
from typing import Any

from jaxbatch.distributed.executor import Pending
from jaxbatch.errors import InputError


class Trace:
    """Times are the host's: a step lasts from its launch, or from the end of the step before,
    until its results are read. The stages run in lockstep, so they share them."""

    def __init__(self, path: str, num_replicas: int, num_stages: int) -> None:
        try:
            self._file = Path(path).expanduser().open("wb")
        except OSError as error:
            raise InputError(f"cannot write trace_file={path!r}: {error}") from None
        self._file.write(b"[]")
        self._origin = self._last_end = time.perf_counter()
        self._separator, self._step = b"", 0
        for replica in range(num_replicas):
            self._name("process_name", f"replica {replica}", pid=replica + 1)
            for stage in range(num_stages):
                self._name("thread_name", f"stage {stage}", pid=replica + 1, tid=stage + 1)

    def record(self, pending: Pending) -> None:
        start, self._last_end = max(pending.time, self._last_end), time.perf_counter()
        first, last = (round((t - self._origin) * 1e6) for t in (start, self._last_end))
        for stage, step in enumerate(pending.stages):
            for replica, output in enumerate(step):
                if not output.num_sequences:
                    continue
                sizes = {
                    "tokens": output.num_tokens,
                    "prefill_tokens": sum(len(c.tokens) for c in output.chunks if c.is_prefill),
                    "sequences": output.num_sequences,
                    "bucket": pending.bucket,
                    "page_moves": len(output.moves),
                }
                name = f"micro-batch {self._step - stage}"
                track = {"pid": replica + 1, "tid": stage + 1}
                self._write(ph="X", name=name, ts=first, dur=last - first, args=sizes, **track)
        self._step += 1

    def close(self) -> None:
        self._file.close()

    def _name(self, kind: str, name: str, **track: int) -> None:
        self._write(ph="M", name=kind, args={"name": name}, **track)

    def _write(self, **event: Any) -> None:
        """Overwrites the closing bracket and adds it again, so the file is always valid JSON."""
        self._file.seek(-1, 1)
        self._file.write(self._separator + json.dumps(event).encode() + b"]")
        self._file.flush()
        self._separator = b",\n"
