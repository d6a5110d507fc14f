"""The batch command: its throughput beside the library's, and its memory over a long file.

    scripts/run python scripts/benchmarks/batch.py throughput memory

For throughput the two take turns on one warm engine. All else that the command does is timed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import psutil

from jaxbatch import LLM
from jaxbatch.entrypoints import bench
from jaxbatch.entrypoints.batch import command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 49152
TINY = {"num_hidden_layers": 1, "hidden_size": 18, "intermediate_size": 32, "head_dim": 2}


def write_rows(path: Path, rows: Iterable[dict]) -> None:
    with path.open("w") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)


def time_command(llm: LLM, source: Path, output: Path, expected_tokens: int) -> float:
    with patch.object(command, "LLM", lambda **options: nullcontext(llm)):
        start = time.perf_counter()
        command.batch(source, output, model=MODEL)
        seconds = time.perf_counter() - start
    bodies = [json.loads(line)["response"]["body"] for line in output.read_bytes().splitlines()]
    if sum(body["usage"]["completion_tokens"] for body in bodies) != expected_tokens:
        sys.exit("the command did not generate the whole workload")
    return seconds


def throughput(folder: Path, repeats: int) -> None:
    workload, source = bench.make_workload("mixed", VOCAB_SIZE), folder / "mixed.jsonl"
    tokens, greedy = bench.output_tokens(workload), {"temperature": 0, "ignore_eos": True}
    write_rows(source, ({"prompt": prompt, "max_tokens": n} | greedy for prompt, n in workload))
    rates: dict[str, list[float]] = {"library": [], "command": []}
    with LLM(MODEL, dtype="float32", **bench.ENGINE_OPTIONS) as llm:
        llm.warmup()
        bench.time_workload(llm, [(prompt, 4) for prompt, _ in workload])
        for run in range(repeats):
            rates["library"].append(tokens / bench.time_workload(llm, workload))
            rates["command"].append(tokens / time_command(llm, source, folder / f"{run}", tokens))
    medians = {name: statistics.median(each) for name, each in rates.items()}
    for name, each in rates.items():
        print(f"{name:8}{medians[name]:7.1f} tokens/s ({min(each):.1f}-{max(each):.1f})")
    print(f"the command is {medians['command'] / medians['library']:.2f}x")


def short_row(number: int) -> dict:
    """Half are conversations, and a few are sampled."""
    text = f"Write the number that comes after {number}."
    row = {"prompt": text} if number % 2 else {"messages": [{"role": "user", "content": text}]}
    return row | {"custom_id": f"request-{number}", "temperature": float(number % 997 == 0)}


def memory(folder: Path, count: int) -> None:
    source, output = folder / "short.jsonl", folder / "results.jsonl"
    write_rows(source, map(short_row, range(count)))
    output.touch()
    arguments = ["batch", "-i", source, "-o", output, "--model", MODEL, "--max-tokens", "2"]
    arguments += ["--load-format", "dummy", "--hf-overrides", json.dumps(TINY)]
    arguments += ["--page-size", "16", "--num-pages", "512"]
    done, resident = 0, []
    with output.open("rb") as results:
        job = psutil.Popen([sys.executable, "-m", "jaxbatch", *arguments], stdin=subprocess.DEVNULL)
        try:
            while job.poll() is None:
                done += results.read().count(b"\n")
                # The last look is before the end, where the engine frees its memory.
                if len(resident) < 10 and done >= min((len(resident) + 1) / 10, 0.98) * count:
                    resident.append(job.memory_info().rss / 1e6)
                    print(f"{done:8} rows {resident[-1]:7.1f} MB", flush=True)
                time.sleep(0.05)
        finally:
            if job.poll() is None:
                job.kill()
        if job.wait() or done + results.read().count(b"\n") != count:
            sys.exit("the job did not finish")
    print(f"from the first tenth to the end, it grew by {resident[-1] - resident[0]:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["throughput", "memory"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--cores", type=int, default=2)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    with tempfile.TemporaryDirectory() as folder:
        if "memory" in args.parts:  # first, while this process holds no device
            memory(Path(folder), args.rows)
        if "throughput" in args.parts:
            throughput(Path(folder), args.repeats)


if __name__ == "__main__":
    main()
