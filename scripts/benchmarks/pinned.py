"""Engines in processes of one core each, for benchmarks that need several hosts.

Run as a script, it is such a process: it takes its options as an argument, times each workload
that it reads from standard input, and prints the result.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from jaxbatch import LLM
from jaxbatch.entrypoints import bench

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 49152


def start(
    stack: ExitStack,
    core: int,
    arguments: Sequence[str],
    environment: dict[str, str] | None = None,
    prefix: Sequence[str] = (),
) -> subprocess.Popen:
    """Python, on the `core`th of this process's cores, until the stack is closed."""
    cpu = str(sorted(os.sched_getaffinity(0))[core])
    quiet = {"JAX_PLATFORMS": "cpu", "TRANSFORMERS_VERBOSITY": "error"}
    process = subprocess.Popen(
        [*prefix, "taskset", "-c", cpu, sys.executable, "-u", *arguments],
        env=os.environ | quiet | (environment or {}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def answer(process: subprocess.Popen, marker: str) -> str:
    for line in process.stdout:
        if marker in line:
            return line.partition(marker)[2].strip()
    sys.exit(f"{process.args} has died")


class Engine:
    """One process for each of `environments`. It is warm when this returns."""

    def __init__(
        self,
        stack: ExitStack,
        options: dict,
        environments: Sequence[dict[str, str]] = ({},),
        prefix: Sequence[str] = (),
    ) -> None:
        arguments = [__file__, json.dumps({"model": MODEL} | bench.ENGINE_OPTIONS | options)]
        self._processes = [
            start(stack, core, arguments, environment, prefix)
            for core, environment in enumerate(environments)
        ]
        self.time([])

    def time(self, workload: bench.Workload) -> dict:
        """`seconds`, the gauge `micro_batches`, and how much the other counters grew."""
        for process in self._processes:
            print(json.dumps(workload), file=process.stdin, flush=True)
        first, *_ = [json.loads(answer(process, "RESULT ")) for process in self._processes]
        return first


def main() -> None:
    with LLM(**json.loads(sys.argv[1]), skip_tokenizer_init=True) as llm:
        llm.warmup()
        for line in sys.stdin:
            before, seconds = llm.stats(), bench.time_workload(llm, json.loads(line))
            grown = {name: value - before[name] for name, value in llm.stats().items()}
            gauges = {"seconds": seconds, "micro_batches": llm.stats()["micro_batches"]}
            print("RESULT", json.dumps(grown | gauges))


if __name__ == "__main__":
    main()
