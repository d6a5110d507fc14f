"""Runs mixed traffic with aborts through one engine, and fails if memory grows or a page leaks.

    scripts/run python scripts/tools/soak.py --minutes 20 [--faults]

With --faults, a link or a worker fails in each round, and every result is checked.
The model is tiny, so that whatever a request or a step leaks adds up quickly.
"""

import argparse
import ctypes
import gc
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from random import Random

import jax
import psutil

sys.path.insert(0, str(Path(__file__).parents[2]))

from jaxbatch import LLM, RequestOutput
from tests.support.differential.combinations import Combination
from tests.support.differential.comparison import compare
from tests.support.differential.faults import FaultyRig
from tests.support.differential.requests import draw_requests, play
from tests.support.differential.rig import COUNTERS, Rig

ROUNDS, CLIENTS = 40, 3
OPTIONS = {
    "workers": [(1, 1)],
    "prefill_workers": [(2, 1)],
    "speculative_config": {"method": "ngram", "tree": [2, 1], "adaptive": False},
    "page_size": 4,
    "num_pages": 48,
    "num_host_pages": 64,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 24,
    "logprobs_mode": "raw_logprobs",
}
COMBINATION = Combination("qwen2", OPTIONS, all_buckets=False, time_slice=4)
# How far a gauge may rise from the second quarter of the rounds to the last.
ALLOWED_GROWTH = {
    "engine MiB": 8,
    "workers MiB": 8,
    "Python blocks": 1000,
    "device arrays": 0,
    "threads": 0,
    "open files": 0,
}


def run_round(
    llm: LLM, plain: LLM, number: int, seconds: float, faulty: FaultyRig | None
) -> Counter[str]:
    """Several clients send for that long. The last results of each are checked, or all."""
    deadline, rng = time.monotonic() + seconds, Random(number)

    def client(index: int) -> tuple[Counter[str], list]:
        counts, played = Counter[str](), []
        for draw in count():
            results = play(llm, requests := draw_requests(f"soak {number} {index} {draw}"))
            samples = [o for r in results if isinstance(r, RequestOutput) for o in r.outputs]
            aborted = sum(sample.finish_reason == "abort" for sample in samples)
            counts.update({"requests": len(results), "aborted samples": aborted})
            played = [*(played if faulty else []), (requests, results)]
            if time.monotonic() > deadline:
                break
        return counts, played

    totals = Counter[str]()
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = threads.map(client, range(CLIENTS))
        if faulty:
            time.sleep(rng.uniform(0, seconds / 2))
            totals[faulty.strike(rng)] += 1
        for counts, played in clients:
            totals += counts
            totals["tokens checked"] += sum(compare(plain, *own)["tokens"] for own in played)
    return totals


def measure(llm: LLM) -> dict[str, float]:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc keeps tens of MiB that have been freed, more in one round than in the next
    process, stats = psutil.Process(), llm.stats()
    return {
        "pages held": stats["pages_in_use"] + stats["host_pages_in_use"],
        "engine MiB": process.memory_info().rss / 2**20,
        "workers MiB": sum(child.memory_info().rss for child in process.children()) / 2**20,
        "Python blocks": sys.getallocatedblocks(),
        "device arrays": len(jax.live_arrays()),
        "threads": threading.active_count(),
        "open files": process.num_fds(),
    }


def leaks(rounds: list[dict[str, float]]) -> list[str]:
    """The first quarter is left out: it fills caches."""
    quarter, found = len(rounds) // 4, ["pages held"] * any(r["pages held"] for r in rounds)
    for name, allowed in ALLOWED_GROWTH.items():
        values = [gauges[name] for gauges in rounds]
        # The count of arrays dips at random: the pools keep their last few transfers, and a
        # transfer to the host is the same array as its host page. A leak would raise the peak.
        level = max if name == "device arrays" else statistics.median
        early, late = level(values[quarter : 2 * quarter]), level(values[-quarter:])
        print(f"{name}: from {early:.1f} to {late:.1f}; it may rise by {allowed}")
        found += [name] * (late - early > allowed)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="of traffic")
    parser.add_argument("--faults", action="store_true")
    seconds = 60 * (args := parser.parse_args()).minutes / ROUNDS
    rounds, totals = [], Counter[str]()
    with (
        tempfile.TemporaryDirectory() as folder,
        (FaultyRig if args.faults else Rig)(Path(folder)) as rig,
        rig.engine(COMBINATION) as llm,
    ):
        (plain := rig.plain(COMBINATION)).warmup()
        llm.warmup()
        for number in range(ROUNDS):
            totals += run_round(llm, plain, number, seconds, rig if args.faults else None)
            rounds.append(gauges := measure(llm))
            shown = ", ".join(f"{name} {value:.0f}" for name, value in gauges.items())
            print(f"{totals['requests']} requests: {shown}", flush=True)
        stats = llm.stats()
    totals.update({n: stats[n] for n in [*COUNTERS, "generated_tokens", "steps", "rejoins"]})
    print(", ".join(f"{name} {value:,}" for name, value in totals.items()))
    found = leaks(rounds)
    sys.exit(f"leaked: {', '.join(found)}" if found else 0)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    main()
