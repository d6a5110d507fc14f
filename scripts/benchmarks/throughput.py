"""jaxbatch beside its peers: throughput, cold start and peak memory, on SmolLM2-135M-Instruct.

    scripts/benchmarks/setup_peers && scripts/run python scripts/benchmarks/throughput.py

The engines take turns within one run, so that a machine whose speed wavers treats them alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import jax
import psutil

from jaxbatch import LLM
from jaxbatch.entrypoints import bench

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 49152
SCRIPTS = Path(__file__).resolve().parent
PEERS = SCRIPTS.parents[1] / ".venv-peers"

Timer = Callable[[bench.Workload], float]
Rates = dict[str, dict[str, list[float]]]  # by workload and engine, for each run

FIRST_TOKEN = f"""
import os, jaxbatch
llm = jaxbatch.LLM({MODEL!r}, dtype="float32")
next(llm.stream("The capital of France is"))
os._exit(0)
"""
MEMORY = f"""
import jax, jaxbatch
from jaxbatch.entrypoints import bench
llm = jaxbatch.LLM({MODEL!r}, dtype="float32", **bench.ENGINE_OPTIONS)
llm.warmup()
bench.time_workload(llm, bench.make_workload("mixed", {VOCAB_SIZE}))
runner = llm._engine.loop.core.executor
weights = runner.forward.ends.leaves + runner.forward.stages.leaves
for held in (weights, jax.tree.leaves(runner.forward.kv_cache.pools)):
    print(sum(array.nbytes for array in held))
print(next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if "VmHWM" in line))
"""


def start_peer(name: str, stack: ExitStack) -> Timer:
    python = PEERS / name / "bin" / "python"
    if not python.exists():
        sys.exit(f"{python} is missing: run scripts/benchmarks/setup_peers")
    model = PEERS / "openvino-model" if name == "openvino" else MODEL
    command = [python, SCRIPTS / "peer.py", name, model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    peer = stack.enter_context(subprocess.Popen(command, **pipes))

    def time_workload(workload: bench.Workload) -> float:
        print(json.dumps(workload), file=peer.stdin, flush=True)
        for line in peer.stdout:
            if line.startswith("seconds "):
                return float(line.split()[1])
        sys.exit(f"{name} has died")

    return time_workload


def variants(args: argparse.Namespace) -> dict[str, dict[str, object]]:
    """The replicas share out the seats, so that as many sequences run at once."""
    seats = bench.ENGINE_OPTIONS["max_num_seqs"] // args.cores
    replicas = {"dtype": "float32", "data_parallel_size": args.cores, "max_num_seqs": seats}
    known = {"float32": {"dtype": "float32"}, "replicas": replicas}
    known["bfloat16"] = {"dtype": "bfloat16"}
    return {f"jaxbatch {name}": known[name] for name in args.engines}


def throughput(args: argparse.Namespace) -> Rates:
    table: Rates = {}
    with ExitStack() as stack:
        engines, timers = {}, {}
        for name, options in variants(args).items():
            engines[name] = stack.enter_context(LLM(MODEL, **bench.ENGINE_OPTIONS | options))
            engines[name].warmup()
            timers[name] = partial(bench.time_workload, engines[name])
        timers |= {name: start_peer(name, stack) for name in args.peers}
        for timer in timers.values():
            timer([(prompt, 4) for prompt, _ in bench.make_workload("uniform", VOCAB_SIZE)])

        for name in args.workloads:
            workload = bench.make_workload(name, VOCAB_SIZE)
            before = {engine: llm.stats() for engine, llm in engines.items()}
            times = psutil.cpu_times()
            runs = [
                {e: timer(workload) for e, timer in timers.items()} for _ in range(args.repeats)
            ]
            stolen = (psutil.cpu_times().steal - times.steal) / (
                sum(psutil.cpu_times()) - sum(times)
            )
            print(f"{name:8}the hypervisor took {stolen:.1%} of the cores' time")
            rates = {e: [bench.output_tokens(workload) / run[e] for run in runs] for e in timers}
            table[name] = rates
            for engine, each in rates.items():
                rate = statistics.median(each)
                line = f"{name:8}{engine:19}{rate:7.1f} tokens/s ({min(each):.1f}-{max(each):.1f})"
                if engine in engines:
                    now = engines[engine].stats()
                    padded, real, compiled = (
                        now[key] - before[engine][key]
                        for key in ("padded_tokens", "scheduled_tokens", "compilations")
                    )
                    line += f"  padding {padded / (padded + real):.1%}, {compiled} compilations"
                else:
                    ratios = (f"{e} {statistics.median(rates[e]) / rate:.2f}x" for e in engines)
                    line += f"  {', '.join(ratios)}"
                print(line, flush=True)
    return table


def plot(table: Rates, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 2.2), layout="constrained")
    panels = figure.subplots(1, len(table), sharey=True, squeeze=False)[0]
    for axes, (name, rates) in zip(panels, table.items()):
        for row, (engine, each) in enumerate(reversed(rates.items())):
            colour = "C0" if engine.startswith("jaxbatch") else "0.7"
            axes.barh(engine, statistics.median(each), color=colour)
            axes.plot([min(each), max(each)], [row, row], color="black")
        axes.set(title=name, xlabel="output tokens a second")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def cold_start(repeats: int) -> None:
    seconds = []
    for _ in range(1 + repeats):  # the first fills the disk cache
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", FIRST_TOKEN], check=True)
        seconds.append(time.perf_counter() - start)
    print(f"first token {statistics.median(seconds[1:]):.1f} s after the process starts")


def peak_memory() -> None:
    output = subprocess.check_output([sys.executable, "-c", MEMORY], text=True)
    weights, pool, peak = (int(count) / 1e9 for count in output.split())
    print(
        f"peak memory {peak:.2f} GB: weights {weights:.2f}, pool {pool:.2f}, "
        f"the rest {peak - weights - pool:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peers = ["openvino", "transformers"]
    parser.add_argument("--workloads", nargs="*", choices=bench.SHAPES, default=list(bench.SHAPES))
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    engines = ["float32", "replicas", "bfloat16"]  # replicas: float32, with one for each core
    parser.add_argument("--engines", "--dtypes", nargs="+", choices=engines, default=engines)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cores", type=int, default=2, help="all engines are pinned to these")
    parser.add_argument("--skip-start", action="store_true", help="no cold start or memory")
    parser.add_argument("--plot", help="a PNG file")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    os.environ["JAX_PLATFORMS"] = "cpu"  # where the peers run
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", args.cores)
    if args.workloads:
        table = throughput(args)
        if args.plot:
            plot(table, args.plot)
    if not args.skip_start:
        cold_start(args.repeats)
        peak_memory()


if __name__ == "__main__":
    main()
