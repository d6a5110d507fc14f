"""The benchmark's workloads, and timed runs of them."""

import random
import statistics
import time
from typing import Any, Literal

from jaxbatch.errors import InputError
from jaxbatch.llm import LLM
from jaxbatch.sampling_params import SamplingParams

WorkloadName = Literal["single", "uniform", "mixed"]
Workload = list[tuple[list[int], int]]  # prompt token ids, output length

# Requests, and the ranges of their prompt and output lengths.
SHAPES = {
    "single": (1, (64, 64), (64, 64)),
    "uniform": (32, (64, 64), (64, 64)),
    "mixed": (48, (16, 256), (16, 128)),
}
ENGINE_OPTIONS: dict[str, Any] = {"max_num_seqs": 32, "enable_prefix_caching": False}


def make_workload(name: str, vocab_size: int, seed: int = 0, count: int | None = None) -> Workload:
    usual_count, prompt_range, output_range = SHAPES[name]
    count = count or usual_count
    rng = random.Random(seed)
    lengths = [(rng.randint(*prompt_range), rng.randint(*output_range)) for _ in range(count)]
    ids = range(min(100, vocab_size // 2), vocab_size)  # low ids tend to be special tokens
    return [(rng.choices(ids, k=prompt), output) for prompt, output in lengths]


def output_tokens(workload: Workload) -> int:
    return sum(length for _, length in workload)


def time_workload(llm: LLM, workload: Workload) -> float:
    """The seconds to generate it: greedily, with EOS ignored."""
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in workload]
    params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for _, n in workload]
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    if sum(len(result.outputs[0].token_ids) for result in results) != output_tokens(workload):
        raise InputError("max_model_len cut the workload short: it needs 384 tokens")
    return seconds


def measure(llm: LLM, name: WorkloadName, repeats: int) -> dict[str, Any]:
    """What `jaxbatch bench` prints."""
    workload = make_workload(name, llm._engine.checker.vocab_size)
    llm.warmup()
    seconds = [time_workload(llm, workload) for _ in range(repeats)]
    stats = llm.stats()
    return {
        "workload": name,
        "tokens_per_second": output_tokens(workload) / statistics.median(seconds),
        "seconds": seconds,
        "padding": stats["padded_tokens"] / (stats["padded_tokens"] + stats["scheduled_tokens"]),
    }
