"""Compiles one step's programs for a card that is absent, by having the runner launch it."""

import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from jaxbatch.config import EngineConfig
from jaxbatch.records import SchedulerOutput
from jaxbatch.runner.ahead_of_time import AheadOfTime
from jaxbatch.runner.model_runner import ModelRunner
from jaxbatch.runner.setup import Setup


class CompiledProgram(NamedTuple):
    name: str
    hlo: str  # optimised
    num_launches: int  # of the program, in the step
    num_graphs: int  # CUDA graphs
    num_outside_graphs: int  # what the host launches one by one
    temporary_bytes: int


def compile_step(
    output: SchedulerOutput, setup: Setup, config: EngineConfig
) -> list[CompiledProgram]:
    """With the pipeline full: every stage of every replica runs `output`. The forward
    pass is the first program."""
    with tempfile.TemporaryDirectory() as folder, AheadOfTime(setup) as ahead:
        ahead.options = ahead.options | {"xla_dump_to": folder}
        runner = ModelRunner(ahead.setup, config, ahead)
        for _ in range(setup.capacity.num_stages):
            ahead.launched.clear()
            runner.execute((output,) * setup.capacity.num_replicas)
        programs = [(ahead.programs[key], n) for key, n in ahead.launched.items()]
        return [_read(p.name, p.compiled.result(), n, Path(folder)) for p, n in programs]


def _read(name: str, compiled: Any, num_launches: int, dumps: Path) -> CompiledProgram:
    """XLA runs a program as a list of *thunks*. Those that a CUDA graph holds are indented."""
    listing = max(dumps.glob(f"*.jit_{name}.thunk_sequence*.txt"))  # the last, if XLA made graphs
    kinds = re.findall(r"^\d+: k(\w+)", listing.read_text(), re.MULTILINE)
    graphs = kinds.count("CommandBuffer")
    outside = len(kinds) - graphs - kinds.count("AsyncDone")
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    return CompiledProgram(
        name.lstrip("_"), compiled.as_text(), num_launches, graphs, outside, temporaries
    )
