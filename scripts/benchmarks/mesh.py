"""Stages across processes, and turns in a small pool, on SmolLM2-135M-Instruct in float32.

    scripts/run python scripts/benchmarks/mesh.py stages
    scripts/run python scripts/benchmarks/mesh.py turns

The engines take turns within one run, so that a machine whose speed wavers treats them alike.
"""

import argparse
import random
import statistics
from contextlib import ExitStack

import pinned

from jaxbatch import LLM
from jaxbatch.entrypoints import bench
from scripts.tools.spawn import environments


def stages(repeats: int) -> None:
    """Two processes of one core against one, with 32 sequences in each micro-batch."""
    with ExitStack() as stack:
        two = {"pipeline_parallel_size": 2, "max_num_seqs": 64}
        engines = {1: pinned.Engine(stack, {}), 2: pinned.Engine(stack, two, environments(2, 1))}
        for name in ("uniform", "mixed"):
            workload = bench.make_workload(name, pinned.VOCAB_SIZE)
            rates = {count: [] for count in engines}
            for _ in range(repeats):
                for count, engine in engines.items():
                    seconds = engine.time(workload * count)["seconds"]
                    rates[count].append(bench.output_tokens(workload) * count / seconds)
            one, both = (statistics.median(each) for each in rates.values())
            ratios = ", ".join(f"{b / a:.2f}" for a, b in zip(*rates.values()))
            print(
                f"{name}: one core {one:.0f} tokens/s, two {both:.0f}: {both / one:.2f}x ({ratios})"
            )


def turns(repeats: int) -> None:
    """32 sequences that grow to 6 pages each, in a pool of a quarter of that."""
    rng = random.Random(0)
    workload = [(rng.choices(range(100, pinned.VOCAB_SIZE), k=64), 320) for _ in range(32)]
    pools = {"turns": {"num_pages": 48, "num_host_pages": 192}, "recomputing": {"num_pages": 48}}
    options = bench.ENGINE_OPTIONS | {"skip_tokenizer_init": True}
    engines = {name: LLM(pinned.MODEL, **options, **pool) for name, pool in pools.items()}
    for llm in engines.values():
        llm.warmup()
    runs = [
        [bench.time_workload(llm, workload) for llm in engines.values()] for _ in range(repeats)
    ]
    for (name, llm), seconds in zip(engines.items(), zip(*runs)):
        each = {key: value / repeats for key, value in llm.stats().items()}
        out, back = (
            each[k] / each["generated_tokens"] for k in ("offloaded_bytes", "fetched_bytes")
        )
        print(
            f"{name}: {statistics.median(seconds):.1f} s ({min(seconds):.1f}-{max(seconds):.1f}), "
            f"{each['steps']:.0f} steps, {each['recomputed_tokens']:.0f} tokens recomputed; "
            f"for an output token, {out / 1e3:.0f} kB out and {back / 1e3:.0f} kB in"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["stages", "turns"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    {"stages": stages, "turns": turns}[args.part](args.repeats)
